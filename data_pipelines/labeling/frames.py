"""The decision whether a frame's predictions become labels, and the rendering of their masks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_pipelines.silhouettes import compute_amodal_box, render_visible_mask
from posejax.geometry.cameras import compute_window_intrinsics
from posejax.geometry.depth_rendering import render_depth
from posejax.inputs.calibrated_frames import CalibratedFrame
from posejax.types import Frame, Instance, Objects, Prediction

MIN_CANDIDATE_CONFIDENCE = 0.05  # A pose below it is no evidence of an instance.


def find_rejection_reason(
    predictions: Sequence[Prediction], objects: Objects, required_ids: Sequence[int], min_confidence: float
) -> str | None:
    """Return why the labels of a frame would be incomplete, or None. `required_ids` has an id per known instance."""
    for prediction in predictions:
        if MIN_CANDIDATE_CONFIDENCE <= prediction.score < min_confidence:
            name = objects[prediction.object_id].name
            return f"A pose of {name} has a confidence of {prediction.score:.2f}, below {min_confidence:g}."
    counts = Counter(prediction.object_id for prediction in predictions if prediction.score >= min_confidence)
    for object_id, required_count in Counter(required_ids).items():
        if counts[object_id] < required_count:
            return f"Confident poses of {objects[object_id].name}: {counts[object_id]}, expected {required_count}."
    return None if counts else "There is no confident pose."


def create_labeled_frame(images: CalibratedFrame, objects: Objects, predictions: Sequence[Prediction]) -> Frame:
    """Return `images` with the poses of `predictions` and their visible masks. The scene and image ids are 0."""
    assert images.depth is not None
    frame, shape = Frame(0, 0, images.intrinsics, (), images.rgb.view, images.depth.view), images.depth.shape
    labels = [(objects[prediction.object_id], prediction.pose) for prediction in predictions if prediction.pose]
    depths = (render_depth(model.mesh, pose, frame.intrinsics, shape) for model, pose in labels)
    nearest_indices = np.argmin([np.where(depth > 0, depth, np.inf) for depth in depths], axis=0)
    instances = []
    for index, (model, pose) in enumerate(labels):
        mask = render_visible_mask(frame, pose, model.mesh) & (nearest_indices == index)
        # A centered window includes the part of the silhouette that is outside the image.
        box = compute_amodal_box(frame, pose, model.mesh)
        intrinsics = compute_window_intrinsics(frame.intrinsics, np.rint(box[:2] + (box[2:] - shape[::-1]) / 2))
        pixel_count = np.count_nonzero(render_depth(model.mesh, pose, intrinsics, shape))
        instances.append(Instance(model.id, pose, min(mask.sum() / max(pixel_count, 1), 1.0), read_mask=mask.view))
    return replace(frame, instances=tuple(instances))
