"""Checks that the ids, units and times of a results or detections file are consistent with a dataset."""

import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from posejax.evaluation.matching import Matching
from posejax.types import Dataset, ImageKey, Result, UserError

logger = logging.getLogger(__name__)

_MAX_LISTED_IDS = 12
_MAX_TIME_DIFFERENCE = 0.001  # in seconds, as in the BOP toolkit
_UNIT_RATIOS = {
    1e-3: "meters",
    1 / 25.4: "inches",
    0.1: "centimeters",
    10: "tenths of a millimeter",
    1e3: "micrometers",
}


def _format_ids(ids: Iterable[int]) -> str:
    sorted_ids = sorted(set(ids))
    if len(sorted_ids) > _MAX_LISTED_IDS:
        return f"{len(sorted_ids):,} values from {sorted_ids[0]} to {sorted_ids[-1]}"
    return ", ".join(map(str, sorted_ids))


def _check_image_ids(path: Path, image_keys: set[ImageKey], target_keys: set[ImageKey], location: str) -> None:
    if not (match_count := len(image_keys & target_keys)):
        index = 1 if {key[0] for key in image_keys} & {key[0] for key in target_keys} else 0
        actual, expected = (_format_ids(key[index] for key in keys) for keys in (image_keys, target_keys))
        raise UserError(
            f"{path} names no image with a target in {location}: its {('scene', 'image')[index]} ids are {actual}, "
            f"expected {expected}. Check --data and --split."
        )
    for offset in (-1, 1):
        if (count := sum((scene, image + offset) in target_keys for scene, image in image_keys)) > 2 * match_count + 2:
            raise UserError(
                f"{path} names {match_count:,} images with a target in {location}, and {count:,} if {offset:+d} is "
                "added to its image ids. Write the numbers in the names of the image files."
            )


def check_ids(path: Path, keys: Collection[tuple[int, int, int]], dataset: Dataset, object_field_name: str) -> None:
    """Raise `UserError` with the cause if `keys`, the (scene, image, object) ids in `path`, do not fit `dataset`."""
    target_keys = {
        (*frame.key, object_id)
        for frame in dataset.frames
        for object_id in ({x.object_id for x in frame.instances} if frame.instances else frame.count_targets())
        if frame.count_targets()
    }
    if not keys or not target_keys:
        return
    location, keys = f"{dataset.root}, split {dataset.split}", set(keys)
    _check_image_ids(path, {key[:2] for key in keys}, {key[:2] for key in target_keys}, location)
    object_ids, valid_ids = {key[2] for key in keys}, sorted({*dataset.objects, *dataset.excluded_object_ids})
    match_count, unknown_ids = len(keys & target_keys), object_ids.difference(valid_ids)
    description = (
        f"{path}: the values of {object_field_name} are {_format_ids(object_ids)}, and the targets in {location} "
        f"have {_format_ids(key[2] for key in target_keys)}."
    )
    renumberings = {
        "They appear to be 1 too low": {object_id - 1: object_id for object_id in valid_ids},
        "They appear to be 1 too high": {object_id + 1: object_id for object_id in valid_ids},
        "They appear to be class indices from 0": dict(enumerate(valid_ids)),
        "They appear to be class indices from 1": dict(enumerate(valid_ids, 1)),
    }
    for cause, new_ids in renumberings.items():
        if unknown_ids and object_ids <= new_ids.keys():
            new_keys = {(scene_id, image_id, new_ids[object_id]) for scene_id, image_id, object_id in keys}
            if len(new_keys & target_keys) > match_count:
                raise UserError(f"{description} {cause}. Write the ids of the meshes.")
    if not match_count:
        raise UserError(f"{description} No entry has both the image and the object of a target.")
    if unknown_ids:
        logger.warning(f"{path}: ignoring {object_field_name} {_format_ids(unknown_ids)}, for which there is no mesh.")


def check_translations(matching: Matching) -> None:
    """Raise `UserError` if the estimates in `matching` have another length unit or camera axes than their targets."""
    pairs = [(result.pose.translation, target.instance.pose.translation) for result, target in matching.pairs]
    if not (pairs := [pair for pair in pairs[:: len(pairs) // 1000 + 1] if pair[0].any() and pair[1].any()]):
        return
    estimates, targets = np.swapaxes(pairs, 0, 1)
    ratio = np.median(np.linalg.norm(estimates, axis=1) / np.linalg.norm(targets, axis=1))
    for unit_ratio, unit_name in _UNIT_RATIOS.items():
        if 2 / 3 < ratio / unit_ratio < 3 / 2 or (unit_name == "meters" and ratio < 0.002):
            raise UserError(
                f"The estimated translations are about {ratio:.2g} times the ground truth, as if they were in "
                f"{unit_name}. Write column t of the results file in millimeters."
            )
    if np.all(estimates[:, 2] < 0) and np.all(targets[:, 2] > 0):
        raise UserError(
            "Every estimate is behind the camera, as in OpenGL's axes. Write object-to-camera poses with x right, "
            "y down and z forward."
        )


def compute_mean_image_seconds(results: Sequence[Result]) -> float:
    """Return the mean time per image, or -1 if one is unknown. Raise `UserError` if an image has several times."""
    image_seconds: dict[ImageKey, float] = {}
    for result in results:
        if (
            abs((seconds := image_seconds.setdefault(result[:2], result.seconds)) - result.seconds)
            > _MAX_TIME_DIFFERENCE
        ):
            raise UserError(
                f"The results for scene {result.scene_id}, image {result.image_id} have the times {seconds:g} and "
                f"{result.seconds:g}, which BOP rejects. In column time, write the seconds for the entire image on "
                "each of its rows, or -1."
            )
    values = list(image_seconds.values())
    return float(np.mean(values)) if values and min(values) >= 0 else -1.0
