"""Iterative closest point (ICP) refinement of a pose against measured points."""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from posejax.geometry.meshes import compute_bounds, sample_surface
from posejax.geometry.numerics import einsum, solve_positive_definite
from posejax.geometry.platforms import materialize_array
from posejax.geometry.transforms import compose_poses, convert_rotation_vector_to_matrix, invert_pose, transform_points
from posejax.types import AnyArray, Mesh, Pose

GRID_SIZE = 40
_ITERATION_COUNT = 5
_CAUCHY_SCALE = 0.04  # In object radii. Points with larger residuals are downweighted.
_DAMPING = 0.003  # Regularizes the directions that the surface does not constrain.


def _compute_grid_half_sizes(half_sizes: AnyArray) -> AnyArray:
    """Return the half sizes of the grid: the bounding box's `half_sizes` plus a margin."""
    return half_sizes + 0.1 * half_sizes.max()


@lru_cache(maxsize=64)
def compute_nearest_planes(mesh: Mesh) -> np.ndarray:
    """Return the nearest tangent plane for every cell of a grid around `mesh`, [GRID_SIZE**3, 4].

    A row contains the plane's normal and its offset from the center of the bounding box.
    """
    (points, normals), (min_corner, max_corner) = sample_surface(mesh, 30_000), compute_bounds(mesh)
    points = points - (min_corner + max_corner) / 2
    grid_half_sizes = _compute_grid_half_sizes((max_corner - min_corner) / 2)
    grid_coordinates = (points / grid_half_sizes + 1) * GRID_SIZE / 2
    # The point nearest to a cell's center is written last.
    write_order = np.argsort(-np.linalg.norm((grid_coordinates % 1 - 0.5) * grid_half_sizes, axis=1))
    point_indices = np.full((GRID_SIZE,) * 3, -1)
    point_indices[tuple(grid_coordinates[write_order].astype(int).T)] = write_order
    nearest_cells = scipy.ndimage.distance_transform_edt(point_indices < 0, grid_half_sizes, False, True)
    nearest_indices = point_indices[tuple(nearest_cells)].ravel()
    return np.column_stack([normals, np.sum(normals * points, axis=1)])[nearest_indices].astype(np.float32)


def refine_with_icp(
    pose: Pose, measured_points: Array, weights: Array, planes: Array, center: Array, half_sizes: Array
) -> tuple[Pose, Array]:
    """Refine `pose` by robust point-to-plane ICP on camera-frame `measured_points` [N, 3] with `weights` [N].

    Return the lowest-cost iterate, which may be the initial `pose`, and its fit score in [0, 1].
    """
    radius, grid_half_sizes = jnp.linalg.norm(half_sizes), _compute_grid_half_sizes(half_sizes)
    initial_transform = compose_poses(Pose(jnp.eye(3), -center), invert_pose(pose))

    def build_normal_equations(camera_to_object: Pose) -> tuple[Array, Array]:
        points = materialize_array(transform_points(camera_to_object, measured_points))
        cells = jnp.clip((points / grid_half_sizes + 1) * GRID_SIZE / 2, 0, GRID_SIZE - 1).astype(int)
        nearest_planes = planes[(cells[:, 0] * GRID_SIZE + cells[:, 1]) * GRID_SIZE + cells[:, 2]]
        (x, y, z), (a, b, c, offset) = points.T / radius, nearest_planes.T
        residuals = a * x + b * y + c * z - offset / radius
        augmented_jacobian = jnp.stack([a, b, c, y * c - z * b, z * a - x * c, x * b - y * a, residuals])
        squared_residuals = jnp.square(residuals / _CAUCHY_SCALE)
        gram_matrix = einsum("an,bn->ab", augmented_jacobian * weights / (1 + squared_residuals), augmented_jacobian)
        return gram_matrix, jnp.sum(weights * jnp.log1p(squared_residuals))

    def run_iteration(camera_to_object: Pose, _: None) -> tuple[Pose, tuple[Pose, Array]]:
        gram_matrix, cost = build_normal_equations(camera_to_object)
        step = -solve_positive_definite(gram_matrix[:6, :6] + _DAMPING * jnp.eye(6), gram_matrix[:6, 6:])[:, 0]
        increment = Pose(convert_rotation_vector_to_matrix(step[3:]), radius * step[:3])
        return compose_poses(increment, camera_to_object), (camera_to_object, cost)

    iterates, costs = jax.lax.scan(run_iteration, initial_transform, length=_ITERATION_COUNT + 1)[1]
    best_transform = jax.tree.map(lambda leaf: leaf[jnp.argmin(jnp.nan_to_num(costs, nan=jnp.inf))], iterates)
    refined_pose = invert_pose(compose_poses(Pose(jnp.eye(3), center), best_transform))
    fit_score = jnp.exp(-jnp.nanmin(costs) / jnp.maximum(weights.sum(), 1e-9)) * (weights.sum() > 0)
    return refined_pose, fit_score
