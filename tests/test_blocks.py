"""Tests of blocks of training steps, with a model that is small enough to compile in a second."""

from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from data_pipelines.layouts import open_dataset
from data_pipelines.records.stores import MemoryStore
from data_pipelines.records.training_data import RecordTrainingData
from posejax.config.overrides import resolve_config
from posejax.layers.basic import Mode, Norm
from posejax.methods.base import Model
from posejax.pipeline.protocols import Loss
from posejax.runs.directory import open_run
from posejax.training import block, loop
from posejax.training.flat_state import FlatLayout
from posejax.training.loop import TrainingLoop
from posejax.training.optimizers import build_optimizer
from posejax.training.trainer import Trainer
from tests.test_optimizers import LeastSquaresStage

OVERRIDES = {"steps": 300, "batch_size": 8, "data.patch_size": 16, "data.holdout": 0, "log.evaluations": 2}


@dataclass(frozen=True)
class NoisyStage(LeastSquaresStage):
    """Its loss depends on the records and on the random keys."""

    def compute_loss(self, inputs, keys, context):
        weights = inputs.variables[self.name]["params"]["weights"]
        targets = inputs.patches.translation[:, :2] + jax.vmap(jax.random.normal)(keys)[:, None]
        return Loss(jnp.square(weights - targets).mean(), {}, {})


@pytest.fixture
def train_stage(demo_data, tmp_path, monkeypatch):
    """Return a function from overrides to the weights, the history and the step count of each dispatch."""
    datasets, run_block = [open_dataset(demo_data, "test")], Trainer.run_block
    data = RecordTrainingData(datasets, MemoryStore(datasets, 16, 2.0), resolve_config(OVERRIDES).data, 0, False)
    model = Model(method=None, stages=(NoisyStage(),), pipeline=None, prediction_settings=())
    monkeypatch.setattr(TrainingLoop, "_operation_count", 1)
    monkeypatch.setattr(TrainingLoop, "_create_run", create_run)
    monkeypatch.setattr(TrainingLoop, "_save_surfaces", lambda training_loop, path: None)
    monkeypatch.setattr(loop, "create_estimator", lambda run, model, variables: jax.device_get(variables))

    def train_demo_run(name, overrides):
        step_counts = []
        monkeypatch.setattr(Trainer, "run_block", lambda *x: step_counts.append(x[-1]) or run_block(*x))
        variables = TrainingLoop(model, resolve_config(OVERRIDES | overrides), data).train_run(tmp_path / name)
        history = [(row["step"], row["pose/loss"]) for row in open_run(tmp_path / name).read_history()]
        return variables["pose"]["params"]["weights"], history, step_counts

    return train_demo_run


def create_run(training_loop, path, start_time):
    config, objects = training_loop._config, training_loop._data.objects
    (run := loop.Run(path, config.to_dict(), objects, {"pose": config.steps}, "")).write_metadata()
    return run


def test_block_length_changes_neither_weights_nor_history(train_stage):
    *expected, step_counts = train_stage("single", {"log.block_steps": 1})
    assert step_counts == [1] * 300
    for name, overrides in {"seven": {"log.block_steps": 7}, "stream": {"data.stream": True}, "default": {}}.items():
        *actual, step_counts = train_stage(name, overrides)
        np.testing.assert_equal(actual, expected)
    assert max(step_counts) == 128


def test_fixed_length_scan_ignores_steps_beyond_the_count(train_stage, monkeypatch):
    expected_weights, expected_history, _ = train_stage("variable", {"log.block_steps": 64})
    monkeypatch.setattr(block, "has_variable_loops", lambda devices: False)
    weights, history, step_counts = train_stage("fixed", {"log.block_steps": 64})
    assert step_counts == [64, 64, 22] * 2
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-5)
    np.testing.assert_allclose(history, expected_history, rtol=1e-5)


def test_profile_writes_trace_and_history_has_throughput(train_stage, tmp_path):
    train_stage("run", {"log.profile": True})
    (trace_path,) = (tmp_path / "run").glob("logs/plugins/profile/*/*.xplane.pb")
    assert b"train_block" in trace_path.read_bytes()
    row = open_run(tmp_path / "run").read_history()[-1]
    assert row["examples_per_second"] == 8 * row["steps_per_second"] and 0 < row["input_wait_fraction"] < 1


@pytest.mark.parametrize("group_size", [2, 4, 6])
@pytest.mark.parametrize("device_count", [1, 2, 3, 12])
def test_norm_in_groups_matches_flax_on_any_device_count(group_size, device_count):
    x = np.random.default_rng(0).normal(1, 2, (12, 5, 3)).astype(np.float32)
    variables, batch_norm = Norm().init(jax.random.key(0), x, Mode()), nn.BatchNorm(False)

    def apply_norm(x):
        return Norm().apply(variables, x, Mode(True, "batch", group_size), mutable="batch_stats")[0]

    actual = jax.vmap(apply_norm, axis_name="batch")(x.reshape(device_count, -1, 5, 3))
    expected = [batch_norm.apply(variables, group, mutable="batch_stats")[0] for group in np.split(x, 12 // group_size)]
    np.testing.assert_allclose(actual.reshape(x.shape), np.concatenate(expected), atol=1e-5)


@pytest.mark.parametrize("group_size", [0, 4])
def test_norm_gradients_match_flax(platform_form, group_size):
    rng = np.random.default_rng(0)
    x, cotangent = rng.normal(1, 2, (2, 12, 5, 3)).astype(np.float32)
    params = dict(zip(("scale", "bias"), rng.normal(size=(2, 3)).astype(np.float32)))
    statistics = {"mean": rng.normal(size=3).astype(np.float32), "var": np.ones(3, np.float32)}

    def apply_norm(params, x):
        variables = {"params": params, "batch_stats": statistics}
        return Norm().apply(variables, x, Mode(True, None, group_size), mutable="batch_stats")[0]

    def apply_flax_norm(params, x):
        apply_group = partial(nn.BatchNorm(False).apply, {"params": params, "batch_stats": statistics}, mutable=True)
        return jnp.concatenate([apply_group(group)[0] for group in jnp.split(x, 12 // (group_size or 12))])

    results = [jax.vjp(function, params, x) for function in (apply_norm, apply_flax_norm)]
    actual, expected = ((output, pullback(cotangent)) for output, pullback in results)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), actual, expected)


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("outputs_first", [False, True])
def test_flat_update_matches_optax_on_the_tree(name, outputs_first):
    rng, config = np.random.default_rng(0), resolve_config({"optimiser.name": name}).optimiser
    shapes = {"kernel": (3, 3, 4, 16), "bias": (16,)}
    params, gradients = ({key: rng.normal(size=shape).astype("f4") for key, shape in shapes.items()} for _ in range(2))
    optimizer, layout = build_optimizer(config), FlatLayout({"params": params}, config, outputs_first)
    state, flat_gradients = (layout.flatten_state({"params": x}, optimizer.init(params)) for x in (params, gradients))
    updates, moments = layout.compute_update(flat_gradients.params, state)
    actual = layout.restore_collections(updates, state.statistics)["params"], layout.restore_optimizer_state(moments)
    expected = optimizer.update(gradients, optimizer.init(params), params)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), actual, expected)
