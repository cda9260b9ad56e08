"""The pose heads of DenseFusion and LightFusion. These functions add submodules to the calling module."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from posejax.layers.basic import Dense, JoinedDense, ObjectHead


class PointHypotheses(NamedTuple):
    """H pose hypotheses per example. A translation is its anchor plus its offset."""

    rotations: Array  # [B, H, 4] wxyz quaternions or [B, H, 6] pairs of axes, not normalized
    anchors: Array  # [B, H, 3]
    offsets: Array  # [B, H, 3]
    logits: Array  # [B, H] confidence logits


def _apply_mlp(
    inputs: Sequence[Array], widths: Sequence[int], output_layer: ObjectHead, suffix: str, object_index: Array
) -> Array:
    first_term, *other_terms = JoinedDense(widths[0], name=f"conv1_{suffix}")(inputs)
    x = nn.relu(sum(other_terms, first_term))
    for i, width in enumerate(widths[1:], 2):
        x = nn.relu(Dense(width, name=f"conv{i}_{suffix}")(x))
    return output_layer(x, object_index)


def pose_heads(
    anchors: Array,
    local: Array | None,
    overall: Array,
    widths: Sequence[int],
    rotation_size: int,
    object_count: int,
    object_index: Array,
    best_only: bool,
) -> PointHypotheses:
    """Predict a pose and a confidence per `local` feature [B, H, C], concatenated with the global `overall` [B, D].

    The first layers compute their `overall` term once per example. If `best_only`, the rotation and translation heads
    run only on the feature with the highest confidence.
    """

    def apply_head(suffix: str, output_size: int) -> Array:
        output_layer = ObjectHead(object_count, output_size, name=f"conv{len(widths) + 1}_{suffix}")
        inputs = [x for x in (local, overall[:, None]) if x is not None]
        return _apply_mlp(inputs, widths, output_layer, suffix, object_index)

    logits = apply_head("c", 1)
    if best_only and local is not None:
        best_index = jnp.argmax(logits, axis=1, keepdims=True)
        anchors, local, logits = (jnp.take_along_axis(x, best_index, axis=1) for x in (anchors, local, logits))
    return PointHypotheses(apply_head("r", rotation_size), anchors, apply_head("t", 3), logits[..., 0])


def apply_correction_heads(global_features: Array, object_count: int, object_index: Array) -> tuple[Array, Array]:
    """Predict a refiner's quaternion [B, 4] and translation [B, 3] from `global_features`.

    At initialization, the correction is the identity.
    """

    def apply_head(suffix: str, initial_bias: tuple[float, ...]) -> Array:
        name = f"conv3_{suffix}"
        output_layer = ObjectHead(object_count, len(initial_bias), nn.initializers.zeros, initial_bias, name=name)
        return _apply_mlp([global_features], (512, 128), output_layer, suffix, object_index)

    return apply_head("r", (1, 0, 0, 0)), apply_head("t", (0, 0, 0))
