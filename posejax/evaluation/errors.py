"""Pose errors of an estimate against a ground-truth pose.

Leading axes of the arguments are batch axes. They are broadcast, and the result has one error per batch item.

`points` are [N, 3] in the object frame, in meters. Rotations are not orthonormalized: those of Occlusion LineMOD are
only approximately orthonormal, and BOP scores against them uncorrected.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import matmul, sum_unrolled
from posejax.geometry.transforms import transform_points
from posejax.ops.points import find_nearest_neighbors
from posejax.types import Pose

# The shapes of one batch item's arguments. A letter is an axis of any size.
_ITEM_SHAPES: dict[str, tuple[int | str, ...]] = {
    "rotation": (3, 3),
    "translation": (3,),
    "points": ("N", 3),
    "weights": ("N",),
    "intrinsics": (3, 3),
    "symmetries": ("S", 4, 4),
}


def _broadcast_batch_axes(compute_error: Callable[..., Array]) -> Callable[..., Array]:
    """Return `compute_error`, which takes one batch item, compiled and mapped over the arguments' leading axes."""

    @wraps(compute_error)
    def compute_errors(*args: Any, **kwargs: Any) -> Array:
        arguments = inspect.signature(compute_error).bind(*args, **kwargs).arguments
        leaves, structure = jax.tree.flatten_with_path(arguments)
        item_signatures = []
        for key_path, array in leaves:
            name = jax.tree_util.keystr(key_path, simple=True, separator=".")
            item_shape = _ITEM_SHAPES.get(name.rpartition(".")[2], ())
            sizes = zip(item_shape[::-1], array.shape[::-1])
            axes = ", ".join(map(str, item_shape))
            if array.ndim < len(item_shape) or any(expected not in (size, "N", "S") for expected, size in sizes):
                raise ValueError(f"{name} has shape {array.shape}, expected [..., {axes}].")
            item_signatures.append(f"({axes.replace(' ', '')})")
        return jnp.vectorize(
            lambda *arrays: compute_error(**jax.tree.unflatten(structure, arrays)),
            signature=",".join(item_signatures) + "->()",
        )(*(array for _, array in leaves))

    return jax.jit(compute_errors)


def _build_matrix(pose: Pose) -> Array:
    return jnp.column_stack([pose.rotation, pose.translation])


def _apply_matrix(matrix: Array, points: Array) -> list[Array]:
    """Return x, y and z of `points` [..., 3] under `matrix` [..., 3, 4], as multiply-adds that fuse and broadcast."""
    return [sum((matrix[..., i, j] * points[..., j] for j in range(3)), matrix[..., i, 3]) for i in range(3)]


def _compute_point_distances(estimated_matrix: Array, target_matrix: Array, points: Array) -> Array:
    x, y, z = _apply_matrix(estimated_matrix - target_matrix, points)
    return jnp.sqrt(x * x + y * y + z * z)


def _compute_pixel_distances(estimated_projection: Array, target_projection: Array, points: Array) -> Array:
    (x, y, z), (u, v, w) = _apply_matrix(estimated_projection, points), _apply_matrix(target_projection, points)
    return jnp.sqrt(jnp.square(x / z - u / w) + jnp.square(y / z - v / w))


@_broadcast_batch_axes
def add(estimate: Pose, truth: Pose, points: Array, weights: Array | None = None) -> Array:
    """Return ADD: the mean distance between `points` under `estimate` and `truth`. Zero `weights` mark padding."""
    distances = _compute_point_distances(_build_matrix(estimate), _build_matrix(truth), points)
    return jnp.average(distances, weights=weights)


@_broadcast_batch_axes
def add_s(estimate: Pose, truth: Pose, points: Array, weights: Array | None = None) -> Array:
    """Return ADD-S: the mean distance from `points` under `truth` to their nearest neighbors under `estimate`.

    DenseFusion's LineMOD script searches in the opposite direction, which equals swapping `estimate` and `truth`.
    """
    estimated_points = transform_points(Pose(estimate.rotation, estimate.translation - truth.translation), points)
    target_points = matmul(points, truth.rotation.T)
    residuals = target_points - estimated_points[find_nearest_neighbors(target_points, estimated_points)]
    return jnp.average(jnp.linalg.norm(residuals, axis=1), weights=weights)


@_broadcast_batch_axes
def reprojection(estimate: Pose, truth: Pose, points: Array, intrinsics: Array, weights: Array | None = None) -> Array:
    """Return the mean distance in pixels between the projections of `points` under `estimate` and `truth`."""
    estimated_projection, target_projection = (matmul(intrinsics, _build_matrix(pose)) for pose in (estimate, truth))
    return jnp.average(_compute_pixel_distances(estimated_projection, target_projection, points), weights=weights)


@_broadcast_batch_axes
def rotation_degrees(estimate: Pose, truth: Pose) -> Array:
    """Return BOP's rotation error in degrees: arccos((trace(`estimate` @ inverse(`truth`)) - 1) / 2)."""
    target_rotation = truth.rotation
    cofactors = jnp.cross(jnp.roll(target_rotation, -1, axis=0), jnp.roll(target_rotation, -2, axis=0))
    inverse_transposed = cofactors / sum_unrolled(cofactors[0] * target_rotation[0])
    # Computing 1 - cos from the difference of the rotations preserves small angles in float32.
    versine = jnp.clip(jnp.sum((target_rotation - estimate.rotation) * inverse_transposed) / 2, 0, 2)
    return jnp.rad2deg(2 * jnp.arctan2(jnp.sqrt(versine), jnp.sqrt(2 - versine)))


@_broadcast_batch_axes
def translation_distance(estimate: Pose, truth: Pose) -> Array:
    """Return the distance between the translations of `estimate` and `truth`."""
    return jnp.linalg.norm(estimate.translation - truth.translation)


def _compute_minimax_distance(
    compute_distances: Callable[[Array, Array], Array], candidates: Array, points: Array
) -> Array:
    """Return the exact minimum over `candidates` of the maximum of `compute_distances(candidate, points)`.

    The farthest point of one candidate gives a lower bound for all others. Evaluating the candidate with the lowest
    bound in every iteration resolves 630 candidates in a few passes over `points`.
    """

    def evaluate_next_candidate(state: tuple[Array, Array]) -> tuple[Array, Array]:
        lower_bounds, min_distance = state
        candidate_index = jnp.argmin(lower_bounds)
        distances = compute_distances(candidates[candidate_index], points)
        farthest_index = jnp.argmax(distances)
        lower_bounds = jnp.maximum(lower_bounds, compute_distances(candidates, points[farthest_index]))
        return lower_bounds.at[candidate_index].set(jnp.inf), jnp.minimum(min_distance, distances[farthest_index])

    if len(candidates) == 1:
        return compute_distances(candidates[0], points).max()
    initial_state = (jnp.zeros(len(candidates)), jnp.asarray(jnp.inf))
    return jax.lax.while_loop(lambda state: state[0].min() < state[1], evaluate_next_candidate, initial_state)[1]


@_broadcast_batch_axes
def mssd(estimate: Pose, truth: Pose, points: Array, symmetries: Array) -> Array:
    """Return BOP's maximum symmetry-aware surface distance. `symmetries` [S, 4, 4] include the identity."""
    target_matrices = matmul(_build_matrix(truth), symmetries)
    return _compute_minimax_distance(
        lambda target_matrix, x: _compute_point_distances(_build_matrix(estimate), target_matrix, x),
        target_matrices,
        jnp.asarray(points),
    )


@_broadcast_batch_axes
def mspd(estimate: Pose, truth: Pose, points: Array, symmetries: Array, intrinsics: Array) -> Array:
    """Return BOP's maximum symmetry-aware projection distance, in pixels."""
    estimated_projection = matmul(intrinsics, _build_matrix(estimate))
    target_projections = matmul(matmul(intrinsics, _build_matrix(truth)), symmetries)
    return _compute_minimax_distance(
        lambda target_projection, x: _compute_pixel_distances(estimated_projection, target_projection, x),
        target_projections,
        jnp.asarray(points),
    )
