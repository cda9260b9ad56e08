"""The EPro-PnP layer in eager PyTorch: batched tensors, full Jacobians, and LAPACK for the small matrices."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.baselines.rgbd import convert_wxyz_to_matrix

Z_MIN = 0.01


class ProblemBatch(NamedTuple):
    points: Tensor  # [B, N, 3]
    pixels: Tensor  # [B, N, 2]
    weights: Tensor  # [B, N, 2]
    intrinsics: Tensor  # [B, 3, 3]
    bounds: Tensor  # [B, 2, 2]
    delta: Tensor  # [B]


def build_problems(points: Tensor, pixels: Tensor, weights: Tensor, intrinsics: Tensor, bounds: Tensor) -> ProblemBatch:
    """Build a batch whose Huber threshold is computed from `pixels` and `weights`."""
    delta = 0.1 * weights.mean(dim=(1, 2)) * pixels.var(dim=1).sum(dim=1).sqrt()
    return ProblemBatch(points, pixels, weights, intrinsics, bounds, delta)


def _build_tangent_basis(wxyz: Tensor) -> Tensor:
    w, x, y, z = wxyz.unbind(-1)
    return torch.stack([x, y, z, -w, -z, y, z, -w, -x, -y, x, -w], dim=-1).unflatten(-1, (4, 3))


def _apply_step(pose: Tensor, step: Tensor) -> Tensor:
    updated_wxyz = pose[..., 3:] + (_build_tangent_basis(pose[..., 3:]) @ step[..., 3:, None])[..., 0]
    return torch.cat([pose[..., :3] + step[..., :3], F.normalize(updated_wxyz, dim=-1)], dim=-1)


def _evaluate_projections(batch: ProblemBatch, homogeneous_pixels: Tensor) -> tuple[Tensor, ...]:
    """Return the cost, clamped projections, clamped depths and weighted residuals of `homogeneous_pixels`."""
    z = homogeneous_pixels[..., 2:].clamp(min=Z_MIN)
    pixels = torch.minimum(torch.maximum(homogeneous_pixels[..., :2] / z, batch.bounds[:, :1]), batch.bounds[:, 1:])
    residuals = (pixels - batch.pixels) * batch.weights
    norms, delta = residuals.norm(dim=-1), batch.delta[:, None]
    cost = torch.where(norms <= delta, norms.square() / 2, delta * norms - delta.square() / 2).sum(-1)
    return cost, pixels, z, residuals


def compute_cost(batch: ProblemBatch, pose: Tensor) -> Tensor:
    """Return the Huber cost of `pose` [..., B, 7]."""
    linear_map, offset = (
        batch.intrinsics @ convert_wxyz_to_matrix(pose[..., 3:]),
        batch.intrinsics @ pose[..., :3, None],
    )
    return _evaluate_projections(batch, batch.points @ linear_map.mT + offset.mT)[0]


def linearize_cost(batch: ProblemBatch, pose: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cost, the Jacobian [B, 2N, 6] and the residuals [B, 2N, 1] at `pose`."""
    rotated_points = batch.points @ convert_wxyz_to_matrix(pose[:, 3:]).mT
    cost, pixels, z, residuals = _evaluate_projections(
        batch, (rotated_points + pose[:, None, :3]) @ batch.intrinsics.mT
    )
    intrinsics = batch.intrinsics[:, None, :2].expand(-1, z.shape[1], -1, -1)
    derivatives = torch.cat([intrinsics[..., :2], intrinsics[..., 2:] - pixels[..., None]], dim=-1) / z[..., None]
    a, b, c = (2 * rotated_points).unbind(-1)
    zero = torch.zeros_like(a)
    cross_matrix = torch.stack([zero, -c, b, c, zero, -a, -b, a, zero], dim=-1).unflatten(-1, (3, 3))
    clamp_mask = (z == Z_MIN) | (pixels == batch.bounds[:, :1]) | (pixels == batch.bounds[:, 1:])
    jacobian = torch.cat([derivatives, derivatives @ cross_matrix], dim=-1).masked_fill(clamp_mask[..., None], 0)
    robust_scale = (batch.delta[:, None] / residuals.norm(dim=-1).clamp(min=1e-10)).clamp(max=1).sqrt()[..., None]
    scaled_jacobian = (jacobian * (robust_scale * batch.weights)[..., None]).flatten(1, 2)
    return cost, scaled_jacobian, (robust_scale * residuals).flatten(1)[..., None]


@torch.no_grad()
def run_levenberg_marquardt(batch: ProblemBatch, pose: Tensor, iteration_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Refine `pose` for `iteration_count` iterations, and return the result, its cost and its covariance."""
    state = [pose.clone(), *linearize_cost(batch, pose)]
    radius, radius_divisor = torch.full_like(batch.delta, 30), torch.full_like(batch.delta, 2)
    for _ in range(iteration_count):
        pose, cost, jacobian, residuals = state
        hessian, gradient = jacobian.mT @ jacobian, jacobian.mT @ residuals
        damping = hessian.diagonal(dim1=1, dim2=2).clamp(1e-6, 1e32) / radius[:, None] + 1e-5
        step = -torch.linalg.solve(hessian + torch.diag_embed(damping), gradient)
        candidate_pose = _apply_step(pose, step[..., 0])
        candidate_state = [candidate_pose, *linearize_cost(batch, candidate_pose)]
        predicted_reduction = -(step.mT @ (hessian @ step / 2 + gradient)).flatten()
        gain_ratio = (cost - candidate_state[1]) / predicted_reduction
        is_accepted = (gain_ratio >= 1e-3) & (predicted_reduction > 0)
        for current, candidate in zip(state, candidate_state):
            current[is_accepted] = candidate[is_accepted]
        accepted_radius = (radius / (1 - (2 * gain_ratio - 1) ** 3).clamp(min=1 / 3)).clamp(1e-5, 1e16)
        radius = torch.where(is_accepted, accepted_radius, radius.clamp(1e-5, 1e16) / radius_divisor)
        radius_divisor = torch.where(is_accepted, 2, 2 * radius_divisor)
    return state[0], state[1], torch.linalg.inv(state[2].mT @ state[2] + 1e-5 * torch.eye(6))


@torch.no_grad()
def _initialize_from_subsets(batch: ProblemBatch, proposal_count: int = 4) -> Tensor:
    rays = F.pad(batch.pixels, (0, 1), value=1) @ torch.linalg.inv(batch.intrinsics).mT
    translation = rays.mean(1) * (2 / 3) ** 0.5 * (batch.points.std(1).norm(dim=1) / rays.std(1).norm(dim=1))[:, None]
    tiled_batch = ProblemBatch(*(tensor.repeat(proposal_count, *[1] * (tensor.ndim - 1)) for tensor in batch))
    indices = torch.arange(len(tiled_batch.delta))[:, None], torch.multinomial(tiled_batch.weights.mean(-1), 16)
    initial_poses = torch.cat(
        [translation.repeat(proposal_count, 1), F.normalize(torch.randn(len(tiled_batch.delta), 4))], dim=1
    )
    subset_batch = ProblemBatch(*(tensor[indices] for tensor in tiled_batch[:3]), *tiled_batch[3:])
    poses = run_levenberg_marquardt(subset_batch, initial_poses, 3)[0]
    poses = poses.unflatten(0, (proposal_count, -1))
    return poses[compute_cost(batch, poses).argmin(0), torch.arange(len(translation))]


def _factorize_matrix(matrix: Tensor) -> Tensor:
    factor, error_codes = torch.linalg.cholesky_ex(matrix)
    return torch.where(error_codes[:, None, None] > 0, torch.eye(matrix.shape[-1]), factor)


def _factorize_regularized_scatter(scatter: Tensor) -> Tensor:
    return _factorize_matrix(scatter + 1e-3 * scatter.det()[:, None, None] ** 0.25 * torch.eye(4))


def _compute_log_density(center: Tensor, translation_factor: Tensor, rotation_factor: Tensor, poses: Tensor) -> Tensor:
    translation_term, rotation_term = (
        torch.linalg.solve_triangular(factor, offsets.permute(1, 2, 0), upper=False).square().sum(1).T
        for factor, offsets in ((translation_factor, poses[..., :3] - center), (rotation_factor, poses[..., 3:]))
    )
    log_determinant = sum(
        factor.diagonal(dim1=1, dim2=2).log().sum(1) for factor in (translation_factor, rotation_factor)
    )
    log_normalizer = math.lgamma(3) - math.lgamma(1.5) - 1.5 * math.log(3 * math.pi) - math.log(2 * math.pi**2)
    return log_normalizer - log_determinant - 3 * (translation_term / 3).log1p() - 2 * rotation_term.log()


@torch.no_grad()
def _fit_proposal(poses: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    weights, q = log_weights.softmax(0)[..., None], poses[..., 3:]
    center = (weights * poses[..., :3]).sum(0)
    offsets, scatter = poses[..., :3] - center, torch.eye(4)
    for _ in range(3):
        tyler_weights = weights / (q[..., None, :] @ torch.linalg.inv(scatter) @ q[..., None])[..., 0].clamp(min=1e-5)
        scatter = ((tyler_weights / tyler_weights.sum(0) * q)[..., None] * q[..., None, :]).sum(0) + 1e-5 * torch.eye(4)
    translation_factor = _factorize_matrix(((weights * offsets)[..., None] * offsets[..., None, :]).sum(0))
    return center, translation_factor, _factorize_regularized_scatter(scatter)


def run_training_forward(batch: ProblemBatch, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return per object the Monte Carlo loss of `target` (512 samples) and the pose after one differentiable step."""
    random_pose, target_cost = _initialize_from_subsets(batch), compute_cost(batch, target)
    initial_pose = torch.where((target_cost < compute_cost(batch, random_pose))[:, None], target, random_pose)
    optimal_pose, _, covariance = run_levenberg_marquardt(batch, initial_pose, 5)
    _, jacobian, residuals = linearize_cost(batch, optimal_pose)
    step = -torch.linalg.solve(jacobian.mT @ jacobian + 1e-5 * torch.eye(6), jacobian.mT @ residuals)
    basis = _build_tangent_basis(optimal_pose[:, 3:])
    scatter = torch.linalg.inv(basis @ torch.linalg.inv(covariance[:, 3:, 3:]) @ basis.mT + torch.eye(4))
    scatter /= scatter.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    proposals = [
        (optimal_pose[:, :3], _factorize_matrix(covariance[:, :3, :3]), _factorize_regularized_scatter(scatter))
    ]
    round_poses, round_costs = [], []
    for round_number in range(1, 5):
        (center, translation_factor, rotation_factor), noise = proposals[-1], torch.randn(128, len(optimal_pose), 10, 1)
        translations = center + (translation_factor @ noise[:, :, :3])[..., 0] / noise[:, :, 7:].square().mean(2).sqrt()
        quaternions = F.normalize((rotation_factor @ noise[:, :, 3:7])[..., 0], dim=-1)
        round_poses.append(torch.cat([translations, quaternions], dim=-1))
        round_costs.append(compute_cost(batch, round_poses[-1]))
        poses = torch.cat(round_poses)
        log_densities = torch.stack([_compute_log_density(*proposal, poses) for proposal in proposals])
        log_mixture_density = log_densities.logsumexp(0) - math.log(round_number)
        log_weights = -torch.cat(round_costs) - log_mixture_density
        if round_number < 4:
            proposals.append(_fit_proposal(poses, log_weights))
    return target_cost + log_weights.logsumexp(0), _apply_step(optimal_pose, step[..., 0])
