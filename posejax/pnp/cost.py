"""The robust reprojection cost of one pose and its linearization, in EPro-PnP's parameterization.

A packed pose is a 7-vector: the translation, then a unit wxyz quaternion. A step is a 6-vector: a translation, then
d_r, which rotates the object in the camera frame by the rotation vector -2 d_r. Points are indexed by the last axis
of every array, which allows XLA to vectorize over them.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from posejax.geometry.numerics import compute_safe_sqrt, einsum, matmul, normalize_vectors
from posejax.geometry.platforms import materialize_array
from posejax.geometry.transforms import build_cross_matrix, convert_matrix_to_wxyz, convert_wxyz_to_matrix
from posejax.types import AnyArray, Pose

Kernel = Literal["huber", "cauchy"]


class Problem(struct.PyTreeNode):
    """The weighted correspondences of one object."""

    points: Array  # [3, N] in the object frame
    pixels: Array  # [2, N]
    weights: Array  # [2, N], in 1 / pixels
    intrinsics: Array  # [3, 3]
    delta: AnyArray  # The weighted residual above which the kernel is no longer quadratic.
    depths: Array | None = None  # [N]: the measured z coordinate per point
    depth_weights: AnyArray = None  # [N], in 1 / meters
    bounds: Array | None = None  # [2, 2]: the minimum and maximum pixel coordinates, to which projections are clamped
    z_min: float = struct.field(pytree_node=False, default=0.01)
    kernel: Kernel = struct.field(pytree_node=False, default="huber")


def pack_pose(pose: Pose) -> Array:
    """Convert `pose` to a 7-vector of translation and wxyz quaternion."""
    return jnp.concatenate([pose.translation, convert_matrix_to_wxyz(pose.rotation)])


def unpack_pose(pose: Array) -> Pose:
    """Convert the 7-vector `pose` to a `Pose`."""
    return Pose(convert_wxyz_to_matrix(pose[3:]), pose[:3])


def build_tangent_basis(wxyz: Array) -> Array:
    """Return the [4, 3] matrix that maps d_r to an increment of the quaternion `wxyz`."""
    return jnp.concatenate([wxyz[None, 1:], build_cross_matrix(wxyz[1:]) - wxyz[0] * jnp.eye(3)])


def apply_step(pose: Array, step: Array) -> Array:
    """Return `pose` [7] updated by `step` [6]."""
    updated_wxyz = pose[3:] + jnp.sum(build_tangent_basis(pose[3:]) * step[3:], axis=1)
    return jnp.concatenate([pose[:3] + step[:3], normalize_vectors(updated_wxyz)])


def _apply_matrix(matrix: Array, points: AnyArray) -> Array:
    """Multiply `matrix` [R, 3] by `points` [3, N].

    Elementwise multiply-adds fuse with adjacent operations and never run at reduced precision.
    """
    return matrix[:, 0, None] * points[0] + matrix[:, 1, None] * points[1] + matrix[:, 2, None] * points[2]


def _build_projection_matrix(problem: Problem, pose: Array) -> Array:
    """Return the [3, 4] matrix that maps the object frame at `pose` to homogeneous pixel coordinates."""
    return matmul(problem.intrinsics, jnp.column_stack(unpack_pose(pose)))


def _apply_projection(problem: Problem, projection_matrix: Array) -> tuple[Array, Array]:
    """Return the clamped projections [2, N] and the unclamped depths [N] of the points under `projection_matrix`."""
    homogeneous_xy, (z,) = (
        _apply_matrix(rows, problem.points) + rows[:, 3:] for rows in (projection_matrix[:2], projection_matrix[2:])
    )
    pixels = homogeneous_xy * (1 / jnp.maximum(z, problem.z_min))
    if problem.bounds is not None:
        pixels = jnp.clip(pixels, problem.bounds[0, :, None], problem.bounds[1, :, None])
    return pixels, z


def _project_points(problem: Problem, pose: Array) -> tuple[Array, Array]:
    return _apply_projection(problem, _build_projection_matrix(problem, pose))


def _is_within_bounds(problem: Problem, pixels: Array) -> Array | bool:
    """Return a mask of the coordinates of `pixels` [2, N] that are strictly inside `problem.bounds`."""
    return problem.bounds is None or (pixels > problem.bounds[0, :, None]) & (pixels < problem.bounds[1, :, None])


def _evaluate_kernel(problem: Problem, squared_residuals: Array) -> tuple[Array, Array]:
    """Return the robust costs of `squared_residuals`, and the least-squares weights that give the same gradient."""
    delta = problem.delta
    if problem.kernel == "cauchy":
        return delta**2 / 2 * jnp.log1p(squared_residuals / delta**2), 1 / (1 + squared_residuals / delta**2)
    norms = compute_safe_sqrt(squared_residuals)
    clamped_norms = jnp.minimum(norms, delta)
    return clamped_norms * (norms - clamped_norms / 2), jnp.minimum(1, delta / jnp.maximum(norms, 1e-10))


def compute_squared_errors(problem: Problem, pose: Array) -> Array:
    """Return the squared weighted reprojection error per point at `pose`, [N]."""
    residuals = problem.weights * (_project_points(problem, pose)[0] - problem.pixels)
    return residuals[0] ** 2 + residuals[1] ** 2


def compute_cost(problem: Problem, pose: Array) -> Array:
    """Return the sum of the robust kernel over all weighted residuals at `pose`."""
    costs = _evaluate_kernel(problem, compute_squared_errors(problem, pose))[0]
    if problem.depths is not None:
        z = _project_points(problem, pose)[1]
        costs += _evaluate_kernel(problem, jnp.square(problem.depth_weights * (z - problem.depths)))[0]
    return costs.sum()


def build_normal_equations(problem: Problem, pose: Array, mask_clamped: bool = True) -> tuple[Array, Array]:
    """Return J^T J [6, 6] and J^T r [6] of the robustly scaled residuals at `pose`.

    `mask_clamped` zeroes the Jacobian rows of clamped projections, whose exact derivative is zero.
    """
    return linearize_cost(problem, pose, mask_clamped)[1:]


def linearize_cost(problem: Problem, pose: Array, mask_clamped: bool = True) -> tuple[Array, Array, Array]:
    """Compute the cost, J^T J and J^T r at `pose` in one pass over the points."""
    pixels, z = _project_points(problem, pose)
    residuals = problem.weights * (pixels - problem.pixels)
    costs, robust_weights = _evaluate_kernel(problem, residuals[0] ** 2 + residuals[1] ** 2)
    robust_scale = compute_safe_sqrt(robust_weights)
    row_scale = robust_scale * problem.weights / jnp.maximum(z, problem.z_min)
    if mask_clamped:
        row_scale = jnp.where((z > problem.z_min) & _is_within_bounds(problem, pixels), row_scale, 0)
    # The derivatives of the residuals with respect to the x, y and z coordinates in the camera frame.
    intrinsics = problem.intrinsics[:2, :, None]
    derivatives = row_scale * intrinsics[:, 0], row_scale * intrinsics[:, 1], row_scale * (intrinsics[:, 2] - pixels)
    lever_arms = 2 * _apply_matrix(convert_wxyz_to_matrix(pose[3:]), problem.points)
    gram_matrix = _compute_gram_matrix(derivatives, robust_scale * residuals, costs / 2, lever_arms)
    if problem.depths is not None:
        depth_residuals = problem.depth_weights * (z - problem.depths)[None]
        depth_costs, depth_robust_weights = _evaluate_kernel(problem, depth_residuals**2)
        depth_scale, zeros = compute_safe_sqrt(depth_robust_weights), jnp.zeros_like(depth_residuals)
        depth_derivatives = zeros, zeros, depth_scale * problem.depth_weights
        gram_matrix += _compute_gram_matrix(depth_derivatives, depth_scale * depth_residuals, depth_costs, lever_arms)
    return gram_matrix[7, 7], gram_matrix[:6, :6], gram_matrix[:6, 6]


def _compute_gram_matrix(derivatives: tuple[Array, ...], residuals: Array, costs: Array, lever_arms: Array) -> Array:
    """Return the Gram matrix [8, 8] of the Jacobian, `residuals` and the square roots of `costs`.

    `derivatives` and `residuals` have shape [K, N]. Flattening these two axes would prevent vectorization.
    """
    (dx, dy, dz), (x, y, z) = derivatives, lever_arms
    sqrt_costs = jnp.broadcast_to(jax.lax.stop_gradient(jnp.sqrt(costs)), residuals.shape)
    rows = jnp.stack([dx, dy, dz, dy * z - dz * y, dz * x - dx * z, dx * y - dy * x, residuals, sqrt_costs], axis=1)
    return einsum("kan,kbn->kab", rows, rows).sum(axis=0)


def compute_mean_cost_gradient(problem: Problem, poses: Array, pose_weights: Array) -> Problem:
    """Return the gradient with respect to `problem` of the Huber costs of `poses` [S, 7], summed with `pose_weights`.

    `pose_weights` has shape [S], and `problem` must have no depths. The gradient is analytic because autodiff would
    store about 12 arrays of S x N values. On a CPU, the poses are processed sequentially.
    """

    @jax.jit
    def compute_pose_terms(projection_matrix: Array, pose_weight: Array) -> tuple[Array, ...]:
        pixels, z = _apply_projection(problem, projection_matrix)
        pixel_errors = materialize_array(pixels - problem.pixels)
        residuals = problem.weights * pixel_errors
        clamped_norms = jnp.maximum(compute_safe_sqrt(residuals[0] ** 2 + residuals[1] ** 2), problem.delta)
        residual_gradient = pose_weight * problem.delta / clamped_norms * residuals
        inverse_depths = 1 / jnp.maximum(z, problem.z_min)
        # The gradients with respect to the homogeneous pixel coordinates.
        xy_gradient = materialize_array(
            jnp.where(_is_within_bounds(problem, pixels), residual_gradient * problem.weights * inverse_depths, 0)
        )
        z_terms = materialize_array(xy_gradient * (pixel_errors + problem.pixels))
        z_gradient = materialize_array(jnp.where(z > problem.z_min, -z_terms[0] - z_terms[1], 0))
        delta_gradient = pose_weight * (clamped_norms - problem.delta)
        point_gradient = _apply_matrix(projection_matrix.T[:3], (*xy_gradient, z_gradient))
        return point_gradient, -residual_gradient * problem.weights, residual_gradient * pixel_errors, delta_gradient

    zeros = jax.tree.map(jnp.zeros_like, problem)
    pose_inputs = jax.vmap(_build_projection_matrix, (None, 0))(problem, poses), pose_weights

    def sum_terms_sequentially() -> tuple[Array, ...]:
        initial_sums: tuple[Array, ...] = zeros.points, zeros.pixels, zeros.weights, zeros.points[0]
        return jax.lax.scan(
            lambda sums, inputs: (tuple(map(jnp.add, sums, compute_pose_terms(*inputs))), None),
            initial_sums,
            pose_inputs,
        )[0]

    def sum_terms_vectorized() -> tuple[Array, ...]:
        return tuple(term.sum(axis=0) for term in jax.vmap(compute_pose_terms)(*pose_inputs))

    points, pixels, weights, delta = jax.lax.platform_dependent(
        cpu=sum_terms_sequentially, default=sum_terms_vectorized
    )
    return zeros.replace(points=points, pixels=pixels, weights=weights, delta=delta.sum())
