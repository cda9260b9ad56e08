"""Adaptive multiple importance sampling of one object's pose (Cornuet et al., 2012), as implemented in EPro-PnP."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posejax.pnp.cost import Problem, compute_cost, compute_mean_cost_gradient
from posejax.pnp.proposals import Proposal


class ImportanceSamples(NamedTuple):
    """The weighted poses and the proposals of R sampling rounds, with S poses per round."""

    poses: Array  # [R * S, 7]
    log_weights: Array  # [R * S]: -cost - log(mean of the R proposal densities)
    proposals: Proposal  # [R]


def draw_importance_samples(problem: Problem, initial_proposal: Proposal, noise: Array) -> ImportanceSamples:
    """Draw poses from `noise` [R, S, 7], starting with `initial_proposal`.

    After every round, the proposal is refitted to all samples drawn so far.
    """
    round_count, round_size = noise.shape[:2]

    def run_round(round_index: Array, state: tuple[ImportanceSamples, Array]) -> tuple[ImportanceSamples, Array]:
        (poses, log_weights, proposals), costs = state
        fitted_proposal = Proposal.fit_samples(poses, jax.nn.softmax(log_weights))
        proposal = jax.tree.map(
            lambda initial, fitted: jnp.where(round_index == 0, initial, fitted), initial_proposal, fitted_proposal
        )
        proposals = jax.tree.map(lambda stacked, leaf: stacked.at[round_index].set(leaf), proposals, proposal)
        round_poses = proposal.transform_noise(noise[round_index])
        poses = jax.lax.dynamic_update_slice(poses, round_poses, (round_index * round_size, 0))
        costs = jax.lax.dynamic_update_slice(
            costs, jax.vmap(compute_cost, (None, 0))(problem, round_poses), (round_index * round_size,)
        )
        log_densities = jax.vmap(Proposal.compute_log_density, (0, None))(proposals, poses)
        round_mask = jnp.arange(round_count)[:, None] <= round_index
        log_mixture_density = jax.nn.logsumexp(log_densities, axis=0, where=round_mask) - jnp.log(round_index + 1)
        return ImportanceSamples(poses, -costs - log_mixture_density, proposals), costs

    placeholder_samples = ImportanceSamples(
        jnp.zeros((round_count * round_size, 7)).at[:, 3].set(1),
        jnp.zeros(round_count * round_size),
        jax.tree.map(lambda leaf: jnp.stack([leaf] * round_count), initial_proposal),
    )
    initial_state = placeholder_samples, jnp.full(round_count * round_size, jnp.inf)
    return jax.lax.fori_loop(0, round_count, run_round, initial_state)[0]


@jax.custom_vjp
def compute_log_integral(problem: Problem, poses: Array, log_weights: Array) -> Array:
    """Return the logsumexp of `log_weights`. The gradient propagates to `problem` through the costs of `poses`."""
    return jax.nn.logsumexp(log_weights)


def _compute_log_integral_vjp(primals: tuple[Problem, Array, Array], cotangent: Array) -> tuple[Problem, None, None]:
    problem, poses, log_weights = primals
    lane_count = math.gcd(len(poses), 8)  # Poses processed in parallel, to amortize the kernel launch overhead.
    pose_weights = -cotangent * jax.nn.softmax(log_weights).reshape(lane_count, -1)
    lane_poses = poses.reshape(lane_count, -1, 7)
    lane_gradients = jax.vmap(compute_mean_cost_gradient, (None, 0, 0))(problem, lane_poses, pose_weights)
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), lane_gradients), None, None


compute_log_integral.defvjp(lambda *primals: (jax.nn.logsumexp(primals[2]), primals), _compute_log_integral_vjp)
