"""The cues that verify a pose: comparisons of its rendering with the measurements, each roughly in [0, 1]."""

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import sum_unrolled
from posejax.geometry.platforms import materialize_array
from posejax.registration.matching import Matches
from posejax.registration.measurements import Measurements, lookup_pixels
from posejax.registration.refinement import fit_shading
from posejax.registration.rendering import (
    RenderedPoints,
    compute_contour_directions,
    find_nearest_view,
    lookup_colors,
    render_contour,
    render_surface,
)
from posejax.registration.search import find_nearest_points, lookup_affinities
from posejax.registration.surfaces import SurfaceModel
from posejax.registration.vectors import dot_columns, gather_columns, gather_values
from posejax.types import Pose

Cues = dict[str, Array]

_POINT_COUNT, _CONTOUR_POINT_COUNT = 512, 96
_MAX_BOX_GAP = 0.25  # A larger gap indicates a loose box, which says nothing about the pose.
_COLOR_NOISE = 0.02  # A pattern with less contrast gives no correlation.


def _average(values: Array, weights: Array) -> Array:
    return jnp.sum(values * weights, axis=-1) / (weights.sum() + 1e-6)


def _correlate(measured: Array, expected: Array, weights: Array) -> tuple[Array, Array]:
    """Return the correlation of two zero-mean signals [C, N], and its shortfall from that of a perfect image."""
    pairs = (measured, measured), (expected, expected), (measured, expected)
    measured_variance, variance, covariance = (_average(sum_unrolled(x * y, axis=0), weights) for x, y in pairs)
    correlation = covariance * jax.lax.rsqrt((measured_variance + _COLOR_NOISE**2) * (variance + _COLOR_NOISE**2))
    return correlation, jnp.maximum(variance / (variance + 4 * _COLOR_NOISE**2) - correlation, 0)


def _compare_depths(measurements: Measurements, rendered: RenderedPoints, diameter: Array) -> tuple[Cues, Array]:
    """Return the cues, and each point's weight as a visible inlier."""
    cosines, depths = jnp.maximum(rendered.cosines, 0), lookup_pixels(measurements.depth, rendered.pixels)
    residuals = jnp.abs(depths) - rendered.points[2]
    errors = materialize_array(residuals * jnp.maximum(cosines, 0.4) / measurements.tolerance)
    agreements = materialize_array(1 / (1 + errors**4 / 4))
    inliers, outliers = (depths > 0) * agreements, (depths != 0) * (1 - agreements)
    plane_distances = measurements.compute_plane_distances(rendered.points * (jnp.abs(depths) / rendered.points[2]))
    is_on_plane = (depths != 0) & (jnp.abs(plane_distances) < 0.7 * measurements.tolerance)
    cues = {
        "inliers": inliers.mean(),
        "precision": _average(1 / (1 + 4 * errors**2), inliers),
        # The sensor sees through the rendered surface.
        "free_space": jnp.mean(outliers * (errors > 0) * (0.3 + cosines)),
        # An occluder this near would intersect the object.
        "near_occlusion": jnp.mean(outliers * (errors < 0) * (residuals > -0.15 * diameter) * (depths > 0)),
        # The rendered surface lies in the background plane or behind it.
        "plane_contact": jnp.mean(is_on_plane & (errors < 1)),
        "outside_box": jnp.mean(measurements.is_outside_box(rendered.pixels) & (depths != 0) & (errors > -2)),
    }
    return cues, materialize_array(inliers * cosines)


def _compare_colors(
    surface: SurfaceModel, measurements: Measurements, rendered: RenderedPoints, indices: Array, weights: Array
) -> Cues:
    def correlate_intensities(image: Array, albedo: Array) -> tuple[Array, Array]:
        signals = jnp.stack([lookup_pixels(image, rendered.pixels), gather_values(albedo, indices)])
        # Shading is removed first, because any pose of the same shape explains it.
        measured, expected = jax.vmap(fit_shading, (None, None, 0, None))(
            jnp.ones(len(indices)), rendered.normals, signals, weights
        )
        return _correlate(measured[None], expected[None], weights)

    (fine_texture, coarse_texture), texture_shortfalls = jax.vmap(correlate_intensities)(
        measurements.intensities, surface.intensities
    )
    colors = lookup_colors(measurements, rendered.pixels), gather_columns(surface.colors, indices)
    measured, expected = ((x + 0.03) / (x[0] + x[1] + x[2] + 0.09) for x in colors)
    measured_mean, expected_mean = _average(measured, weights), _average(expected, weights)
    chroma_pattern, _ = _correlate(measured - measured_mean[:, None], expected - expected_mean[:, None], weights)
    cues = {
        "fine_texture": fine_texture,
        "coarse_texture": coarse_texture,
        "chroma_pattern": chroma_pattern,
        "texture_shortfall": texture_shortfalls.min(),
        "chroma_difference": jnp.abs(measured_mean - expected_mean).sum(),
        "has_colors": jnp.ones(()),
    }
    return {name: surface.has_colors * value for name, value in cues.items()}


def _compare_contour(measurements: Measurements, contour: RenderedPoints, diameter: Array) -> Cues:
    diameter_pixels = diameter * measurements.intrinsics[0, 0] / contour.points[2].mean()
    steps = materialize_array(compute_contour_directions(contour) * jnp.maximum(0.012 * diameter_pixels, 1.5))

    def offset_pixels(*step_counts: float) -> Array:
        return contour.pixels[:, None] + jnp.array(step_counts)[:, None] * steps[:, None]

    differences = jnp.diff(lookup_colors(measurements, offset_pixels(-3, -1, 1, 3)), axis=1)
    inner_contrasts, contrasts, outer_contrasts = materialize_array(jnp.sqrt(dot_columns(differences, differences)))
    inner_depths, outer_depths = jnp.abs(lookup_pixels(measurements.depth, offset_pixels(-1.5, 3)))
    is_visible = (inner_depths == 0) | (inner_depths > contour.points[2] - 0.15 * diameter)
    is_continued = (
        (outer_depths > 0)
        & (outer_depths < contour.points[2])
        & (outer_depths > inner_depths - 4 * measurements.tolerance)
    )
    box_min, box_size = measurements.box[:2], measurements.box[2:]
    margins = jnp.concatenate([contour.pixels.min(axis=1) - box_min, box_min + box_size - contour.pixels.max(axis=1)])
    return {
        "color_edges": jnp.mean(is_visible * contrasts / (contrasts + (inner_contrasts + outer_contrasts) / 2 + 0.05)),
        # The measured surface continues beyond the contour.
        "continuation": jnp.mean(is_visible & is_continued),
        "box_gap": jnp.minimum(jnp.maximum(margins / box_size.max(), 0).sum(), _MAX_BOX_GAP),
        "box_excess": jnp.clip(-margins / box_size.max(), 0, 0.3).sum(),
    }


def _compare_matches(surface: SurfaceModel, matches: Matches, tolerance: Array, pose: Pose) -> Cues:
    nearest = find_nearest_points(surface, pose, matches.points)
    squared_errors = dot_columns(nearest.offsets, nearest.offsets) / jnp.square(tolerance + 0.02 * surface.diameter)
    inliers = materialize_array(1 / (1 + squared_errors**2))
    affinities = lookup_affinities(surface, matches, nearest.indices)
    return {
        "coverage": inliers.mean(),
        "affinity": jnp.mean(inliers * affinities),
        "inlier_affinity": _average(affinities, inliers),
        "foreground": _average(matches.foreground, inliers),
    }


def compute_cues(surface: SurfaceModel, measurements: Measurements, matches: Matches, pose: Pose) -> Cues:
    """Render the centered `surface` at `pose`, and compare depth, colors, contour and descriptors."""
    view_index = find_nearest_view(surface, pose)
    indices = surface.visible_indices[view_index, :_POINT_COUNT].astype(jnp.int32)
    rendered = render_surface(surface, indices, pose, measurements.intrinsics)
    contour = render_contour(surface, view_index, _CONTOUR_POINT_COUNT, pose, measurements.intrinsics)
    depth_cues, weights = _compare_depths(measurements, rendered, surface.diameter)
    return (
        depth_cues
        | _compare_colors(surface, measurements, rendered, indices, weights)
        | _compare_contour(measurements, contour, surface.diameter)
        | _compare_matches(surface, matches, measurements.tolerance, pose)
    )
