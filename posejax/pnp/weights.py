"""Normalization of network outputs into correspondence weights, and the Huber threshold and loss normalizer."""

import jax
import jax.numpy as jnp
from jax import Array


def mean_weights(logits: Array, scale: Array) -> Array:
    """Return the weights for `logits` [..., N, 2] and `scale` [..., 2] with EPro-PnP v1's unbounded normalization."""
    return scale[..., None, :] * jnp.exp(logits - logits.mean(axis=-2, keepdims=True)) / logits.shape[-2]


def softmax_weights(logits: Array, scale: Array) -> Array:
    """Return the weights for `logits` [..., N, 2], which sum to `scale` [..., 2] per image axis (EPro-PnP v2)."""
    return scale[..., None, :] * jax.nn.softmax(logits, axis=-2)


def adaptive_delta(pixels: Array, weights: Array, factor: float = 0.1) -> Array:
    """Return the Huber threshold: `factor` times the mean of `weights` times the standard deviation of `pixels`.

    `pixels` and `weights` have shape [..., N, 2].
    """
    return factor * weights.mean(axis=(-2, -1)) * jnp.sqrt(pixels.var(axis=-2, ddof=1).sum(axis=-1))


def update_normaliser(normaliser: Array, scale: Array) -> Array:
    """Return `normaliser`, the moving average of `scale`, after one update. Its initial value is 1.

    Dividing the loss by it stabilizes the gradient magnitude.
    """
    finite_mask = jnp.isfinite(scale)
    mean_scale = jnp.where(finite_mask.any(), jnp.mean(scale, where=finite_mask), normaliser)
    return jax.lax.stop_gradient(0.99 * normaliser + 0.01 * mean_scale)
