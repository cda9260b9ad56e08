"""Reader for DenseFusion's `Linemod_preprocessed` layout, which uses BOP's object ids and model frames."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy import ndimage

from data_pipelines.io import images
from data_pipelines.io.catalog import LINEMOD_INTRINSICS
from data_pipelines.io.objects import METERS_PER_MILLIMETER, add_detected_symmetries, list_mesh_files, read_objects
from data_pipelines.layouts.base import parse_annotated_pose, parse_matrix, parse_positive_number, read_frame_numbers
from posejax.files import read_text, translate_read_errors
from posejax.parsing import parse_integer
from posejax.types import Dataset, Frame, Instance, Region

NAME = "Linemod_preprocessed"
_OCCLUSION_SCENE_ID = 2  # The benchvise scene also has labels for the objects of Occlusion LineMOD.


def _find_scene_directories(root: Path) -> dict[int, Path]:
    return {int(path.parent.name): path.parent for path in sorted(root.glob("data/[0-9]*/gt.yml"))}


def splits(root: Path) -> list[str]:
    scene_directories = _find_scene_directories(root)
    return ["train", "test"] * bool(scene_directories) + ["occlusion"] * (_OCCLUSION_SCENE_ID in scene_directories)


def _read_yaml_table(path: Path) -> dict[int, Any]:
    with translate_read_errors(path, "a YAML mapping with integer keys", yaml.YAMLError):
        return {int(key): value for key, value in yaml.load(read_text(path), yaml.CSafeLoader).items()}


def _read_segnet_regions(object_id: int, mask_path: Path) -> list[Region]:
    """Return the region of the SegNet mask at `mask_path`, or an empty list if the mask is empty.

    As in DenseFusion, the box is the largest bounding box of a connected component.
    """
    mask = images.read_mask(mask_path)
    component_slices = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])
    boxes = [np.array([x.start, y.start, x.stop - x.start, y.stop - y.start], float) for y, x in component_slices]
    return [Region(object_id, max(boxes, key=lambda box: box[2] * box[3]), 1.0, lambda: mask)] if boxes else []


def _read_scene(root: Path, scene_id: int, scene_directory: Path, split: str) -> Iterator[Frame]:
    label_path, camera_path = scene_directory / "gt.yml", scene_directory / "info.yml"
    annotations = _read_yaml_table(label_path)
    cameras = _read_yaml_table(camera_path) if camera_path.exists() else {}
    rgb_paths, depth_paths, mask_paths = (
        images.ImageDirectory(scene_directory / name, "{:04d}") for name in ("rgb", "depth", "mask")
    )
    segnet_paths = images.ImageDirectory(root / "segnet_results" / f"{scene_directory.name}_label", "{:04d}_label")
    is_occlusion = split == "occlusion"
    for image_id in sorted(annotations) if is_occlusion else read_frame_numbers(scene_directory / f"{split}.txt"):
        has_mask = image_id in mask_paths and not is_occlusion
        read_mask = partial(images.read_mask, mask_paths[image_id]) if has_mask else None
        with translate_read_errors(
            f"{label_path}, frame {image_id},", "obj_id, cam_R_m2c and cam_t_m2c for every listed frame"
        ):
            instances = tuple(
                Instance(object_id, parse_annotated_pose(annotation), read_mask=read_mask)
                for annotation in annotations[image_id]
                if ((object_id := parse_integer(annotation["obj_id"], "obj_id")) != scene_id) == is_occlusion
            )
        with translate_read_errors(f"{camera_path}, frame {image_id},", "cam_K and depth_scale"):
            camera = cameras.get(image_id, {})
            intrinsics = parse_matrix(camera.get("cam_K", LINEMOD_INTRINSICS), "cam_K", 3, 3)
            depth_scale = parse_positive_number(camera.get("depth_scale", 1.0), "depth_scale")
            meters_per_count = depth_scale * METERS_PER_MILLIMETER
            read_depth = partial(images.read_depth, depth_paths[image_id], meters_per_count)
        has_regions = segnet_paths and not is_occlusion
        read_regions = partial(_read_segnet_regions, scene_id, segnet_paths[image_id]) if has_regions else None
        readers = partial(images.read_rgb, rgb_paths[image_id]), read_depth, read_regions
        yield Frame(scene_id, image_id, intrinsics, instances, *readers, label_path, camera_path)


def read(root: Path, split: str) -> Dataset:
    info_path = root / "models" / "models_info.yml"
    benchmark, objects = read_objects(
        list_mesh_files(info_path.parent), {}, _read_yaml_table(info_path) if info_path.exists() else {}, info_path
    )
    scene_directories = {
        scene_id: directory
        for scene_id, directory in _find_scene_directories(root).items()
        if split != "occlusion" or scene_id == _OCCLUSION_SCENE_ID
    }
    frames = [
        frame
        for scene_id, directory in scene_directories.items()
        for frame in _read_scene(root, scene_id, directory, split)
    ]
    benchmark = "occlusion" if (split, benchmark) == ("occlusion", "linemod") else benchmark
    image_width = images.ImageDirectory(next(iter(scene_directories.values())) / "rgb").read_width()
    return Dataset(root, split, benchmark, add_detected_symmetries(objects), frames, image_width)
