"""Running an estimator over a dataset. The estimator receives images and regions, and no labels."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from posejax import distributed
from posejax.inputs.frames import read_images, read_in_parallel
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.protocols import Detector, Observation
from posejax.runs.object_matching import compare_models
from posejax.types import Dataset, Frame, Objects, Patch, Pose, Result, UserError

ScoredPatch = tuple[Patch, float]
"""A patch with the score of its region."""

_BATCHES_PER_CHUNK = 8
_MAX_MESSAGE_COUNT = 10


class Inference(NamedTuple):
    """The outcome of `predict_patches`."""

    results: list[Result]
    failures: list[str]
    pose_seconds: float  # the mean time per patch


def check_model_frames(trained_objects: Objects, dataset: Dataset) -> None:
    """Raise `UserError` if a mesh of `dataset` is not in the same coordinate frame as that in `trained_objects`."""
    for object_id, model in dataset.objects.items():
        trained = trained_objects[object_id]
        surface_distance, center_distance, is_same = compare_models(trained, model)
        if not is_same:
            raise UserError(
                f"Object {object_id} in {dataset.root} ({model.name}) is not the run's object {object_id} "
                f"({trained.name}), or its model frame differs: the centers are {1000 * center_distance:.1f} mm apart, "
                f"and the surfaces {1000 * surface_distance:.1f} mm. Evaluate on data with the run's meshes."
            )


def extract_detected_patches(
    estimator: Estimator, detector: Detector | None, frames: Sequence[Frame], objects: Objects
) -> Iterator[ScoredPatch]:
    """Yield a patch for each valid region of `objects` that `detector`, by default the estimator's, finds.

    Frames that cannot be read are reported in one `UserError` after all the others.
    """
    failures: list[str] = []

    def extract_frame_patches(frame: Frame) -> list[ScoredPatch]:
        read_frame = partial(read_images, frame, estimator.pipeline.input_spec.needs_depth)
        observation = Observation(read_frame, frame.intrinsics, frame.scene_id, frame.image_id)
        # BOP's localization task gives the ids of an image's targets. In its detection task, these are all ids.
        target_ids = [object_id for object_id in frame.count_targets() if object_id in objects]
        try:
            regions = estimator.detect_regions(observation, detector, target_ids) if target_ids else []
            return [(patch, x.score) for x in regions if (patch := estimator.extract_patch(observation, x))]
        except UserError as error:
            failures.append(str(error))
            return []

    yield from chain.from_iterable(read_in_parallel(extract_frame_patches, frames, "Predicting"))
    if messages := sorted(set(failures)):
        summary = f"{len(failures):,} of {len(frames):,} frames failed:"
        raise UserError("\n".join([summary, *messages[:_MAX_MESSAGE_COUNT]]))


def _stop_at_error(scored_patches: Iterator[ScoredPatch], failures: list[str]) -> Iterator[ScoredPatch]:
    try:
        yield from scored_patches
    except UserError as error:
        failures.append(str(error))


def _chunk_by_image(scored_patches: Iterator[ScoredPatch], min_size: int) -> Iterator[list[ScoredPatch]]:
    """Yield chunks of at least `min_size` patches, except for the last, without dividing an image."""
    chunk: list[ScoredPatch] = []
    for _, group in groupby(scored_patches, lambda item: (item[0].scene_id, item[0].image_id)):
        chunk.extend(group)
        if len(chunk) >= min_size:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def predict_patches(estimator: Estimator, scored_patches: Iterator[ScoredPatch]) -> Inference:
    """Return a result for each patch with a pose, and the messages of `scored_patches`' errors, from all hosts.

    An image's time is the sum over its patches of the mean time per patch, excluding compilation.
    """
    rows, compiled_shapes, failures = [], set[tuple[int, ...]](), list[str]()
    for chunk in _chunk_by_image(_stop_at_error(scored_patches, failures), _BATCHES_PER_CHUNK * estimator.batch_size):
        patches, region_scores = zip(*chunk)
        uncompiled = {patch.rgb.shape: patch for patch in patches if patch.rgb.shape not in compiled_shapes}
        estimator.estimate_poses(list(uncompiled.values()))
        compiled_shapes.update(uncompiled)
        start_time = time.perf_counter()
        predictions = estimator.predict_patches(patches, region_scores)
        patch_seconds = (time.perf_counter() - start_time) / len(chunk)
        for patch, (object_id, pose, score, *_) in zip(patches, predictions):
            pose_lists = pose and [array.tolist() for array in pose]
            rows.append(Result(int(patch.scene_id), int(patch.image_id), object_id, score, pose_lists, patch_seconds))  # type: ignore[arg-type]
    gathered = sorted(
        (Result(*row) for shard in distributed.gather_values(rows) for row in shard), key=lambda row: row[:2]
    )
    image_seconds = {key: sum(row.seconds for row in group) for key, group in groupby(gathered, lambda row: row[:2])}
    results = [
        row._replace(pose=Pose(*map(np.array, row.pose)), seconds=image_seconds[row[:2]])
        for row in gathered
        if row.pose
    ]
    pose_seconds = sum(image_seconds.values()) / max(len(gathered), 1)
    return Inference(results, list(chain(*distributed.gather_values(failures))), pose_seconds)
