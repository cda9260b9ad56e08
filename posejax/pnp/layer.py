"""The differentiable EPro-PnP layer (Chen et al., 2022): losses on the pose distribution given correspondences."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.numerics import compute_norm
from posejax.pnp.amis import ImportanceSamples, compute_log_integral, draw_importance_samples
from posejax.pnp.batches import Batch
from posejax.pnp.cost import Problem, compute_cost, pack_pose, unpack_pose
from posejax.pnp.initializers import initialize_pose, select_lowest_cost_pose
from posejax.pnp.levenberg_marquardt import compute_step_covariance, run_levenberg_marquardt, take_gauss_newton_step
from posejax.pnp.proposals import Proposal, draw_noise
from posejax.pnp.random_samples import initialize_from_subsets, sample_initial_guesses
from posejax.pnp.weights import adaptive_delta
from posejax.types import AnyArray, Pose

ROUND_COUNT = 4
_SMOOTH_L1_THRESHOLD = 0.05  # meters
_MAX_COST = 1e7  # Above this value, float32 cannot resolve the difference of two costs.


class PoseLoss(NamedTuple):
    """The losses per batch item. Where `valid` is False, the losses and their gradients are zero."""

    monte_carlo: Array  # the negative log likelihood of the ground-truth pose, plus the log of the sample count
    translation: Array  # derivative regularization: the smooth L1 distance after one additional Gauss-Newton step
    rotation: Array  # derivative regularization: 1 - cos(rotation error) after the same step
    valid: Array


class PoseSamples(NamedTuple):
    """Weighted samples of the pose distribution given the correspondences."""

    poses: Pose  # [..., S]
    weights: Array  # [..., S], summing to 1. All are zero for a batch item that has no solution.


def _set_adaptive_delta(problem: Problem, delta_factor: float) -> Problem:
    return problem.replace(delta=adaptive_delta(problem.pixels.T, problem.weights.T, delta_factor))


def _zero_nan_padding(problem: Problem) -> Problem:
    """Replace NaN with 0 in the points and pixels of `problem` that have zero weight."""
    points, pixels = (
        jnp.where(jnp.isnan(coordinates) & jnp.all(problem.weights == 0, axis=0), 0, coordinates)
        for coordinates in (problem.points, problem.pixels)
    )
    return problem.replace(points=points, pixels=pixels)


def _sample_posterior(
    problem: Problem, initial_pose: Array, key: Array, sample_count: int, iteration_count: int
) -> tuple[Array, ImportanceSamples, Array]:
    """Return the pose optimized from `initial_pose`, `sample_count` samples around it, and a validity flag."""
    optimal_pose, _, hessian = run_levenberg_marquardt(problem, initial_pose, iteration_count)
    initial_proposal = Proposal.build_from_solution(optimal_pose, compute_step_covariance(hessian))
    noise = draw_noise(key, ROUND_COUNT, sample_count // ROUND_COUNT)
    samples = draw_importance_samples(problem, initial_proposal, noise)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((problem, optimal_pose, samples))]).all()
    return optimal_pose, samples, finite & (jnp.any(problem.weights > 0, axis=0).sum() >= 4)


def compute_regularization(problem: Problem, optimal_pose: Array, target: Array) -> tuple[Array, Array]:
    """Return the translation and rotation losses against `target` after one differentiable step from `optimal_pose`."""
    updated_pose = take_gauss_newton_step(problem, optimal_pose)
    distance = compute_norm(updated_pose[:3] - target[:3])
    clamped_distance = jnp.minimum(distance, _SMOOTH_L1_THRESHOLD)
    translation_loss = clamped_distance**2 / (2 * _SMOOTH_L1_THRESHOLD) + distance - clamped_distance
    return translation_loss, 2 * (1 - jnp.sum(updated_pose[3:] * target[3:]) ** 2)


def _compute_item_loss(
    problem: Problem, target: Array, key: Array, sample_count: int, proposal_count: int, delta_factor: float
) -> PoseLoss:
    problem = _zero_nan_padding(problem)
    detached_problem, target = jax.lax.stop_gradient((_set_adaptive_delta(problem, delta_factor), target))
    initializer_key, sample_key = jax.random.split(key)
    initial_guesses = sample_initial_guesses(initializer_key, detached_problem, proposal_count, 16)
    candidate_poses = jnp.stack([initialize_from_subsets(detached_problem, *initial_guesses), target])
    initial_pose = select_lowest_cost_pose(detached_problem, candidate_poses)
    optimal_pose, samples, valid = _sample_posterior(detached_problem, initial_pose, sample_key, sample_count, 5)
    valid &= compute_cost(detached_problem, target) < _MAX_COST

    def compute_losses(problem: Problem) -> Array:
        problem = _set_adaptive_delta(problem, delta_factor)
        target_cost = compute_cost(problem, target)
        negative_log_likelihood = target_cost + compute_log_integral(problem, samples.poses, samples.log_weights)
        return jnp.stack([negative_log_likelihood, *compute_regularization(problem, optimal_pose, target)])

    # Mask both the inputs and the outputs with `valid`: masking only the outputs propagates NaN to the gradients.
    masked_problem = _zero_nonfinite_gradients(jax.tree.map(lambda leaf: jnp.where(valid, leaf, 1), problem))
    losses = compute_losses(masked_problem)
    valid &= jnp.isfinite(losses).all()
    monte_carlo, translation, rotation = jnp.where(valid, losses, 0)
    return PoseLoss(monte_carlo, translation, rotation, valid)


@jax.custom_vjp
def _zero_nonfinite_gradients(problem: Problem) -> Problem:
    """Return `problem` unchanged, and zero its non-finite gradients, such as those of a singular Gauss-Newton step."""
    return problem


_zero_nonfinite_gradients.defvjp(
    lambda problem: (problem, None),
    lambda _, gradient: (jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), gradient),),
)


def _build_item_keys(key: Array, batch: Batch, sample_count: int) -> Array:
    """Validate `sample_count` and return one random key per item of `batch`."""
    if sample_count < ROUND_COUNT or sample_count % ROUND_COUNT:
        raise ValueError(
            f"samples must be a positive multiple of {ROUND_COUNT}, the number of sampling rounds, got {sample_count}."
        )
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    return key.reshape(-1) if key.ndim else jax.random.split(key, int(np.prod(batch.shape)))


@partial(jax.jit, static_argnames=("samples", "proposals", "delta_factor"))
def pose_loss(
    key: Array,
    points: AnyArray,
    pixels: AnyArray,
    intrinsics: AnyArray,
    weights: AnyArray,
    target: Pose,
    *,
    bounds: AnyArray = None,
    samples: int = 512,
    proposals: int = 4,
    delta_factor: float = 0.1,
) -> PoseLoss:
    """Compute the losses of weighted correspondences given `target`.

    Gradients propagate to `points`, `pixels` and `weights`.

    Args:
      key: one random key, or one per batch item.
      points, pixels, intrinsics, weights: as for `solve`.
      target: the ground-truth poses.
      bounds: [..., 2, 2], the minimum and maximum pixel coordinates, to which projections are clamped.
      samples: the number of pose samples that estimate the normalizing integral.
      proposals: the number of random initializations. The solver starts from the result or from `target`, whichever
        has the lower cost.
      delta_factor: the `factor` of `adaptive_delta`.
    """
    batch = Batch(points, pixels, intrinsics)
    problems = batch.build_problems(weights, 0)
    problems = problems.replace(bounds=None if bounds is None else batch.flatten_array(bounds, 2, 2))
    compute_loss = partial(
        _compute_item_loss, sample_count=samples, proposal_count=proposals, delta_factor=delta_factor
    )
    packed_targets = jax.vmap(pack_pose)(batch.flatten_pose(target))
    losses = jax.vmap(compute_loss)(problems, packed_targets, _build_item_keys(key, batch, samples))
    return jax.tree.map(batch.unflatten_array, losses)


@partial(jax.jit, static_argnames="samples")
def sample_poses(
    key: Array,
    points: AnyArray,
    pixels: AnyArray,
    intrinsics: AnyArray,
    weights: AnyArray = 1.0,
    *,
    samples: int = 512,
    delta: AnyArray = 3.0,
) -> PoseSamples:
    """Draw `samples` weighted poses from the density exp(-cost), around its global mode.

    `points`, `pixels`, `intrinsics`, `weights` and `delta` are as for `solve`.
    """

    def sample_item_poses(problem: Problem, key: Array) -> PoseSamples:
        problem = _zero_nan_padding(problem)
        _, item_samples, valid = _sample_posterior(problem, initialize_pose(problem), key, samples, 10)
        poses = jnp.where(valid, item_samples.poses, jnp.eye(7)[3])
        return PoseSamples(jax.vmap(unpack_pose)(poses), jnp.where(valid, jax.nn.softmax(item_samples.log_weights), 0))

    batch = Batch(points, pixels, intrinsics)
    problems = jax.lax.stop_gradient(batch.build_problems(weights, delta))
    pose_samples = jax.vmap(sample_item_poses)(problems, _build_item_keys(key, batch, samples))
    return jax.tree.map(batch.unflatten_array, pose_samples)
