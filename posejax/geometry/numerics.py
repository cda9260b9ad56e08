"""Arithmetic with full precision on accelerators and finite gradients."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array

# TPUs and GPUs otherwise round matrix products to about three digits: an error of 1 mm at 1 m.
matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def apply_matrix(matrix: Array, points: Array) -> Array:
    """Multiply `matrix` [R, 3] by `points` [..., 3] using multiply-adds, which fuse and retain full precision."""
    return points[..., :1] * matrix[:, 0] + points[..., 1:2] * matrix[:, 1] + points[..., 2:] * matrix[:, 2]


def compute_safe_sqrt(x: Array) -> Array:
    """Return the square root of `x`, with a zero gradient at 0 instead of an infinite one."""
    return jnp.sqrt(jnp.maximum(x, 1e-30))


def sum_unrolled(x: Array, axis: int = -1) -> Array:
    """Sum `x` over a short `axis` using elementwise additions.

    XLA's GPU compiler matches a reduction that is broadcast back over its axis as a softmax, and can search Triton
    tilings for it without terminating. On a CPU, a reduction over a short axis is not vectorized.
    """
    return reduce(jnp.add, jnp.unstack(x, axis=axis))


def compute_norm(x: Array, axis: int = -1) -> Array:
    """Return the Euclidean norm of `x` over a short `axis`. The gradient at 0 is 0, where `jnp.linalg.norm` has NaN."""
    return compute_safe_sqrt(sum_unrolled(x * x, axis))


def normalize_vectors(x: Array) -> Array:
    """Scale `x` to unit norm along the last axis."""
    return x / compute_norm(x)[..., None]


def solve_positive_definite(matrix: Array, right_hand_side: Array) -> Array:
    """Solve the small system `matrix` [n, n] @ x = `right_hand_side` [n, k] by Gauss-Jordan elimination.

    A positive definite matrix needs no pivoting, so under `vmap` this is a few fused array operations instead
    of one LAPACK call per example.
    """
    size = len(matrix)
    augmented = jnp.concatenate([matrix, right_hand_side], axis=1)
    for i in range(size):
        pivot_row = augmented[i] / augmented[i, i]
        augmented = jnp.where(jnp.arange(size)[:, None] == i, pivot_row, augmented - augmented[:, i, None] * pivot_row)
    return augmented[:, size:]


def compute_cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor of a small `matrix`. It contains NaN if `matrix` is not positive definite.

    The loop is unrolled, so under `vmap` it needs no LAPACK call per example.
    """
    columns = []
    for i in range(len(matrix)):
        columns.append(jnp.where(jnp.arange(len(matrix)) >= i, matrix[:, i], 0) * jax.lax.rsqrt(matrix[i, i]))
        matrix -= columns[-1][:, None] * columns[-1]
    return jnp.stack(columns, axis=1)
