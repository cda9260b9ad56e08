"""Reader for the cameras, labels and image paths of one scene in BOP's layout."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from data_pipelines.io import images
from data_pipelines.io.objects import METERS_PER_MILLIMETER
from data_pipelines.layouts.base import parse_annotated_pose, parse_matrix, parse_positive_number
from data_pipelines.layouts.bop_splits import Scene
from posejax.files import read_json, translate_read_errors
from posejax.parsing import parse_integer
from posejax.types import Frame, Instance


def _index_images_by_number(directory: Path) -> dict[tuple[int, ...], Path]:
    """Return the image paths in `directory`, keyed by the integers in their stems regardless of zero padding."""
    paths = images.index_files_by_stem(directory)
    return {tuple(map(int, stem.split("_"))): path for stem, path in paths.items() if _is_numeric_stem(stem)}


def _is_numeric_stem(stem: str) -> bool:
    return all(part.isdigit() for part in stem.split("_"))


def _read_image_table(path: Path) -> dict[int, Any]:
    """Return the entries of the JSON file `path` by image id."""
    with translate_read_errors(path, "entries by image id"):
        entries = read_json(path)
        table = {parse_integer(key, "an image id"): entry for key, entry in entries.items()}
        if len(table) < len(entries):
            raise ValueError("an image id occurs twice, with different zero padding")
    return table


def _parse_visible_fractions(infos: list[Mapping[str, Any]], annotation_count: int) -> list[float | None]:
    if len(infos) != annotation_count:
        raise ValueError(f"it has {len(infos)} entries for {annotation_count} annotations")
    values = (math.nan if info.get("visib_fract") is None else float(info["visib_fract"]) for info in infos)
    fractions = [None if math.isnan(value) else value for value in values]
    if (max_fraction := max(filter(None, fractions), default=0)) > 2:
        raise ValueError(f"visib_fract is {max_fraction:g}, expected a fraction in [0, 1]")
    return fractions


def find_color_directory(scene: Scene) -> Path:
    """Return the directory of the color images of `scene` or, for a monochrome sensor, of the gray images."""
    return next(filter(images.list_files, map(scene.get_path, ("rgb", "gray"))), scene.get_path("rgb"))


def read_scene(scene: Scene) -> Iterator[Frame]:
    """Yield the labeled frames of `scene` or, if it has no labels, a frame for each of its cameras."""
    label_path, camera_path, info_path = (
        scene.get_path(stem, ".json") for stem in ("scene_gt", "scene_camera", "scene_gt_info")
    )
    cameras = _read_image_table(camera_path)
    annotations = _read_image_table(label_path) if scene.has_labels else {image_id: [] for image_id in cameras}
    annotation_infos = _read_image_table(info_path) if scene.has_labels and info_path.exists() else {}
    rgb_directory, depth_directory = find_color_directory(scene), scene.get_path("depth")
    rgb_paths, depth_paths, mask_paths = map(
        _index_images_by_number, (rgb_directory, depth_directory, scene.get_path("mask_visib"))
    )
    for image_id in sorted(annotations):
        with translate_read_errors(f"{camera_path}, image {image_id},", "cam_K and depth_scale for every image"):
            camera = cameras[image_id]
            intrinsics = parse_matrix(camera["cam_K"], "cam_K", 3, 3)
            depth_scale = parse_positive_number(camera["depth_scale"], "depth_scale") if depth_paths else 0.0
        with translate_read_errors(f"{label_path}, image {image_id},", "obj_id, cam_R_m2c and cam_t_m2c"):
            labels = [
                (parse_integer(annotation["obj_id"], "obj_id"), parse_annotated_pose(annotation))
                for annotation in annotations[image_id]
            ]
        with translate_read_errors(f"{info_path}, image {image_id},", "one entry per annotation"):
            infos = annotation_infos[image_id] if annotation_infos and labels else [{}] * len(labels)
            visible_fractions = _parse_visible_fractions(infos, len(labels))
        instances = tuple(
            Instance(
                *label,
                visible_fraction=visible_fractions[index],
                read_mask=partial(images.read_mask, path) if (path := mask_paths.get((image_id, index))) else None,
            )
            for index, label in enumerate(labels)
        )
        # A missing image gets its expected path, so that the read error names the file.
        rgb_path = rgb_paths.get((image_id,)) or rgb_directory / f"{image_id:06d}.png"
        depth_path = depth_paths.get((image_id,)) or depth_directory / f"{image_id:06d}.png"
        meters_per_count = depth_scale * METERS_PER_MILLIMETER
        yield Frame(
            scene_id=int(scene.directory.name),
            image_id=image_id,
            intrinsics=intrinsics,
            instances=instances,
            read_rgb=partial(images.read_rgb, rgb_path) if rgb_paths else None,
            read_depth=partial(images.read_depth, depth_path, meters_per_count) if depth_paths else None,
            label_file=label_path,
            camera_file=camera_path,
        )
