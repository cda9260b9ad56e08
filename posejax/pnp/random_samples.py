"""EPro-PnP's random-sample initializer (RSLM): a few solver iterations on weighted subsets, from random rotations."""

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.cameras import back_project
from posejax.geometry.numerics import normalize_vectors
from posejax.ops.noise import sample_normal, sample_uniform
from posejax.pnp.cost import Problem
from posejax.pnp.initializers import select_lowest_cost_pose
from posejax.pnp.levenberg_marquardt import run_levenberg_marquardt


def estimate_initial_translation(problem: Problem) -> Array:
    """Return the translation at which the projected standard deviation of the points equals that of the pixels."""
    rays = back_project(problem.intrinsics, problem.pixels.T).T
    point_std, ray_std = (jnp.sqrt(vectors.var(axis=1, ddof=1).sum()) for vectors in (problem.points, rays))
    return rays.mean(axis=1) * (2 / 3) ** 0.5 * point_std / jnp.maximum(ray_std, 1e-6)


def sample_initial_guesses(key: Array, problem: Problem, proposal_count: int, subset_size: int) -> tuple[Array, Array]:
    """Return point indices [proposal_count, subset_size] and random quaternions [proposal_count, 4].

    The indices are sampled by weight, without replacement.
    """
    weights = problem.weights.mean(axis=0)
    priorities = weights / -jnp.log(sample_uniform(key, (proposal_count, len(weights))))
    subsets = jax.lax.top_k(priorities, min(subset_size, len(weights)))[1]
    return subsets, normalize_vectors(sample_normal(key, (proposal_count, 4), 1))


def initialize_from_subsets(problem: Problem, subsets: Array, quaternions: Array, iteration_count: int = 3) -> Array:
    """Solve the point `subsets` from the initial `quaternions`. Return the pose with the lowest cost on all points."""
    translation = estimate_initial_translation(problem)

    def solve_subset(indices: Array, wxyz: Array) -> Array:
        subproblem = problem.replace(
            **{name: getattr(problem, name)[:, indices] for name in ("points", "pixels", "weights")}
        )
        return run_levenberg_marquardt(subproblem, jnp.concatenate([translation, wxyz]), iteration_count)[0]

    return select_lowest_cost_pose(problem, jax.vmap(solve_subset)(subsets, quaternions))
