"""Optimizers and the learning rate schedule. `optimizer_config` is the `optimiser` section of the config."""

from collections import Counter
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from posejax.types import AnyArray

_BASE_BATCH_SIZE = 16
_SCALING_EXPONENTS = {"none": 0, "sqrt": 0.5, "linear": 1}
_MAX_SCALED_WARMUP = 0.2
# Three odd quintics whose composition maps singular values in [0.01, 1] to about [0.7, 1.3].
_NEWTON_SCHULZ_COEFFICIENTS = ((7.9392, -22.6398, 16.3765), (3.5171, -2.585, 0.5049), (2.5314, -1.8405, 0.4246))


def _is_matrix(x: jax.Array) -> bool:
    return x.ndim in (2, 4) and min(x.shape[-1], x.size // x.shape[-1]) >= 16 and (x.ndim == 2 or x.shape[-2] > 1)


def _orthogonalize_update(update: jax.Array) -> jax.Array:
    """Return a kernel's `update` with nearly equal singular values, scaled to the size of a typical Adam step."""
    x = update.reshape(-1, update.shape[-1])
    is_tall = len(x) >= x.shape[1]
    x = x.T if is_tall else x
    x /= jnp.linalg.norm(x) + 1e-20
    for a, b, c in _NEWTON_SCHULZ_COEFFICIENTS:
        gram = x @ x.T
        x = (a * jnp.eye(len(x)) + b * gram + c * gram @ gram) @ x
    return 0.2 * x.shape[1] ** 0.5 * (x.T if is_tall else x).reshape(update.shape)


def _build_muon() -> optax.GradientTransformation:
    """Build Muon (Jordan et al., 2024) with three iterations. Optax's takes five, and has another stored state."""
    orthogonalize = optax.stateless_with_tree_map(lambda update, _: _orthogonalize_update(update))
    return optax.chain(optax.trace(0.9, nesterov=True), orthogonalize)


def is_decayed(parameter: jax.Array) -> bool:
    """Return whether `parameter` has weight decay. Biases and norms have none."""
    return parameter.ndim > 1


def is_elementwise(optimizer_config: Any) -> bool:
    """Return whether the optimizer ignores which array a value belongs to."""
    return optimizer_config.name in ("adamw", "rmsprop")


def build_optimizer(optimizer_config: Any, decays_all: bool = False) -> optax.GradientTransformation:
    """Build the map from clipped gradients to updates per unit learning rate.

    Checkpoints store the state by position in the chain.
    """
    decay_mask = partial(jax.tree.map, lambda x: decays_all or is_decayed(x))
    decay = optax.add_decayed_weights(optimizer_config.weight_decay, decay_mask)
    muon = optax.partition({True: _build_muon(), False: optax.scale_by_adam()}, partial(jax.tree.map, _is_matrix))
    transformations = {
        "adamw": [optax.scale_by_adam(), decay],
        "lamb": [optax.scale_by_adam(eps=1e-6), decay, optax.scale_by_trust_ratio()],
        "rmsprop": [optax.scale_by_rms(0.99, eps=1e-8, eps_in_sqrt=False), decay],  # PyTorch's definition
        "muon": [muon, decay],
    }
    return optax.chain(optax.identity(), *transformations[optimizer_config.name], optax.scale(-1))


def compute_learning_rate(optimizer_config: Any, batch_size: int, step: AnyArray, step_count: AnyArray) -> AnyArray:
    """Return the learning rate at `step` of a stage. A larger `batch_size` raises it and lengthens the warmup.

    The schedules span a unit interval, so `step_count` can be traced: a step is timed before its count is known.
    """
    scale = (batch_size / _BASE_BATCH_SIZE) ** _SCALING_EXPONENTS[optimizer_config.scaling]
    peak = optimizer_config.learning_rate * scale
    if optimizer_config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, 1)
    else:
        factors = {drop: optimizer_config.drop_factor**count for drop, count in Counter(optimizer_config.drops).items()}
        decay = optax.piecewise_constant_schedule(peak, factors)
    warmup_fraction = max(optimizer_config.warmup, min(scale * optimizer_config.warmup, _MAX_SCALED_WARMUP))
    warmup = optax.linear_schedule(0, 1, 1)
    return decay(step / step_count) * warmup((step + 1) / jnp.maximum(warmup_fraction * step_count, 1))
