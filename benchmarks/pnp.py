"""Benchmarks of the PnP layer against eager PyTorch, on 32 objects with 512 points per object."""

from typing import Any

import jax
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from benchmarks.baselines import epropnp
from benchmarks.harness import Case
from benchmarks.torch_device import add_synchronization, use_jax_device
from posejax import pnp
from posejax.pnp.cost import Problem, unpack_pose
from posejax.pnp.levenberg_marquardt import compute_step_covariance, run_levenberg_marquardt


def generate_inputs(object_count: int = 32, point_count: int = 512) -> list[np.ndarray]:
    """Return points, pixels, weights, intrinsics, bounds and ground-truth poses. 1/3 of the points are foreground."""
    rng = np.random.default_rng(0)
    intrinsics = np.tile([[572.0, 0, 325], [0, 573, 242], [0, 0, 1]], (object_count, 1, 1))
    rotations = Rotation.random(object_count, rng=rng)
    translations = rng.uniform([-0.1, -0.1, 0.7], [0.1, 0.1, 1.1], (object_count, 3))
    points = rng.uniform(-0.05, 0.05, (object_count, point_count, 3))
    homogeneous_pixels = (points @ rotations.as_matrix().mT + translations[:, None]) @ intrinsics.mT
    pixels = homogeneous_pixels[..., :2] / homogeneous_pixels[..., 2:]
    foreground_mask = rng.random((object_count, point_count, 1)) < 1 / 3
    points += rng.normal(size=points.shape) * np.where(foreground_mask, 0.002, 0.05)
    weights = rng.uniform(0.5, 1.5, pixels.shape) * np.where(foreground_mask, 0.3, 0.005)
    bounds = pixels.mean(axis=1, keepdims=True) + np.array([[-150], [150]])
    poses = np.hstack([translations, rotations.as_quat(scalar_first=True)])
    return [array.astype(np.float32) for array in (points, pixels, weights, intrinsics, bounds, poses)]


def build_levenberg_marquardt_case() -> Case:
    """Build the case for 5 Levenberg-Marquardt iterations, including the cost and the covariance."""

    @jax.jit
    @jax.vmap
    def run_posejax(points: Any, pixels: Any, weights: Any, intrinsics: Any, bounds: Any, initial_pose: Any) -> Any:
        problem = Problem(points.T, pixels.T, weights.T, intrinsics, pnp.adaptive_delta(pixels, weights), bounds=bounds)
        pose, cost, hessian = run_levenberg_marquardt(problem, initial_pose, 5)
        return pose, cost, compute_step_covariance(hessian)

    use_jax_device()
    arrays, (*tensors, initial_poses) = jax.device_put(generate_inputs()), map(torch.tensor, generate_inputs())
    run_baseline = add_synchronization(
        lambda: epropnp.run_levenberg_marquardt(epropnp.build_problems(*tensors), initial_poses, 5)
    )
    return Case(lambda: run_posejax(*arrays), run_baseline, "eager PyTorch")


def build_monte_carlo_case() -> Case:
    """Build the case for the forward and backward pass of the Monte Carlo loss.

    The forward pass includes random initialization, the solver, one Gauss-Newton step and 512 samples.
    """

    def compute_loss(learned_inputs: Any, pixels: Any, intrinsics: Any, bounds: Any, target: Any, key: Any) -> Any:
        losses = pnp.pose_loss(
            key, learned_inputs[0], pixels, intrinsics, learned_inputs[1], jax.vmap(unpack_pose)(target), bounds=bounds
        )
        return losses.monte_carlo.mean(), losses

    def run_baseline() -> None:
        learned_inputs = [tensors[i].detach().requires_grad_() for i in (0, 2)]
        problems = epropnp.build_problems(learned_inputs[0], tensors[1], learned_inputs[1], *tensors[3:5])
        epropnp.run_training_forward(problems, tensors[5])[0].mean().backward()

    use_jax_device()
    points, pixels, weights, *constant_inputs = jax.device_put(generate_inputs())
    tensors = list(map(torch.tensor, generate_inputs()))
    run_posejax, key = jax.jit(jax.grad(compute_loss, has_aux=True)), jax.random.key(0)
    return Case(
        lambda: run_posejax((points, weights), pixels, *constant_inputs, key),
        add_synchronization(run_baseline),
        "eager PyTorch",
    )
