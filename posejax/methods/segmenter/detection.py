"""Detection of regions in a full image: run the segmenter on an image pyramid, and group its votes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from posejax.caching import jit_cached
from posejax.geometry.cameras import compute_window_intrinsics
from posejax.inputs.frames import resize_image
from posejax.layers.basic import Mode
from posejax.layers.segmenter import BOX_SIZE_RANGE, STRIDE, SegmenterNet
from posejax.types import Region

MAX_INSTANCE_COUNT = 64  # per object and pyramid level
_MIN_SCORE = 0.25
_FULL_SCORE_COVERAGE = 0.2  # The score of a group is reduced if it covers a smaller fraction of its box.


class _PyramidLevel(NamedTuple):
    """The rectangle of one pyramid level on the canvas."""

    left: int
    top: int
    width: int
    height: int


def _build_pyramid(rgb: np.ndarray, max_size: int) -> tuple[np.ndarray, list[_PyramidLevel]]:
    """Return a canvas with `rgb` resized to `max_size` and its successive halvings, and the level rectangles.

    The canvas shape depends only on `max_size`, which avoids recompilation.
    """
    canvas, image, levels = Image.new("RGB", (max_size * 3 // 2, max_size)), resize_image(rgb, max_size), []
    for level_index in range(math.ceil(math.log2(max_size / BOX_SIZE_RANGE[1])) + 1):
        left = max_size if level_index else 0
        top = (max_size - (2 * max_size >> level_index)) // STRIDE * STRIDE if level_index else 0
        levels.append(_PyramidLevel(left, top, *image.size))
        canvas.paste(image, levels[-1][:2])
        image = image.reduce(2)
    return np.asarray(canvas), levels


@jit_cached(static=["network"])
def compute_votes(network: SegmenterNet, variables: Any, canvas: Any) -> tuple[jax.Array, jax.Array]:
    """Return the object probabilities and the box of each cell, for a uint8 `canvas` [H, W, 3]."""
    votes: Any = network.apply(variables, canvas[None] / 255, Mode())
    return jax.nn.sigmoid(votes.logits[0]), votes.boxes[0]


def _compute_intersection_areas(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    max_corners = np.minimum(box[:2] + box[2:], boxes[..., :2] + boxes[..., 2:])
    return np.maximum(max_corners - np.maximum(box[:2], boxes[..., :2]), 0).prod(axis=-1)


def _compute_ious(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    intersection_areas = _compute_intersection_areas(box, boxes)
    return intersection_areas / (box[2:].prod() + boxes[..., 2:].prod(axis=-1) - intersection_areas)


def group_votes(probabilities: np.ndarray, boxes: np.ndarray) -> list[tuple[np.ndarray, float, np.ndarray]]:
    """Return the box, score and flat cell indices of each instance of one object.

    `probabilities` [H, W] and `boxes` [H, W, 4] are the per-cell votes.
    """
    cell_indices = np.flatnonzero(probabilities > 0.5)
    groups: list[tuple[np.ndarray, float, np.ndarray]] = []
    while len(cell_indices) and len(groups) < MAX_INSTANCE_COUNT:
        cell_boxes, weights = boxes.reshape(-1, 4)[cell_indices], probabilities.ravel()[cell_indices]
        box, is_seed = cell_boxes[np.argmax(weights)], np.arange(len(cell_indices)) == np.argmax(weights)
        for _ in range(3):
            is_member = is_seed | (_compute_ious(box, cell_boxes) > 0.55)
            box = np.average(cell_boxes[is_member], axis=0, weights=weights[is_member])
        coverage_factor = min(is_member.sum() * STRIDE**2 / box[2:].prod() / _FULL_SCORE_COVERAGE, 1)
        groups.append((box, float(weights[is_member].mean() * coverage_factor), cell_indices[is_member]))
        cell_indices = cell_indices[~is_member]
    return groups


def _compute_instance_mask(
    probabilities: np.ndarray, cell_indices: np.ndarray, scales: np.ndarray, image_shape: tuple[int, ...]
) -> np.ndarray:
    """Upsample the `probabilities` of the group at `cell_indices` to `image_shape`, and threshold them at 0.5."""
    group_probabilities = np.where(probabilities > 0.5, 0, probabilities)
    group_probabilities.flat[cell_indices] = probabilities.flat[cell_indices]
    # Pillow's coordinate origin is the corner of a pixel or cell, not its center.
    image_to_cells = compute_window_intrinsics(np.eye(3), scales / 2 * (1 - STRIDE), scales * STRIDE)
    coefficients = image_to_cells[:2].ravel().tolist()
    upsampled = Image.fromarray(group_probabilities).transform(
        (image_shape[1], image_shape[0]), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
    )
    return np.asarray(upsampled) > 0.5


def find_regions(
    network: SegmenterNet, variables: Any, object_ids: Sequence[int], rgb: np.ndarray, max_size: int
) -> list[Region]:
    """Detect the instances of all `object_ids` in `rgb`, sorted by descending score."""
    canvas, levels = _build_pyramid(rgb, max_size)
    probabilities, boxes = jax.device_get(compute_votes(network, variables, canvas))
    candidates = []
    for level_index, (left, top, width, height) in enumerate(levels):
        level_slice = np.s_[top // STRIDE : -(-(top + height) // STRIDE), left // STRIDE : -(-(left + width) // STRIDE)]
        scales = np.divide(rgb.shape[1::-1], (width, height))
        for object_index, object_id in enumerate(object_ids):
            object_probabilities = probabilities[level_slice][..., object_index]
            for box, score, cell_indices in group_votes(object_probabilities, boxes[level_slice] - [left, top, 0, 0]):
                # Near the limits of BOX_SIZE_RANGE, the adjacent level predicts the box size more accurately.
                log_size_ratio = abs(math.log2(box[2:].max() / math.sqrt(BOX_SIZE_RANGE[0] * BOX_SIZE_RANGE[1])))
                box = np.tile(scales, 2) * (box + np.array([0.5, 0.5, 0, 0])) - [0.5, 0.5, 0, 0]
                read_mask = partial(_compute_instance_mask, object_probabilities, cell_indices, scales, rgb.shape)
                region = Region(object_id, box, score, read_mask, is_mask_coarse=True)
                candidates += [(score * (1 - 0.2 * log_size_ratio**2), level_index, region)] * (score >= _MIN_SCORE)
    selected: list[tuple[int, Region]] = []
    for _, level_index, region in sorted(candidates, key=lambda candidate: -candidate[0]):
        if not any(
            _is_duplicate(region, other_region, level_index == other_level_index)
            for other_level_index, other_region in selected
        ):
            selected.append((level_index, region))
    return sorted((region for _, region in selected), key=lambda region: -region.score)


def _is_duplicate(region: Region, other_region: Region, is_same_level: bool) -> bool:
    """Return whether `region` duplicates `other_region`, or one is a part of the other detected as a full object."""
    min_area = min(region.box[2:].prod(), other_region.box[2:].prod())
    containment = _compute_intersection_areas(region.box, other_region.box) / min_area
    return region.object_id == other_region.object_id and bool(
        _compute_ious(region.box, other_region.box) > 0.5 or containment > (0.85 if is_same_level else 0.7)
    )
