"""Training losses of the hybrid method, for one example."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posejax import pnp
from posejax.geometry.cameras import project_points
from posejax.geometry.numerics import compute_norm, matmul
from posejax.geometry.transforms import compose_poses, invert_pose, transform_points
from posejax.inputs.point_sampling import sample_pixels
from posejax.layers.hybrid import Correspondences
from posejax.methods.hybrid.pose_fitting import INDEPENDENT_POINT_COUNT, compute_axis_weights, get_points_and_pixels
from posejax.pipeline.objects import ObjectArrays
from posejax.pnp.cost import Problem, pack_pose, unpack_pose
from posejax.pnp.levenberg_marquardt import take_gauss_newton_step
from posejax.types import Pose

_MONTE_CARLO_POINT_COUNT = 256


class TrainingTargets(NamedTuple):
    """The ground truth, in the camera frame of the output grid."""

    coordinates: Array  # [N, 3] in meters
    mask: Array  # [N]
    pose: Pose
    intrinsics: Array


def _select_nearest_symmetric_targets(
    targets: TrainingTargets, predicted_points: Array, symmetries: Array
) -> TrainingTargets:
    """Return `targets` transformed by the element of `symmetries` [S, 3, 4] that best matches `predicted_points`.

    The squared distance is linear in the second moments of the points, so the per-point cost is the same for 630
    symmetries as for 1.
    """
    if len(symmetries) == 1:
        return targets
    homogeneous_points = jnp.pad(targets.coordinates, ((0, 0), (0, 1)), constant_values=1)
    masked_points = homogeneous_points * targets.mask[:, None]
    target_moments = matmul(homogeneous_points.T, masked_points)
    cross_moments = matmul(jax.lax.stop_gradient(predicted_points).T, masked_points)
    costs = jnp.sum((matmul(symmetries, target_moments) - 2 * cross_moments) * symmetries, axis=(1, 2))
    best_symmetry = symmetries[jnp.argmin(costs)]
    transform = Pose(best_symmetry[:, :3], best_symmetry[:, 3])
    return targets._replace(
        coordinates=transform_points(transform, targets.coordinates),
        pose=compose_poses(targets.pose, invert_pose(transform)),
    )


def compute_losses(
    outputs: Correspondences, targets: TrainingTargets, model: ObjectArrays, key: Array, term_names: Collection[str]
) -> dict[str, Array]:
    """Return the three dense losses, plus "step" and "monte_carlo" if they are in `term_names`.

    Lengths are in object radii.
    """
    import optax  # Prediction does not need it.

    radius, (points, pixels) = model.diameters / 2, get_points_and_pixels(outputs, model)
    targets = _select_nearest_symmetric_targets(targets, points, model.symmetries)
    meters_per_pixel = transform_points(targets.pose, model.centers)[2] / targets.intrinsics[0, 0]
    if outputs.flow is None:
        error = jnp.abs(points - targets.coordinates).mean(axis=-1) / radius
    else:
        pixel_residuals = pixels - project_points(targets.intrinsics, transform_points(targets.pose, points))
        error = jnp.abs(pixel_residuals).mean(axis=-1) * meters_per_pixel / radius
    mask_weights = targets.mask / jnp.maximum(targets.mask.sum(), 1)
    # `log_error` is trained by a separate term: weighting the coordinate loss by it would let the network ignore
    # difficult views.
    error_ratio = (jax.lax.stop_gradient(error) + 1e-6) * jnp.exp(-outputs.log_error)
    terms = {
        "coordinates": jnp.sum(mask_weights * error),
        "uncertainty": jnp.sum(mask_weights * (error_ratio - jnp.log(error_ratio) - 1)),
        "foreground": optax.sigmoid_binary_cross_entropy(outputs.foreground, targets.mask).mean(),
    }
    foreground_weights = (
        targets.mask if outputs.log_weights is None else jax.nn.sigmoid(outputs.foreground) * (outputs.foreground > 0)
    )
    weights = foreground_weights * jnp.exp(-outputs.log_error) * meters_per_pixel / radius
    if "step" in term_names:
        detached_weights = jax.lax.stop_gradient(weights)
        isotropic_weights = jnp.stack([detached_weights, detached_weights], axis=1)
        axis_weights = isotropic_weights * compute_axis_weights(outputs, detached_weights)
        problem = Problem(points.T, pixels.T, axis_weights.T, targets.intrinsics, 1e6)
        updated_pose = unpack_pose(take_gauss_newton_step(problem, pack_pose(targets.pose)))
        model_points = model.points[:32]
        offsets = transform_points(updated_pose, model_points) - transform_points(targets.pose, model_points)
        displacement = compute_norm(offsets).mean() / radius
        # log1p(4 * x) / 4 is approximately x for small x.
        terms["step"] = jnp.log1p(4 * displacement) / 4 * ((foreground_weights > 0).sum() >= 16)
    if "monte_carlo" in term_names:
        indices = sample_pixels(targets.mask, _MONTE_CARLO_POINT_COUNT)
        scaled_weights = (INDEPENDENT_POINT_COUNT / _MONTE_CARLO_POINT_COUNT) ** 0.5 * weights[indices, None]
        loss = pnp.pose_loss(
            key, points[indices], pixels[indices], targets.intrinsics, scaled_weights, targets.pose, samples=64
        )
        terms["monte_carlo"] = loss.monte_carlo
    return terms
