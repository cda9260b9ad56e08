"""`label_images`, the function behind `posejax label`."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from data_pipelines.detection_files import ImageDetections
from data_pipelines.io.sequences import FrameSequence
from data_pipelines.labeling.frames import MIN_CANDIDATE_CONFIDENCE, create_labeled_frame, find_rejection_reason
from data_pipelines.labeling.store import (
    ImageResult,
    LabeledScene,
    compute_image_digest,
    read_scene_records,
    store_objects,
)
from posejax.api.prediction import format_image_error
from posejax.evaluation.contact_sheet import write_contact_sheet
from posejax.evaluation.overlays import draw_frame_overlay
from posejax.inputs.frames import read_in_parallel
from posejax.object_names import ObjectNames, resolve_object_ids
from posejax.outputs import claim_directory
from posejax.paths import parse_path, resolve_path
from posejax.runs.loading import load
from posejax.signals import defer_signals
from posejax.types import CONFIDENCE_THRESHOLD, PathLike, UserError

logger = logging.getLogger(__name__)

_SAVE_INTERVAL_SECONDS = 10


def _store_results(root: Path, scene: LabeledScene, results: Iterable[ImageResult | None]) -> None:
    """Add `results` to `scene`. Its tables are written periodically, and after an error or an interruption."""
    save_time = time.monotonic()
    try:
        for result in filter(None, results):
            with defer_signals():
                scene.add_result(result)
                if time.monotonic() > save_time + _SAVE_INTERVAL_SECONDS:
                    scene.write_tables()
                    save_time = time.monotonic()
    finally:
        with defer_signals():
            scene.write_tables()
            write_contact_sheet(root / "review.html", read_scene_records(root))


def label_images(
    run: PathLike,
    *,
    rgb: PathLike,
    depth: PathLike,
    camera: PathLike,
    output_directory: PathLike,
    depth_scale: float | None = None,
    detections: PathLike | None = None,
    objects: ObjectNames = "",
    min_confidence: float = CONFIDENCE_THRESHOLD,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write confident poses and their masks as a model-labeled BOP scene, and return its `scene_labeling.json`.

    The same `rgb` directory again resumes its scene, and another adds a scene. An image that cannot be processed
    gets the status "failed". See `predict_files` for the other arguments.

    Args:
      run: a run that verifies its poses: `zero_shot`, or any with `model.search`.
      objects: the objects that every image shows, repeated for each instance. An image with fewer is rejected.
        Default: any of the run's.
      min_confidence: the confidence that every pose of an accepted image reaches.
    """
    if not 0 < min_confidence <= 1:
        raise UserError(f"min_confidence must be in (0, 1], got {min_confidence}.")
    sequence = FrameSequence(parse_path(rgb), parse_path(camera), parse_path(depth), depth_scale)
    estimator, root, image_paths = load(run, overrides), parse_path(output_directory), sequence.image_paths
    if estimator.pipeline.verifier is None:
        raise UserError(f"{run} does not verify its poses. Give --set model.search=true, or a zero_shot run.")
    if estimator.pipeline.detector is None and not detections:
        raise UserError(f"{run} has no segmenter. Give --detections, or a zero_shot run.")
    models, object_ids = estimator.objects, resolve_object_ids(estimator.objects, objects)
    detection_file = ImageDetections(parse_path(detections), image_paths, models, object_ids) if detections else None
    min_score = min(MIN_CANDIDATE_CONFIDENCE, min_confidence)

    def label_image(image_path: Path) -> ImageResult | None:
        try:
            if (digest := compute_image_digest(image_path)) in scene.final_digests:
                return None
            frame = sequence.read_frame(image_path)
            if detection_file:
                predictions = [
                    x for x in detection_file.predict_image(estimator, image_path, frame) if x.score >= min_score
                ]
            else:
                predictions = estimator.predict_frame(frame, objects=object_ids or None, min_score=min_score)
            reason = find_rejection_reason(predictions, models, object_ids, min_confidence)
            return ImageResult(
                image_path,
                "rejected" if reason else "accepted",
                reason,
                digest,
                poses=[{"name": models[x.object_id].name, "confidence": x.score} for x in predictions],
                overlay=draw_frame_overlay(frame, models, predictions),
                frame=None if reason else create_labeled_frame(frame, models, predictions),
                shape=frame.source_shape,
            )
        except Exception as error:
            return ImageResult(image_path, "failed", format_image_error(error))

    with claim_directory(root, "label"):
        with defer_signals():
            store_objects(root, models, object_ids or models)
            scene = LabeledScene(root, resolve_path(image_paths[0].parent))
        with closing(read_in_parallel(label_image, image_paths, "Labeling")) as results:
            _store_results(root, scene, results)
    for entry in scene.record["images"]:
        if entry["status"] == "failed":
            logger.warning(f"{entry['image']} failed: {entry['reason']}")
    counts = Counter(entry["status"] for entry in scene.record["images"])
    summary = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))
    logger.info(f"Images: {summary}. Review them in {root / 'review.html'}.")
    return scene.record
