"""Compatibility tests for runs, prepared data, exports and evaluations from a release. See `reference/README.md`."""

import json
import shutil

import jax
import numpy as np
import pytest

from data_pipelines.layouts import open_dataset
from data_pipelines.records.stores import MemoryStore
from data_pipelines.sources.preparation import open_stream_store
from posejax import load
from posejax.pipeline.protocols import Observation
from posejax.runs.directory import open_run
from tests import vectors
from tests.commands import run_command
from tests.markers import requires_tensorflow

EXPECTED = vectors.load_json("stored_data")
COMMON_OVERRIDES = "batch_size=8 model.crop_size=32 data.holdout=0 log.points=10 log.evaluations=2"
TRAINING_ARGUMENTS = {
    "segmenter": (
        "--mesh duck/models/obj_000001.ply --units mm --steps 3000",
        "model.width=6 model.segmenter_width=6 model.segmenter_share=0.4",
    ),
    "refiner": ("--data duck --steps 2400", "model.name=hybrid_rgb model.width=6"),
    "fusionnetv2": (
        "--data duck --steps 1500",
        "model.name=fusionnetv2 model.crop_margin=1.25 model.facing=true model.widths=8,8,8,16,16 model.blocks=1,1,1,1 "
        "model.kernels=3,3,3,3 model.groups=2 model.ebb_width=4 model.encoder_layers=1 model.encoder_width=32 "
        "model.head_widths=16,16,8 model.softmax=true model.points=48 model.samples=32 model.monte_carlo_weight=0.05 "
        "model.derivative_weight=0.1 model.dropout=false optimiser.name=muon optimiser.learning_rate=7e-3 "
        "optimiser.clip_norm=1.0 optimiser.schedule=cosine optimiser.warmup=0.03",
    ),
}

pytestmark = pytest.mark.usefixtures("full_precision")


@pytest.fixture(autouse=True)
def stored_directory(tmp_path, monkeypatch):
    shutil.unpack_archive(vectors.REFERENCE_DIRECTORY / "stored_data.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def frames(stored_directory):
    return open_dataset(stored_directory / "duck", "train").frames


def assert_pose_close(rotation, translation, score, expected):
    np.testing.assert_allclose(rotation, expected["rotation"], atol=2e-3)
    np.testing.assert_allclose(translation, expected["translation"], atol=2e-4)
    assert score == pytest.approx(expected["score"], abs=2e-3)


def assert_prediction_close(name, frames, expected):
    frame, box = frames[EXPECTED[name]["image_id"]], EXPECTED[name]["box"]
    (prediction,) = load(name).predict(frame.read_rgb(), frame.intrinsics, frame.read_depth(), [box])
    assert_pose_close(*prediction.pose, prediction.score, expected)


@pytest.mark.parametrize("name", TRAINING_ARGUMENTS)
def test_stored_run_predicts_released_pose(name, frames):
    assert_prediction_close(name, frames, EXPECTED[name]["stored"])


def test_stored_segmenter_detects_released_regions(frames):
    observation = Observation(lambda: (frames[3].read_rgb(), None), frames[3].intrinsics)
    regions, expected = load("segmenter").detect_regions(observation), EXPECTED["segmenter"]["regions"]
    np.testing.assert_allclose([region.box for region in regions], [row["box"] for row in expected], atol=1e-2)
    np.testing.assert_allclose([region.score for region in regions], [row["score"] for row in expected], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINING_ARGUMENTS)
def test_train_resumes_stored_run_to_released_results(name, frames, stored_directory):
    (options, overrides), expected_row = TRAINING_ARGUMENTS[name], EXPECTED[name]["last_log_row"]
    set_options = [f"--set={override}" for override in f"{COMMON_OVERRIDES} {overrides}".split()]
    stored_history = open_run(stored_directory / name).read_history()
    output = run_command("train", *options.split(), *set_options, "--out", name)
    assert f"Resuming at step {expected_row['step'] - 3:,}" in output
    *history, last_row = open_run(stored_directory / name).read_history()
    assert history == stored_history
    for key in expected_row.keys() - {"steps_per_second"}:
        assert last_row[key] == pytest.approx(expected_row[key], rel=1e-2), key
    assert_prediction_close(name, frames, EXPECTED[name]["resumed"])


def test_stored_export_predicts_released_pose(stored_directory):
    exported = jax.export.deserialize(bytearray((stored_directory / "export.jax").read_bytes()))
    with np.load("export_inputs.npz") as arguments:
        outputs = exported.call(*arguments.values())
    assert outputs["found"]
    assert_pose_close(outputs["rotation"], outputs["translation"], outputs["score"], EXPECTED["export"])


@requires_tensorflow
def test_stored_prepared_records_match_source(stored_directory):
    splits = ["train", "test"]
    memory_store = MemoryStore([open_dataset(stored_directory / "duck", split) for split in splits], 64, 2.0)
    stream_store = open_stream_store(stored_directory / "prepared", splits)
    records = next(stream_store.fetch_batches([np.arange(6)]))._asdict()
    expected_records = next(memory_store.fetch_batches([np.arange(6)]))._asdict()
    # The surface is rendered in float32 and then quantized, so values can differ by 1 due to rounding.
    np.testing.assert_allclose(records.pop("surface").astype(int), expected_records.pop("surface"), atol=1)
    np.testing.assert_equal(records, expected_records)


@requires_tensorflow
def test_eval_on_stored_prepared_data_reproduces_released_metrics(stored_directory):
    run_command("eval", "segmenter", "--data", "prepared", "--split", "test", "--regions", "truth", "--out", "repeated")
    metrics = json.loads((stored_directory / "repeated" / "metrics.json").read_text())
    expected = json.loads((stored_directory / "evaluation" / "metrics.json").read_text())
    for key in ("count", "misses", "targets_digest", "protocols"):
        assert metrics[key] == expected[key]


def test_compare_reads_stored_evaluation():
    rows = run_command("compare", "evaluation", "--format", "markdown").splitlines()
    assert any("duck" in row and "100.0" in row for row in rows)
