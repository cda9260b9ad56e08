"""`evaluate_run`, the function behind `posejax eval`."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from data_pipelines.detections import FileDetector, GroundTruthDetector, StoredDetector
from data_pipelines.layouts import TEST_SPLITS, select_objects
from data_pipelines.pose_files import InitialPoseDetector
from data_pipelines.sources import open_data_source
from data_pipelines.sources.protocols import DataSource
from data_pipelines.validation.training_frames import check_training_overlap
from posejax import distributed
from posejax.api.arguments import check_input_is_kept, check_region_arguments, to_tuple
from posejax.config.flattening import flatten_config
from posejax.evaluation.average_precision import select_top_results
from posejax.evaluation.bop_names import override_vsd_delta
from posejax.evaluation.inference import check_model_frames, predict_patches
from posejax.evaluation.protocols import resolve_protocols
from posejax.evaluation.report import EVALUATION_NAMES, write_evaluation
from posejax.evaluation.results import write_results
from posejax.evaluation.run_summary import describe_run
from posejax.evaluation.scoring import check_scoring_options, score, select_task
from posejax.evaluation.target_scores import TARGET_SCORES_NAME
from posejax.evaluation.targets import select_detection_task
from posejax.object_names import ObjectNames
from posejax.outputs import claim_files, delete_outputs
from posejax.paths import parse_path
from posejax.pipeline.composition import InputSpec
from posejax.pipeline.pose_refinement import create_refinement_pipeline
from posejax.pipeline.protocols import Detector
from posejax.runs.directory import Run, open_run
from posejax.runs.loading import restore_estimator
from posejax.types import Dataset, PatchSpec, PathLike, UserError

logger = logging.getLogger(__name__)


def evaluate_run(
    run: PathLike,
    *,
    data: PathLike,
    split: str | None = None,
    detections: PathLike | None = None,
    output_directory: PathLike | None = None,
    regions: str | None = None,
    objects: ObjectNames = "",
    protocols: str | Iterable[str] = (),
    quirks: str | Iterable[str] = (),
    all_instances: bool = False,
    overrides: Mapping[str, Any] | None = None,
    vsd_delta_mm: float | None = None,
    initial_poses: PathLike | None = None,
) -> dict[str, Any]:
    """Predict poses on a split, score them, and return the contents of `metrics.json`.

    Args:
      run: a run directory.
      data: a data directory in any known layout.
      split: default: "test", or "val" if there is none with labels. A split without labels is not scored.
      detections: a BOP detections file with boxes or masks.
      output_directory: where to write the results, the metrics and the report. By default nothing is written.
      regions: instead of `detections`: "truth" (the default), "stored" (the benchmark's) or "segmenter" (the run's,
        and the default for a split without labels).
      objects: the names or ids to evaluate. Default: all that the run was trained on.
      protocols: default: the benchmark's own, "fusionnetv2" and "bop19". With "bop24", the default for data that
        lists only the images of BOP's detection task, the model is not told which objects an image shows.
      quirks: behaviors of the original scoring programs to reproduce.
      all_instances: whether to ignore BOP's list of targets.
      overrides: prediction settings by dotted key, such as {"model.looks": 4}.
      vsd_delta_mm: the occlusion tolerance of VSD. Default: 5 for ITODD, and otherwise 15.
      initial_poses: instead of `detections`: a BOP results file or a `poses.json`, whose poses are refined.
    """
    check_region_arguments(detections, regions, initial_poses)
    check_scoring_options(protocols := to_tuple(protocols), quirks := to_tuple(quirks))
    stored_run, overrides = open_run(parse_path(run)), flatten_config(overrides or {})
    pipeline = stored_run.build_model(overrides).pipeline
    pipeline = create_refinement_pipeline(pipeline) if initial_poses else pipeline
    source = open_data_source(data).image_source
    dataset = source.read_split(split or TEST_SPLITS, objects, all_instances)
    dataset = _select_trained_objects(stored_run, dataset, is_explicit=bool(objects))
    dataset = select_task(override_vsd_delta(dataset, vsd_delta_mm), protocols)
    if not dataset.has_labels and not (detections or initial_poses):
        if regions == "truth" or pipeline.detector is None:
            raise UserError(
                f"{dataset.root}, split {dataset.split}, has no labels to take regions from. "
                "Give --detections, or --regions segmenter for a run that has one."
            )
        regions = regions or "segmenter"
    uses_ground_truth = not (detections or initial_poses) and regions in (None, "truth")
    _check_source(source, stored_run, pipeline.input_spec, uses_ground_truth)
    inference_dataset = _select_inference_targets(dataset, protocols)
    detector, regions_description = _select_detector(inference_dataset, detections, regions, initial_poses)
    training_instance_count = check_training_overlap(stored_run, dataset, is_split_explicit=split is not None)
    directory = parse_path(output_directory) if output_directory and distributed.is_primary_process() else None
    submission_name = f"posejax_{dataset.submission_name}.csv"
    check_input_is_kept(initial_poses, output_directory, "results.csv", "posejax_*.csv")
    with claim_files(directory, [*EVALUATION_NAMES, "results.csv", submission_name]) if directory else nullcontext():
        estimator, step = restore_estimator(stored_run, overrides)
        estimator = estimator.refinement_estimator if initial_poses else estimator
        patches = source.extract_patches(inference_dataset, estimator, detector)
        results, failures, pose_seconds = predict_patches(estimator, patches)
        if dataset.is_detection_task:
            results = sorted(select_top_results(results), key=lambda result: result[:2])
        if directory and (results or not failures):
            delete_outputs(directory, "metrics.json", "report.html", TARGET_SCORES_NAME, "posejax_*.csv")
            write_results(directory / "results.csv", results)
            failures += [f"The other frames' poses are in {directory / 'results.csv'}."] * bool(failures)
        if failures:
            raise UserError("\n".join(failures))
        if directory:
            write_results(directory / submission_name, results)
            logger.info(f"The results file for the BOP toolkit is {directory / submission_name}.")
        name = " ".join([stored_run.config["model"]["name"], *(f"{key}={value}" for key, value in overrides.items())])
        evaluation = score(dataset, results, protocols, quirks, name, regions_description, check_units=False)
        overlap = {"training_instance_count": training_instance_count} if training_instance_count else {}
        run_entries = describe_run(stored_run, overrides, estimator, step, counts_operations=not initial_poses)
        evaluation = replace(
            evaluation, metrics=evaluation.metrics | run_entries | overlap | {"pose_seconds": pose_seconds}
        )
        if directory:
            write_evaluation(evaluation, directory, stored_run.read_history())
    return json.loads(json.dumps(evaluation.metrics))


def _select_trained_objects(run: Run, dataset: Dataset, is_explicit: bool) -> Dataset:
    """Restrict `dataset` to the objects of `run`. Others are an error if the user selected them explicitly."""
    unknown_names = [model.name for object_id, model in dataset.objects.items() if object_id not in run.objects]
    if unknown_names and (is_explicit or len(unknown_names) == len(dataset.objects)):
        raise UserError(f"{run.path} has no object {', '.join(unknown_names)}.")
    if unknown_names:
        logger.warning(f"Omitting the objects that the run does not have: {', '.join(unknown_names)}.")
    dataset = select_objects(dataset, run.objects)
    check_model_frames(run.objects, dataset)
    return dataset


def _select_inference_targets(dataset: Dataset, protocols: Sequence[str]) -> Dataset:
    """Return `dataset`, with every object requested in the images of the detection task if `protocols` has it."""
    if "bop24" not in resolve_protocols(dataset, protocols):
        return dataset
    frame_pairs = zip(dataset.frames, select_detection_task(dataset).frames)
    return replace(
        dataset, frames=[detection if detection.target_counts else frame for frame, detection in frame_pairs]
    )


def _check_source(source: DataSource, run: Run, input_spec: InputSpec, uses_ground_truth: bool) -> None:
    """Raise `UserError` if `source` cannot deliver the patches that the evaluation needs."""
    if not source.has_images and not (uses_ground_truth and input_spec.patch_spec):
        raise UserError(
            f"This evaluation needs full images, and the directory that {source.root} was made from is missing."
        )
    if patch_spec := input_spec.patch_spec:
        size, margin = run.config["data"]["patch_size"], run.config["data"]["patch_margin"]
        source.resolve_patch_spec(PatchSpec(min(patch_spec.size, size), min(patch_spec.margin, margin)))


def _select_detector(
    dataset: Dataset, detections: PathLike | None, regions: str | None, initial_poses: PathLike | None
) -> tuple[Detector | None, str]:
    """Return the detector, or None for the run's own, and its description in `metrics.json`."""
    if initial_poses:
        return InitialPoseDetector(dataset, path := parse_path(initial_poses)), f"initial poses in {path.name}"
    if detections:
        return FileDetector(dataset, parse_path(detections)), f"detections in {parse_path(detections).name}"
    if regions == "stored":
        return StoredDetector(dataset), "detections stored with the data"
    if regions == "segmenter":
        return None, "detections by the run's segmenter"
    return GroundTruthDetector(dataset), "truth"
