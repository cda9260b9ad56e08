"""Reader for CDPN's `lm` layout, which EPro-PnP and FusionNet use.

Coordinate maps are rendered from the meshes. The pickled maps in the dataset are never opened.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from data_pipelines.io import images
from data_pipelines.io.catalog import LINEMOD, LINEMOD_INTRINSICS, get_linemod_id
from data_pipelines.io.meshes import read_mesh
from data_pipelines.io.objects import add_detected_symmetries, build_catalog_model
from data_pipelines.layouts.base import add_backgrounds, read_numbers
from posejax.files import translate_read_errors
from posejax.types import Dataset, Frame, Instance, Pose, Region

NAME = "CDPN"
_SPLIT_DIRECTORIES = {"train": "real_train", "test": "real_test", "train_synt": "imgn"}


def splits(root: Path) -> list[str]:
    return [split for split, directory in _SPLIT_DIRECTORIES.items() if any(root.glob(f"{directory}/*/*-pose.txt"))]


def _read_detected_regions(object_id: int, box_path: Path) -> list[Region]:
    top_left, bottom_right = read_numbers(box_path, 2, 2)
    return [Region(object_id, np.concatenate([top_left, bottom_right - top_left + 1]))]


def _find_object_directories(root: Path, split: str) -> dict[int, Path]:
    paths = root.glob(f"{_SPLIT_DIRECTORIES[split]}/[!.]*")
    return dict(sorted((get_linemod_id(path), path) for path in paths if path.is_dir()))


def _read_frames(root: Path, split: str) -> Iterator[Frame]:
    for object_id, directory in _find_object_directories(root, split).items():
        image_paths, has_boxes = images.index_files_by_stem(directory), any(directory.glob("*-box_fasterrcnn.txt"))
        mask_label = None if split == "train_synt" else object_id
        for pose_path in sorted(directory.glob("[!.]*-pose.txt")):
            stem, pose_matrix = pose_path.name.removesuffix("-pose.txt"), read_numbers(pose_path, 3, 4)
            mask_path = image_paths.get(f"{stem}-label")
            read_mask = partial(images.read_mask, mask_path, mask_label) if mask_path else None
            instance = Instance(object_id, Pose(pose_matrix[:, :3], pose_matrix[:, 3]), read_mask=read_mask)
            read_rgb = partial(images.read_rgb, image_paths.get(f"{stem}-color", directory / f"{stem}-color.png"))
            box_path = directory / f"{stem}-box_fasterrcnn.txt" if has_boxes else None
            read_regions = partial(_read_detected_regions, object_id, box_path) if box_path else None
            with translate_read_errors(pose_path, "a frame number at the start of the file name"):
                image_id = int(stem)
            yield Frame(object_id, image_id, LINEMOD_INTRINSICS, (instance,), read_rgb, None, read_regions, pose_path)


def read(root: Path, split: str) -> Dataset:
    objects = {}
    for object_id, directory in _find_object_directories(root, split).items():
        mesh_path = root / "models" / directory.name / f"{directory.name}.ply"
        objects[object_id] = build_catalog_model(object_id, LINEMOD[object_id], read_mesh(mesh_path, 1.0), mesh_path)
    frames = list(_read_frames(root, split))
    if split == "train_synt":
        # Exclude scene 2 (benchvise): its frames are the test images of Occlusion LineMOD.
        background_readers = [
            frame.read_rgb for frame in _read_frames(root, "train") if frame.read_rgb and frame.scene_id != 2
        ]
        frames = add_backgrounds(frames, background_readers)
    return Dataset(root, split, "linemod", add_detected_symmetries(objects), frames, 640)
