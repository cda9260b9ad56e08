"""EPro-PnP's trust-region solver. The iteration count is fixed, so all batch items run the same operations."""

import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import solve_positive_definite
from posejax.geometry.platforms import iterate_function
from posejax.pnp.cost import Problem, apply_step, build_normal_equations, linearize_cost

_RIDGE = 1e-5


def _compute_step(hessian: Array, gradient: Array, damping: Array | float = 0.0) -> Array:
    return -solve_positive_definite(hessian + jnp.eye(6) * (damping + _RIDGE), gradient[:, None])[:, 0]


def compute_step_covariance(hessian: Array) -> Array:
    """Return the covariance [6, 6] of a step, given `hessian` = J^T J."""
    return solve_positive_definite(hessian + _RIDGE * jnp.eye(6), jnp.eye(6))


def compute_pose_covariance(hessian: Array) -> Array:
    """Return the covariance [6, 6] of the translation and a camera-frame rotation vector, given `hessian` = J^T J."""
    step_scale = jnp.array([1, 1, 1, -2, -2, -2])
    return compute_step_covariance(hessian) * step_scale * step_scale[:, None]


def take_gauss_newton_step(problem: Problem, pose: Array, mask_clamped: bool = True) -> Array:
    """Return `pose` after one undamped, differentiable step."""
    return apply_step(pose, _compute_step(*build_normal_equations(problem, pose, mask_clamped)))


def run_levenberg_marquardt(problem: Problem, pose: Array, iteration_count: int) -> tuple[Array, Array, Array]:
    """Refine `pose`, and return the result, its cost and its J^T J. Rejected steps count toward `iteration_count`."""

    def run_iteration(state: tuple[Array, ...]) -> tuple[Array, ...]:
        pose, cost, hessian, gradient, radius, radius_divisor = state
        step = _compute_step(hessian, gradient, jnp.clip(jnp.diag(hessian), 1e-6, 1e32) / radius)
        candidate_pose = apply_step(pose, step)
        linearization = linearize_cost(problem, candidate_pose)
        predicted_reduction = -jnp.sum(step * (jnp.sum(hessian * step, axis=1) / 2 + gradient))
        gain_ratio = (cost - linearization[0]) / predicted_reduction
        is_accepted = (gain_ratio >= 1e-3) & (predicted_reduction > 0)
        accepted_radius = jnp.clip(radius / jnp.maximum(1 / 3, 1 - (2 * gain_ratio - 1) ** 3), 1e-5, 1e16)
        rejected_radius = jnp.clip(radius, 1e-5, 1e16) / radius_divisor
        accepted_state = candidate_pose, *linearization, accepted_radius, jnp.full_like(radius_divisor, 2)
        rejected_state = *state[:4], rejected_radius, 2 * radius_divisor
        return tuple(
            jnp.where(is_accepted, accepted, rejected) for accepted, rejected in zip(accepted_state, rejected_state)
        )

    initial_state = (pose, *linearize_cost(problem, pose), jnp.asarray(30, pose.dtype), jnp.asarray(2, pose.dtype))
    pose, cost, hessian, *_ = iterate_function(run_iteration, tuple[Array, ...](initial_state), iteration_count)
    return pose, cost, hessian
