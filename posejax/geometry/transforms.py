"""Rotations and rigid transforms."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.numerics import apply_matrix, compute_norm, matmul, normalize_vectors
from posejax.types import Pose

_LEVI_CIVITA = np.cross(np.eye(3)[:, None], np.eye(3)[None]).astype(np.float32)


def parse_axis(axis: str) -> np.ndarray:
    """Return the unit vector of an `axis` such as "z" or "-y"."""
    return np.eye(3)["xyz".index(axis[-1])] * (-1 if axis.startswith("-") else 1)


def build_cross_matrix(vector: Array) -> Array:
    """Return the [3, 3] matrix that maps x to the cross product of `vector` and x."""
    return -(_LEVI_CIVITA[0] * vector[0] + _LEVI_CIVITA[1] * vector[1] + _LEVI_CIVITA[2] * vector[2])


def convert_wxyz_to_matrix(wxyz: Array) -> Array:
    """Return the rotation matrix of the unit quaternion `wxyz`."""
    w, v = wxyz[0], wxyz[1:]
    return (1 - 2 * (v[0] ** 2 + v[1] ** 2 + v[2] ** 2)) * jnp.eye(3) + 2 * (v[:, None] * v + w * build_cross_matrix(v))


def convert_axes_to_matrix(axes: Array) -> Array:
    """Return the rotation matrix whose first two columns are `axes` [6], orthonormalized (Zhou et al., 2019)."""
    x = normalize_vectors(axes[:3])
    z = normalize_vectors(jnp.cross(x, axes[3:]))
    return jnp.stack([x, jnp.cross(z, x), z], axis=1)


def build_quaternion_form(matrix: Array) -> Array:
    """Return the symmetric [4, 4] matrix N for which q.N.q = sum(`matrix` * R(q)) (Horn, 1987)."""
    trace = jnp.trace(matrix)
    skew = (matrix - matrix.T)[np.array([2, 0, 1]), np.array([1, 2, 0])]
    return jnp.block([[trace, skew], [skew[:, None], matrix + matrix.T - trace * jnp.eye(3)]])


def convert_matrix_to_wxyz(rotation: Array) -> Array:
    """Return the unit quaternion of the matrix `rotation`, up to sign."""
    # This equals 4 q q^T, so its largest row is a well-conditioned multiple of q.
    outer_product = build_quaternion_form(rotation) + jnp.eye(4)
    return normalize_vectors(outer_product[jnp.argmax(jnp.diag(outer_product))])


def convert_rotation_vector_to_matrix(vector: Array) -> Array:
    """Return the matrix that rotates about `vector` by its norm in radians."""
    half_angle = compute_norm(vector) / 2
    return convert_wxyz_to_matrix(jnp.append(jnp.cos(half_angle), jnp.sinc(half_angle / jnp.pi) * vector / 2))


def transform_points(pose: Pose, points: Array) -> Array:
    """Apply `pose` to `points` [..., 3]."""
    return apply_matrix(pose.rotation, points) + pose.translation


def compose_poses(outer: Pose, inner: Pose) -> Pose:
    """Return the pose that applies `inner` and then `outer`."""
    return Pose(matmul(outer.rotation, inner.rotation), transform_points(outer, inner.translation))


def invert_pose(pose: Pose) -> Pose:
    """Return the inverse of `pose`."""
    return Pose(pose.rotation.T, -matmul(pose.translation, pose.rotation))


def average_poses(poses: Pose, weights: Array, center: Array) -> Pose:
    """Return the mean of nearby `poses` [K] with normalized `weights` [K], about the object-frame point `center`."""
    rotation = convert_axes_to_matrix(jnp.sum(weights[:, None, None] * poses.rotation, axis=0).T[:2].ravel())
    mean_center = matmul(weights, matmul(poses.rotation, center) + poses.translation)
    return Pose(rotation, mean_center - matmul(rotation, center))
