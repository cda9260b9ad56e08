"""The public PnP solver: input validation, initialization, refinement and covariance estimation."""

import enum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import matmul, solve_positive_definite
from posejax.geometry.transforms import transform_points
from posejax.pnp.batches import Batch
from posejax.pnp.cost import Kernel, Problem, pack_pose, unpack_pose
from posejax.pnp.initializers import initialize_pose
from posejax.pnp.levenberg_marquardt import compute_pose_covariance, run_levenberg_marquardt
from posejax.pnp.outliers import find_outliers
from posejax.types import AnyArray, Pose


class Status(enum.IntEnum):
    """The result code of a solution: `OK`, or the cause of the failure."""

    OK = 0
    NOT_FINITE = 1  # A weight, the intrinsics, or a point with nonzero weight is NaN or infinite.
    TOO_FEW_POINTS = 2  # Fewer than 4 points have nonzero weight (fewer than 3, if they have depths).
    DEGENERATE = 3  # The points do not determine the pose, for example because they are collinear.
    BEHIND_CAMERA = 4  # At the optimal pose, a point with nonzero weight is behind the camera.


class Solution(NamedTuple):
    """The result of `solve`. Unless `status` is OK, `pose` is the identity, and `cost` and the variances are inf."""

    pose: Pose
    covariance: Array  # [6, 6]: translation in meters, then a camera-frame rotation vector in radians
    cost: Array
    status: Array  # a Status, as int32


def _is_degenerate(hessian: Array) -> Array:
    """Return whether `hessian` has a parameter that is linearly dependent on the others, at float32 precision."""
    scale = jax.lax.rsqrt(jnp.diag(hessian))
    variance_inflation = jnp.diag(solve_positive_definite(hessian * scale * scale[:, None], jnp.eye(6)))
    return ~jnp.all((variance_inflation > 0) & (variance_inflation < 1e5))


def _is_collinear(points: Array, point_mask: Array) -> Array:
    """Return whether the `points` [3, N] in `point_mask` deviate from a line by less than 1e-3 of their length."""
    centered_points = jnp.where(point_mask, points - matmul(points, point_mask / point_mask.sum())[:, None], 0)
    scatter = matmul(centered_points, centered_points.T)
    return ~(1 - jnp.sum(jnp.square(scatter / jnp.trace(scatter))) > 2e-6)


def _solve_problem(problem: Problem, initial_pose: Pose | None, iteration_count: int, triple_count: int) -> Solution:
    # Entries with zero weight may contain any value, including NaN: they represent padding and missing depths.
    point_mask = jnp.any(problem.weights != 0, axis=0)
    has_min_points = point_mask.sum() >= 4
    if problem.depths is not None:
        depth_mask = point_mask & jnp.isfinite(problem.depths) & (problem.depths > 0) & (problem.depth_weights != 0)
        problem = problem.replace(
            depths=jnp.where(depth_mask, problem.depths, 0),
            depth_weights=jnp.where(depth_mask, problem.depth_weights, 0),
        )
        has_min_points |= depth_mask.sum() >= 3
    problem = problem.replace(
        points=jnp.where(point_mask, problem.points, 0), pixels=jnp.where(point_mask, problem.pixels, 0)
    )
    is_finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((problem, initial_pose))]).all()
    if triple_count and initial_pose is None:
        outlier_mask = find_outliers(problem, triple_count)
        problem = problem.replace(
            weights=jnp.where(outlier_mask, 0, problem.weights),
            depth_weights=None if problem.depths is None else jnp.where(outlier_mask, 0, problem.depth_weights),
        )
        point_mask &= ~outlier_mask

    packed_initial_pose = initialize_pose(problem) if initial_pose is None else pack_pose(initial_pose)
    packed_pose, cost, hessian = run_levenberg_marquardt(problem, packed_initial_pose, iteration_count)
    pose = unpack_pose(packed_pose)
    behind_camera = jnp.any(point_mask & (transform_points(pose, problem.points.T)[:, 2] <= problem.z_min))
    status = jnp.select(
        [
            ~is_finite,
            ~has_min_points,
            _is_collinear(problem.points, point_mask),
            behind_camera,
            _is_degenerate(hessian),
        ],
        [
            Status.NOT_FINITE,
            Status.TOO_FEW_POINTS,
            Status.DEGENERATE,
            Status.BEHIND_CAMERA,
            Status.DEGENERATE,
        ],
        Status.OK,
    )
    success_values = (pose, compute_pose_covariance(hessian), cost)
    failure_values = (Pose(jnp.eye(3), jnp.zeros(3)), jnp.diag(jnp.full(6, jnp.inf)), jnp.inf)
    pose, covariance, cost = jax.tree.map(partial(jnp.where, status == Status.OK), success_values, failure_values)
    return Solution(pose, covariance, cost, status.astype(jnp.int32))


@partial(jax.jit, static_argnames=("iterations", "kernel", "triples"))
def solve(
    points: AnyArray,
    pixels: AnyArray,
    intrinsics: AnyArray,
    weights: AnyArray = 1.0,
    *,
    depths: AnyArray = None,
    depth_weights: AnyArray = 300.0,
    initial: Pose | None = None,
    iterations: int = 10,
    kernel: Kernel = "huber",
    delta: AnyArray = 3.0,
    triples: int = 64,
) -> Solution:
    """Estimate the poses that project `points` to `pixels`. Leading axes are batch axes, and are broadcast.

    Args:
      points: [..., N, 3] in the object frame, in meters.
      pixels: [..., N, 2], undistorted.
      intrinsics: [..., 3, 3].
      weights: inverse standard deviations in pixels: a scalar, [..., N, 1] or [..., N, 2]. Zero excludes a point
        and its depth.
      depths: [..., N], the measured z coordinate per point, in meters. Zero or NaN marks a missing depth.
      depth_weights: inverse standard deviations of `depths` in meters: a scalar or [..., N].
      initial: the initial pose, which replaces the global initializer.
      iterations: the number of Levenberg-Marquardt steps.
      kernel: "huber", or "cauchy", which gives large outliers a weight close to zero.
      delta: the weighted residual above which the kernel is no longer quadratic.
      triples: the number of point triples sampled to detect gross outliers, which are then excluded. Outlier
        rejection is disabled if this is 0 or `initial` is set.

    A failed batch item is reported in `status` and does not affect the others. The result has no gradient.
    """
    if kernel not in ("huber", "cauchy"):
        raise ValueError(f"kernel must be 'huber' or 'cauchy', got {kernel!r}.")
    batch = Batch(points, pixels, intrinsics)
    problems = batch.build_problems(weights, delta).replace(kernel=kernel)
    if depths is not None:
        problems = problems.replace(
            depths=batch.flatten_array(depths, batch.point_count),
            depth_weights=batch.flatten_array(depth_weights, batch.point_count),
        )
    initial_poses = None if initial is None else batch.flatten_pose(initial)
    solve_item = partial(_solve_problem, iteration_count=iterations, triple_count=triples)
    return jax.tree.map(batch.unflatten_array, jax.vmap(solve_item)(*jax.lax.stop_gradient((problems, initial_poses))))
