"""`predict_files`, the function behind `posejax predict`."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from data_pipelines.detection_files import ImageDetections
from data_pipelines.io.sequences import FrameSequence
from data_pipelines.pose_files import ImagePoses
from posejax.api.arguments import check_exclusive_options, check_input_is_kept, to_tuple
from posejax.evaluation.overlays import draw_frame_overlay
from posejax.evaluation.prediction_files import POSE_CONVENTIONS, write_overlay, write_poses
from posejax.evaluation.results import serialize_prediction
from posejax.inputs.frames import read_in_parallel
from posejax.object_names import ObjectNames, resolve_object_ids
from posejax.outputs import claim_files
from posejax.paths import parse_path
from posejax.runs.loading import load
from posejax.types import PathLike, UserError

logger = logging.getLogger(__name__)


def format_image_error(error: Exception) -> str:
    """Return the message under which an image is listed as failed."""
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


def _assign_objects(object_ids: list[int] | None, mask_groups: list[list[np.ndarray]]) -> list[int] | None:
    """Return the object of each mask, if `object_ids` has one for each group of instances."""
    if object_ids is None or len(object_ids) != len(mask_groups):
        return object_ids
    return [object_id for object_id, group in zip(object_ids, mask_groups) for _ in group]


def _report_results(
    image_paths: Sequence[Path], poses: Mapping[Path, list[Any]], errors: Mapping[Path, str], output: Path | None
) -> dict[str, Any]:
    """Return the contents of `poses.json`, after writing it to the directory `output` and logging a summary."""
    entries = [{"image": path.name, "poses": poses[path]} for path in image_paths if path in poses]
    failed_paths = [path for path in image_paths if path in errors or path not in poses]
    failures = [
        {"image": path.name, "error": errors.get(path, "Interrupted before this image.")} for path in failed_paths
    ]
    document = {**POSE_CONVENTIONS, "images": entries, "failures": failures}
    if output is not None:
        write_poses(output, document)
    for path in filter(errors.__contains__, failed_paths):
        logger.warning(f"{path.name} failed: {errors[path]}")
    is_confident = [pose["confident"] for group in poses.values() for pose in group if pose["rotation"] is not None]
    logger.info(f"Images: {len(entries)}. Poses: {len(is_confident)}, {sum(is_confident)} confident.")
    if not any(is_confident):
        logger.warning("If the object is present, check the depth's unit, the intrinsics, and the mesh's unit.")
    if output is not None:
        logger.info(f"See {output / 'poses.json'} and overlays/.")
    return document


def predict_files(
    run: PathLike,
    *,
    rgb: PathLike,
    camera: PathLike,
    depth: PathLike | None = None,
    depth_scale: float | None = None,
    boxes: ArrayLike | None = None,
    masks: PathLike | Iterable[PathLike] = (),
    detections: PathLike | None = None,
    initial_poses: PathLike | None = None,
    objects: ObjectNames = "",
    overrides: Mapping[str, Any] | None = None,
    output_directory: PathLike | None = None,
) -> dict[str, Any]:
    """Estimate the poses in image files, and return the contents of `poses.json`.

    An image that fails is listed under "failures". If every image fails, the first one's error is raised.
    After a `KeyboardInterrupt`, the finished images are written.

    Args:
      run: a run directory.
      rgb: an image, or a directory of images.
      camera: the calibration, as JSON, YAML, XML, NumPy or a text matrix.
      depth: a depth map, or a directory of them with the stems of the images.
      depth_scale: millimeters per depth count. Default: from the camera file and the depth's type.
      boxes: [N, 4]: x, y, width and height. Without `boxes` or `masks`, the run's segmenter detects the objects.
      masks: masks or label images, each a file or a directory.
      detections: instead of `boxes` and `masks`: a BOP or COCO detections file.
      initial_poses: instead of those: a BOP results file or a `poses.json`, whose poses are refined.
      objects: the object in each region or each of `masks`, or those to detect or to read from a file.
      overrides: prediction settings by dotted key.
      output_directory: where to write `poses.json` and `overlays/`. By default nothing is written.
    """
    depth_path, mask_paths = parse_path(depth) if depth else None, list(map(parse_path, to_tuple(masks)))
    region_option = {"--mask": mask_paths} if boxes is None else {"--box": True}
    check_exclusive_options({**region_option, "--detections": detections, "--initial-poses": initial_poses})
    check_input_is_kept(initial_poses, output_directory, "poses.json")
    sequence = FrameSequence(parse_path(rgb), parse_path(camera), depth_path, depth_scale, mask_paths)
    estimator = load(run, overrides)
    needs_depth = (estimator.refinement_estimator if initial_poses else estimator).pipeline.input_spec.needs_depth
    if needs_depth and not depth:
        raise UserError(f"{run} reads depth. Give --depth, or train with --model hybrid_rgb.")
    object_ids = resolve_object_ids(estimator.objects, objects) or None
    region_file = None
    if file_name := detections or initial_poses:
        reader_type = ImageDetections if detections else ImagePoses
        region_file = reader_type(parse_path(file_name), sequence.image_paths, estimator.objects, object_ids or ())
    # A mask that is paired with a box is one region, whatever its labels.
    split_labels = boxes is None or np.size(boxes) != 4 * len(mask_paths)
    output = parse_path(output_directory) if output_directory else None
    poses: dict[Path, list[Any]] = {}
    errors: dict[Path, str] = {}
    first_exceptions: list[Exception] = []  # Only the first image's: a traceback keeps its frame's arrays alive.

    def predict_image(image_path: Path) -> None:
        try:
            frame = sequence.read_frame(image_path, needs_depth)
            if region_file:
                predictions = region_file.predict_image(estimator, image_path, frame)
            else:
                mask_groups = sequence.read_masks(image_path, frame.source_shape, split_labels)
                frame_masks = [mask for group in mask_groups for mask in group] or None
                frame_ids = _assign_objects(object_ids, mask_groups)
                predictions = estimator.predict_frame(frame, boxes, frame_masks, frame_ids)
            poses[image_path] = [serialize_prediction(prediction, estimator.objects) for prediction in predictions]
            if output:
                write_overlay(output, image_path.name, draw_frame_overlay(frame, estimator.objects, predictions))
        except Exception as error:
            errors[image_path] = format_image_error(error)
            if image_path == sequence.image_paths[0]:
                first_exceptions.append(error)

    with claim_files(output, ["poses.json", "overlays"]) if output else nullcontext():
        if output:
            (output / "overlays").mkdir(exist_ok=True)
        try:
            with closing(read_in_parallel(predict_image, sequence.image_paths, "Predicting")) as iterator:
                deque(iterator, maxlen=0)
        finally:
            # The copies are consistent even if a second interruption leaves threads running.
            document = _report_results(sequence.image_paths, poses.copy(), errors.copy(), output) if poses else None
    if document is None:
        raise first_exceptions[0]
    return document
