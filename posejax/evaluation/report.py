"""Writing of an evaluation's output directory: `metrics.json`, the overlays and a self-contained HTML report."""

import base64
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np

from posejax.evaluation.breakdowns import ADD_ERROR_NAME, build_error_tables
from posejax.evaluation.charts import Chart
from posejax.evaluation.compare import build_comparison_table
from posejax.evaluation.overlays import draw_instance_overlay
from posejax.evaluation.published import PUBLISHED
from posejax.evaluation.scoring import Evaluation
from posejax.evaluation.tables import build_protocol_tables, format_evaluation_header
from posejax.evaluation.target_scores import TARGET_SCORES_NAME, write_target_scores
from posejax.files import write_image, write_json, write_text

History = Sequence[Mapping[str, float]]

EVALUATION_NAMES = ("metrics.json", "report.html", "overlays", TARGET_SCORES_NAME)
_ACCURACY_CURVES = ((ADD_ERROR_NAME, "ADD(-S)", "diameters", 0.2), ("reprojection", "2D reprojection", "pixels", 20))
_OVERLAYS_PER_CATEGORY = 6
_MAX_SCATTER_POINTS = 3000
_MAX_SCATTER_ERROR = 0.5  # in diameters


def _build_accuracy_charts(evaluation: Evaluation) -> Iterator[Chart]:
    matching = evaluation.errors.matching
    object_ids = np.array([target.instance.object_id for target in matching.targets])
    object_masks = {
        f"{model['name']} ({object_key})": object_ids == int(object_key)
        for object_key, model in evaluation.metrics["objects"].items()
    }
    for error_name, label, unit, max_threshold in _ACCURACY_CURVES:
        target_errors = matching.compute_target_errors(evaluation.errors[error_name])
        thresholds = np.linspace(0, max_threshold, 101)
        curves = {
            name: (thresholds, 100 * np.sort(target_errors[mask]).searchsorted(thresholds) / mask.sum())
            for name, mask in object_masks.items()
        }
        yield Chart(f"{label} accuracy", f"Threshold, {unit}", "Percent", curves, y_max=100)
    visible_fractions = np.array([target.instance.visible_fraction for target in matching.targets], float)
    is_sampled = np.random.default_rng(0).permutation(len(object_ids)) < _MAX_SCATTER_POINTS
    is_plotted = np.isfinite(visible_fractions) & is_sampled
    if is_plotted.any():
        add_errors = np.minimum(matching.compute_target_errors(evaluation.errors[ADD_ERROR_NAME]), _MAX_SCATTER_ERROR)
        scatter_series = {
            name: (100 * visible_fractions[mask & is_plotted], add_errors[mask & is_plotted])
            for name, mask in object_masks.items()
        }
        y_label = f"ADD(-S), diameters (up to {_MAX_SCATTER_ERROR})"
        yield Chart("Error against visibility", "Visible percent", y_label, scatter_series, is_scatter=True)


def _build_training_charts(history: History) -> Iterator[Chart]:
    series: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for record in history:
        for name, value in record.items():
            series[name][0].append(record["step"])
            series[name][1].append(value)
    if loss_series := {name: points for name, points in series.items() if name.endswith("/loss")}:
        yield Chart("Training loss", "Step", "Loss", loss_series)
    validation_series = {name.split("/")[1]: points for name, points in series.items() if name.startswith("held_out/")}
    if validation_series:
        yield Chart("Validation accuracy", "Step", "Percent", validation_series, y_max=100)


def _write_overlays(evaluation: Evaluation, output_directory: Path) -> dict[str, list[dict[str, str]]]:
    """Write overlays of the targets with median and maximum errors, and return their captions and base64 JPEGs."""
    matching, pair_errors = evaluation.errors.matching, evaluation.errors[ADD_ERROR_NAME]
    pair_indices, target_errors = matching.match_targets(pair_errors), matching.compute_target_errors(pair_errors)
    sorted_indices = [
        index for index in np.argsort(target_errors, kind="stable") if matching.targets[index].frame.read_rgb
    ]
    median_start = max(0, (len(sorted_indices) - _OVERLAYS_PER_CATEGORY) // 2)
    indices_by_category = {
        "typical": sorted_indices[median_start : median_start + _OVERLAYS_PER_CATEGORY],
        "worst": sorted_indices[::-1][:_OVERLAYS_PER_CATEGORY],
    }
    overlays_by_category = defaultdict(list)
    for stale_path in [*output_directory.glob("typical_?.jpg"), *output_directory.glob("worst_?.jpg")]:
        stale_path.unlink()
    for category, target_indices in indices_by_category.items():
        for rank, target_index in enumerate(target_indices, 1):
            frame, instance = matching.targets[target_index]
            assert frame.read_rgb
            model, pair_index = evaluation.dataset.objects[instance.object_id], pair_indices[target_index]
            estimate = matching.pairs[pair_index][0].pose if pair_index >= 0 else None
            path = output_directory / f"{category}_{rank}.jpg"
            output_directory.mkdir(exist_ok=True)
            image = draw_instance_overlay(frame.read_rgb(), frame.intrinsics, model, estimate, instance.pose)
            write_image(path, image, quality=90, subsampling=0)
            error_label = "no estimate" if estimate is None else f"{target_errors[target_index]:.3f} diameters"
            jpeg = base64.b64encode(path.read_bytes()).decode()
            overlays_by_category[category].append({"caption": f"{model.name}, {frame}: {error_label}", "jpeg": jpeg})
    return overlays_by_category


def write_evaluation(evaluation: Evaluation, output_directory: Path, history: History = ()) -> None:
    """Write the files of `EVALUATION_NAMES` to `output_directory`. A dataset without images gets no overlays."""
    metrics, dataset = evaluation.metrics, evaluation.dataset
    output_directory.mkdir(parents=True, exist_ok=True)
    write_target_scores(output_directory, evaluation.target_scores)
    write_json(output_directory / "metrics.json", metrics)
    tables = build_protocol_tables(metrics)
    has_metrics = any(protocol["metrics"] for protocol in metrics["protocols"].values())
    if metrics["benchmark"] in PUBLISHED["test_sets"] and has_metrics:
        tables.append(build_comparison_table({"This evaluation": metrics}))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("posejax.evaluation", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    html = environment.get_template("report.html.jinja").render(
        title=f"{metrics['method']} on {metrics['data']}",
        evaluation_header=format_evaluation_header(metrics),
        table_sections={
            "Scores": tables,
            "Errors": list(build_error_tables(evaluation.errors, dataset.objects)) if dataset.has_labels else [],
        },
        chart_sections={
            "Accuracy": list(_build_accuracy_charts(evaluation)) if dataset.has_labels else [],
            "Training": list(_build_training_charts(history)),
        },
        overlays_by_category=_write_overlays(evaluation, output_directory / "overlays"),
    )
    write_text(output_directory / "report.html", html)
