"""Writers that store the demo objects in the legacy dataset layouts, following their format descriptions."""

import json

import numpy as np
import yaml
from PIL import Image
from scipy.io import savemat

from data_pipelines.demo_objects import create_demo_objects
from data_pipelines.io.meshes import write_mesh
from posejax.geometry.meshes import sample_surface_points

YCB_NAMES = ["011_banana", "035_power_drill", "024_bowl"]  # The bowl is one of the five symmetric YCB-Video objects.


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=1)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\r\n" for line in lines) + "\r\n", encoding="utf-8-sig")


def quantize_depth(frame, counts_per_meter):
    return np.rint(frame.read_depth() * counts_per_meter).astype(np.uint16)


def build_label_map(frame):
    return sum(instance.object_id * instance.read_mask() for instance in frame.instances).astype(np.uint8)


def write_ycb_video(root, train_frames, test_frames, synthetic_frames=()):
    write_lines(root / "image_sets" / "classes.txt", YCB_NAMES)
    for name, model in zip(YCB_NAMES, create_demo_objects().values()):
        (root / "models" / name).mkdir(parents=True)
        write_mesh(root / "models" / name / "textured_simple.obj", model.mesh, 1.0)
        np.savetxt(root / "models" / name / "points.xyz", sample_surface_points(model.mesh, 2620))
    for directory, frames, list_name in (
        ("data/0000", train_frames, "train"),
        ("data2/0048", test_frames, "keyframe"),
        ("data_syn", synthetic_frames, ""),
    ):
        lines = []
        for image_id, frame in enumerate(frames, 1):
            prefix, label_map = f"{directory}/{image_id:06d}", build_label_map(frame)
            write_image(root / f"{prefix}-color.png", frame.read_rgb() * ((label_map > 0) | bool(list_name))[..., None])
            write_image(root / f"{prefix}-depth.png", quantize_depth(frame, 10_000))
            write_image(root / f"{prefix}-label.png", label_map)
            metadata = {
                "cls_indexes": [[instance.object_id] for instance in frame.instances],
                "poses": np.stack([np.column_stack(instance.pose) for instance in frame.instances], axis=-1),
                "intrinsic_matrix": frame.intrinsics,
                "factor_depth": np.uint16(10_000),
            }
            savemat(root / f"{prefix}-meta.mat", metadata)
            lines.append(prefix.split("/", 1)[1])
        if list_name:
            write_lines(root / "image_sets" / f"{list_name}.txt", lines)


def write_linemod_preprocessed(root, frames):
    """Write `frames` as scene 2 (benchvise), which also has labels for the other objects."""
    (root / "models").mkdir(parents=True)
    for object_id, model in create_demo_objects().items():
        write_mesh(root / "models" / f"obj_{object_id:02d}.ply", model.mesh, 1e-3)
    scene_directory, annotations = root / "data" / "02", {}
    for image_id, frame in enumerate(frames):
        mask = np.uint8(255) * (build_label_map(frame) == 2)
        write_image(scene_directory / "rgb" / f"{image_id:04d}.png", frame.read_rgb())
        write_image(scene_directory / "depth" / f"{image_id:04d}.png", quantize_depth(frame, 1000))
        write_image(scene_directory / "mask" / f"{image_id:04d}.png", np.dstack([mask] * 3))
        mask[0, 0] = 255  # An isolated false positive pixel, typical of segmenter output.
        write_image(root / "segnet_results" / "02_label" / f"{image_id:04d}_label.png", mask * (image_id != 2))
        annotations[image_id] = [
            {
                "obj_id": instance.object_id,
                "cam_R_m2c": instance.pose.rotation.ravel().tolist(),
                "cam_t_m2c": (1000 * instance.pose.translation).tolist(),
            }
            for instance in frame.instances
        ]
    (scene_directory / "gt.yml").write_text(yaml.safe_dump(annotations))
    cameras = {image_id: {"cam_K": frames[0].intrinsics.ravel().tolist()} for image_id in annotations}
    (scene_directory / "info.yml").write_text(yaml.safe_dump(cameras))
    write_lines(scene_directory / "train.txt", ["0000"])
    write_lines(scene_directory / "test.txt", ["0001", "0002"])


def write_cdpn(root, frames):
    """Write one of `frames` per split directory, with the demo duck as LineMOD's ape."""
    (root / "models" / "ape").mkdir(parents=True)
    write_mesh(root / "models" / "ape" / "ape.ply", create_demo_objects()[1].mesh, 1.0)
    for directory, frame in zip(("real_train", "real_test", "imgn"), frames):
        prefix, duck = f"{directory}/ape/000007", frame.instances[0]
        is_real = directory != "imgn"
        write_image(root / f"{prefix}-color.png", frame.read_rgb() * (duck.read_mask() | is_real)[..., None])
        label_map = build_label_map(frame) if is_real else duck.read_mask() * np.uint8(255)
        write_image(root / f"{prefix}-label.png", label_map)
        np.savetxt(root / f"{prefix}-pose.txt", np.column_stack(duck.pose))
        (root / f"{prefix}-coor.pkl").write_text("This is never opened.")
    write_lines(root / "real_test/ape/000007-box_fasterrcnn.txt", ["10 20 39 59"])


def edit_json(path, mutate_value):
    value = json.loads(path.read_text())
    mutate_value(value)
    path.write_text(json.dumps(value))
