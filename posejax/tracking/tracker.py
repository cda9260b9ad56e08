"""The tracker: it advances each track by one compiled step, and escalates only where the score falls."""

from collections.abc import Container, Iterable, Sequence
from itertools import compress, count
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from posejax.geometry.distortion import create_distortion
from posejax.inputs.calibrated_frames import CalibratedFrame, create_calibrated_frame
from posejax.inputs.calibration import format_resolution_mismatch, infer_resolution_scale
from posejax.inputs.patches import is_valid_box
from posejax.object_names import ObjectNames, resolve_object_ids
from posejax.pipeline.initial_poses import InitialPoses, check_pose_distances, validate_poses
from posejax.pipeline.regions import assign_object_ids
from posejax.tracking.alignment import Candidate, PoseAligner
from posejax.tracking.local_search import search_near_track
from posejax.tracking.tracks import Track, TrackedPose, create_track, is_plausible
from posejax.types import CONFIDENCE_THRESHOLD, Pose, Prediction, UserError

if TYPE_CHECKING:
    from posejax.pipeline.estimator import Estimator

_MISSING_OBJECT_INTERVAL = 30  # frames between detections of named objects that have no track


class Tracker:
    """Follows objects through the frames of one RGB-D camera. It is not thread-safe."""

    def __init__(
        self,
        estimator: "Estimator",
        objects: ObjectNames | None,
        detection_interval: int,
        max_lost_frames: int,
    ) -> None:
        """Create a tracker without tracks.

        Args:
          estimator: of a run with the search.
          objects: the ids or names of the objects to detect. None selects all.
          detection_interval: the number of frames between detections of further instances. 0 disables the detector.
          max_lost_frames: a lost track is deleted after this many frames, if a detection can replace it.
        """
        if not estimator.pipeline.input_spec.needs_surfaces:
            raise UserError("Tracking needs depth and the verifier. Load this run with --set model.search=true.")
        for name, value in (("detection_interval", detection_interval), ("max_lost_frames", max_lost_frames)):
            if not isinstance(value, int | np.integer) or value < 0:
                raise UserError(f"{name} must be a non-negative integer, got {value!r}.")
        self._estimator, self._aligner = estimator, PoseAligner(estimator.object_arrays)
        self._named_ids = set(resolve_object_ids(estimator.objects, "" if objects is None else objects))
        object_ids = self._named_ids or set(estimator.objects)
        self._detected_ids = object_ids if estimator.pipeline.detector and detection_interval else set()
        self._detection_interval, self._max_lost_frames = detection_interval, max_lost_frames
        self._tracks: list[Track] = []
        self._track_ids, self._frame_count = count(1), 0
        self._image_shape: tuple[int, ...] | None = None

    def update(
        self,
        rgb: ArrayLike,
        intrinsics: ArrayLike,
        depth: ArrayLike,
        boxes: ArrayLike | None = None,
        objects: ObjectNames | None = None,
        *,
        initial_poses: InitialPoses | None = None,
        distortion: ArrayLike | None = None,
        distortion_model: str = "opencv",
        is_crop: bool = False,
    ) -> list[TrackedPose]:
        """Process the next frame, and return every track in the order of the track ids.

        `boxes` or `initial_poses` add instances of `objects` in this frame. The other arguments are those of
        `Estimator.predict`. A frame that raises `UserError` leaves the tracks unchanged.
        """
        frame = create_calibrated_frame(rgb, intrinsics, depth, create_distortion(distortion, distortion_model))
        self._check_frame(frame)
        if not is_crop and infer_resolution_scale(matrix := np.asarray(intrinsics, float), frame.source_shape):
            message = format_resolution_mismatch(matrix, frame.source_shape)
            raise UserError(f"{message} If the image is a crop and they are correct, pass is_crop=True.")
        return self.update_frame(frame, boxes, objects, initial_poses)

    def update_frame(
        self,
        frame: CalibratedFrame,
        boxes: ArrayLike | None = None,
        objects: ObjectNames | None = None,
        initial_poses: InitialPoses | None = None,
    ) -> list[TrackedPose]:
        """Run `update` on a calibrated frame."""
        self._check_frame(frame)
        given_predictions = self._estimate_given_instances(frame, boxes, objects, initial_poses)
        candidates = self._advance_tracks(frame)
        self._add_predictions(frame, candidates, given_predictions, "caller")

        searched_tracks = [track for track in self._tracks if track.schedule_search()]
        for track in searched_tracks:
            rivals = [x.prediction for rival, x in candidates.items() if rival.status == "tracked"]
            predictions = search_near_track(self._estimator, self._aligner, frame, track, rivals)
            self._add_predictions(frame, candidates, predictions, "search")
        if object_ids := self._select_objects_to_detect(searched_tracks):
            predictions = self._estimator.predict_frame(frame, objects=object_ids)
            self._add_predictions(frame, candidates, predictions, "detector")

        self._image_shape, self._frame_count = frame.source_shape, self._frame_count + 1
        self._tracks = [
            track
            for track in self._tracks
            if track.lost_frame_count <= self._max_lost_frames or track.object_id not in self._detected_ids
        ]
        return [self._report_track(frame, track) for track in self._tracks]

    def _select_objects_to_detect(self, searched_tracks: Sequence[Track]) -> set[int]:
        """Return the ids that the detector looks for in this frame. It costs as much as hundreds of steps."""
        if not self._detected_ids or self._frame_count % self._detection_interval == 0:
            return self._detected_ids
        object_ids = {track.object_id for track in searched_tracks if track.needs_detection}
        if self._frame_count % _MISSING_OBJECT_INTERVAL == 0:
            expected_ids = self._named_ids if self._tracks else self._detected_ids
            object_ids |= expected_ids - {track.object_id for track in self._tracks}
        return object_ids & self._detected_ids

    def _check_frame(self, frame: CalibratedFrame) -> None:
        if frame.depth is None:
            raise UserError("Tracking needs `depth` in meters, got None.")
        if self._image_shape not in (None, frame.source_shape):
            raise UserError(
                f"The frame has shape {frame.source_shape}, expected {self._image_shape} as in the first frame."
            )

    def _estimate_given_instances(
        self, frame: CalibratedFrame, boxes: ArrayLike | None, objects: ObjectNames | None, poses: InitialPoses | None
    ) -> list[Prediction]:
        if boxes is not None and poses is not None:
            raise UserError("Give boxes or initial poses, not both.")
        if poses is not None:
            assert frame.depth is not None
            check_pose_distances(poses := validate_poses(poses), frame.depth, "initial_poses", "meters")
            table = self._estimator.objects
            object_ids = assign_object_ids(
                table, None if objects is None else resolve_object_ids(table, objects), len(poses)
            )
            return [Prediction(object_id, pose, 1.0) for object_id, pose in zip(object_ids, poses)]
        if boxes is not None:
            predictions = self._estimator.predict_frame(frame, boxes, objects=objects)
            if failed_boxes := [np.asarray(x.box).tolist() for x in predictions if x.pose is None]:
                raise UserError(f"No pose was found in the box {failed_boxes[0]}. It must show the object, with depth.")
            return predictions
        if objects is not None:
            raise UserError("`objects` goes with `boxes` or `initial_poses`. Give those to detect to create_tracker.")
        if not (self._tracks or self._detected_ids):
            raise UserError("This run has no detector, or detection_interval is 0. Give boxes or initial poses.")
        return []

    def _refine_track(self, frame: CalibratedFrame, track: Track) -> Candidate | None:
        """Refine the predicted pose. While the score is far below the previous one, try other initial poses."""
        reference_pose = track.result.continuous_pose
        if candidate := self._aligner.create_candidate(frame, track.object_id, track.predict_pose(), reference_pose):
            for pose in track.generate_hypotheses() if track.has_score_dropped(candidate.result) else ():
                result = self._aligner.run_step(candidate.patch, pose, reference_pose)
                if result.score > candidate.result.score:
                    candidate = candidate._replace(result=result)
                    if not track.has_score_dropped(result):
                        break
        return candidate

    def _advance_tracks(self, frame: CalibratedFrame) -> dict[Track, Candidate]:
        """Update every track from its previous pose, and return the candidates of those that are not lost."""
        all_candidates = {track: x for track in self._tracks if (x := self._refine_track(frame, track))}
        # A lost track has no valid previous pose, so it resumes only with a confident one.
        candidates = {
            track: x
            for track, x in all_candidates.items()
            if (is_plausible(x.result) if track.score else x.result.score >= CONFIDENCE_THRESHOLD)
        }
        has_priority = [min(track.score, x.result.score) >= CONFIDENCE_THRESHOLD for track, x in candidates.items()]
        is_winner = self._aligner.find_winners(list(candidates.values()), has_priority)
        candidates = dict(compress(candidates.items(), is_winner))
        for track in self._tracks:
            result = all_candidates[track].result if track in all_candidates else None
            track.record_result(result._replace(score=0.0) if result and track not in candidates else result)
        return candidates

    def _find_nearest_track(self, new_track: Track, excluded_tracks: Container[Track]) -> tuple[float, Track | None]:
        """Return the distance to the nearest unconfident track that can have moved to `new_track`, and that track."""
        pairs = [
            (distance, track)
            for track in self._tracks
            if track.object_id == new_track.object_id
            and track.status != "tracked"
            and track not in excluded_tracks
            and (distance := float(np.linalg.norm(track.position - new_track.position))) < track.search_radius
        ]
        return min(pairs, key=lambda pair: pair[0], default=(np.inf, None))

    def _add_predictions(
        self,
        frame: CalibratedFrame,
        candidates: dict[Track, Candidate],
        predictions: Iterable[Prediction],
        source: Literal["caller", "search", "detector"],
    ) -> None:
        """Assign the `predictions` that no confident track explains to the nearest other tracks, or to new ones."""
        new_tracks = [
            create_track(self._estimator.objects[x.object_id], x.pose, float(source == "caller"))
            for x in predictions
            if x.pose and (source == "caller" or x.score >= CONFIDENCE_THRESHOLD)
        ]
        assigned_tracks: set[Track] = set()
        for new_track in sorted(new_tracks, key=lambda x: self._find_nearest_track(x, ())[0]):
            candidate = self._refine_track(frame, new_track)
            if candidate and is_plausible(candidate.result):
                rivals = [x for track, x in candidates.items() if track.status == "tracked"]
                if not self._aligner.find_winners([*rivals, candidate], [True] * len(rivals) + [False])[-1]:
                    continue
            elif source == "caller":  # The track starts as lost, so it is searched for.
                candidate, new_track.score = None, 0.0
            else:
                continue
            if (track := self._find_nearest_track(new_track, assigned_tracks)[1]) is None:
                if source == "search":
                    continue
                track, new_track.track_id = new_track, next(self._track_ids)
                self._tracks.append(track)
            assigned_tracks.add(track)
            if candidate:
                # One more step selects the symmetric equivalent that continues this track.
                result = self._aligner.run_step(candidate.patch, candidate.result.pose, track.result.continuous_pose)
                candidates[track] = candidate._replace(result=result)
                track.reset_pose(result)

    def _report_track(self, frame: CalibratedFrame, track: Track) -> TrackedPose:
        pose = Pose(*map(np.copy, track.result.continuous_pose))
        box = self._aligner.project_box(frame, track.object_id, pose)
        if frame.undistortion and is_valid_box(box, frame.rgb.shape):
            box = frame.undistortion.distort_box(box)
        covariance = track.result.covariance if track.score else None
        return TrackedPose(track.track_id, track.object_id, track.status, pose, track.score, covariance, box)
