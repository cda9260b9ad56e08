"""Selection of a BOP split's frames and targets by BOP's target lists or by GDR-Net's image lists."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from data_pipelines.io.catalog import get_linemod_id
from data_pipelines.layouts.base import read_frame_numbers, read_lines
from data_pipelines.layouts.bop_splits import find_entry
from posejax.evaluation.targets import select_detection_task
from posejax.files import read_json, translate_read_errors
from posejax.parsing import parse_integer
from posejax.types import AbsentTarget, Dataset, Frame, ImageKey, UserError


def _read_target_list(path: Path, *field_names: str) -> list[tuple[int, ...]]:
    """Return the integers `field_names` of each entry in `path`."""
    if not isinstance(entries := read_json(path), list) or not entries:
        raise UserError(f"{path} lists no target. Expected a JSON list of {', '.join(field_names)}.")
    rows = []
    for number, entry in enumerate(entries, 1):
        with translate_read_errors(f"{path}, target {number},", ", ".join(field_names)):
            rows.append(tuple(parse_integer(entry[name], name) for name in field_names))
    return rows


def _mark_targets(frame: Frame, target_counts: Mapping[int, int]) -> Frame:
    """Return `frame` with the `target_counts[object_id]` most visible instances of each object as its targets."""
    instances, instance_counts = list(frame.instances), Counter[int]()
    for index in sorted(range(len(instances)), key=lambda index: -(instances[index].visible_fraction or 0)):
        object_id = instances[index].object_id
        instance_counts[object_id] += 1
        is_target = instance_counts[object_id] <= target_counts.get(object_id, 0)
        instances[index] = replace(instances[index], is_target=is_target)
    return replace(frame, instances=tuple(instances))


def _apply_localization_list(dataset: Dataset, path: Path) -> Dataset:
    listed_counts: dict[ImageKey, dict[int, int]] = defaultdict(dict)
    for scene_id, image_id, object_id, count in _read_target_list(path, "scene_id", "im_id", "obj_id", "inst_count"):
        if object_id in listed_counts[scene_id, image_id]:
            raise UserError(
                f"{path} lists scene {scene_id}, image {image_id}, object {object_id} twice. "
                "Write one entry, with the number of instances as inst_count."
            )
        listed_counts[scene_id, image_id][object_id] = count
    frames = {
        frame.key: _mark_targets(frame, listed_counts.get(frame.key, {}))
        if dataset.has_labels
        else replace(frame, target_counts=listed_counts.get(frame.key, {}))
        for frame in dataset.frames
    }
    absent_targets = []
    for key, counts in listed_counts.items():
        actual_counts = frames[key].count_targets() if key in frames else {}
        for object_id, count in counts.items():
            if key not in frames:
                cause = "the split has no such image"
            elif object_id not in dataset.objects:
                cause = "there is no mesh for this object"
            elif (actual_count := actual_counts.get(object_id, 0)) < count:
                cause = f"inst_count is {count} and the image has {actual_count} labeled"
            else:
                continue
            message = f"{path} lists scene {key[0]}, image {key[1]}, object {object_id}, but {cause}"
            absent_targets.append(AbsentTarget(object_id, message))
    return replace(
        dataset,
        frames=list(frames.values()),
        has_target_list=True,
        absent_targets=tuple(absent_targets),
        detection_images=dataset.detection_images or frozenset(listed_counts),
    )


def apply_target_lists(dataset: Dataset, prefix: str) -> Dataset:
    """Return `dataset` with the targets of `<prefix>_targets_bop19.json`, or else of `<prefix>_targets_bop24.json`."""
    localization_path, detection_path = (
        find_entry(dataset.root, f"{prefix}_targets_{challenge}.json") for challenge in ("bop19", "bop24")
    )
    if detection_path.exists():
        rows = _read_target_list(detection_path, "scene_id", "im_id")
        dataset = replace(dataset, has_target_list=True, detection_images=frozenset((row[0], row[1]) for row in rows))
    if localization_path.exists():
        return _apply_localization_list(dataset, localization_path)
    return select_detection_task(dataset) if detection_path.exists() else dataset


def _read_image_list(path: Path, frames: Sequence[Frame]) -> tuple[list[ImageKey], int | None]:
    """Return the images that `path` lists, and the object that it is named after, if any."""
    if path.name == "keyframe.txt":
        with translate_read_errors(path, "lines such as 0048/000001"):
            rows = (line.replace("\\", "/").split("/")[-2:] for line in read_lines(path))
            return [(int(scene_id), int(image_id)) for scene_id, image_id in rows], None
    # In LineMOD, each object has the scene with its id. Occlusion LineMOD has all objects in one scene.
    is_single_scene = len({frame.scene_id for frame in frames}) == 1
    try:
        scene_id = object_id = get_linemod_id(path)
    except UserError:
        if not is_single_scene:
            raise
        return [(frames[0].scene_id, image_id) for image_id in read_frame_numbers(path)], None
    if is_single_scene and any(object_id in frame.count_targets() for frame in frames):
        scene_id = frames[0].scene_id
    return [(scene_id, image_id) for image_id in read_frame_numbers(path)], object_id


def apply_image_lists(dataset: Dataset, list_paths: Sequence[Path]) -> Dataset:
    """Return `dataset` with only the frames in `list_paths`. A list that is named after an object selects it."""
    frames = {frame.key: frame for frame in dataset.frames}
    scene_ids, absent_targets = {frame.scene_id for frame in dataset.frames}, []
    selected_ids: dict[ImageKey, set[int]] = defaultdict(set)
    for path in list_paths:
        keys, object_id = _read_image_list(path, dataset.frames)
        for key in keys:
            message = f"{path} lists scene {key[0]}, image {key[1]}, which is missing"
            if key in frames:
                selected_ids[key].update(frames[key].count_targets() if object_id in (None, key[0]) else [object_id])  # type: ignore[list-item]
            elif key[0] in scene_ids:
                raise UserError(
                    f"{message}. Extract it from BOP's test_all archive, or give --split test_bop to ignore the list."
                )
            elif dataset.split != "train" and object_id in (None, *dataset.objects):
                absent_targets.append(AbsentTarget(object_id, message))
    selected_frames = [
        _mark_targets(frames[key], dict.fromkeys(object_ids, len(frames[key].instances)))
        for key, object_ids in selected_ids.items()
    ]
    return replace(dataset, frames=selected_frames, absent_targets=tuple(absent_targets))
