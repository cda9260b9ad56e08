"""Evaluation protocols: their error functions, thresholds and averaging."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from posejax.types import Dataset, UserError

_AUC_MAX_THRESHOLD = 0.1  # meters

QUIRKS = {
    "reverse-search": "ADD-S searches from estimated to ground-truth points, as in DenseFusion's LineMOD script",
    "drop-misses": "targets without an estimate are excluded from the denominator, as in DenseFusion's LineMOD script",
    "eggbox-flip": "an eggbox with an error over 90° is rotated by 180° for the 2D and degree metrics, as in EPro-PnP",
}


def compute_auc_contributions(errors: np.ndarray) -> np.ndarray:
    """Return the contributions of `errors` to the area under the accuracy-threshold curve from 0 to 0.1 m."""
    return np.maximum(0, 1 - errors / _AUC_MAX_THRESHOLD)


def compute_exact_auc(errors: np.ndarray) -> float:
    """Return the area under the accuracy-threshold curve, in [0, 1]. `errors` is infinite for a missed target."""
    return float(compute_auc_contributions(errors).mean())


def compute_toolbox_auc(errors: np.ndarray) -> float:
    """Return the YCB-Video toolbox's AUC: a right Riemann sum of the accuracy between consecutive `errors`."""
    inlier_errors = np.sort(errors[errors <= _AUC_MAX_THRESHOLD])
    unique_errors, first_indices = np.unique(inlier_errors, return_index=True)
    interval_widths = np.diff([0, *unique_errors, _AUC_MAX_THRESHOLD])
    cumulative_counts = np.append(first_indices + 1, len(inlier_errors))
    return float(interval_widths @ cumulative_counts / (_AUC_MAX_THRESHOLD * len(errors)))


@dataclass(frozen=True)
class Metric:
    """The mean recall over `thresholds`, or the area under the recall curve if `compute_auc` is set."""

    label: str
    error_name: str  # a key of `PairErrors`
    thresholds: tuple[float, ...] = ()
    compute_auc: Callable[[np.ndarray], float] | None = None


@dataclass(frozen=True)
class Protocol:
    """A benchmark's metrics and averaging method."""

    title: str
    metrics: dict[str, Metric]
    is_micro_averaged: bool = False  # If true, instances have equal weight; otherwise objects do.


def _build_add_metric(diameter_fraction: float) -> dict[str, Metric]:
    metric = Metric(f"ADD(-S) {diameter_fraction}d", "add(-s) in diameters", (diameter_fraction,))
    return {f"add_{diameter_fraction}d": metric}


_BOP_THRESHOLDS = tuple(n / 20 for n in range(1, 11))

PROTOCOLS = {
    "linemod": Protocol("LineMOD", _build_add_metric(0.1)),
    "occlusion": Protocol("Occlusion LineMOD", _build_add_metric(0.1)),
    "ycbv": Protocol(
        "YCB-Video",
        {
            "adds_auc": Metric("ADD-S AUC", "add-s", compute_auc=compute_toolbox_auc),
            "adds_auc_exact": Metric("ADD-S exact area", "add-s", compute_auc=compute_exact_auc),
            "adds_2cm": Metric("ADD-S 2 cm", "add-s", (0.02,)),
            "add_auc": Metric("ADD(-S) AUC", "add(-s)", compute_auc=compute_toolbox_auc),
            "add_auc_exact": Metric("ADD(-S) exact area", "add(-s)", compute_auc=compute_exact_auc),
        },
        is_micro_averaged=True,
    ),
    "fusionnetv2": Protocol(
        "FusionNetV2 paper",
        {
            **_build_add_metric(0.02),
            **_build_add_metric(0.05),
            **_build_add_metric(0.1),
            "reprojection_5px": Metric("2D 5 px", "reprojection", (5,)),
            **{f"{n}deg_{n}cm": Metric(f"{n}° {n} cm", "degrees and cm", (n,)) for n in (2, 5, 10)},
        },
    ),
    "bop19": Protocol(
        "BOP 2019",
        {
            "vsd": Metric("AR VSD", "vsd", _BOP_THRESHOLDS),
            "mssd": Metric("AR MSSD", "mssd in diameters", _BOP_THRESHOLDS),
            "mspd": Metric("AR MSPD", "mspd at width 640", tuple(range(5, 51, 5))),
        },
        is_micro_averaged=True,
    ),
    "bop24": Protocol(
        "BOP 2024 detection",
        {
            "map_mssd": Metric("mAP MSSD", "mssd in diameters", _BOP_THRESHOLDS),
            "map_mspd": Metric("mAP MSPD", "mspd at width 640", tuple(range(5, 51, 5))),
        },
    ),
}


MEAN_METRIC_KEYS = {"bop19": "ar", "bop24": "map"}  # of the mean of a protocol's metrics


def check_metric_key(metric_key: str | None, protocol_names: Sequence[str]) -> None:
    """Raise `UserError` if `metric_key` is set, and none of `protocol_names` computes it."""
    keys = [key for name in protocol_names for key in (*PROTOCOLS[name].metrics, MEAN_METRIC_KEYS.get(name)) if key]
    if metric_key and metric_key not in keys:
        raise UserError(f"There is no metric {metric_key!r}. Set --metric to one of: {', '.join(dict.fromkeys(keys))}.")


def resolve_protocols(dataset: Dataset, protocols: Sequence[str]) -> list[str]:
    """Return `protocols` or, if it is empty, the default protocols for the task and the benchmark of `dataset`."""
    if protocols or dataset.is_detection_task:
        return list(protocols or ["bop24"])
    return [*([dataset.benchmark] if dataset.benchmark in PROTOCOLS else []), "fusionnetv2", "bop19"]
