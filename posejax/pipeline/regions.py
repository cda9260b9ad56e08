"""Validation of the boxes and masks that a caller gives, and their conversion to regions."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np
from numpy.typing import ArrayLike

from posejax.geometry.cameras import compute_mask_box
from posejax.inputs.calibrated_frames import CalibratedFrame
from posejax.inputs.masks import find_instance_labels
from posejax.inputs.patches import is_valid_box
from posejax.types import MAX_INSTANCE_COUNT, Objects, Region, UserError


def _binarize_mask(mask: np.ndarray, image_shape: tuple[int, ...], has_box: bool) -> np.ndarray:
    if mask.shape != image_shape:
        raise UserError(f"A mask has shape {mask.shape}, expected {image_shape} as in the color image.")
    if not has_box and (labels := find_instance_labels(mask)):
        raise UserError(
            f"A mask has the labels {labels}, expected one instance. Pass `[mask == label for label in {labels}]`."
        )
    return mask > 0


def assign_object_ids(objects: Objects, object_ids: list[int] | None, region_count: int) -> list[int]:
    """Return the object id of each of `region_count` regions. `object_ids` may be None if there is one object."""
    object_ids = list(objects) * region_count if object_ids is None else object_ids
    if len(object_ids) != region_count:
        names = ", ".join(f"{model.name} ({model.id})" for model in objects.values())
        raise UserError(f"`objects` must have one id or name for each of {region_count} regions, out of: {names}.")
    return object_ids


def create_regions(
    frame: CalibratedFrame,
    objects: Objects,
    boxes: ArrayLike | None,
    masks: Sequence[ArrayLike | None] | None,
    object_ids: list[int] | None,
) -> tuple[list[Region], np.ndarray]:
    """Return regions in `frame.rgb` for `boxes` and `masks` of the sensor's image, and their boxes in the latter.

    With `boxes`, a region's mask may be None.
    """
    binary_masks = {
        index: _binarize_mask(np.asarray(mask), frame.source_shape, boxes is not None)
        for index, mask in enumerate([] if masks is None else masks)
        if mask is not None or boxes is None
    }
    box_array = np.asarray(list(map(compute_mask_box, binary_masks.values())) if boxes is None else boxes, float)
    if box_array.shape[-1:] not in ((4,), (0,)) or box_array.size > 4 * MAX_INSTANCE_COUNT:
        raise UserError(f"`boxes` is {box_array.shape}. Expected [N, 4], with N at most {MAX_INSTANCE_COUNT:,}.")
    box_array = box_array.reshape(-1, 4)
    if masks is not None and len(masks) != len(box_array):
        raise UserError(f"There are {len(box_array)} boxes but {len(masks)} masks.")
    object_ids = assign_object_ids(objects, object_ids, len(box_array))
    region_boxes = list(box_array)
    if undistortion := frame.undistortion:
        binary_masks = {index: undistortion.undistort_map(mask) for index, mask in binary_masks.items()}
        if boxes is None:
            region_boxes = list(map(compute_mask_box, binary_masks.values()))
        else:
            region_boxes = [
                undistortion.undistort_box(box) if is_valid_box(box, frame.source_shape) else np.zeros(4)
                for box in box_array
            ]
    mask_readers = (binary_masks[index].view if index in binary_masks else None for index in range(len(box_array)))
    return list(map(Region, object_ids, region_boxes, repeat(1.0), mask_readers)), box_array
