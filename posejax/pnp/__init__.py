"""Batched, compiled perspective-n-point (PnP) in pure JAX, which can be used without the rest of posejax."""

from posejax.pnp.layer import PoseLoss, PoseSamples, pose_loss, sample_poses
from posejax.pnp.solver import Solution, Status, solve
from posejax.pnp.weights import adaptive_delta, mean_weights, softmax_weights, update_normaliser

__all__ = [
    "PoseLoss",
    "PoseSamples",
    "Solution",
    "Status",
    "adaptive_delta",
    "mean_weights",
    "pose_loss",
    "sample_poses",
    "softmax_weights",
    "solve",
    "update_normaliser",
]
