"""Computation of the contents of `metrics.json` from estimates and labels."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from posejax.evaluation.average_precision import DetectionScorer
from posejax.evaluation.consistency import check_translations, compute_mean_image_seconds
from posejax.evaluation.environment import describe_environment
from posejax.evaluation.matching import Matching, Target
from posejax.evaluation.pair_errors import PairErrors, UnsupportedError
from posejax.evaluation.protocols import (
    MEAN_METRIC_KEYS,
    PROTOCOLS,
    QUIRKS,
    Metric,
    compute_auc_contributions,
    resolve_protocols,
)
from posejax.evaluation.targets import check_targets, is_visible, select_detection_task
from posejax.paths import resolve_path
from posejax.types import Dataset, Result, UserError

_Z_SCORE_95 = 1.959964


@dataclass(frozen=True)
class Evaluation:
    """The metrics, with the dataset and pair errors that the report requires."""

    dataset: Dataset
    metrics: dict[str, Any]  # the contents of metrics.json
    errors: PairErrors
    target_scores: dict[str, np.ndarray]  # the contents of target_scores.npz


def compute_wilson_interval(proportion: float, trial_count: float) -> list[float]:
    """Return the 95% Wilson score interval for a `proportion` of successes in `trial_count` trials."""
    correction = _Z_SCORE_95**2 / trial_count
    center = proportion + correction / 2
    half_width = np.sqrt(max(correction * proportion * (1 - proportion), 0) + correction**2 / 4)
    return [
        max(0.0, float((center - half_width) / (1 + correction))),
        min(1.0, float((center + half_width) / (1 + correction))),
    ]


def _summarize_scores(score_groups: Sequence[np.ndarray], value: float | None = None) -> dict[str, Any]:
    """Return `value` in percent with its interval. `value` defaults to the mean of the means of `score_groups`.

    The interval is the Wilson interval for the number of Bernoulli trials whose mean has the same variance.
    """
    mean = float(np.mean([group.mean() for group in score_groups]))
    variance = sum(group.var() / len(group) for group in score_groups) / len(score_groups) ** 2
    trial_count = mean * (1 - mean) / variance if variance > 1e-12 else sum(map(len, score_groups))
    value = mean if value is None else value
    return {"percent": 100 * value, "interval": [100 * bound for bound in compute_wilson_interval(value, trial_count)]}


def _compute_target_scores(metric: Metric, errors: PairErrors) -> np.ndarray:
    """Return the contribution to `metric` per target, in [0, 1]."""
    pair_errors, matching = errors[metric.error_name], errors.matching
    if metric.compute_auc:
        return compute_auc_contributions(matching.compute_target_errors(pair_errors))
    columns = pair_errors.T if pair_errors.ndim > 1 else [pair_errors]
    is_matched = [
        matching.match_targets(column, threshold) >= 0 for column in columns for threshold in metric.thresholds
    ]
    return np.mean(is_matched, axis=0)


def _score_protocol(
    protocol_name: str, errors: PairErrors, drop_misses: bool
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the protocol's entry in `metrics.json`, and its arrays in `target_scores.npz`."""
    protocol, matching = PROTOCOLS[protocol_name], errors.matching
    object_ids = np.array([target.instance.object_id for target in matching.targets], int)
    is_included = matching.match_targets(errors["add(-s)"]) >= 0 if drop_misses else np.ones(len(object_ids), bool)
    object_masks = {
        object_id: is_included & (object_ids == object_id) for object_id in np.unique(object_ids[is_included]).tolist()
    }
    metrics, target_scores, skip_reasons = dict(protocol.metrics), {}, {}
    for key, metric in metrics.items():
        try:
            if not object_masks:
                raise UnsupportedError("all targets are excluded")
            target_scores[key] = _compute_target_scores(metric, errors)
        except UnsupportedError as error:
            skip_reasons[key] = str(error)
    if protocol_name == "bop19":
        metrics["ar"] = Metric("AR", "")
        if skip_reasons:
            skip_reasons["ar"] = f"it needs {' and '.join(skip_reasons).upper()}"
        else:
            target_scores["ar"] = np.mean(list(target_scores.values()), axis=0)

    def summarize_metric(key: str, masks: list[np.ndarray]) -> dict[str, Any]:
        auc, metric = None, metrics[key]
        if metric.compute_auc:
            target_errors = matching.compute_target_errors(errors[metric.error_name])
            auc = float(np.mean([metric.compute_auc(target_errors[mask]) for mask in masks]))
        return _summarize_scores([target_scores[key][mask] for mask in masks], auc)

    keys = np.array([(*frame.key, instance.object_id) for frame, instance in matching.targets], int).reshape(-1, 3)
    order = np.lexsort(keys.T[::-1])
    arrays = {"targets": keys} | {key: np.where(is_included, x, np.nan) for key, x in target_scores.items()}
    entry = {
        "title": protocol.title,
        "average": "over instances" if protocol.is_micro_averaged else "over objects",
        "count": int(is_included.sum()),
        "counts": {str(object_id): int(mask.sum()) for object_id, mask in object_masks.items()},
        "metrics": {
            key: {
                "label": metrics[key].label,
                **summarize_metric(key, [is_included] if protocol.is_micro_averaged else list(object_masks.values())),
                "objects": {str(object_id): summarize_metric(key, [mask]) for object_id, mask in object_masks.items()},
            }
            for key in target_scores
        },
        "absent": {key: {"label": metrics[key].label, "reason": reason} for key, reason in skip_reasons.items()},
    }
    return entry, {f"{protocol_name}/{key}": array[order] for key, array in arrays.items()}


def _score_detection(dataset: Dataset, results: Sequence[Result]) -> dict[str, Any]:
    """Return the entry of `bop24`, in the format of `_score_protocol`. Average precisions have no intervals."""
    protocol, scorer = PROTOCOLS["bop24"], DetectionScorer(dataset, results)
    labels = {key: metric.label for key, metric in protocol.metrics.items()} | {"map": "mAP"}
    object_scores, skip_reasons = {}, {}
    for key, metric in protocol.metrics.items():
        try:
            if not scorer.target_counts:
                raise UnsupportedError("all targets are excluded")
            object_scores[key] = scorer.compute_object_scores(metric)
        except UnsupportedError as error:
            skip_reasons[key] = str(error)
    object_ids = sorted(scorer.target_counts)
    if skip_reasons:
        skip_reasons["map"] = f"it needs {' and '.join(map(labels.__getitem__, skip_reasons))}"
    else:
        object_scores["map"] = {i: float(np.mean([row[i] for row in object_scores.values()])) for i in object_ids}
    return {
        "title": protocol.title,
        "average": "over objects",
        "count": scorer.target_counts.total(),
        "counts": {str(object_id): scorer.target_counts[object_id] for object_id in object_ids},
        "metrics": {
            key: {
                "label": labels[key],
                "percent": 100 * float(np.mean(list(scores.values()))),
                "interval": None,
                "objects": {str(i): {"percent": 100 * scores[i], "interval": None} for i in object_ids},
            }
            for key, scores in object_scores.items()
        },
        "absent": {key: {"label": labels[key], "reason": reason} for key, reason in skip_reasons.items()},
    }


def _build_bop_scores(scores_by_protocol: dict[str, Any], mean_seconds: float) -> dict[str, float]:
    """Return the entries of the BOP toolkit's `scores_bop19.json` and `scores_bop24.json`, as fractions."""
    scores = {}
    for protocol_name, score_name in (("bop19", "average_recall"), ("bop24", "mAP")):
        if protocol_name in scores_by_protocol:
            for key, metric in scores_by_protocol[protocol_name]["metrics"].items():
                suffix = "" if key == MEAN_METRIC_KEYS[protocol_name] else f"_{key.removeprefix('map_')}"
                scores[f"{protocol_name}_{score_name}{suffix}"] = metric["percent"] / 100
            scores[f"{protocol_name}_average_time_per_image"] = mean_seconds
    return scores


def select_task(dataset: Dataset, protocols: Sequence[str]) -> Dataset:
    """Return `dataset` with the targets of `protocols`. Raise `UserError` if it lacks one that is listed."""
    protocol_names = set(resolve_protocols(dataset, protocols))
    if "bop24" in protocol_names:
        check_targets(detection_dataset := select_detection_task(dataset))
        dataset = detection_dataset if protocol_names == {"bop24"} else dataset
    check_targets(dataset)
    return dataset


def check_scoring_options(protocols: Collection[str], quirks: Collection[str]) -> None:
    """Raise `UserError` for an unknown name in `protocols` or `quirks`."""
    for parameter_name, names, choices in (("protocols", protocols, [*PROTOCOLS]), ("quirks", quirks, [*QUIRKS])):
        for name in names:
            if name not in choices:
                raise UserError(f"{parameter_name}: {name!r} is not one of: {', '.join(choices)}.")


def score(
    dataset: Dataset,
    results: Sequence[Result],
    protocols: Sequence[str] = (),
    quirks: Collection[str] = (),
    method: str = "unknown",
    regions: str = "unknown",
    check_units: bool = True,
) -> Evaluation:
    """Score `results` under `protocols`, or under the default protocols of `dataset` if `protocols` is empty.

    `method` and `regions` are only recorded in the metrics. A dataset without labels gets no protocol.
    """
    check_scoring_options(protocols, quirks)
    dataset = select_task(dataset, protocols)
    protocols = resolve_protocols(dataset, protocols) if dataset.has_labels else []
    targets = [
        Target(frame, instance) for frame in dataset.frames for instance in frame.instances if instance.is_target
    ]
    if dataset.has_labels and not targets:
        raise UserError(f"{dataset.root}, split {dataset.split}, has no instance of the selected objects.")
    errors = PairErrors(dataset, Matching(targets, results), quirks)
    if check_units:
        check_translations(errors.matching)
    mean_seconds = compute_mean_image_seconds(results) if {"bop19", "bop24"}.intersection(protocols) else -1.0
    scores_by_protocol, target_scores = {}, dict[str, np.ndarray]()
    for protocol_name in protocols:
        if protocol_name == "bop24":
            scores_by_protocol[protocol_name] = _score_detection(select_detection_task(dataset), results)
            continue
        protocol_errors = errors
        if protocol_name == "bop19" and not dataset.has_target_list:
            visible_targets = [target for target in targets if is_visible(target.instance)]
            if len(visible_targets) != len(targets):
                protocol_errors = PairErrors(dataset, Matching(visible_targets, results))
        drop_misses = "drop-misses" in quirks and protocol_name != "bop19"
        scores_by_protocol[protocol_name], arrays = _score_protocol(protocol_name, protocol_errors, drop_misses)
        target_scores |= arrays
    target_counts = Counter(target.instance.object_id for target in targets)
    models = [dataset.objects[object_id] for object_id in sorted(target_counts)]
    target_keys = sorted((frame.scene_id, frame.image_id, instance.object_id) for frame, instance in targets)
    metrics = {
        "format": 1,
        **describe_environment(),
        "method": method,
        "data": resolve_path(dataset.root).name,
        "benchmark": dataset.benchmark,
        "split": dataset.split,
        "regions": regions,
        "quirks": sorted(quirks),
        "count": len(targets),
        "misses": int(np.sum(errors.matching.match_targets(np.zeros(len(errors.matching.pairs))) < 0)),
        "images": len({frame.key for frame in dataset.frames if frame.count_targets()}),
        "estimates": len(results),
        "has_labels": dataset.has_labels,
        "task": "detection" if dataset.is_detection_task else "localization",
        "target_list": dataset.has_target_list,
        "excluded_objects": sorted(dataset.excluded_object_ids),
        "vsd_delta_mm": round(1000 * dataset.vsd_delta, 6),
        "targets_digest": hashlib.sha256(repr(target_keys).encode()).hexdigest()[:16],
        "objects": {
            str(model.id): {"name": model.name, "diameter_m": model.diameter, "count": target_counts[model.id]}
            for model in models
        },
        "symmetric_objects": [model.id for model in models if model.symmetric],
        **_build_bop_scores(scores_by_protocol, mean_seconds),
        "protocols": scores_by_protocol,
    }
    return Evaluation(dataset, metrics, errors, target_scores)
