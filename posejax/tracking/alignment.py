"""The host side of the compiled step: patch extraction, and the competition between refined poses."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from posejax.geometry.cameras import compute_bounding_box, project_with_depths
from posejax.geometry.depth_rendering import cast_to_float32
from posejax.inputs.calibrated_frames import CalibratedFrame
from posejax.inputs.patches import create_square_window, extract_patch, is_valid_box
from posejax.pipeline.competition import find_explained_pixels, resolve_conflicts
from posejax.pipeline.objects import ObjectArrays
from posejax.tracking.step import PATCH_SPEC, StepResult, track_object
from posejax.types import Patch, Pose, Prediction


class Candidate(NamedTuple):
    """A refined pose of one object, with the patch that it was refined on."""

    object_id: int
    patch: Patch
    result: StepResult

    @property
    def prediction(self) -> Prediction:
        return Prediction(self.object_id, self.result.pose, float(self.result.score))


class PoseAligner:
    """Runs the compiled step and the competition for the objects of a table."""

    def __init__(self, objects: ObjectArrays) -> None:
        self._objects, self._device_objects = objects, jax.device_put(objects)
        self._device_rows: dict[int, ObjectArrays] = {}
        self._indices = {int(object_id): index for index, object_id in enumerate(objects.ids)}

    def project_box(self, frame: CalibratedFrame, object_id: int, pose: Pose) -> np.ndarray:
        """Return the box of the object at `pose` in `frame.rgb`, or zeros if a part of it is behind the camera."""
        pixels, depths = project_with_depths(frame.intrinsics, pose, self._objects.points[self._indices[object_id]])
        return compute_bounding_box(pixels) if depths.min() > 0 else np.zeros(4)

    def create_candidate(
        self, frame: CalibratedFrame, object_id: int, pose: Pose, reference_pose: Pose
    ) -> Candidate | None:
        """Return `pose` refined on `frame`, or None if it is outside the image."""
        if not is_valid_box(box := self.project_box(frame, object_id, pose), frame.rgb.shape):
            return None
        window = create_square_window(box, *PATCH_SPEC)
        patch = extract_patch(window, frame.rgb, frame.depth, None, frame.intrinsics, box, object_id)
        return Candidate(object_id, patch, self.run_step(patch, pose, reference_pose))

    def run_step(self, patch: Patch, pose: Pose, reference_pose: Pose) -> StepResult:
        """Run `track_object`, and return its result as float64 host arrays."""
        if (object_id := int(patch.object_id)) not in self._device_rows:
            row = jax.tree.map(lambda column: column[self._indices[object_id]], self._objects)
            self._device_rows[object_id] = jax.device_put(row)
        result = track_object(self._device_rows[object_id], patch, *cast_to_float32((pose, reference_pose.rotation)))
        return jax.tree.map(lambda leaf: np.asarray(leaf, float), result)

    def find_winners(self, candidates: Sequence[Candidate], has_priority: Sequence[bool]) -> list[bool]:
        """Return which `candidates` keep their pixels. Those with priority claim first, and then the best-scored."""
        if len(candidates) < 2:
            return [True] * len(candidates)
        predictions = [
            x.prediction._replace(score=x.result.score + bonus) for x, bonus in zip(candidates, has_priority)
        ]
        # Nothing is estimated again here: the tracker searches for a track that loses its pixels.
        predictions = resolve_conflicts(self._device_objects, [x.patch for x in candidates], predictions, lambda _: [])
        return [prediction.pose is not None for prediction in predictions]

    def exclude_pixels(self, patch: Patch, predictions: Sequence[Prediction]) -> Patch:
        """Return `patch` with the pixels that `predictions` explain outside its mask."""
        mask, depth = patch.mask | ~patch.mask.any(), patch.depth * patch.depth_unit
        for prediction in predictions:
            mask = mask & ~find_explained_pixels(self._device_objects, prediction, depth, patch.intrinsics)
        return patch._replace(mask=mask)
