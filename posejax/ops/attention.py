"""Multi-head attention that saves no attention matrix for the backward pass.

On a CPU, only one head's matrix is in memory at a time.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.platforms import map_examples, materialize_array
from posejax.ops.noise import apply_dropout


def _compute_softmax_terms(queries: Array, keys: Array) -> tuple[Array, Array]:
    """Return the unnormalized softmax weights [Q, K] of `queries` and `keys`, and their row sums [Q, 1]."""
    logits = jnp.matmul(queries, keys.T, preferred_element_type=jnp.float32)
    weights = jnp.exp(logits - logits.max(axis=1, keepdims=True))
    return weights, weights.sum(axis=1, keepdims=True)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_head(
    dropout_rate: float, queries: Array, keys: Array, values: Array, rng_key: Array | None, head_index: Array
) -> Array:
    weights, normalizers = _compute_softmax_terms(queries, keys)
    masked_weights = weights if rng_key is None else apply_dropout(rng_key, weights, dropout_rate, head_index)
    return (masked_weights.astype(values.dtype) @ values / normalizers).astype(values.dtype)


def _compute_head_gradients(
    dropout_rate: float, residuals: tuple[Any, ...], cotangent: Array
) -> tuple[Array | None, ...]:
    """Return the input gradients for `cotangent`. The attention matrix is recomputed and never transposed."""
    output, queries, keys, values, rng_key, head_index = residuals
    weights, normalizers = _compute_softmax_terms(queries, keys)
    masked_weights = materialize_array(
        weights if rng_key is None else apply_dropout(rng_key, weights, dropout_rate, head_index)
    )
    cotangent = (cotangent / normalizers).astype(values.dtype)
    direct_term = masked_weights * (cotangent @ values.T)
    logit_gradient = direct_term - weights * jnp.sum(cotangent * output, axis=1, keepdims=True)
    masked_weights, logit_gradient = masked_weights.astype(values.dtype), logit_gradient.astype(values.dtype)
    key_gradient, value_gradient = (
        materialize_array(materialize_array(a.T) @ b).T
        for a, b in ((queries, logit_gradient), (cotangent, masked_weights))
    )
    return logit_gradient @ keys, key_gradient, value_gradient, None, None


_compute_head.defvjp(
    lambda dropout_rate, *inputs: (output := _compute_head(dropout_rate, *inputs), (output, *inputs)),
    _compute_head_gradients,
)


def apply_softmax_attention(
    queries: Array, keys: Array, values: Array, dropout_keys: Array | None, dropout_rate: float
) -> Array:
    """Return softmax attention [B, Q, H, C] for `queries` [B, Q, H, C], and `keys` and `values` [B, K, H, C].

    `dropout_keys` contains one PRNG key per example, or is None to disable dropout.
    """

    def compute_example(example: tuple[Any, ...]) -> Array:
        *arrays, rng_key = example
        head_inputs = [*(array.swapaxes(0, 1) for array in arrays), jnp.arange(queries.shape[2])]
        outputs = map_examples(lambda inputs: _compute_head(dropout_rate, *inputs[:3], rng_key, inputs[3]), head_inputs)
        return outputs.swapaxes(0, 1)

    examples = queries * queries.shape[-1] ** -0.5, keys, values, dropout_keys
    return map_examples(compute_example, examples) if keys.shape[1] > 256 else jax.vmap(compute_example)(examples)


def apply_linear_attention(queries: Array, keys: Array, values: Array) -> Array:
    """Return attention with the kernel elu + 1 instead of the softmax (Katharopoulos et al., 2020).

    `queries` and the result are [B, Q, H, C]. `keys` and `values` are [B, K, H, C].
    """
    queries, keys = jax.nn.elu(queries) + 1, jax.nn.elu(keys) + 1
    key_value_products = jnp.einsum("bkhc,bkhd->bhcd", keys, values)
    normalizers = jnp.sum(queries * keys.sum(axis=1, keepdims=True), axis=-1, keepdims=True)
    return jnp.einsum("bqhc,bhcd->bqhd", queries, key_value_products) / (normalizers + 1e-6)
