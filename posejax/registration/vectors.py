"""Operations on point sets with the layout [3, N], whose long last axis a CPU vectorizes."""

import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import compute_norm, einsum, solve_positive_definite
from posejax.geometry.platforms import materialize_array
from posejax.geometry.transforms import convert_rotation_vector_to_matrix
from posejax.types import Pose


def dot_columns(a: Array, b: Array) -> Array:
    """Return the dot products [N] of the columns of `a` and `b`."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def cross_columns(a: Array, b: Array) -> Array:
    """Return the cross products [3, N] of the columns of `a` and `b`."""
    return jnp.stack([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def normalize_columns(columns: Array) -> Array:
    """Scale each of `columns` to unit length."""
    return columns / compute_norm(columns, axis=0)


def rotate_columns(matrix: Array, columns: Array) -> Array:
    """Return `matrix` [3, 3] times `columns`."""
    return matrix[:, :1] * columns[0] + matrix[:, 1:2] * columns[1] + matrix[:, 2:] * columns[2]


def transform_columns(pose: Pose, columns: Array) -> Array:
    """Apply `pose` to `columns`."""
    return rotate_columns(pose.rotation, columns) + pose.translation[:, None]


def project_columns(intrinsics: Array, columns: Array) -> Array:
    """Return the pixels [2, N] of camera-frame `columns`."""
    return rotate_columns(intrinsics, columns)[:2] / jnp.maximum(columns[2], 1e-6)


def gather_values(table: Array, indices: Array) -> Array:
    """Return the entries of the flattened `table` at `indices`, which must be in bounds."""
    return materialize_array(table.ravel().at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False))


def gather_columns(table: Array, indices: Array) -> Array:
    """Return the rows `indices` [N] of `table` [P, D] as columns [D, N]."""
    width = table.shape[1]
    return gather_values(table, width * indices.astype(jnp.int32) + jnp.arange(width)[:, None])


def compute_gram_matrix(rows: Array, weights: Array) -> Array:
    """Return the weighted products [K, K] of `rows` [K, N]."""
    return einsum("an,bn->ab", rows * weights, rows)


def solve_least_squares(gram_matrix: Array, damping: Array | float) -> Array:
    """Return the coefficients with which the other rows of a `compute_gram_matrix` best match its last row."""
    matrix = gram_matrix[:-1, :-1] + damping * jnp.eye(len(gram_matrix) - 1)
    return solve_positive_definite(matrix, gram_matrix[:-1, -1:])[:, 0]


def apply_increment(pose: Pose, increment: Array, diameter: Array) -> Pose:
    """Translate `pose` by `increment[:3]` diameters, and rotate it about its origin by `increment[3:6]` radians."""
    rotation = rotate_columns(convert_rotation_vector_to_matrix(increment[3:6]), pose.rotation)
    return Pose(materialize_array(rotation), pose.translation + diameter * increment[:3])
