"""`target_scores.npz`: each target's contribution to each metric, and the paired comparison that it permits."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from posejax.files import open_arrays, open_atomic_writer

TARGET_SCORES_NAME = "target_scores.npz"


class TargetScores(NamedTuple):
    """One metric of one evaluation, with the targets sorted by scene, image and object."""

    keys: np.ndarray  # [N, 3]: the scene, image and object ids
    scores: np.ndarray  # [N] in [0, 1], or NaN for a target that a quirk excludes


def write_target_scores(directory: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays`, which has "PROTOCOL/targets" and "PROTOCOL/METRIC" for each protocol."""
    with open_atomic_writer(directory / TARGET_SCORES_NAME) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def read_target_scores(directory: Path, protocol_name: str, metric_key: str) -> TargetScores | None:
    """Return one metric's scores, or None if the evaluation in `directory` has not stored them."""
    if not (path := directory / TARGET_SCORES_NAME).exists():
        return None
    with open_arrays(path, "the scores of an evaluation's targets") as arrays:
        if (name := f"{protocol_name}/{metric_key}") not in arrays:
            return None
        return TargetScores(arrays[f"{protocol_name}/targets"], arrays[name])


def _average_targets(scores: np.ndarray, masks: Sequence[np.ndarray]) -> np.ndarray:
    return np.mean([scores[..., mask].mean(axis=-1) for mask in masks], axis=0)


def compute_paired_margin(
    first: Sequence[TargetScores], second: Sequence[TargetScores], is_micro_averaged: bool
) -> float | None:
    """Return the half-width of the 95% interval for the difference between two groups of seeds, as a fraction.

    The variance is that of the paired differences over the targets, plus that between the seeds of each group, with
    Welch's degrees of freedom. It is None if the targets differ.
    """
    from scipy.special import stdtrit

    keys = first[0].keys
    if not all(np.array_equal(member.keys, keys) for member in (*first, *second)):
        return None
    groups = [np.array([member.scores for member in group], float) for group in (first, second)]
    differences = groups[1].mean(axis=0) - groups[0].mean(axis=0)
    is_paired = np.isfinite(differences)
    if (count := int(is_paired.sum())) < 2:
        return None
    object_masks = [is_paired & (keys[:, 2] == object_id) for object_id in np.unique(keys[is_paired, 2])]
    masks = [is_paired] if is_micro_averaged else object_masks
    target_variance = sum(differences[mask].var() / max(mask.sum() - 1, 1) for mask in masks) / len(masks) ** 2
    # Half a win and half a loss are added (Agresti and Min, 2005), so that equal scores give a positive width.
    components = [(target_variance + 1 / count**2, count - 1)]
    components += [(_average_targets(x, masks).var(ddof=1) / len(x), len(x) - 1) for x in groups if len(x) > 1]
    variances, degrees_of_freedom = np.transpose(components)
    welch_degrees = variances.sum() ** 2 / np.sum(variances**2 / degrees_of_freedom)
    return float(stdtrit(welch_degrees, 0.975) * np.sqrt(variances.sum()))
