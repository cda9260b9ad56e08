"""Comparison of evaluations with one another and with published results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import mean, median, stdev
from typing import Any

from posejax.evaluation import published
from posejax.evaluation.protocols import PROTOCOLS
from posejax.evaluation.seed_groups import Metrics, build_setting_rows, group_by_seed
from posejax.evaluation.tables import Measurement, Table, format_with_interval
from posejax.evaluation.target_scores import TargetScores, compute_paired_margin
from posejax.types import UserError

ScoreReader = Callable[[str, str, str], TargetScores | None]
"""A function of an evaluation's name, a protocol name and a metric key."""

_COST_ROWS = (  # label, key, factor, format
    ("parameters", "parameter_count", 1, ".0f"),
    ("weights, MB", "parameter_count", 4e-6, ".1f"),
    ("GFLOPs per pose", "flop_count", 1e-9, ".2f"),
    ("ms per pose", "pose_seconds", 1e3, ".1f"),
)


def _flatten_metrics(metrics: Metrics) -> dict[str, Any]:
    return {key: value for protocol in metrics["protocols"].values() for key, value in protocol["metrics"].items()}


def _find_protocol(metrics: Metrics, metric_key: str) -> str:
    """Return the protocol that `_flatten_metrics` takes `metric_key` from, or an empty name."""
    return next((name for name, x in reversed(metrics["protocols"].items()) if metric_key in x["metrics"]), "")


def _select_metric(name: str, metrics: Metrics, metric_key: str | None) -> str:
    """Return `metric_key` if the evaluation has it. The default depends on its benchmark and its task."""
    if not metrics.get("has_labels", True):
        raise UserError(f"{name} has no scores, because split {metrics['split']} has no labels.")
    available_keys = list(_flatten_metrics(metrics))
    preferred_keys = ["map"] * (metrics.get("task") == "detection") + ["add_0.1d"] * (metrics["benchmark"] != "ycbv")
    metric_key = metric_key or next((key for key in preferred_keys + available_keys if key in available_keys), "")
    if metric_key not in available_keys:
        raise UserError(f"{name} has no metric {metric_key!r}. Set --metric to one of: {', '.join(available_keys)}.")
    return metric_key


def _diff_against_baseline(metrics: Metrics, baseline: Metrics) -> Iterator[str]:
    """Yield the differences between the setup of `metrics` and that of `baseline`."""
    if (metrics["benchmark"], metrics["targets_digest"]) != (baseline["benchmark"], baseline["targets_digest"]):
        yield f"it has different targets ({metrics['count']:,} in {metrics['data']}, split {metrics['split']})"
    for key, default in (("task", "localization"), ("vsd_delta_mm", 15)):  # Earlier files lack these keys.
        if metrics.get(key, default) != baseline.get(key, default):
            yield f"its {key} is {metrics.get(key, default)}, not {baseline.get(key, default)}"
    for key in ("regions", "quirks", "symmetric_objects"):
        if metrics[key] != baseline[key]:
            yield f"its {key.replace('_', ' ')} are {metrics[key] or 'none'}, not {baseline[key] or 'none'}"


def _format_summaries(summaries: Sequence[Any]) -> str:
    """Format one summary with its interval, or those of several seeds as their mean and standard deviation."""
    if not all(summaries):
        return "-"
    if len(summaries) == 1:
        return format_with_interval(summaries[0])
    percentages = [summary["percent"] for summary in summaries]
    return Measurement("{value:.2f} ± {std:.2f}", value=mean(percentages), std=stdev(percentages))


def _build_score_rows(
    columns: Sequence[Sequence[Metrics]], published_columns: Sequence[Mapping[str, Any]], metric_key: str
) -> Iterator[list[str]]:
    """Yield a row for each object, and the row "all"."""

    def get_object_summary(metrics: Metrics, object_key: str, object_name: str) -> Any:
        has_object = metrics["objects"].get(object_key, {}).get("name") == object_name
        return has_object and _flatten_metrics(metrics).get(metric_key, {}).get("objects", {}).get(object_key)

    # Object IDs are unique only within a benchmark, so rows are keyed by (ID, name).
    row_keys = {(int(key), model["name"]) for first, *_ in columns for key, model in first["objects"].items()}
    published_names = published.get_published_names(columns[0][0]["benchmark"])
    for object_id, name in sorted(row_keys):
        key = str(object_id)
        cells = [_format_summaries([get_object_summary(x, key, name) for x in column]) for column in columns]
        percentages = [x["objects"].get(key) if published_names.get(key) == name else None for x in published_columns]
        yield [name, *cells, *("-" if percentage is None else f"{percentage:.2f}" for percentage in percentages)]
    cells = [_format_summaries([_flatten_metrics(x).get(metric_key) for x in column]) for column in columns]
    yield ["all", *cells, *(f"{column['all']:.2f}" for column in published_columns)]


def _format_difference(
    baseline: Mapping[str, Metrics], column: Mapping[str, Metrics], metric_key: str, read_scores: ScoreReader
) -> str:
    """Format the mean of `column` minus that of `baseline`, with its paired interval if their scores are stored."""
    first, other = (next(iter(group.values())) for group in (baseline, column))
    protocol_names = [_find_protocol(metrics, metric_key) for metrics in (first, other)]
    if not all(protocol_names) or first["targets_digest"] != other["targets_digest"]:
        return "-"
    means = [mean(_flatten_metrics(x)[metric_key]["percent"] for x in group.values()) for group in (baseline, column)]
    scores: Any = [
        [read_scores(name, protocol_name, metric_key) for name in group]
        for group, protocol_name in zip((baseline, column), protocol_names)
    ]
    difference, is_micro_averaged = means[1] - means[0], PROTOCOLS[protocol_names[0]].is_micro_averaged
    margin = all(scores[0] + scores[1]) and compute_paired_margin(scores[0], scores[1], is_micro_averaged)
    if not margin:
        return Measurement("{value:+.2f}", value=difference)
    bounds = {"low": difference - 100 * margin, "high": difference + 100 * margin}
    return Measurement("{value:+.2f} ({low:+.1f} to {high:+.1f})", value=difference, **bounds)


def _build_cost_rows(columns: Sequence[Sequence[Metrics]]) -> Iterator[list[str]]:
    for label, key, factor, number_format in _COST_ROWS:
        values = [[metrics[key] for metrics in column if metrics.get(key)] for column in columns]
        if any(values):
            yield [label, *(format(factor * median(x), number_format) if x else "-" for x in values)]


def _list_warnings(
    name: str, columns: Mapping[str, Sequence[Metrics]], published_columns: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Describe why column `name` is not comparable with the first column or with the published ones."""
    metrics, (baseline_name, (baseline, *_)) = columns[name][0], next(iter(columns.items()))
    differences = {baseline_name: list(_diff_against_baseline(metrics, baseline))}
    if published_columns and metrics["benchmark"] == baseline["benchmark"]:
        differences["the published results"] = list(published.diff_against_published(metrics, published_columns[0]))
    return [f"(!) {name} is not comparable with {key}: {'; '.join(x)}." for key, x in differences.items() if x]


def _format_hardware(hardware: Mapping[str, Any]) -> str:
    if hardware["device"] == "cpu":
        return f"{hardware['cpu_count']} {hardware['machine']} CPUs"
    return f"{hardware['device_count']} x {hardware['device']}"


def _describe_column(name: str, column: Sequence[Metrics]) -> str:
    note = f"{name}: {column[0]['method']}, regions: {column[0]['regions']}."
    if len(column) > 1:
        note += f" The mean and standard deviation of seeds {', '.join(str(x['seed']) for x in column)}."
    if hardware := dict.fromkeys(_format_hardware(x["hardware"]) for x in column if x.get("pose_seconds")):
        note += f" Timed in batches on {' and '.join(hardware)}."
    return note


def build_comparison_table(
    evaluations: Mapping[str, Metrics], metric_key: str | None = None, read_scores: ScoreReader = lambda *_: None
) -> Table:
    """Return a table of `metric_key` per object, with a column for each group of named `evaluations`.

    The first column is the baseline: it determines the benchmark and the default `metric_key`.
    """
    groups = {key: {name: evaluations[name] for name in names} for key, names in group_by_seed(evaluations).items()}
    columns = {name: list(group.values()) for name, group in groups.items()}
    baseline_name, (baseline, *_) = next(iter(columns.items()))
    metric_key = _select_metric(baseline_name, baseline, metric_key)
    published_columns = published.select_published_columns(baseline, metric_key)

    header, notes = ["Object"], []
    for name, column in columns.items():
        warnings = _list_warnings(name, columns, published_columns)
        header.append(name + (" (!)" if warnings else ""))
        notes += [*warnings, _describe_column(name, column)]
    header += [f"{column['method']} (published)" for column in published_columns]

    rows = list(_build_score_rows(list(columns.values()), published_columns, metric_key))
    baseline_group, *other_groups = groups.values()
    if other_groups:
        differences = [_format_difference(baseline_group, group, metric_key, read_scores) for group in other_groups]
        rows.append(["difference", "-", *differences])
        notes.append(f'"difference" is the row "all" minus that of {baseline_name}, paired by target.')
    rows += [*_build_cost_rows(list(columns.values())), *build_setting_rows([x[0] for x in columns.values()])]
    rows = [row + ["-"] * (len(header) - len(row)) for row in rows]

    summary = _flatten_metrics(baseline)[metric_key]
    title = f"{summary['label']}, {'percent (95% interval)' if summary['interval'] else 'percent'}"
    return Table(title, header, rows, [*notes, *published.format_source_notes(published_columns)])
