"""`track_files`, the function behind `posejax track`."""

import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from data_pipelines.io.frame_streams import FrameStream
from data_pipelines.io.videos import open_video_writer
from data_pipelines.pose_files import read_starting_poses
from posejax.evaluation.results import serialize_prediction
from posejax.inputs.calibrated_frames import CalibratedFrame
from posejax.object_names import ObjectNames, resolve_object_ids
from posejax.outputs import claim_files, delete_outputs
from posejax.paths import parse_path
from posejax.pipeline.estimator import Estimator
from posejax.runs.loading import load
from posejax.signals import defer_signals
from posejax.terminal import show_progress
from posejax.tracking.overlay import draw_tracks
from posejax.tracking.tracks import TrackedPose
from posejax.types import PathLike, Prediction, UserError

logger = logging.getLogger(__name__)

TRACKS_FILE, OVERLAY_FILE = "tracks.jsonl", "overlay.mp4"
_DEFAULT_FRAME_RATE, _FRAME_RATE_RANGE = 30.0, (0.01, 1000)


class _TrackWriter:
    """Appends frames to `tracks.jsonl` and `overlay.mp4`. Earlier outputs are replaced at the first frame."""

    def __init__(self, stack: ExitStack, directory: Path, estimator: Estimator, frame_rate: float | None) -> None:
        self._stack, self._directory, self._estimator, self._frame_rate = stack, directory, estimator, frame_rate
        self._file: Any = None

    def _serialize_track(self, track: TrackedPose) -> dict[str, Any]:
        prediction = Prediction(track.object_id, track.pose, track.score, track.covariance, track.box)
        fields = serialize_prediction(prediction, self._estimator.objects)
        return {"track_id": track.track_id, "status": track.status, **fields}

    def write_frame(self, entry: dict[str, Any], frame: CalibratedFrame | None, tracks: list[TrackedPose]) -> None:
        """Write `entry` with `tracks`. Without a `frame`, which the first needs, the video gets a black image."""
        if self._file is None:
            assert frame is not None
            delete_outputs(self._directory, TRACKS_FILE, OVERLAY_FILE)
            self._file = self._stack.enter_context((self._directory / TRACKS_FILE).open("wb"))
            self._black_image = np.zeros_like(frame.rgb)
            if self._frame_rate:
                writer = open_video_writer(self._directory / OVERLAY_FILE, frame.rgb.shape, self._frame_rate)
                self._write_image = self._stack.enter_context(writer)
        self._file.write(json.dumps({**entry, "poses": list(map(self._serialize_track, tracks))}).encode() + b"\n")
        self._file.flush()
        if self._frame_rate:
            objects, arrays = self._estimator.objects, self._estimator.object_arrays
            self._write_image(draw_tracks(frame, objects, arrays, tracks) if frame else self._black_image)


def track_files(
    run: PathLike,
    *,
    rgb: PathLike,
    depth: PathLike,
    camera: PathLike,
    output_directory: PathLike,
    depth_scale: float | None = None,
    boxes: ArrayLike | None = None,
    initial_poses: PathLike | None = None,
    objects: ObjectNames = "",
    detection_interval: int = 300,
    overlay: bool = True,
    frame_rate: float | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, int]:
    """Track objects through a recording, and return its `frame_count`, `failure_count` and `track_count`.

    Each frame is written when it is finished. One that cannot be read is recorded and skipped, except the first.

    Args:
      run: a run directory.
      rgb: a video, or a directory of images.
      depth: a lossless 16-bit video, or a directory of depth maps.
      camera: the calibration, as JSON, YAML, XML, NumPy or a text matrix.
      output_directory: where to write `tracks.jsonl` and `overlay.mp4`.
      depth_scale: millimeters per depth count. Default: from the camera file and the depth's type.
      boxes: [N, 4] in the first frame: x, y, width and height.
      initial_poses: a BOP results file or a `poses.json`, with the poses in the first frame.
      objects: the object in each box, and those to detect. Default: those of `initial_poses`, or all.
      detection_interval: the number of frames between detections of further instances. 0 disables the detector.
      overlay: whether to write `overlay.mp4`.
      frame_rate: of `overlay.mp4`. Default: that of `rgb`, or 30.
      overrides: prediction settings by dotted key.
    """
    if frame_rate is not None and not _FRAME_RATE_RANGE[0] <= frame_rate <= _FRAME_RATE_RANGE[1]:
        raise UserError("frame_rate must be from {:g} to {:g}, got {}.".format(*_FRAME_RATE_RANGE, frame_rate))
    stream = FrameStream(parse_path(rgb), parse_path(depth), parse_path(camera), depth_scale)
    estimator, output = load(run, overrides), parse_path(output_directory)
    object_ids = resolve_object_ids(estimator.objects, objects) or None
    tracker = estimator.create_tracker(object_ids, detection_interval=detection_interval)
    failure_count = track_count = 0

    def start_tracks(frame: CalibratedFrame, image_path: Path) -> list[TrackedPose]:
        nonlocal tracker
        if initial_poses is None:
            return tracker.update_frame(frame, boxes, None if boxes is None else object_ids)
        assert frame.depth is not None
        pose_ids, poses = read_starting_poses(parse_path(initial_poses), image_path, frame.depth, estimator.objects)
        tracker = estimator.create_tracker(object_ids or pose_ids, detection_interval=detection_interval)
        return tracker.update_frame(frame, boxes, pose_ids, poses)

    with ExitStack() as stack:
        stack.enter_context(claim_files(output, [TRACKS_FILE, OVERLAY_FILE]))
        update_progress = stack.enter_context(show_progress("Tracking", stream.frame_count, transient=True))
        frame_rate = frame_rate or np.clip(stream.frame_rate or _DEFAULT_FRAME_RATE, *_FRAME_RATE_RANGE)
        writer = _TrackWriter(stack, output, estimator, frame_rate if overlay else None)
        for index, (image_path, read_frame) in enumerate(stack.enter_context(closing(stream.iterate_frames()))):
            entry: dict[str, Any] = {"frame": index, "image": image_path.name}
            try:
                frame = read_frame()
                tracks = tracker.update_frame(frame) if index else start_tracks(frame, image_path)
            except UserError as error:
                if not index:
                    raise
                logger.warning(f"Frame {index} failed: {error}")
                entry["error"], frame, tracks, failure_count = str(error), None, [], failure_count + 1
            with defer_signals():
                writer.write_frame(entry, frame, tracks)
            track_count = max([track_count, *(track.track_id for track in tracks)])
            update_progress(index + 1, f"Tracked: {sum(track.status == 'tracked' for track in tracks)}")
    logger.info(f"Frames: {stream.frame_count}. Tracks: {track_count}. See {output / TRACKS_FILE}.")
    if not track_count:
        logger.warning("If the object is present, check the depth's unit, the intrinsics, and the mesh's unit.")
    return {"frame_count": stream.frame_count, "failure_count": failure_count, "track_count": track_count}
