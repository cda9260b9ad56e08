"""Global pose initializers, which require no prior estimate."""

import jax
import jax.numpy as jnp
import scipy
from jax import Array

from posejax.geometry.cameras import back_project
from posejax.geometry.numerics import einsum, matmul, normalize_vectors, solve_positive_definite, sum_unrolled
from posejax.geometry.platforms import iterate_function
from posejax.geometry.transforms import build_quaternion_form, convert_wxyz_to_matrix
from posejax.pnp.cost import Problem, apply_step, compute_cost


def _normalize_squared_weights(weights: Array) -> Array:
    """Return the squares of `weights` normalized to sum to 1, or zeros if all `weights` are 0."""
    return weights**2 / jnp.maximum(jnp.sum(weights**2), 1e-30)


def _build_pose(object_center: Array, wxyz: Array, camera_center: Array) -> Array:
    """Return the pose with rotation `wxyz` that maps `object_center` to the camera-frame point `camera_center`."""
    return jnp.concatenate([camera_center - matmul(convert_wxyz_to_matrix(wxyz), object_center), wxyz])


def initialize_from_depths(problem: Problem) -> Array:
    """Return the weighted rigid fit of `problem.points` to the back-projected depths (Horn, 1987)."""
    assert problem.depth_weights is not None
    weights = _normalize_squared_weights(problem.depth_weights)
    measured_points = back_project(problem.intrinsics, problem.pixels.T, problem.depths).T
    object_center, camera_center = matmul(problem.points, weights), matmul(measured_points, weights)
    cross_covariance = matmul((measured_points - camera_center[:, None]) * weights, problem.points.T - object_center)
    # Compute the dominant eigenvector by repeated squaring, because an exported function cannot call LAPACK.
    form = build_quaternion_form(normalize_vectors(cross_covariance.ravel()).reshape(3, 3)) + 3**0.5 * jnp.eye(4)
    form_power = jax.lax.fori_loop(0, 16, lambda _, x: matmul(x, x) / sum_unrolled((x * x).ravel()), form)
    return _build_pose(object_center, normalize_vectors(form_power[jnp.argmax(jnp.diag(form_power))]), camera_center)


def initialize_from_rays(problem: Problem) -> Array:
    """Return poses [24, 7] that locally minimize the distances between `problem.points` and their viewing rays.

    With the translation eliminated, that error is a quadratic form in the nine entries of the rotation matrix
    (Terzakis and Lourakis, SQPnP, 2020). The time to minimize it from uniformly spaced initial rotations is
    independent of the point count, and planar objects need no special case.
    """
    weights = _normalize_squared_weights(problem.weights.mean(axis=0))
    object_center = matmul(problem.points, weights)
    centered_points = problem.points - object_center[:, None]
    rays = normalize_vectors(back_project(problem.intrinsics, problem.pixels.T)).T
    projectors = jnp.eye(3)[:, :, None] - rays[:, None] * rays  # [3, 3, N]: remove the component parallel to the ray.
    rotation_terms = (projectors[:, :, None] * centered_points).reshape(3, 9, -1)
    # [3, 9]: maps the flattened rotation matrix to the optimal camera-frame position of `object_center`.
    translation_map = -solve_positive_definite(matmul(projectors, weights), matmul(rotation_terms, weights))
    error_map = rotation_terms + einsum("abn,bk->akn", projectors, translation_map)
    quadratic_form = einsum("akn,aln->kl", error_map * weights, error_map)
    quadratic_form /= jnp.trace(quadratic_form)

    def update_rotation(wxyz: Array) -> Array:
        rotation = convert_wxyz_to_matrix(wxyz)
        derivatives = -2 * jnp.cross(jnp.eye(3)[:, :, None], rotation[None], axis=1).reshape(3, 9)
        weighted_derivatives = matmul(derivatives, quadratic_form)
        hessian = matmul(weighted_derivatives, derivatives.T) + 1e-7 * jnp.eye(3)
        step = -solve_positive_definite(hessian, matmul(weighted_derivatives, rotation.reshape(9, 1)))[:, 0]
        return apply_step(jnp.pad(wxyz, (3, 0)), jnp.pad(step, (3, 0)))[3:]

    def find_local_minimum(initial_wxyz: Array) -> Array:
        wxyz = iterate_function(update_rotation, initial_wxyz.astype(centered_points.dtype), 12)
        return _build_pose(object_center, wxyz, matmul(translation_map, convert_wxyz_to_matrix(wxyz).ravel()))

    # The 24 rotations of the octahedral group. Every rotation is within 63 degrees of one of them.
    quaternions = scipy.spatial.transform.Rotation.create_group("O").as_quat(scalar_first=True)
    return jax.vmap(find_local_minimum)(jnp.asarray(quaternions, jnp.float32))


def select_lowest_cost_pose(problem: Problem, poses: Array) -> Array:
    """Return the pose with the lowest cost among `poses` [K, 7].

    Both the cost and the pose are checked for finiteness, because a fused clamp may not propagate NaN.
    """
    costs = jax.vmap(compute_cost, (None, 0))(problem, poses)
    return poses[jnp.argmin(jnp.where(jnp.isfinite(costs + poses.sum(axis=1)), costs, jnp.inf))]


def initialize_pose(problem: Problem) -> Array:
    """Return an initial pose. The ray initializer always runs, because all of `problem.depths` may be missing."""
    poses = initialize_from_rays(problem)
    if problem.depths is not None:
        poses = jnp.vstack([poses, initialize_from_depths(problem)])
    return select_lowest_cost_pose(problem, poses)
