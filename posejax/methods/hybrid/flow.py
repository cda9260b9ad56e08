"""RGB-only pose refinement: render the mesh at a pose, and predict the optical flow from the rendering to the image.

Estimating a small displacement between two contours is easier than regressing object coordinates per pixel.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posejax import pnp
from posejax.geometry.cameras import back_project, create_pixel_grid, project_points
from posejax.geometry.numerics import matmul
from posejax.geometry.rasterizer import rasterise
from posejax.geometry.transforms import compose_poses, convert_rotation_vector_to_matrix, invert_pose, transform_points
from posejax.inputs.crops import View, gather_pixels, sample_maps, unpack_colors
from posejax.inputs.synthetic import compute_normals
from posejax.layers.hybrid import STRIDE, Correspondences
from posejax.methods.hybrid.losses import TrainingTargets
from posejax.methods.hybrid.pose_fitting import (
    INDEPENDENT_POINT_COUNT,
    MIN_POINT_COUNT,
    compute_axis_weights,
    get_points_and_pixels,
)
from posejax.ops.noise import sample_normal
from posejax.pipeline.objects import ObjectArrays
from posejax.types import Patch, Pose

# Typical errors of an initial pose estimate.
_ROTATION_STD = 0.06  # in radians
_TRANSLATION_STD = 0.015  # in object diameters
_DISTANCE_STD = 0.025  # fraction of the object distance
_FLOW_UNIT = 1 / 16  # fraction of the output grid size


class FlowFit(NamedTuple):
    """The result of one render-and-compare step."""

    pose: Pose
    covariance: Array  # [6, 6] as in `pnp.Solution`
    log_error: Array  # the mean over the visible points of the log of their expected error in radii


def perturb_pose(key: Array, pose: Pose, model: ObjectArrays, magnitude: float = 1.0) -> Pose:
    """Add random noise to `pose`: `magnitude` times the typical error of the coordinate network's estimate."""
    noise = jnp.clip(sample_normal(key, (3, 3), 7), -2.5, 2.5)
    rotation_noise, translation_noise, (distance_noise, scale_noise, _) = noise
    scale, center = magnitude * jnp.exp(0.6 * scale_noise), transform_points(pose, model.centers)
    perturbed_center = (
        center * (1 + _DISTANCE_STD * scale * distance_noise)
        + _TRANSLATION_STD * scale * model.diameters * translation_noise
    )
    perturbation = compose_poses(
        Pose(convert_rotation_vector_to_matrix(_ROTATION_STD * scale * rotation_noise), perturbed_center),
        Pose(jnp.eye(3), -center),
    )
    return compose_poses(perturbation, pose)


def render_coordinates(
    pose: Pose, view: View, model: ObjectArrays, *, size: int, with_appearance: bool = False
) -> Array:
    """Render `model` at `pose` in `view` as [size, size, 4]: object coordinates in radii, then the mask.

    `with_appearance` adds five channels: the color under a light at the camera, and the x and y of the normals.
    """
    pose = view.to_view(pose)
    depth, face_indices = rasterise(model.vertices, model.faces, pose, view.intrinsics, (size, size))
    points = transform_points(invert_pose(pose), back_project(view.intrinsics, create_pixel_grid(size, size), depth))
    channels = jnp.pad(2 * (points - model.centers) / model.diameters, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    if with_appearance:
        normal_x, normal_y, normal_z = compute_normals(depth, 1 / view.intrinsics[0, 0])
        colors = unpack_colors(model.face_colors[face_indices]) / 128 * (0.5 - 0.5 * normal_z[..., None]) - 0.7
        channels = jnp.concatenate([channels, colors, normal_x[..., None], normal_y[..., None]], axis=-1)
    return jnp.where(depth[..., None] > 0, channels, 0)


def convert_to_flow(outputs: Correspondences, rendering: Array) -> Correspondences:
    """Interpret `outputs` as the optical flow and the visibility of each point of `rendering`."""
    grid_values = rendering[::STRIDE, ::STRIDE, :4].reshape(-1, 4)
    return outputs._replace(
        coordinates=grid_values[:, :3],
        log_error=outputs.log_error - 2,
        foreground=jnp.where(grid_values[:, 3] > 0, outputs.foreground, -20),
        flow=outputs.coordinates[:, :2] * _FLOW_UNIT * len(rendering) / STRIDE,
    )


def compute_flow_targets(patch: Patch, view: View, rendering: Array, model: ObjectArrays) -> TrainingTargets:
    """Return the training targets for `rendering`. A point is valid if its ground-truth projection is not occluded."""
    pose = view.to_view(Pose(patch.rotation, patch.translation))
    grid_values = rendering[::STRIDE, ::STRIDE, :4].reshape(-1, 4)
    points, maps = grid_values[:, :3] * model.diameters / 2 + model.centers, sample_maps(patch, view, len(rendering))
    x, y = jnp.round(project_points(view.intrinsics, transform_points(pose, points))).T
    is_occluded = gather_pixels((maps.surface > 0) & ~maps.mask, x, y)
    return TrainingTargets(points, (grid_values[:, 3] > 0) & ~is_occluded, pose, view.subsample(STRIDE).intrinsics)


def fit_pose_to_flow(pose: Pose, outputs: Correspondences, view: View, model: ObjectArrays) -> FlowFit:
    """Return the pose that fits the flow in `outputs`, or the input `pose` if the fit fails."""
    grid_view = view.subsample(STRIDE)
    points, pixels = get_points_and_pixels(outputs, model)
    initial_pose = view.to_view(pose)
    center_depth = transform_points(initial_pose, model.centers)[2]
    pixels_per_radius = grid_view.intrinsics[0, 0] * model.diameters / 2 / center_depth
    foreground_weights = jax.nn.sigmoid(outputs.foreground) * (outputs.foreground > 0)
    weights = foreground_weights / (jnp.exp(outputs.log_error) * pixels_per_radius)
    axis_weights = weights[:, None] * compute_axis_weights(outputs, weights)
    solution = pnp.solve(
        points, pixels, grid_view.intrinsics, axis_weights, initial=initial_pose, iterations=3, triples=0
    )
    is_valid = (solution.status == pnp.Status.OK) & (jnp.sum(weights > 0) >= MIN_POINT_COUNT)
    fitted_pose = grid_view.to_camera(solution.pose)
    covariance = solution.covariance * jnp.maximum(jnp.sum(weights > 0) / INDEPENDENT_POINT_COUNT, 1)
    log_error = matmul(foreground_weights, outputs.log_error) / foreground_weights.sum()
    fit = FlowFit(fitted_pose, grid_view.covariance_to_camera(covariance), log_error)
    fallback = FlowFit(pose, jnp.eye(6), jnp.zeros(()))
    return jax.tree.map(partial(jnp.where, is_valid), fit, fallback)
