"""Optimizers, gradient accumulation and the learning rate schedule."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from posejax.config.overrides import resolve_config
from posejax.inputs.patches import create_blank_patch, stack_patches
from posejax.methods.base import Model
from posejax.pipeline.protocols import Loss
from posejax.training.optimizers import compute_learning_rate
from posejax.training.step import StepInputs, initialize_state
from tests.batches import train_on_batch

# The learning rate at `stage_step` 0 is exactly 0.1.
BASE_OVERRIDES = {
    "batch_size": 8,
    "optimiser.learning_rate": 0.1,
    "optimiser.scaling": "none",
    "optimiser.warmup": 0,
    "optimiser.weight_decay": 0,
    "optimiser.clip_norm": 0,
}


class LeastSquaresStage:
    """A `TrainingStage` with closed-form updates. It fits a 1 x 2 matrix to noisy targets and counts forward passes."""

    name = "pose"

    def initialize_variables(self, key):
        return {"params": {"weights": jnp.array([[3.0, 4.0]])}, "batch_stats": {"pass_count": jnp.zeros(())}}

    def compute_loss(self, inputs, keys, context):
        collections = inputs.variables[self.name]
        targets = inputs.patches.translation[:, :2] + jax.vmap(jax.random.normal)(keys)[:, None]
        total = ((collections["params"]["weights"] - targets) ** 2).mean()
        return Loss(total, {}, {"batch_stats": {"pass_count": collections["batch_stats"]["pass_count"] + 1}})


def run_train_step(overrides):
    """Return the state and the metrics after one step of `LeastSquaresStage` with the config `overrides`."""
    config, stage = resolve_config(BASE_OVERRIDES | overrides), LeastSquaresStage()
    model = Model(method=None, stages=(stage,), pipeline=None, prediction_settings=())
    state = initialize_state(model, config, 0)
    patches = stack_patches([create_blank_patch(4)] * 8)._replace(translation=np.arange(24.0).reshape(8, 3) / 10)
    step_inputs = StepInputs(np.uint32(0), step=np.int32(5), stage_step=np.int32(0), stage_step_count=np.int32(1))
    return jax.jit(partial(train_on_batch, stage, config))(state, patches, None, step_inputs)


def test_gradient_accumulation_matches_full_batch():
    expected_state, expected_metrics = run_train_step({})
    state, metrics = run_train_step({"accumulate": 4})
    first_moment, expected_first_moment = (x.optimizer["pose"][1].mu["weights"] for x in (state, expected_state))
    np.testing.assert_allclose(first_moment, expected_first_moment, rtol=1e-5)
    assert float(metrics["loss"]) == pytest.approx(float(expected_metrics["loss"]), rel=1e-5)
    assert state.variables["pose"]["batch_stats"]["pass_count"] == 4


@pytest.mark.parametrize(("name", "step_size"), [("adamw", 0.1), ("lamb", 0.1 * 5 / 2**0.5), ("rmsprop", 1.0)])
def test_first_optimizer_step_matches_closed_form(name, step_size):
    state, _ = run_train_step({"optimiser.name": name})
    np.testing.assert_allclose(state.variables["pose"]["params"]["weights"], np.array([[3, 4]]) - step_size, rtol=1e-4)


def test_compute_learning_rate_scales_peak_and_warmup_with_batch_size():
    config = resolve_config({"optimiser.schedule": "steps", "optimiser.drops": (0.5,), "optimiser.learning_rate": 1})

    def compute_rates(batch_size, steps):
        return [float(compute_learning_rate(config.optimiser, batch_size, step, 1000)) for step in steps]

    assert compute_rates(16, (14, 29, 499, 500)) == pytest.approx([0.5, 1, 1, 0.1])
    assert compute_rates(256, (59, 119, 500)) == pytest.approx([2, 4, 0.4])
