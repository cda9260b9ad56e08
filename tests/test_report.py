import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest

from data_pipelines.io.catalog import LINEMOD
from data_pipelines.layouts import open_dataset
from posejax.evaluation.breakdowns import build_error_tables
from posejax.evaluation.compare import build_comparison_table
from posejax.evaluation.published import PUBLISHED
from posejax.evaluation.report import write_evaluation
from posejax.evaluation.scoring import score
from posejax.evaluation.tables import Table
from posejax.types import Instance, Pose, Result
from tests.commands import run_command
from tests.test_errors import load_reference_model
from tests.test_scoring import FRONTAL_POSE, build_dataset, generate_ground_truth_results

MARKUP_NAMES = {1: "<script>alert(1)</script>", 3: "=1+1 [bold]|$x_\\input"}

# Loads the report in an iframe, and writes measurements of the rendered DOM to the parent page as JSON.
PROBE_HTML = """<iframe src="report.html" width="390" height="800"></iframe><script>
onload = () => {
  const report = frames[0].document, queryAll = (selector) => [...report.querySelectorAll(selector)];
  document.body.textContent = encodeURIComponent(JSON.stringify({
    scripts: queryAll("script").length,
    rows: queryAll("tbody th").map((cell) => cell.textContent),
    images: queryAll("img").map((image) => image.naturalWidth),
    charts: queryAll("svg").map((svg) => svg.querySelector(".line, .scatter").getBBox().width),
    overflow: report.documentElement.scrollWidth - report.documentElement.clientWidth,
  }));
};
</script>"""


def collapse_spaces(text):
    """Remove the padding that aligns the table columns in `text`."""
    return re.sub(" +", " ", text)


@pytest.fixture(scope="module")
def report_directory(demo_data, tmp_path_factory):
    dataset, output_directory = open_dataset(demo_data), tmp_path_factory.mktemp("report")
    objects = {object_id: replace(model, name=MARKUP_NAMES[object_id]) for object_id, model in dataset.objects.items()}
    dataset = replace(dataset, objects=objects)
    history = [{"step": step, "pose/loss": 1 / step, "held_out/add_0.1d": 10.0 * step} for step in (1, 2, 3)]
    results = list(generate_ground_truth_results(dataset))[2:]
    write_evaluation(score(dataset, results, ["fusionnetv2"]), output_directory, history)
    return output_directory


def test_write_evaluation_report_renders_standalone_in_browser(report_directory, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("Chromium is not on the PATH")
    shutil.copy(report_directory / "report.html", tmp_path)
    (tmp_path / "probe.html").write_text(PROBE_HTML)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    measurements = json.loads(unquote(re.search("<body>(.*)</body>", dom)[1]))
    assert (measurements["scripts"], measurements["overflow"]) == (0, 0)
    assert measurements["rows"][:2] == list(MARKUP_NAMES.values())
    assert measurements["images"] == [256] * 12
    assert len(measurements["charts"]) == 5 and min(measurements["charts"]) > 0


def test_compare_command_escapes_names_in_all_formats(report_directory):
    assert all(name in run_command("compare", report_directory) for name in MARKUP_NAMES.values())
    markdown, latex = (
        collapse_spaces(run_command("compare", report_directory, "--format", table_format))
        for table_format in ("markdown", "latex")
    )
    assert r"| \<script\>alert(1)\</script\> |" in markdown and r"| =1+1 \[bold\]\|\$x\_\\input |" in markdown
    assert r"=1+1 {[}bold{]}\textbar{}\$x\_\textbackslash{}input & 91.67 (64.6-98.5) \\" in latex


def test_to_latex_escapes_title_cells_and_notes_once():
    text, escaped = r"*[a]|5° \{&}", r"{*}{[}a{]}\textbar{}5\textdegree{} \textbackslash{}\{\&\}"
    latex = collapse_spaces(Table(text, ["Object", text], [[text, "1.50"]], [text]).to_latex())
    assert latex.count(escaped) == 4
    assert rf"{escaped} & 1.50 \\" in latex


@pytest.mark.parametrize("rows", [[], [["007", "1.50"]]])
def test_table_formats_right_align_numeric_columns(rows):
    table = Table("Title", ["Object", "Score"], rows)
    assert re.search(r"^\|:-+\|-+:\|$", table.to_markdown(), re.MULTILINE)
    assert r"\begin{tabular}{lr}" in table.to_latex()


def test_compare_command_flags_incomparable_evaluations(tmp_path):
    cat = replace(load_reference_model("blob"), id=6, name="cat")
    for name, frame_count, regions in (("full", 1002, "detections boxes.json"), ("subset", 200, "truth")):
        dataset = replace(build_dataset(cat, frame_count), benchmark="linemod")
        results = [Result(0, image_id, 6, 1, FRONTAL_POSE) for image_id in range(frame_count // 2)]
        write_evaluation(score(dataset, results, ["linemod"], regions=regions), tmp_path / name)
    table = collapse_spaces(run_command("compare", tmp_path / "full", tmp_path / "subset", "--format", "markdown"))
    assert "| cat | 50.00 (46.9-53.1) | 50.00 (43.1-56.9) | 96.50 | 99.90 | 98.30 | 58.38 | 74.65 | 85.13 |" in table
    assert "subset is not comparable with full: it has different targets" in table
    assert "it covers 200 test images, not 1,002; its regions are ground truth" in table
    assert 'full is not comparable with the published results: its row "all" has 1 ' in table
    assert "has no metrics.json" in run_command("compare", tmp_path, status=2)


def test_compare_command_marks_published_bop_figures_as_covering_all_images(tmp_path):
    drill = replace(load_reference_model("blob"), id=15, name="035_power_drill")
    dataset = replace(build_dataset(drill, 3), benchmark="ycbv")
    metrics = score(dataset, list(generate_ground_truth_results(dataset)), ["bop19"]).metrics
    recalls = metrics["protocols"]["bop19"]["metrics"]
    recalls["ar"] = recalls["mssd"]  # The frames have no depth, so VSD is absent.
    table = build_comparison_table({"ours": metrics}, "ar")
    assert "FoundationPose (published)" in table.header and "88.90" in table.rows[-1]
    assert "it covers 3 test images, not 900" in " ".join(table.notes)


def test_published_totals_match_per_object_values():
    counts = PUBLISHED["test_sets"]["linemod"]["counts"]
    assert sum(counts.values()) == 13_407 and set(map(int, counts)) == set(LINEMOD) - {3, 7}
    for column in filter(lambda column: column["objects"], PUBLISHED["columns"]):
        assert list(column["objects"]) == list(PUBLISHED["test_sets"][column["benchmark"]]["objects"])
        mean = sum(column["objects"].values()) / len(column["objects"])
        assert mean == pytest.approx(column["all"], abs=0.1 if column["benchmark"] == "linemod" else 1.1)


def test_error_tables_group_by_visibility_and_distance_and_rank_errors():
    model = replace(load_reference_model("blob"), id=1, symmetric=False)
    dataset, frames, results = build_dataset(model, 5), [], []
    # The visible fraction, the distance, and the estimate's offset in meters.
    cases = [(1, 0.5, [0, 0, 0.001]), (0.95, 0.5, [0, 0, 0.003]), (0.4, 1, [0.03, 0, 0.04]), (0.4, 1, None)]
    for frame, (visible_fraction, distance, offset) in zip(dataset.frames, cases):
        pose = Pose(np.eye(3), np.array([0, 0, distance]))
        frames.append(replace(frame, instances=(Instance(1, pose, visible_fraction),)))
        results += [Result(*frame.key, 1, 1, Pose(np.eye(3), pose.translation + offset))] if offset else []
    errors = score(replace(dataset, frames=frames), results, ["linemod"]).errors
    by_visibility, by_distance, ranking = build_error_tables(errors, dataset.objects)
    accurate = ["2", "0", "100.0", f"{0.002 / model.diameter:.3f}", "2.0", "0.0"]
    inaccurate = ["2", "1", "0.0", f"{0.05 / model.diameter:.3f}", "40.0", "30.0"]
    assert by_visibility.rows == [["30-50", *inaccurate], ["90-100", *accurate]]
    assert by_distance.rows == [["0.5-0.6", *accurate], ["0.9-1", *inaccurate]]
    assert [row[0] for row in ranking.rows] == [f"{3 - i}. {model.name}, scene 0, image {i}" for i in (2, 1, 0)]
    assert ranking.notes == [f"Targets without an estimate: 1, such as {model.name}, scene 0, image 3."]
