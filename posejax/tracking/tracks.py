"""The state of one track: its motion model, its status, and the schedule of searches after a loss."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from posejax.geometry.meshes import compute_bounds
from posejax.tracking.step import StepResult
from posejax.types import CONFIDENCE_THRESHOLD, ObjectModel, Pose

_MIN_SCORE = 0.02  # far below CONFIDENCE_THRESHOLD, because the previous pose is evidence too
_VELOCITY_FACTOR = 0.7  # the fraction of the last motion that is extrapolated
_MAX_SCORE_DROP = 0.8  # A score below this fraction of the previous one starts the wider hypotheses.
_HYPOTHESIS_DISTANCE, _HYPOTHESIS_ANGLE = 0.15, 0.3  # in diameters and radians
_MAX_OCCLUDED_FRACTION = 0.85
_MAX_SPEED = 0.5  # of a lost object, in diameters per frame
_OCCLUDED_SEARCH_INTERVAL, _MAX_SEARCH_INTERVAL = 4, 30  # in frames
_SEARCHES_PER_DETECTION = 3

TrackStatus = Literal["tracked", "uncertain", "lost"]


class TrackedPose(NamedTuple):
    """One track in one frame. A lost track has its last pose and box, a score of 0 and no covariance."""

    track_id: int
    object_id: int
    status: TrackStatus
    pose: Pose
    score: float  # in [0, 1]
    covariance: np.ndarray | None  # [6, 6] as in `Prediction`
    box: np.ndarray  # of the projected object: x, y, width, height in the sensor's image


def is_plausible(result: StepResult) -> bool:
    """Return whether a track may continue with `result`. Occlusion lowers the limit as it lowers the score."""
    return result.score >= _MIN_SCORE * np.clip(2 * (1 - result.occluded_fraction), 0.15, 1) ** 2


@dataclass(eq=False)
class Track:
    """One instance of an object, followed from frame to frame."""

    track_id: int
    object_id: int
    center: np.ndarray  # [3], in the object frame
    diameter: float
    result: StepResult  # the last one that was not lost
    score: float  # in the last frame, or 0 if it was lost
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(6))  # of the center, and a rotation vector
    lost_frame_count: int = 0
    failed_search_count: int = 0
    frames_since_search: int = _MAX_SEARCH_INTERVAL
    is_occluded: bool = False

    @property
    def status(self) -> TrackStatus:
        return "tracked" if self.score >= CONFIDENCE_THRESHOLD else "uncertain" if self.score else "lost"

    @property
    def position(self) -> np.ndarray:
        """The last position of the object's center, in the camera frame."""
        return self.compute_position(self.result.pose)

    @property
    def search_radius(self) -> float:
        """The distance in meters by which the object may have moved since its last pose."""
        return self.diameter * (1 + _MAX_SPEED * self.lost_frame_count)

    @property
    def needs_detection(self) -> bool:
        """Whether the search near the last pose has failed so often that the slower detector should run."""
        return (
            self.status == "lost" and not self.is_occluded and self.failed_search_count % _SEARCHES_PER_DETECTION == 0
        )

    def compute_position(self, pose: Pose) -> np.ndarray:
        """Return the object's center at `pose`, in the camera frame."""
        return pose.rotation @ self.center + pose.translation

    def _move_pose(self, motion: np.ndarray) -> Pose:
        """Return the last pose, translated by `motion[:3]` and rotated about its center by `motion[3:]`."""
        from scipy.spatial.transform import Rotation

        # The conversion also removes the rounding errors that would accumulate over many frames.
        last_rotation = Rotation.from_matrix(self.result.pose.rotation, assume_valid=True)
        rotation = (Rotation.from_rotvec(motion[3:]) * last_rotation).as_matrix()
        return Pose(rotation, self.position + motion[:3] - rotation @ self.center)

    def predict_pose(self) -> Pose:
        """Return the pose that the last motion predicts for the next frame."""
        return self._move_pose(_VELOCITY_FACTOR * self.velocity)

    def generate_hypotheses(self) -> Iterator[Pose]:
        """Yield initial poses around the predicted one: the last pose, translations and rotations."""
        if self.velocity.any():
            yield self._move_pose(np.zeros(6))
        for offset in np.diag([_HYPOTHESIS_DISTANCE * self.diameter] * 3 + [_HYPOTHESIS_ANGLE] * 3):
            yield from (self._move_pose(_VELOCITY_FACTOR * self.velocity + sign * offset) for sign in (1, -1))

    def has_score_dropped(self, result: StepResult) -> bool:
        """Return whether the score of `result` is so far below the previous one that other poses should be tried."""
        return result.score < _MAX_SCORE_DROP * self.score and result.occluded_fraction < _MAX_OCCLUDED_FRACTION

    def record_result(self, result: StepResult | None) -> None:
        """Advance by one frame. `result` is None if the object is outside the image."""
        from scipy.spatial.transform import Rotation

        was_occluded = self.is_occluded
        self.is_occluded = result is None or result.occluded_fraction >= _MAX_OCCLUDED_FRACTION
        self.frames_since_search += 1
        if was_occluded and not self.is_occluded:
            self.failed_search_count = 0
        if result is None or not is_plausible(result):
            self.score, self.velocity, self.lost_frame_count = 0.0, np.zeros(6), self.lost_frame_count + 1
            return
        old_pose, pose, velocity = self.result.pose, result.pose, np.zeros(6)
        if self.score:
            rotation = Rotation.from_matrix(pose.rotation @ old_pose.rotation.T, assume_valid=True)
            velocity = np.append(self.compute_position(pose) - self.position, rotation.as_rotvec())
        self.reset_pose(result)
        self.velocity = velocity

    def reset_pose(self, result: StepResult) -> None:
        """Continue from `result`, at rest."""
        self.result, self.score, self.velocity, self.lost_frame_count = result, float(result.score), np.zeros(6), 0
        if self.status == "tracked":
            self.failed_search_count = 0

    def schedule_search(self) -> bool:
        """Return whether to search for the object in this frame. The interval grows with the failed searches."""
        interval = max(1 + self.failed_search_count // 3, _OCCLUDED_SEARCH_INTERVAL * self.is_occluded)
        if self.status == "tracked" or self.frames_since_search < min(interval, _MAX_SEARCH_INTERVAL):
            return False
        self.failed_search_count, self.frames_since_search = self.failed_search_count + 1, 0
        return True


def create_track(model: ObjectModel, pose: Pose, expected_score: float) -> Track:
    """Return a track at the unrefined `pose`, without an id yet."""
    center = compute_bounds(model.mesh).mean(axis=0)
    return Track(0, model.id, center, model.diameter, StepResult(pose, pose, 0.0, None, 0.0), expected_score)
