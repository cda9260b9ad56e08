"""The search for an object near its last pose, with the run's whole pipeline."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from posejax.inputs.calibrated_frames import CalibratedFrame
from posejax.pipeline.protocols import Observation
from posejax.tracking.alignment import PoseAligner
from posejax.tracking.tracks import Track
from posejax.types import CONFIDENCE_THRESHOLD, Prediction, Region

if TYPE_CHECKING:
    from posejax.pipeline.estimator import Estimator

_RING_RADII, _RING_BOX_COUNT = (0.6, 1.2, 1.8), 6  # The radii are in diameters.
_BOX_SIZE, _MAX_DEPTH_OFFSET = 0.9, 1.5  # in diameters
_MIN_POINT_FRACTION = 0.05  # of a box's pixels that must be unclaimed, and within _MAX_DEPTH_OFFSET of the last pose
_COMPONENT_SIZE_RANGE = (0.2, 1.4)  # in diameters
_MAX_BOX_COUNT = 3  # per search


def _slice_box(box: np.ndarray) -> tuple[slice, slice]:
    (left, top), (right, bottom) = np.maximum([box[:2], box[:2] + box[2:] + 1], 0).astype(int)
    return np.s_[top:bottom, left:right]


def _is_near(depth: np.ndarray, track: Track) -> np.ndarray:
    return (depth > 0) & (np.abs(depth - track.position[2]) < _MAX_DEPTH_OFFSET * track.diameter)


def _propose_component_boxes(frame: CalibratedFrame, track: Track) -> list[np.ndarray]:
    """Return the boxes of the nearest connected regions at about the last depth of `track` that have its size."""
    from scipy import ndimage

    assert frame.depth is not None
    (x, y, z), boxes = frame.intrinsics @ track.position, []
    labels, _ = ndimage.label(_is_near(frame.depth, track), np.ones((3, 3)))
    pixels_per_meter = frame.intrinsics[0, 0] / z
    for rows, columns in ndimage.find_objects(labels):
        box = np.array([columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start], float)
        distance = np.linalg.norm(box[:2] + box[2:] / 2 - [x / z, y / z]) / pixels_per_meter
        size = box[2:].max() / pixels_per_meter / track.diameter
        if distance < track.search_radius and _COMPONENT_SIZE_RANGE[0] < size < _COMPONENT_SIZE_RANGE[1]:
            boxes.append((distance, box))
    return [box for _, box in sorted(boxes, key=lambda pair: pair[0])[:_RING_BOX_COUNT]]


def _propose_neighbor_boxes(frame: CalibratedFrame, track: Track) -> list[np.ndarray]:
    """Return boxes on a ring around the last position of `track`. Consecutive searches use different rings."""
    (x, y, z), attempt = frame.intrinsics @ track.position, track.failed_search_count - 1
    angles = 2 * np.pi * (np.arange(_RING_BOX_COUNT) + attempt / 2) / _RING_BOX_COUNT
    offsets = _RING_RADII[attempt % len(_RING_RADII)] * np.column_stack([np.cos(angles), np.sin(angles)])
    diameter_pixels = track.diameter * frame.intrinsics[0, 0] / z
    corners = np.array([x, y]) / z + diameter_pixels * (offsets - _BOX_SIZE / 2)
    return [np.append(corner, [_BOX_SIZE * diameter_pixels] * 2) for corner in corners]


def search_near_track(
    estimator: "Estimator", aligner: PoseAligner, frame: CalibratedFrame, track: Track, rivals: Sequence[Prediction]
) -> list[Prediction]:
    """Return a confident pose in the last box of `track` or, if it is lost, near it. `rivals` keep their pixels."""
    observation, patches = Observation(lambda: (frame.rgb, frame.depth), frame.intrinsics), []
    groups = [[aligner.project_box(frame, track.object_id, track.result.pose)]]
    if track.status == "lost":
        groups += [_propose_component_boxes(frame, track), _propose_neighbor_boxes(frame, track)]
        if track.failed_search_count % 2 == 0:  # Either kind alone can fill `_MAX_BOX_COUNT`.
            groups[1:] = groups[:0:-1]
    for group_index, box in ((index, box) for index, boxes in enumerate(groups) for box in boxes):
        (mask := np.zeros(frame.rgb.shape[:2], bool))[_slice_box(box)] = True
        region = Region(track.object_id, box, read_mask=mask.view, is_mask_coarse=True)
        if patch := estimator.extract_patch(observation, region):
            patch = aligner.exclude_pixels(patch, rivals)
            is_near = _is_near(patch.depth * patch.depth_unit, track)
            point_count = np.count_nonzero((is_near & patch.mask)[_slice_box(patch.box)])
            if (fraction := point_count / patch.box[2:].prod()) > _MIN_POINT_FRACTION:
                patches.append((group_index, -fraction, patch))
    for *_, patch in sorted(patches, key=lambda row: row[:2])[:_MAX_BOX_COUNT]:
        (prediction,) = estimator.estimate_poses([patch], use_batches=False)
        # The pipeline rejects a pose whose fitted size is off, as for thin objects. The step's score omits the size.
        if prediction.pose and prediction.score < CONFIDENCE_THRESHOLD:
            candidate = aligner.create_candidate(frame, track.object_id, prediction.pose, prediction.pose)
            prediction = candidate.prediction if candidate else prediction
        if prediction.score >= CONFIDENCE_THRESHOLD:
            return [prediction]
    return []
