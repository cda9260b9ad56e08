"""A small dataset in BOP's layout, written without the library's writers: plates that face the camera."""

import json

import numpy as np
import trimesh
from PIL import Image

from posejax import score_results

OBJECT_IDS = (1, 5, 8)
IMAGE_IDS = (3, 7, 20)
IMAGE_SHAPE = (48, 64)
CAMERA = {"cam_K": [200, 0, 32, 0, 200, 24, 0, 0, 1], "depth_scale": 1.0}
TRANSLATIONS = {1: (0, 0, 1000), 5: (90, 0, 1000), 8: (-90, 0, 1000)}  # in millimeters
IDENTITY = [1, 0, 0, 0, 1, 0, 0, 0, 1]


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def create_annotation(object_id, translation=None):
    return {"obj_id": object_id, "cam_R_m2c": IDENTITY, "cam_t_m2c": translation or TRANSLATIONS[object_id]}


def write_models(directory, object_ids=OBJECT_IDS, subdivide=False):
    directory.mkdir(parents=True)
    plate = trimesh.creation.box((80, 60, 2))  # Its diameter is 100 mm.
    for object_id in object_ids:
        (plate.subdivide() if subdivide else plate).export(directory / f"obj_{object_id:06d}.ply")


def write_scene(directory, sensor_suffix="", annotations=None, color_name="rgb", image_suffix=".png", gray_level=90):
    """Write a scene whose images show each of `OBJECT_IDS` once, unless `annotations` by image id are given."""
    annotations = annotations or {image_id: list(map(create_annotation, OBJECT_IDS)) for image_id in IMAGE_IDS}
    write_json(directory / f"scene_gt{sensor_suffix}.json", annotations)
    write_json(directory / f"scene_camera{sensor_suffix}.json", dict.fromkeys(annotations, CAMERA))
    (color_directory := directory / (color_name + sensor_suffix)).mkdir()
    for image_id in annotations:
        image = Image.new("L", IMAGE_SHAPE[::-1], gray_level + image_id)
        image.save(color_directory / f"{image_id:06d}{image_suffix}")


def write_depth_maps(directory, depth_mm, image_ids=IMAGE_IDS, suffix=".png"):
    directory.mkdir()
    for image_id in image_ids:
        pixels = np.broadcast_to(depth_mm, IMAGE_SHAPE).astype(np.uint16)
        Image.fromarray(pixels).save(directory / f"{image_id:06d}{suffix}")


def write_dataset(root):
    """Write split `test` with scene 2, and a list that makes every instance a target. Return `root`."""
    write_models(root / "models")
    write_scene(root / "test/000002")
    targets = [{"scene_id": 2, "im_id": i, "obj_id": j, "inst_count": 1} for i in IMAGE_IDS for j in OBJECT_IDS]
    write_json(root / "test_targets_bop19.json", targets)
    return root


def format_result(image_id, object_id, translation=None, score=1, seconds=-1, scene_id=2):
    vectors = (" ".join(map(str, values)) for values in (IDENTITY, translation or TRANSLATIONS[object_id]))
    return ",".join(map(str, (scene_id, image_id, object_id, score, *vectors, seconds)))


EXACT_RESULTS = [format_result(image_id, object_id) for image_id in IMAGE_IDS for object_id in OBJECT_IDS]


def score_lines(root, lines, file_name="results.csv", **options):
    (path := root.parent / file_name).write_text("\n".join(lines))
    return score_results(path, data=root, **options)
