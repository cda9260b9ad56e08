"""Reading of initial poses from a BOP results file or a `poses.json`."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from data_pipelines.detections import DatasetDetector, select_top_regions
from data_pipelines.image_entries import ImageEntry, group_by_image, parse_image_id, resolve_categories
from posejax.evaluation.consistency import check_ids
from posejax.evaluation.results import read_results
from posejax.files import read_json, translate_read_errors
from posejax.inputs.calibrated_frames import CalibratedFrame
from posejax.parsing import parse_integer, parse_number
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.initial_poses import check_pose_distances, create_posed_region, validate_pose
from posejax.types import Dataset, Frame, ImageKey, Objects, Pose, Prediction, Region, UserError

_SAMPLED_FRAME_COUNT = 4  # whose depth is compared with a file's translations


def _is_json(path: Path) -> bool:
    return ".json" in map(str.lower, path.suffixes[-2:])


def _read_json_entries(path: Path, objects: Objects) -> list[ImageEntry]:
    with translate_read_errors(path, "a poses.json, with object_id, rotation and translation in the poses of images"):
        rows = [(str(image["image"]), row) for image in read_json(path)["images"] for row in image["poses"]]
        ids = [parse_integer(row["object_id"], "object_id") for _, row in rows]
        renamed_ids = resolve_categories({i: row["name"] for i, (_, row) in zip(ids, rows) if "name" in row}, objects)
        return [
            ImageEntry(
                None,
                image_name,
                renamed_ids.get(object_id, object_id),
                (Pose(row["rotation"], row["translation"]), parse_number(row.get("confidence", 1), "confidence")),
            )
            for object_id, (image_name, row) in zip(ids, rows)
            if row["rotation"] is not None
        ]


def _read_entries(path: Path, objects: Objects) -> list[ImageEntry]:
    """Return the entries of `path`, whose values are a rigid pose in meters and a score."""
    if _is_json(path):
        entries = _read_json_entries(path, objects)
    else:
        entries = [ImageEntry(*result[:3], (result.pose, result.score)) for result in read_results(path)]
    return [
        x._replace(value=(validate_pose(x.value[0], f"{path}, image {x.image}, object {x.object_id}"), x.value[1]))
        for x in entries
    ]


def _check_unit(path: Path, entries: Sequence[ImageEntry], depth: np.ndarray) -> None:
    unit_name = "meters" if _is_json(path) else "millimeters"
    check_pose_distances([entry.value[0] for entry in entries], depth, str(path), unit_name)


class ImagePoses:
    """The initial poses in the file `path` for `image_paths`. See `group_by_image` for `selection`."""

    def __init__(self, path: Path, image_paths: Sequence[Path], objects: Objects, selection: Collection[int]) -> None:
        self._path = path
        self._entries = group_by_image(path, _read_entries(path, objects), image_paths, objects, selection)

    def predict_image(self, estimator: Estimator, image_path: Path, frame: CalibratedFrame) -> list[Prediction]:
        """Return the refinement of each pose of `image_path`, in file order."""
        assert frame.depth is not None
        _check_unit(self._path, entries := self._entries[image_path], frame.depth)
        object_ids, poses = [entry.object_id for entry in entries], [entry.value[0] for entry in entries]
        return estimator.predict_frame(frame, objects=object_ids, initial_poses=poses)


def read_starting_poses(
    path: Path, image_path: Path, depth: np.ndarray, objects: Objects
) -> tuple[list[int | str], list[Pose]]:
    """Return the object ids and poses in the file `path`: those of its only image, or else those of `image_path`."""
    entries = _read_entries(path, objects)
    if len({(entry.scene_id, entry.image) for entry in entries}) == 1:
        entries = [entry._replace(scene_id=None, image=image_path.name) for entry in entries]
    if not (entries := group_by_image(path, entries, [image_path], objects, ())[image_path]):
        raise UserError(f"{path} has no pose.")
    _check_unit(path, entries, depth)
    return [entry.object_id for entry in entries], [entry.value[0] for entry in entries]


class InitialPoseDetector(DatasetDetector):
    """The `PosedRegion`s of the poses in the file `path`."""

    def __init__(self, dataset: Dataset, path: Path) -> None:
        super().__init__(dataset)
        entries, scene_ids = _read_entries(path, dataset.objects), {frame.scene_id for frame in dataset.frames}
        if _is_json(path) and len(scene_ids) > 1:
            raise UserError(
                f"{path} has no scene ids, and split {dataset.split} has {len(scene_ids)} scenes. Give a BOP CSV file."
            )
        self._entries, keys = defaultdict[ImageKey, list[ImageEntry]](list), []
        for entry in entries:
            image_id = parse_image_id(entry.image) if isinstance(entry.image, str) else entry.image
            if image_id is None:
                raise UserError(f"{path}: the image name {entry.image} has no number. Expected the image id in it.")
            key = min(scene_ids, default=0) if entry.scene_id is None else entry.scene_id, image_id
            if isinstance(entry.object_id, int):
                keys.append((*key, entry.object_id))
                self._entries[key] += [entry] * (entry.object_id in dataset.objects)
        check_ids(path, keys, dataset, "object_id" if _is_json(path) else "obj_id")
        frames = [frame for frame in dataset.frames if self._entries.get(frame.key)]
        depths = [x.read_depth().ravel() for x in frames[:: len(frames) // _SAMPLED_FRAME_COUNT + 1] if x.read_depth]
        _check_unit(path, [entry for x in frames for entry in self._entries[x.key]], np.concatenate([[], *depths]))

    def get_regions(self, frame: Frame) -> list[Region]:
        regions = [
            create_posed_region(self._dataset.objects[int(object_id)], pose, frame.intrinsics, score)
            for _, _, object_id, (pose, score) in self._entries.get(frame.key, [])
        ]
        return select_top_regions(frame, regions)
