"""Tests of the training loop, its optimizers, and the protection of run directories."""

import json
import shutil

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_pipelines.layouts import open_dataset
from data_pipelines.records.stores import MemoryStore
from data_pipelines.records.training_data import RecordTrainingData
from posejax import methods
from posejax.config.overrides import resolve_config
from posejax.pipeline.model_size import count_parameters
from posejax.runs.directory import claim_run_directory, open_run
from posejax.training.loop import TrainingLoop
from posejax.training.optimizers import build_optimizer
from posejax.types import UserError
from tests.commands import SMALL_CONFIG, TRAIN, read_weights, run_command


@pytest.fixture(scope="module")
def training_data(demo_data):
    datasets = [open_dataset(demo_data, "test")]
    store, data_config = MemoryStore(datasets, 64, 2.0), resolve_config(SMALL_CONFIG).data
    return RecordTrainingData(datasets, store, data_config, seed=0, needs_depth=True)


def test_default_hybrid_has_under_two_million_parameters():
    model = methods.build_model(resolve_config({"model.name": "hybrid"}).model, 21)
    assert 10**5 < count_parameters(model.get_variable_shapes()["pose"]) < 2 * 10**6


def test_train_writes_tensorboard_logs(demo_run):
    events = EventAccumulator(str(demo_run / "logs")).Reload()
    losses, accuracies = events.Scalars("pose/loss"), events.Scalars("held_out/add_0.1d")
    assert losses[-1].value < losses[0].value / 3
    assert len(accuracies) == 10 and accuracies[-1].value > 80


@pytest.mark.slow
def test_non_finite_steps_preserve_state_and_abort_run(training_data, tmp_path, monkeypatch, fast_compilation):
    config = resolve_config(SMALL_CONFIG)
    model = methods.build_model(config.model, 2)
    loop, fetch_records = TrainingLoop(model, config, training_data), training_data.fetch_records

    def fetch_invalid_records(index_batches):
        return (batch._replace(translation=batch.translation * np.nan) for batch in fetch_records(index_batches))

    monkeypatch.setattr(training_data, "fetch_records", fetch_invalid_records)
    trainer, (batches, _) = loop._trainer, loop._sampler.prepare_block(0, 2)
    initial_state = jax.tree.map(np.array, trainer.initialize_state())
    state, metrics = trainer.run_block("pose", trainer.initialize_state(), batches, (0, 0, config.steps), 2)
    assert (metrics["learning_rate"] > 0).all() and not metrics["finite"].any()
    np.testing.assert_equal(jax.device_get(state), initial_state)
    with pytest.raises(UserError, match=r"step 10: .*coordinates.* not finite"):
        loop.train_run(tmp_path)


@pytest.mark.slow
def test_train_with_minutes_preserves_step_count_on_rerun(demo_data, tmp_path):
    command = ["train", *TRAIN[2:], "--data", demo_data, "--out", tmp_path, "--minutes", "0.05"]
    assert "multiply-accumulates" in run_command(*command)
    planned_steps = open_run(tmp_path).steps
    assert "already finished" in run_command(*command)
    run = open_run(tmp_path)
    assert run.steps == planned_steps == {"pose": run.read_history()[-1]["step"]}


def test_train_does_not_overwrite_existing_run(demo_data, demo_run, tmp_path):
    run_directory = shutil.copytree(demo_run, tmp_path / "run")
    command = [*TRAIN, "--data", demo_data, "--out"]
    assert "seed was 0 and is now 1" in run_command(*command, run_directory, "--set", "seed=1", status=2)
    with claim_run_directory(run_directory):
        assert "Another process" in run_command(*command, run_directory, status=2)
    assert "not a run" in run_command(*command, tmp_path, status=2)
    other_data = shutil.copytree(demo_data, tmp_path / "other", ignore=shutil.ignore_patterns("train"))
    (other_data / "test").rename(other_data / "train")
    assert "other data" in run_command(*TRAIN, "--data", other_data, "--out", run_directory, status=2)
    np.testing.assert_equal(read_weights(run_directory), read_weights(demo_run))
    (run_directory / "run.json").write_text(json.dumps({"format": 99}))
    assert "has format 99" in run_command(*command, run_directory, status=2)


def test_muon_orthogonalizes_kernels_and_applies_adam_to_biases():
    rng = np.random.default_rng(0)
    gradients = {"kernel": rng.normal(size=(3, 3, 8, 16)) * np.geomspace(1, 0.1, 16), "bias": rng.normal(size=16)}
    optimizer = build_optimizer(resolve_config({"optimiser.name": "muon", "optimiser.weight_decay": 0}).optimiser)
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(gradients), gradients)
    u, _, vh = np.linalg.svd(gradients["kernel"].reshape(72, 16), full_matrices=False)
    projected_update = u.T @ updates["kernel"].reshape(72, 16) @ vh.T / (0.2 * 72**0.5)
    np.testing.assert_allclose(projected_update, -np.eye(16), atol=0.3)
    np.testing.assert_allclose(updates["bias"], -np.sign(gradients["bias"]), atol=1e-3)
