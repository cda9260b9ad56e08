"""The two passes of batch norm over float32 rows [G, N, C], with one reduction each in the forward and backward pass.

Automatic differentiation gives three reductions in the backward pass, each of which reads all rows on an accelerator.
"""

import jax
import jax.numpy as jnp
from jax import Array


def _sum_row_pairs(first: Array, second: Array) -> tuple[Array, ...]:
    """Return the sums [G, 1, C] of both arrays. A joint reduction is one kernel on a GPU, and slower on a CPU."""
    sums = jax.lax.platform_dependent(
        (first, second),
        cpu=lambda arrays: tuple(x.sum(axis=1) for x in arrays),
        default=lambda arrays: jax.lax.reduce(arrays, (0.0, 0.0), lambda a, b: tuple(map(jnp.add, a, b)), (1,)),
    )
    return tuple(x[:, None] for x in sums)


@jax.custom_vjp
def compute_moments(rows: Array, running_mean: Array) -> tuple[Array, Array]:
    """Return the mean and the variance [G, 1, C] of `rows`. `running_mean` [C] affects only their rounding."""
    # Subtracting a typical value avoids cancellation. On a GPU, the first row would cost another pass over `rows`.
    shift = jax.lax.platform_dependent(
        rows[:, :1], cpu=lambda row: row, default=lambda row: jnp.broadcast_to(running_mean, row.shape)
    )
    deviations = rows - shift
    mean, mean_square = (x / rows.shape[1] for x in _sum_row_pairs(deviations, jnp.square(deviations)))
    return shift + mean, jnp.maximum(mean_square - mean**2, 0)


def _compute_moment_gradient(residuals: tuple[Array, Array], cotangents: tuple[Array, Array]) -> tuple[Array, None]:
    (rows, mean), (mean_cotangent, variance_cotangent) = residuals, cotangents
    return mean_cotangent / rows.shape[1] + 2 * variance_cotangent / rows.shape[1] * (rows - mean), None


compute_moments.defvjp(
    lambda rows, running_mean: (moments := compute_moments(rows, running_mean), (rows, moments[0])),
    _compute_moment_gradient,
)


@jax.custom_vjp
def scale_rows(rows: Array, gain: Array, offset: Array) -> Array:
    """Return `rows` times `gain` [G, 1, C] plus `offset` [G, 1, C]."""
    return rows * gain + offset


def _compute_scaling_gradients(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, ...]:
    rows, gain = residuals
    return cotangent * gain, *_sum_row_pairs(cotangent * rows, cotangent)


scale_rows.defvjp(lambda rows, gain, offset: (scale_rows(rows, gain, offset), (rows, gain)), _compute_scaling_gradients)
