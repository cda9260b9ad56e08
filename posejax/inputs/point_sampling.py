"""Sampling of a fixed number of pixels from a mask."""

import jax.numpy as jnp
from jax import Array

from posejax.types import AnyArray


def sample_pixels(mask: Array, count: int, jitter: AnyArray = 0.5) -> Array:
    """Return the flat indices [count] of true pixels of `mask`, in raster order.

    If there are fewer than `count`, they repeat cyclically. If there are more, they are split into `count` equal
    strata, and each stratum contributes the pixel at the relative position `jitter` in [0, 1].
    """
    cumulative_counts, sample_indices = jnp.cumsum(mask.ravel()), jnp.arange(count)
    pixel_count = jnp.maximum(cumulative_counts[-1], 1)
    positions = (sample_indices + jitter) * (pixel_count / count)
    stratified_ranks = jnp.minimum(positions.astype(jnp.int32), pixel_count - 1)
    ranks = jnp.where(pixel_count > count, stratified_ranks, sample_indices % pixel_count)
    return jnp.minimum(jnp.searchsorted(cumulative_counts, ranks, side="right"), mask.size - 1)
