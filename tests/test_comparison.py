"""Tests of `compare`'s seed groups, paired intervals and CSV, and of `sweep`."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from scipy import stats

import posejax
from posejax.config.overrides import resolve_config
from posejax.evaluation.scoring import score
from posejax.evaluation.tables import Measurement, Table
from posejax.evaluation.target_scores import TargetScores, compute_paired_margin, write_target_scores
from posejax.types import Result
from tests.commands import SMALL_CONFIG, run_command
from tests.test_errors import load_reference_model
from tests.test_scoring import FRONTAL_POSE, build_dataset

TARGET_COUNT = 400
KEYS = np.column_stack([np.zeros(TARGET_COUNT, int), np.arange(TARGET_COUNT), np.arange(TARGET_COUNT) % 4])


def write_scores(directory, hit_indices, overrides):
    """Write an evaluation of 100 targets, of which those at `hit_indices` are correct."""
    results = [Result(0, int(image_id), 1, 1, FRONTAL_POSE) for image_id in hit_indices]
    evaluation = score(build_dataset(replace(load_reference_model("blob"), id=1), 100), results, ["linemod"])
    config = resolve_config(overrides).to_dict()
    entries = {"config": config, "seed": config["seed"], "step": 9, "total_steps": 9, "training_fingerprint": "abc"}
    directory.mkdir()
    (directory / "metrics.json").write_text(json.dumps(evaluation.metrics | entries | {"parameter_count": 2_500_000}))
    write_target_scores(directory, evaluation.target_scores)
    return directory


def read_rows(csv_text):
    return {row["Object"]: row for row in csv.DictReader(io.StringIO(csv_text))}


def test_paired_margin_matches_paired_t_test():
    rng = np.random.default_rng(0)
    first, second = np.float64(rng.random((2, TARGET_COUNT)) < [[0.5], [0.6]])
    margin = compute_paired_margin([TargetScores(KEYS, first)], [TargetScores(KEYS, second)], True)
    interval = stats.ttest_rel(second, first).confidence_interval()
    assert margin == pytest.approx((interval.high - interval.low) / 2, rel=0.005)
    assert compute_paired_margin([TargetScores(KEYS, first)], [TargetScores(KEYS + 1, second)], True) is None


@pytest.mark.parametrize("seed_deviation", [0, 0.05])
def test_paired_interval_covers_true_difference_with_seed_variance(seed_deviation):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(300):
        probabilities = rng.uniform(0.3, 0.6, TARGET_COUNT) + rng.normal([[[0]], [[0.1]]], seed_deviation, (2, 3, 1))
        scores = np.float64(rng.random(probabilities.shape) < probabilities)
        margin = compute_paired_margin(*([TargetScores(KEYS, row) for row in group] for group in scores), False)
        is_covered.append(abs(scores[1].mean() - scores[0].mean() - 0.1) < margin)
    assert np.mean(is_covered) >= 0.93


def test_compare_groups_seeds_and_names_differing_settings(tmp_path):
    directories = [
        write_scores(tmp_path / f"{name}_{seed}", range(hit_count), {"seed": seed, "model.width": width})
        for name, width, hit_counts in (("narrow", 16, (50, 52, 57)), ("wide", 48, (70, 74)))
        for seed, hit_count in enumerate(hit_counts)
    ]
    directories.append(write_scores(tmp_path / "repeat", range(50), {"model.width": 16, "log.points": 7}))
    table = posejax.compare_evaluations(directories)
    assert table.header == ["Object", "narrow, 3 seeds", "wide, 2 seeds", "repeat"]
    rows = {label: cells for label, *cells in table.rows}
    assert list(rows)[1:] == ["all", "difference", "parameters", "weights, MB", "model.width"]
    assert rows["all"] == ["53.00 ± 3.61", "72.00 ± 2.83", "50.00 (40.4-59.6)"]
    assert rows["model.width"] == ["16", "48", "16"] and rows["weights, MB"] == ["10.0"] * 3
    assert r"53.00 \textpm{} 3.61" in table.to_latex()
    csv_rows = read_rows(table.to_csv())
    assert float(csv_rows["all"]["narrow, 3 seeds std"]) == pytest.approx(np.std([50, 52, 57], ddof=1), abs=1e-4)
    low, difference, high = (float(csv_rows["difference"][f"wide, 2 seeds{x}"]) for x in (" low", "", " high"))
    assert 0 < low < difference == 19 < high
    assert run_command("compare", *directories, "--format", "csv").startswith(table.to_csv())

    (directories[0] / "target_scores.npz").unlink()  # As in an evaluation by an earlier version.
    assert ["difference", "-", "+19.00", "-3.00"] in posejax.compare_evaluations(directories).rows


def test_to_csv_escapes_formulas_and_keeps_negative_numbers():
    table = Table("Title", ["Object", "@run"], [["=1+1", Measurement("{value:+.1f}", value=-2.5)], ["-1+2", "-"]])
    assert list(csv.reader(io.StringIO(table.to_csv()))) == [["Object", "'@run"], ["'=1+1", "-2.5000"], ["'-1+2", ""]]


def write_config(path, settings):
    nested_settings = unflatten_dict(SMALL_CONFIG | {"log.evaluations": 1} | settings, sep=".")
    path.write_text(f"def get_config():\n    return {nested_settings!r}\n")
    return path


@pytest.mark.parametrize(
    ("settings", "arguments", "expected_message"),
    [
        ({"model.widht": 8}, [], "no setting 'model.widht'"),
        ({}, ["--split", "missing"], "missing"),
        ({}, ["--metric", "add"], "no metric 'add'"),
        ({}, ["--seeds", "0,x"], "Expected integers"),
    ],
)
def test_sweep_validates_arguments_before_training(demo_data, tmp_path, settings, arguments, expected_message):
    configs = write_config(tmp_path / "first.py", {}), write_config(tmp_path / "second.py", settings)
    output = run_command("sweep", *configs, "--data", demo_data, "--out", tmp_path / "sweep", *arguments, status=2)
    assert expected_message in output and not (tmp_path / "sweep").exists()


def test_sweep_trains_evaluates_and_resumes_after_failed_run(demo_data, demo_run, tmp_path):
    config, directory = write_config(tmp_path / "small.py", {"steps": 100}), tmp_path / "sweep"
    failing_config = write_config(tmp_path / "failing.py", {"accumulate": 3})
    options = ["--data", demo_data, "--out", directory, "--protocol", "linemod", "--no-check"]
    output = run_command("sweep", failing_config, config, *options, status=2)
    assert "1 of 2 runs failed.\nfailing/seed_0 failed: batch_size must be a multiple" in output
    assert "small/seed_0" in (directory / "table.md").read_text().replace("\\", "")

    first_path = directory / "small/seed_0/scores/metrics.json"
    modification_time = first_path.stat().st_mtime_ns
    assert "small, 2 seeds" in run_command("sweep", config, *options, "--seeds", "0,1")
    assert first_path.stat().st_mtime_ns == modification_time
    evaluations = [json.loads((directory / f"small/seed_{seed}/scores/metrics.json").read_text()) for seed in (0, 1)]
    percentages = [metrics["protocols"]["linemod"]["metrics"]["add_0.1d"]["percent"] for metrics in evaluations]
    rows = read_rows((directory / "table.csv").read_text())
    assert float(rows["all"]["small, 2 seeds"]) == pytest.approx(np.mean(percentages), abs=1e-4)

    metrics, variables = evaluations[1], posejax.load(directory / "small/seed_1/run").variables
    assert (metrics["seed"], metrics["step"], metrics["config"]["model"]["width"]) == (1, 100, 16)
    assert metrics["version"] == posejax.__version__ and metrics["hardware"]["device_count"] >= 1
    assert metrics["parameter_count"] == sum(map(np.size, flatten_dict(variables["pose"]["params"]).values()))
    assert float(rows["ms per pose"]["small, 2 seeds"]) > 0 and metrics["flop_count"] > metrics["parameter_count"]

    posejax.run_sweep(config, directory, data=demo_data, protocols="fusionnetv2")
    assert list(json.loads(first_path.read_text())["protocols"]) == ["fusionnetv2"]
