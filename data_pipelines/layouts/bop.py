"""Reader for BOP's scenewise layout."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_pipelines.io import images
from data_pipelines.io.objects import METERS_PER_MILLIMETER, list_mesh_files, read_model_infos, read_objects
from data_pipelines.layouts.bop_scenes import find_color_directory, read_scene
from data_pipelines.layouts.bop_splits import Scene, find_entry, find_splits
from data_pipelines.layouts.bop_targets import apply_image_lists, apply_target_lists
from posejax.evaluation.bop_names import find_bop_name, format_submission_name, get_vsd_delta
from posejax.files import read_json, read_text, translate_read_errors
from posejax.parsing import parse_integer
from posejax.paths import resolve_path
from posejax.types import Dataset, Objects, UserError

NAME = "BOP"
_MESH_DIRECTORY_NAMES = ("models", "models_cad", "models_reconst")  # T-LESS has the last two.
_ITODD_OBJECT_IDS = set(range(1, 29))


def splits(root: Path) -> list[str]:
    return list(find_splits(root))


def list_unlabeled_splits(root: Path) -> list[str]:
    """Return the names of the splits in `root` whose labels are private."""
    return [name for name, split in find_splits(root).items() if not split.has_labels]


def _detect_bop_name(root: Path, scene: Scene, objects: Objects) -> str | None:
    """Return BOP's name for the dataset in `root`, from the directory's name or else from its contents."""
    if bop_name := find_bop_name(resolve_path(root).name):
        return bop_name
    if set(objects) == _ITODD_OBJECT_IDS and scene.get_path("gray").is_dir():
        return "itodd"
    if not (info_path := find_entry(root, "dataset_info.md")).exists():
        return None
    # The base archive has a directory with the dataset's name, and the file's first line names it too.
    return find_bop_name(info_path.parent.name) or find_bop_name(read_text(info_path).strip().partition("\n")[0])


def _read_image_width(root: Path, scene: Scene, bop_name: str | None) -> int | None:
    for directory in (find_color_directory(scene), scene.get_path("depth")):
        if width := images.ImageDirectory(directory).read_width():
            return width
    camera_type = scene.sensor or scene.directory.parent.name.partition("_")[2]
    if bop_name == "tless" and camera_type in ("primesense", "kinect"):
        return 720  # Its test images are crops of the sensor's images.
    for name in (f"camera_{camera_type}.json", "camera.json", "camera_uw.json"):
        if (camera_path := find_entry(root, name)).exists():
            with translate_read_errors(camera_path, "a camera with its image width"):
                return parse_integer(read_json(camera_path)["width"], "width") or None
    return None


def _generate_notes(
    model_directories: list[Path],
    objects: Objects,
    scoring_mesh_paths: Mapping[int, Path],
    model_infos: Mapping[int, Any],
) -> Iterator[str]:
    """Yield the `Dataset.notes` for objects without an entry in `model_infos` and for missing scoring meshes."""
    mesh_directory, scoring_mesh_directory = model_directories
    if undescribed_objects := [
        f"{model.name} ({model.diameter / METERS_PER_MILLIMETER:.4g} mm)"
        for object_id, model in objects.items()
        if object_id not in model_infos
    ]:
        yield (
            f"{mesh_directory / 'models_info.json'} does not describe {', '.join(undescribed_objects)}. The diameters "
            "are computed from the meshes, and no symmetry is assumed. Declare any symmetries in that file."
        )
    if not list_mesh_files(mesh_directory):
        yield (
            f"{mesh_directory} has no meshes, so training renders those in {scoring_mesh_directory.name}, which are "
            "decimated and usually have no colors."
        )
    if not scoring_mesh_paths:
        yield (
            f"{scoring_mesh_directory} has no meshes, so errors are averaged over the vertices of the meshes in "
            f"{mesh_directory.name}. To compare with published results, add the benchmark's evaluation meshes."
        )


def read(root: Path, split: str) -> Dataset:
    mesh_directories = (find_entry(root, name) for name in _MESH_DIRECTORY_NAMES)
    mesh_directory = next(filter(list_mesh_files, mesh_directories), find_entry(root, "models"))
    model_directories = [mesh_directory, find_entry(root, "models_eval")]
    mesh_paths, scoring_mesh_paths = map(list_mesh_files, model_directories)
    if not mesh_paths and not scoring_mesh_paths:
        raise UserError(f"{root} has no meshes. Expected files such as models/obj_000001.ply, in millimeters.")
    model_infos, info_path = read_model_infos(model_directories)
    benchmark, objects = read_objects(mesh_paths, scoring_mesh_paths, model_infos, info_path)
    notes = list(_generate_notes(model_directories, objects, scoring_mesh_paths, model_infos))

    split_files = find_splits(root)[split]
    scenes = [scene for scene in split_files.scenes if scene.has_labels == split_files.has_labels]
    notes += [
        f"{scene.get_path('scene_gt', '.json')} does not exist, so the scene is skipped."
        for scene in split_files.scenes
        if scene not in scenes
    ]
    directory_name, bop_name = scenes[0].directory.parent.name, _detect_bop_name(root, scenes[0], objects)
    dataset = Dataset(
        root,
        split,
        benchmark,
        objects,
        [frame for scene in scenes for frame in read_scene(scene)],
        _read_image_width(root, scenes[0], bop_name),
        notes=tuple(notes),
        has_labels=split_files.has_labels,
        vsd_delta=get_vsd_delta(bop_name),
        submission_name=format_submission_name(bop_name or resolve_path(root).name, directory_name, scenes[0].sensor),
    )
    if split_files.list_paths:
        dataset = apply_image_lists(dataset, split_files.list_paths)
    elif prefix := next(filter(directory_name.startswith, ("test", "val")), None):
        dataset = apply_target_lists(dataset, prefix)
    is_occlusion = len(scenes) == 1 and any(len(frame.instances) > 1 for frame in dataset.frames)
    if benchmark == "linemod" and split != "train" and directory_name.startswith("test") and is_occlusion:
        return replace(dataset, benchmark="occlusion")
    return dataset
