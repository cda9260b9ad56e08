"""Identification of the label error, if any, that explains a disagreement between labels and images."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from data_pipelines.validation.agreement import LabeledSample, compute_agreement, load_sample
from data_pipelines.validation.label_errors import LabelError, list_candidate_errors
from posejax.inputs.frames import read_in_parallel
from posejax.types import Dataset, Frame, Instance, UserError

logger = logging.getLogger(f"posejax.{__name__}")

_SAMPLES_PER_GROUP = 8  # A group is the instances of one scene or of one object.
_MAX_GROUP_COUNT_BEFORE_TRAINING = 32  # The limit applies to scenes and to objects separately.
_ACCEPT_AGREEMENT = 0.85  # Labels with at least this median agreement are accepted without testing corrections.
_MIN_CORRECTED_AGREEMENT = 0.5  # A correction must raise the median agreement above this value.
_REJECT_AGREEMENT = 0.2  # Labels below this median agreement are rejected even if no correction matches.
_MIN_AGREEMENT_GAIN = 1.15  # A correction must raise the agreement by this factor in 75% of the samples.

type _InstanceGroup = tuple[tuple[Frame, Instance], ...]


class Diagnostic(NamedTuple):
    """The validation result for the instances sampled from one scene or from one object."""

    group_name: str
    example: LabeledSample
    message: str  # the error message, or "" if the labels pass validation
    label_error: LabelError | None
    agreement: float


def _subsample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    return [items[i] for i in np.linspace(0, len(items) - 1, min(max_count, len(items))).astype(int)]


def _select_groups(dataset: Dataset, max_group_count: int) -> dict[_InstanceGroup, str]:
    """Map sampled instances to their group name, for up to `max_group_count` objects and `max_group_count` scenes.

    Instances with a `visible_fraction` above 0.7 are preferred.
    """
    scene_groups, object_groups = defaultdict(list), defaultdict(list)
    for frame in (frame for frame in dataset.frames if frame.read_rgb):
        for instance in frame.instances:
            scene_groups[f"scene {frame.scene_id}"].append((frame, instance))
            object_groups[f"object {instance.object_id}"].append((frame, instance))
    group_names = {}
    for group_name, group in (
        *_subsample_evenly(list(object_groups.items()), max_group_count),
        *_subsample_evenly(list(scene_groups.items()), max_group_count),
    ):
        visible_instances = [
            (frame, instance)
            for frame, instance in group
            if instance.visible_fraction is None or instance.visible_fraction > 0.7
        ]
        group_names[tuple(_subsample_evenly(visible_instances or group, _SAMPLES_PER_GROUP))] = group_name
    return group_names


def _find_label_error(samples: Sequence[LabeledSample], baseline_agreements: np.ndarray) -> LabelError | None:
    """Return the label error whose correction gives `samples` the largest gain over `baseline_agreements`.

    If no correction qualifies, return the first candidate that the images cannot refute, or None.
    """
    best_error, best_agreement, unrefuted_error = None, _MIN_CORRECTED_AGREEMENT, None
    for candidate in list_candidate_errors(samples):
        agreements = np.array(
            [compute_agreement(sample, candidate.correct_labels(sample.labels)) for sample in samples]
        )
        if np.mean(np.isnan(agreements) & (baseline_agreements == 0)) >= 0.75:
            # The correction moves the object into the image, but there is no mask or depth to compare it with.
            unrefuted_error = unrefuted_error or candidate
        elif (
            np.mean(agreements > _MIN_AGREEMENT_GAIN * baseline_agreements) >= 0.75
            and np.nanmedian(agreements) > best_agreement + 0.01
        ):
            best_error, best_agreement = candidate, float(np.nanmedian(agreements))
    return best_error or unrefuted_error


def _diagnose_samples(group_name: str, samples: Sequence[LabeledSample]) -> Diagnostic:
    agreements = np.array([compute_agreement(sample, sample.labels) for sample in samples])
    valid = np.isfinite(agreements)
    if valid.sum() < len(samples) / 2:
        return Diagnostic(group_name, samples[0], "", None, np.nan)
    samples, agreements = [sample for sample, is_valid in zip(samples, valid) if is_valid], agreements[valid]
    median_agreement = float(np.median(agreements))
    example = samples[np.argsort(agreements)[(len(agreements) - 1) // 2]]
    label_error = _find_label_error(samples, agreements) if median_agreement < _ACCEPT_AGREEMENT else None
    if label_error:
        path = label_error.path or example.frame.label_file
        message = f"{path}: probable label error: {label_error.cause}. {label_error.fix}"
    elif median_agreement < _REJECT_AGREEMENT:
        message = (
            f"{example.frame.label_file}: the posed meshes do not align with the objects in the images (agreement "
            f"below {_REJECT_AGREEMENT:.0%}), and no candidate label error explains it. Check the image ids, the "
            "object ids, the mesh origin and the units."
        )
    else:
        message = ""
    return Diagnostic(group_name, example, message, label_error, median_agreement)


def diagnose_labels(
    dataset: Dataset, with_depth: bool = True, max_group_count: int | None = None
) -> Iterator[Diagnostic]:
    """Return one diagnostic per object and per scene of `dataset`.

    If `max_group_count` is set, it limits the number of objects and the number of scenes.
    """

    def diagnose_group(named_group: tuple[_InstanceGroup, str]) -> Diagnostic:
        group, group_name = named_group
        samples = [
            load_sample(frame, instance, dataset.objects[instance.object_id], with_depth) for frame, instance in group
        ]
        return _diagnose_samples(f"{dataset.split}, {group_name}", samples)

    group_names = _select_groups(dataset, max_group_count or len(dataset.frames) + len(dataset.objects))
    return read_in_parallel(diagnose_group, list(group_names.items()), f"Checking {dataset.split}")


def log_dataset_warnings(datasets: Sequence[Dataset]) -> None:
    """Log one warning per distinct entry in the `notes` of `datasets`, which list the layout readers' assumptions."""
    for note in dict.fromkeys(note for dataset in datasets for note in dataset.notes):
        logger.warning(note)


def validate_labels(datasets: Sequence[Dataset], with_depth: bool) -> None:
    """Check the labels of `datasets` before training, and raise `UserError` for the first group that fails."""
    log_dataset_warnings(datasets)
    for dataset in datasets:
        for diagnostic in diagnose_labels(dataset, with_depth, _MAX_GROUP_COUNT_BEFORE_TRAINING):
            if diagnostic.message:
                raise UserError(
                    f"{diagnostic.message} Run `posejax check` to render overlays. If the labels are correct, pass "
                    "--no-check."
                )
