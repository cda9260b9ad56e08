"""Reader for Hinterstoisser's original LineMOD layout, which has one directory per object.

Meshes and poses are transformed to BOP's model frames.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from data_pipelines.io import images
from data_pipelines.io.catalog import LINEMOD, LINEMOD_INTRINSICS, get_linemod_id
from data_pipelines.io.meshes import read_mesh
from data_pipelines.io.objects import METERS_PER_MILLIMETER, add_detected_symmetries, build_catalog_model
from data_pipelines.layouts.base import read_frame_numbers, read_numbers
from posejax.files import read_bytes, translate_read_errors
from posejax.geometry.meshes import compute_bounds
from posejax.paths import resolve_path
from posejax.types import Dataset, Frame, Instance, Mesh, Pose

NAME = "original LineMOD"
# BOP rotated these objects by 180 degrees about y, and the others by 180 degrees about x.
_IDS_ROTATED_ABOUT_Y = {1, 3, 5, 7, 8, 10, 11}


def _list_object_directories(root: Path) -> list[Path]:
    """Return the object directories in `root`, including `root` itself if it is one."""
    return [path for path in (resolve_path(root), *sorted(root.iterdir())) if any(path.glob("data/rot[0-9]*.rot"))]


def splits(root: Path) -> list[str]:
    directories = _list_object_directories(root)
    listed_splits = [
        split for split in ("train", "test") if all((directory / f"{split}.txt").exists() for directory in directories)
    ]
    return [*listed_splits, "all"] if directories else []


def _read_depth(path: Path) -> np.ndarray:
    with translate_read_errors(path, "a row count, a column count and 16-bit depth values"):
        contents = read_bytes(path)
        depth_mm = np.frombuffer(contents, "<u2", offset=8).reshape(np.frombuffer(contents, "<i4", 2))
        return depth_mm * np.float32(METERS_PER_MILLIMETER)


def _read_object_mesh(directory: Path) -> Mesh:
    if (directory / "mesh.ply").exists() or not (directory / "OLDmesh.ply").exists():
        return read_mesh(directory / "mesh.ply", METERS_PER_MILLIMETER)
    mesh = read_mesh(directory / "OLDmesh.ply", METERS_PER_MILLIMETER)
    # The file stores each matrix element as an (index, value) pair.
    transform = read_numbers(directory / "transform.dat", 3, 4, 2, skip_count=1)[..., 1]
    return replace(mesh, vertices=mesh.vertices @ transform[:, :3].T + transform[:, 3])


def _read_frames(
    object_directory: Path, split: str, object_id: int, mesh_center: np.ndarray, axis_signs: np.ndarray
) -> Iterator[Frame]:
    data_directory = object_directory / "data"
    rgb_paths = images.ImageDirectory(data_directory, "color{}", ".jpg")
    all_image_ids = sorted(int(path.stem[3:]) for path in data_directory.glob("rot[0-9]*.rot"))
    for image_id in all_image_ids if split == "all" else read_frame_numbers(object_directory / f"{split}.txt"):
        rotation_path = data_directory / f"rot{image_id}.rot"
        rotation = read_numbers(rotation_path, 3, 3, skip_count=2)
        translation = read_numbers(data_directory / f"tra{image_id}.tra", 3, skip_count=2) / 100
        instance = Instance(object_id, Pose(rotation * axis_signs, translation + rotation @ mesh_center))
        read_rgb = partial(images.read_rgb, rgb_paths[image_id])
        read_depth = partial(_read_depth, data_directory / f"depth{image_id}.dpt")
        yield Frame(
            object_id, image_id, LINEMOD_INTRINSICS, (instance,), read_rgb, read_depth, label_file=rotation_path
        )


def read(root: Path, split: str) -> Dataset:
    objects, frames = {}, list[Frame]()
    for object_id, directory in sorted((get_linemod_id(path), path) for path in _list_object_directories(root)):
        mesh = _read_object_mesh(directory)
        axis_signs = np.array([-1, 1, -1] if object_id in _IDS_ROTATED_ABOUT_Y else [1, -1, -1])
        mesh_center = compute_bounds(mesh).mean(axis=0)
        bop_mesh = replace(mesh, vertices=(mesh.vertices - mesh_center) * axis_signs)
        objects[object_id] = build_catalog_model(object_id, LINEMOD[object_id], bop_mesh, directory)
        frames += _read_frames(directory, split, object_id, mesh_center, axis_signs)
    return Dataset(root, split, "linemod", add_detected_symmetries(objects), frames, 640)
