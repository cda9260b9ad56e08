"""The report's diagnostic tables: errors by visibility and by distance, and the largest errors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from posejax.evaluation.charts import compute_ticks
from posejax.evaluation.pair_errors import PairErrors
from posejax.evaluation.tables import Table
from posejax.types import Objects

ADD_ERROR_NAME = "add(-s) in diameters"
_VISIBILITY_EDGES = (0, 30, 50, 70, 90, 100)  # percent
_RANKED_CASE_COUNT, _LISTED_MISS_COUNT = 20, 5
_ERROR_HEADER = ["ADD(-S), diameters", "Error along the ray, mm", "Error across the ray, mm"]


class _TargetErrors(NamedTuple):
    """One entry per target. The errors of a target without an estimate are infinite."""

    pair_indices: np.ndarray
    visible_percentages: np.ndarray  # NaN if the data has none
    distances: np.ndarray  # meters
    errors: np.ndarray  # [N, 3], as in `_ERROR_HEADER`


def _compute_target_errors(errors: PairErrors) -> _TargetErrors:
    matching = errors.matching
    pair_indices = matching.match_targets(errors[ADD_ERROR_NAME])
    translations = np.array([target.instance.pose.translation for target in matching.targets], float)
    estimates = np.array([result.pose.translation for result, _ in matching.pairs] + [np.zeros(3)])[pair_indices]
    distances, offsets = np.linalg.norm(translations, axis=1), 1000 * (estimates - translations)
    rays = translations / np.maximum(distances, 1e-9)[:, None]
    along_ray, across_ray = np.abs(np.vecdot(offsets, rays)), np.linalg.norm(np.cross(offsets, rays), axis=1)
    columns = np.column_stack([matching.compute_target_errors(errors[ADD_ERROR_NAME]), along_ray, across_ray])
    visible_fractions = np.array([target.instance.visible_fraction for target in matching.targets], float)
    columns[pair_indices < 0] = np.inf
    return _TargetErrors(pair_indices, 100 * visible_fractions, distances, columns)


def _format_errors(errors: np.ndarray) -> list[str]:
    return [f"{errors[0]:.3f}", f"{errors[1]:.1f}", f"{errors[2]:.1f}"]


def _build_breakdown(title: str, label: str, values: np.ndarray, edges: Sequence[float], errors: np.ndarray) -> Table:
    """Return a row for each nonempty bin of `values`. A bin includes its lower edge, and the last one both."""
    bin_indices, rows = np.where(np.isfinite(values), np.digitize(values, edges[1:-1]), -1), []
    for index in np.unique(bin_indices[bin_indices >= 0]):
        bin_errors = errors[bin_indices == index]
        estimated = bin_errors[np.isfinite(bin_errors[:, 0])]
        counts = [f"{len(bin_errors):,}", f"{len(bin_errors) - len(estimated):,}"]
        medians = _format_errors(np.median(estimated, axis=0)) if len(estimated) else ["-"] * 3
        accuracy = f"{100 * np.mean(bin_errors[:, 0] < 0.1):.1f}"
        rows.append([f"{edges[index]:g}-{edges[index + 1]:g}", *counts, accuracy, *medians])
    header = [label, "Count", "No estimate", "Percent under 0.1d", *_ERROR_HEADER]
    return Table(title, header, rows, ["Errors are medians over the targets that have an estimate."])


def _rank_worst_cases(errors: PairErrors, target_errors: _TargetErrors, objects: Objects) -> Table:
    def describe_target(index: int) -> str:
        frame, instance = errors.matching.targets[index]
        return f"{objects[instance.object_id].name}, {frame}"

    pair_indices, visible_percentages, distances, values = target_errors
    ranking = [index for index in np.argsort(-values[:, 0], kind="stable") if pair_indices[index] >= 0]
    rows = [
        [
            f"{rank}. {describe_target(index)}",
            *_format_errors(values[index]),
            "-" if np.isnan(visible_percentages[index]) else f"{visible_percentages[index]:.0f}",
            f"{distances[index]:.2f}",
            f"{errors.matching.pairs[pair_indices[index]][0].score:.2f}",
        ]
        for rank, index in enumerate(ranking[:_RANKED_CASE_COUNT], 1)
    ]
    misses = np.flatnonzero(pair_indices < 0)
    examples = "; ".join(map(describe_target, misses[:_LISTED_MISS_COUNT]))
    notes = [f"Targets without an estimate: {len(misses):,}, such as {examples}."] if len(misses) else []
    return Table("Largest errors", ["Target", *_ERROR_HEADER, "Visible percent", "Distance, m", "Score"], rows, notes)


def build_error_tables(errors: PairErrors, objects: Objects) -> Iterator[Table]:
    """Yield the breakdowns and the ranking. Data without visible fractions has no breakdown by them."""
    _, visible_percentages, distances, values = target_errors = _compute_target_errors(errors)
    if np.isfinite(visible_percentages).any():
        yield _build_breakdown("By visibility", "Visible percent", visible_percentages, _VISIBILITY_EDGES, values)
    edges = compute_ticks(distances.min(), max(distances.max(), distances.min() + 0.01)).tolist()
    yield _build_breakdown("By distance", "Distance, m", distances, edges, values)
    yield _rank_worst_cases(errors, target_errors, objects)
