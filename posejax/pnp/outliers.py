"""Detection of gross outliers by sample consensus over three-point pose hypotheses."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.cameras import back_project
from posejax.geometry.numerics import compute_safe_sqrt, matmul, normalize_vectors, sum_unrolled
from posejax.geometry.transforms import convert_axes_to_matrix
from posejax.pnp.cost import Problem, compute_squared_errors, pack_pose
from posejax.pnp.initializers import select_lowest_cost_pose
from posejax.pnp.levenberg_marquardt import run_levenberg_marquardt
from posejax.types import Pose

_MIN_INLIER_COUNT = 6  # A smaller set can be consistent with an incorrect pose by chance.


def _solve_p3p(points: Array, rays: Array, sign: Array) -> Array:
    """Return a pose that maps `points` [3, 3] onto the unit `rays`. `sign`, 1 or -1, selects the mirror solution.

    Under weak perspective about the first ray, the relative depths h of the other two points satisfy
    h h^T = s^2 G - M, where G and M are the Gram matrices of the edges and of their projections (Alter, 1994).
    Iteratively correcting the projections by h converges to the full perspective solution.
    """
    edges = points[1:] - points[0]
    projected_edges = rays[1:] / sum_unrolled(rays[1:] * rays[0])[:, None] - rays[0]
    g, relative_depths = jnp.sum(edges[:, None] * edges, axis=-1), jnp.zeros(2)
    for _ in range(4):
        corrected_edges = projected_edges * (1 + relative_depths[:, None])
        m = jnp.sum(corrected_edges[:, None] * corrected_edges, axis=-1)
        a, c = g[0, 0] * g[1, 1] - g[0, 1] ** 2, m[0, 0] * m[1, 1] - m[0, 1] ** 2
        b = (g[0, 0] * m[1, 1] + g[1, 1] * m[0, 0]) / 2 - g[0, 1] * m[0, 1]
        squared_scale = (b + compute_safe_sqrt(b * b - a * c)) / a
        outer_product = squared_scale * g - m
        relative_depths = sign * compute_safe_sqrt(jnp.diag(outer_product)) * jnp.where(outer_product[0] < 0, -1, 1)
    camera_edges = corrected_edges + relative_depths[:, None] * rays[0]
    rotation = matmul(convert_axes_to_matrix(camera_edges.ravel()), convert_axes_to_matrix(edges.ravel()).T)
    return pack_pose(Pose(rotation, rays[0] * jax.lax.rsqrt(squared_scale) - matmul(rotation, points[0])))


def find_outliers(problem: Problem, triple_count: int) -> Array:
    """Return a mask [N] of the points whose residual exceeds both 3 * `problem.delta` and 4 times the median.

    Residuals are evaluated at the consensus pose of `triple_count` point triples.
    """
    weights = problem.weights.mean(axis=0)
    cumulative_weights = jnp.cumsum(weights)
    thresholds = cumulative_weights[-1] * np.random.default_rng(0).random((triple_count, 3))
    triple_indices = jnp.searchsorted(cumulative_weights, thresholds, side="right")
    rays = normalize_vectors(back_project(problem.intrinsics, problem.pixels.T[triple_indices]))
    solve_triples = jax.vmap(jax.vmap(_solve_p3p, (None, None, 0)), (0, 0, None))
    poses = solve_triples(problem.points.T[triple_indices], rays, jnp.array([1.0, -1.0])).reshape(-1, 7)
    cauchy_problem = problem.replace(kernel="cauchy", depths=None, depth_weights=None)
    consensus_pose = run_levenberg_marquardt(cauchy_problem, select_lowest_cost_pose(cauchy_problem, poses), 5)[0]
    squared_errors = compute_squared_errors(problem, consensus_pose)
    point_mask = weights > 0
    median_squared_error = jnp.sort(jnp.where(point_mask, squared_errors, jnp.inf))[point_mask.sum() // 2]
    outlier_mask = squared_errors > jnp.maximum(9 * problem.delta**2, 16 * median_squared_error)
    return outlier_mask & (jnp.sum(point_mask & ~outlier_mask) >= _MIN_INLIER_COUNT)
