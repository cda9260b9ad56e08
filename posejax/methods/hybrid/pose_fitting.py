"""Estimation of the pose, score and covariance from the hybrid network's correspondences."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from posejax import pnp
from posejax.geometry.cameras import back_project, create_pixel_grid, project_points
from posejax.geometry.icp import refine_with_icp
from posejax.geometry.numerics import compute_norm, matmul
from posejax.geometry.transforms import average_poses, transform_points
from posejax.inputs.crops import View
from posejax.layers.hybrid import Correspondences
from posejax.pipeline.objects import ObjectArrays
from posejax.pipeline.protocols import PoseEstimate
from posejax.types import Pose

INDEPENDENT_POINT_COUNT = 8  # Effective sample size per object: the errors of neighboring points are correlated.
MIN_POINT_COUNT = 8  # With fewer foreground points, the object is reported as not found.


def get_points_and_pixels(outputs: Correspondences, model: ObjectArrays) -> tuple[Array, Array]:
    """Return the object points [N, 3] of `outputs` in meters, and their pixel coordinates in the output grid."""
    grid_size = math.isqrt(len(outputs.coordinates))
    pixels = create_pixel_grid(grid_size, grid_size).reshape(-1, 2)
    points = outputs.coordinates * model.diameters / 2 + model.centers
    return points, pixels if outputs.flow is None else pixels + outputs.flow


def project_bounding_box(pose: Pose, intrinsics: Array, model: ObjectArrays) -> Array:
    """Return the 2D bounding box (x, y, width, height) of `model` at `pose`."""
    pixels = project_points(intrinsics, transform_points(pose, model.points))
    min_corner, max_corner = pixels.min(axis=0), pixels.max(axis=0)
    return jnp.concatenate([min_corner, max_corner - min_corner])


def compute_axis_weights(outputs: Correspondences, weights: Array) -> Array | float:
    """Return the learned per-axis factors [N, 2] for `weights` [N], normalized to preserve the total squared weight."""
    if outputs.log_weights is None:
        return 1.0
    factors, squared_weights = jnp.exp(outputs.log_weights), weights**2 + 1e-12
    return factors * jax.lax.rsqrt(matmul(squared_weights, factors**2).mean() / squared_weights.sum())


def fit_pose(
    outputs: Correspondences,
    depths: Array | None,
    grid_view: View,
    model: ObjectArrays,
    depth_weight: float,
    sensor_error: float | None,
) -> PoseEstimate:
    """Estimate the pose of one example from `outputs` and the optional sensor `depths` [N].

    If both `depths` and `sensor_error` are given, the pose is refined with ICP.
    """
    radius, (points, pixels) = model.diameters / 2, get_points_and_pixels(outputs, model)
    is_foreground, probabilities = outputs.foreground > 0, jax.nn.sigmoid(outputs.foreground)
    weights = jnp.where(is_foreground, probabilities, 0) / (jnp.exp(outputs.log_error) * radius)  # per meter
    # `meters_per_pixel`, estimated from the object's size in the image, converts `weights` to weights per pixel.
    mask_weights = is_foreground / jnp.maximum(is_foreground.sum(), 1)
    deviation_2d, deviation_3d = (
        matmul(mask_weights, compute_norm(x - matmul(mask_weights, x))) for x in (pixels, points)
    )
    meters_per_pixel = deviation_3d / deviation_2d
    solution = pnp.solve(
        points,
        pixels,
        grid_view.intrinsics,
        (weights * meters_per_pixel)[:, None] * compute_axis_weights(outputs, weights),
        depths=depths,
        depth_weights=depth_weight * weights,
        kernel="cauchy",
        delta=2.0,
        triples=0,
    )
    pose, found = solution.pose, (solution.status == pnp.Status.OK) & (is_foreground.sum() >= MIN_POINT_COUNT)
    camera_points = transform_points(pose, points)
    reprojection_errors = compute_norm(project_points(grid_view.intrinsics, camera_points) - pixels)
    squared_residuals = jnp.square(reprojection_errors * meters_per_pixel)
    expected_error = matmul(mask_weights, jnp.exp(outputs.log_error))
    precision_score = 1 / (1 + (expected_error / 0.1) ** 4)
    if depths is not None:
        found &= jnp.any(depths > 0)
        squared_residuals += jnp.where(depths > 0, jnp.square(camera_points[:, 2] - depths), 0)
    if sensor_error is not None and depths is not None:
        sensor_points = back_project(grid_view.intrinsics, pixels, depths)
        icp_weights = mask_weights * probabilities * (depths > 0)
        refined_pose, icp_fitness = refine_with_icp(
            pose, sensor_points, icp_weights, model.planes, model.centers, model.half_sizes
        )
        # The fit to the mesh is more reliable than the network's `expected_error`.
        precision_score = jnp.minimum(icp_fitness / 0.7, 1) ** 1.5
        # Average the two poses with inverse-variance weights.
        refined_weight = 1 / (1 + jnp.square(sensor_error / (expected_error * radius)))
        stacked_poses = Pose(*map(jnp.stack, zip(pose, refined_pose)))
        pose = average_poses(stacked_poses, jnp.array([1 - refined_weight, refined_weight]), model.centers)
    covariance = solution.covariance * jnp.maximum(is_foreground.sum() / INDEPENDENT_POINT_COUNT, 1)
    # If the object is absent, the foreground probabilities are low and the predicted points cluster at the center.
    extent_score = jnp.minimum(deviation_3d / (0.7 * compute_norm(model.points - model.points.mean(axis=0)).mean()), 1)
    inlier_score = matmul(mask_weights, 1 / (1 + squared_residuals / (0.25 * radius) ** 2))
    score = inlier_score**0.5 * (2 * matmul(mask_weights, probabilities) - 1) ** 2 * extent_score * precision_score
    return PoseEstimate(grid_view.to_camera(pose), score, found, grid_view.covariance_to_camera(covariance))
