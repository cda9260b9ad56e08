"""Random arrays from a hash of each element's index.

JAX's own generator is a loop on a CPU. This one fuses with what reads it, and compiles in a fraction of the time.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.platforms import materialize_array


def _mix(x: Array) -> Array:
    """A bijection of 32-bit words in which every bit affects every other (Wellons's lowbias32)."""
    x = (x ^ x >> 16) * jnp.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * jnp.uint32(0x846CA68B)
    return x ^ x >> 16


def sample_uniform(key: Array, shape: tuple[int, ...], stream: int | Array = 0) -> Array:
    """Numbers strictly between 0 and 1. Each `stream` of a key gives others."""
    words, index = jax.random.key_data(key), jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        index += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * math.prod(shape[axis + 1 :])
    offset = _mix(words[0] + _mix(jnp.asarray(stream, jnp.uint32)))
    bits = _mix(_mix(index + offset) ^ words[1] ^ offset)
    values = ((bits >> 9).astype(jnp.int32) + 0.5) / 2**23
    return materialize_array(values) if 1 < values.size <= 64 else values  # Or each pixel that reads one would hash it.


def sample_normal(key: Array, shape: tuple[int, ...], stream: int | Array = 0) -> Array:
    """Standard normal numbers."""
    return 2**0.5 * jax.lax.erf_inv(2 * sample_uniform(key, shape, stream) - 1)


def apply_dropout(key: Array, x: Array, rate: float, stream: int | Array = 0) -> Array:
    """Zero a share of one example's values, and scale up the rest."""
    return jnp.where(sample_uniform(key, x.shape, stream) < rate, 0, x * (1 / (1 - rate)))
