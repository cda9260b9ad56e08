"""Gauss-Newton refinement of a pose on depth, intensities and contours together."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.numerics import matmul
from posejax.geometry.platforms import materialize_array
from posejax.registration.measurements import Measurements, lookup_pixels
from posejax.registration.rendering import (
    RenderedPoints,
    compute_contour_directions,
    find_nearest_view,
    lookup_colors,
    render_contour,
    render_surface,
)
from posejax.registration.surfaces import SurfaceModel
from posejax.registration.vectors import (
    apply_increment,
    compute_gram_matrix,
    cross_columns,
    dot_columns,
    gather_values,
    solve_least_squares,
)
from posejax.types import Pose

# Errors of neighboring samples are correlated, so each term counts as this many independent measurements.
_DEPTH_SAMPLE_SIZE, _INTENSITY_SAMPLE_SIZE, _CONTOUR_SAMPLE_SIZE = 50.0, 10.0, 5.0
_DAMPING = 300.0
_SEARCH_STEPS = np.arange(-6, 7, dtype=np.float32)
_SEARCH_STEP_SIZE = 0.004  # in diameters
_EDGE_CONTRAST = 0.05
_SIZE_SIGMA = 0.1  # of the prior on the log of the size ratio
_SCALES = (3, 3, 2, 2, 1.4, 1, 1, 1)  # of the tolerances and the contour search, per step
_POINT_COUNT = 640


class Refinement(NamedTuple):
    """A refined pose of the centered surface model."""

    pose: Pose
    information: Array  # [6, 6]: the inverse covariance of the translation in diameters and the rotation vector
    size_ratio: Array  # the measured object's size divided by the mesh's


def _stack_rows(rendered: RenderedPoints, directions: Array, residuals: Array, pose: Pose, diameter: Array) -> Array:
    """Return the rows [8, N] of the equations that move the points by `residuals` diameters along `directions`.

    The unknowns are the translation in diameters, the rotation vector, and the log of the size ratio.
    """
    arms = (rendered.points - pose.translation[:, None]) / diameter
    last_rows = jnp.stack([dot_columns(arms, directions), residuals])
    return materialize_array(jnp.concatenate([directions, cross_columns(arms, directions), last_rows]))


def _lift_gradients(rendered: RenderedPoints, gradients: Array, intrinsics: Array) -> Array:
    """Convert `gradients` [2, N] per pixel to gradients [3, N] per meter of the points' motion."""
    x, y = (gradients[axis] * intrinsics[axis, axis] / rendered.points[2] for axis in range(2))
    return jnp.stack([x, y, -(x * rendered.points[0] + y * rendered.points[1]) / rendered.points[2]])


def _interpolate_intensities(images: Array, level: Array, pixels: Array) -> tuple[Array, Array]:
    """Return the bilinear interpolation [N] of `images[level]` at `pixels` [2, N], and its gradient [2, N]."""
    size = images.shape[1]
    corners = jnp.clip(jnp.floor(jnp.nan_to_num(pixels)), 0, size - 2)
    indices = materialize_array((corners[1] * size + corners[0]).astype(jnp.int32) + level * size**2)
    (a, b, c, d), (x, y) = gather_values(images, indices + np.array([[0], [1], [size], [size + 1]])), pixels - corners
    top, bottom = a + x * (b - a), c + x * (d - c)
    return top + y * (bottom - top), jnp.stack([b - a + y * (d - c - b + a), bottom - top])


def fit_shading(albedo: Array, normals: Array, intensities: Array, weights: Array) -> Array:
    """Return `intensities` [N] minus their best approximation by `albedo` [N] under diffuse light, with an offset."""
    rows = materialize_array(
        jnp.concatenate([albedo * normals, jnp.stack([albedo, jnp.ones_like(albedo), intensities])])
    )
    gram_matrix = compute_gram_matrix(rows, weights / (weights.sum() + 1e-6))
    return intensities - matmul(solve_least_squares(gram_matrix, 1e-4), rows[:-1])


def _build_contour_equations(
    surface: SurfaceModel, measurements: Measurements, view_index: Array, pose: Pose, scale: Array
) -> Array:
    """Return the Gram matrix that pulls each unoccluded contour point to the color edges along its normal."""
    contour = render_contour(surface, view_index, surface.contour_points.shape[1], pose, measurements.intrinsics)
    directions = materialize_array(compute_contour_directions(contour))
    diameter_pixels = surface.diameter * measurements.intrinsics[0, 0] / pose.translation[2]
    step = jnp.maximum(_SEARCH_STEP_SIZE * scale * diameter_pixels, 1.0)
    colors = lookup_colors(measurements, contour.pixels[:, None] + step * _SEARCH_STEPS[:, None] * directions[:, None])
    differences = colors[:, 2:] - colors[:, :-2]
    contrasts = materialize_array(dot_columns(differences, differences))
    positions = _SEARCH_STEPS[1:-1, None]
    likelihoods = jnp.square(contrasts / (contrasts.mean(axis=0) + _EDGE_CONTRAST**2)) * jnp.exp(-(positions**2) / 12)
    totals = likelihoods.sum(axis=0) + 1e-6
    means = jnp.sum(likelihoods * positions, axis=0) / totals
    variances = jnp.sum(likelihoods * positions**2, axis=0) / totals - means**2
    outer_depths = jnp.abs(lookup_pixels(measurements.depth, contour.pixels + 3 * step * directions))
    is_occluded = (outer_depths > 0) & (outer_depths < contour.points[2] - 0.1 * surface.diameter)
    weights = ~is_occluded * totals / (totals + 1) / ((variances + 0.5 + 0.5 * means**2) * step**2)
    lifted = surface.diameter * _lift_gradients(contour, directions, measurements.intrinsics)
    rows = _stack_rows(contour, lifted, step * means, pose, surface.diameter)
    return compute_gram_matrix(rows, weights * _CONTOUR_SAMPLE_SIZE / len(weights))


def _build_surface_equations(
    surface: SurfaceModel, measurements: Measurements, view_index: Array, pose: Pose, scale: Array
) -> Array:
    """Return the Gram matrix of the depth and intensity residuals at the visible points."""
    diameter, tolerance = surface.diameter, scale * measurements.tolerance
    indices = surface.visible_indices[view_index, :_POINT_COUNT].astype(jnp.int32)
    rendered = render_surface(surface, indices, pose, measurements.intrinsics)
    cosines = materialize_array(jnp.maximum(rendered.cosines, 0))
    depths = lookup_pixels(measurements.depth, rendered.pixels)
    depth_residuals = depths - rendered.points[2]
    agreements = (depths > 0) / jnp.square(1 + jnp.square(depth_residuals * jnp.maximum(cosines, 0.4) / tolerance))
    plane_residuals = depth_residuals * dot_columns(rendered.normals, rendered.points) / rendered.points[2]
    depth_rows = _stack_rows(rendered, rendered.normals, plane_residuals / diameter, pose, diameter)
    depth_weights = _DEPTH_SAMPLE_SIZE * jnp.square(2 * diameter / tolerance) * agreements * jnp.minimum(2 * cosines, 1)

    size, level = len(measurements.depth), (scale > 1.5).astype(int)
    intensities, gradients = _interpolate_intensities(measurements.intensities, level, rendered.pixels)
    is_inside = jnp.abs(rendered.pixels - (size - 1) / 2).max(axis=0) < size / 2 - 1
    # Glossy and dark surfaces have no depth, but neither has the black padding outside the image.
    is_visible = jnp.where(depths == 0, intensities > 0.01, jnp.abs(depth_residuals) < 3 * tolerance)
    weights = materialize_array(cosines * is_visible * is_inside)
    albedo = gather_values(surface.intensities, level * len(surface.points) + indices)
    residuals = fit_shading(albedo, rendered.normals, intensities, weights)
    variance = jnp.square(jnp.sum(weights * jnp.abs(residuals)) / (weights.sum() + 1e-6)) + 0.02**2
    lifted = diameter * _lift_gradients(rendered, gradients, measurements.intrinsics)
    intensity_rows = _stack_rows(rendered, lifted, -residuals, pose, diameter)
    weights *= surface.has_colors * _INTENSITY_SAMPLE_SIZE / (variance + residuals**2 / 4)
    gram_matrix = compute_gram_matrix(depth_rows, depth_weights) + compute_gram_matrix(intensity_rows, weights)
    return gram_matrix / _POINT_COUNT


def refine_pose(surface: SurfaceModel, measurements: Measurements, pose: Pose, fit_size: Array) -> Refinement:
    """Refine `pose`. With `fit_size` also fit the object's size, which reveals a wrong depth scale or focal length."""

    def take_step(state: tuple[Pose, Array], scale: Array) -> tuple[tuple[Pose, Array], Array]:
        pose, log_size_ratio = state
        resized_pose = Pose(pose.rotation * jnp.exp(log_size_ratio), pose.translation)
        arguments = surface, measurements, find_nearest_view(surface, pose), resized_pose, scale
        gram_matrix = _build_surface_equations(*arguments) + _build_contour_equations(*arguments)
        prior_row = jnp.eye(8)[6] - log_size_ratio * jnp.eye(8)[7]
        gram_matrix += jnp.where(fit_size, _SIZE_SIGMA**-2, 1e12) * prior_row * prior_row[:, None]
        increment = solve_least_squares(gram_matrix, _DAMPING)
        return (apply_increment(pose, increment, surface.diameter), log_size_ratio + increment[6]), gram_matrix

    (pose, log_size_ratio), gram_matrices = jax.lax.scan(take_step, (pose, jnp.zeros(())), jnp.array(_SCALES))
    return Refinement(pose, gram_matrices[-1, :6, :6], jnp.exp(log_size_ratio))
