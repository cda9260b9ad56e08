"""What registration reads from a patch: filtered images, the background plane, and foreground points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.cameras import back_project, create_pixel_grid
from posejax.geometry.numerics import matmul, sum_unrolled
from posejax.geometry.platforms import materialize_array
from posejax.inputs.crops import pack_colors
from posejax.inputs.sensor import blur_image
from posejax.registration.surfaces import COLOR_BLUR_SIGMAS
from posejax.registration.vectors import (
    compute_gram_matrix,
    cross_columns,
    dot_columns,
    gather_values,
    normalize_columns,
    solve_least_squares,
)
from posejax.types import Patch

_GRID_SIZE, _GRID_MARGIN = 48, 1.05  # of the candidate points, relative to the box
_RING_SIZE, _PLANE_SAMPLE_COUNT, _MIN_PLANE_FRACTION = 24, 96, 0.15


class Measurements(NamedTuple):
    """The images of one patch, and a grid of points in its box. Points are in the camera frame, as columns."""

    intrinsics: Array
    box: Array
    depth: Array  # [S, S] in meters: 0 where not measured, and negated outside the patch's mask
    colors: Array  # [S, S], packed
    intensities: Array  # [level, S, S], blurred as the surface model's are
    plane: Array  # [4]: the normal and offset of the largest plane around the box, or a plane at infinity
    tolerance: Array  # in meters: the distance up to which a measured point agrees with a surface
    points: Array  # [3, G * G]
    normals: Array  # [3, G * G]
    is_valid: Array  # [G * G]: whether the point is measured and inside the mask

    def is_outside_box(self, pixels: Array) -> Array:
        """Return which of `pixels` [2, N] are farther outside the box than a detector's usual error."""
        center, limits = self.box[:2] + self.box[2:] / 2, self.box[2:] / 2 + 0.05 * self.box[2:].max()
        return (jnp.abs(pixels[0] - center[0]) > limits[0]) | (jnp.abs(pixels[1] - center[1]) > limits[1])

    def compute_plane_distances(self, points: Array) -> Array:
        """Return the height of `points` [3, N] above the plane, toward the camera."""
        return dot_columns(self.plane[:3, None], points) + self.plane[3]


def compute_tolerance(diameter: Array, distance: Array) -> Array:
    """Return `Measurements.tolerance`. A triangulating sensor's error grows with the square of the distance."""
    return 0.012 * diameter + jnp.minimum(0.004 * distance**2, 0.03 * diameter)


def lookup_pixels(image: Array, pixels: Array) -> Array:
    """Return the values of `image` [S, S] nearest to `pixels` [2, ...], or 0 outside it."""
    size, (x, y) = len(image), jnp.floor(pixels + 0.5)
    is_inside = (x >= 0) & (x < size) & (y >= 0) & (y < size)
    indices = materialize_array(jnp.where(is_inside, y * size + x, -1).astype(jnp.int32))
    return jnp.where(indices >= 0, gather_values(image, jnp.maximum(indices, 0)), 0)


def _measure_points(depth: Array, intrinsics: Array, pixels: Array) -> Array:
    """Return the points [3, ...] at the pixels nearest to `pixels` [..., 2], with the sign of `depth`."""
    pixels = jnp.floor(pixels + 0.5)
    points = back_project(intrinsics, pixels, lookup_pixels(depth, jnp.moveaxis(pixels, -1, 0)))
    return materialize_array(jnp.moveaxis(points, -1, 0))


def _estimate_normals(points: Array, max_distance: Array) -> Array:
    """Return camera-facing normals [3, G, G] of a grid of `points`, from the neighbors within `max_distance`."""
    size, padded = points.shape[1], jnp.pad(points, ((0, 0), (2, 2), (2, 2)))
    shifts = np.array([(i, j) for i in range(-2, 3) for j in range(-2, 3) if (i + j) % 2 or i == j == 0])
    offsets = jnp.stack([padded[:, i + 2 : i + 2 + size, j + 2 : j + 2 + size] for i, j in shifts], 1) - points[:, None]
    weights = materialize_array(1.0 * (dot_columns(offsets, offsets) < max_distance**2))
    means = [jnp.sum(weights * shift[:, None, None], 0) / jnp.maximum(weights.sum(0), 1) for shift in shifts.T]
    down, right = (jnp.sum(offsets * (weights * (s[:, None, None] - m)), axis=1) for s, m in zip(shifts.T, means))
    return normalize_columns(cross_columns(down, right) - 1e-9 * max_distance * points)


def fit_plane(points: Array, is_valid: Array, tolerance: Array) -> Array:
    """Return the plane [4] through the most valid `points` [3, N], by RANSAC and one least-squares fit."""
    order = jnp.argsort(~is_valid)
    samples = np.random.default_rng(0).random((3, _PLANE_SAMPLE_COUNT), np.float32)
    a, b, c = (points[:, order[(row * is_valid.sum()).astype(int)]] for row in samples)
    normals = normalize_columns(cross_columns(b - a, c - a))
    is_inlier = is_valid & (jnp.abs(matmul(normals.T, points) - dot_columns(normals, a)[:, None]) < tolerance)
    best_index = jnp.argmax(is_inlier.sum(axis=1) * (dot_columns(normals, normals) > 0.5))
    # Inverse depth is linear in the ray, and a depth sensor's error in it is about constant.
    depths = jnp.where(is_valid, points[2], 1)
    rows = jnp.concatenate([points / depths, 1 / depths[None]])
    coefficients = solve_least_squares(compute_gram_matrix(rows, is_inlier[best_index]), 1e-6)
    plane = jnp.append(-coefficients, 1) * jax.lax.rsqrt(jnp.sum(coefficients**2))
    is_found = (is_inlier[best_index].sum() > _MIN_PLANE_FRACTION * is_valid.sum() + 8) & jnp.isfinite(plane.sum())
    return jnp.where(is_found, plane, jnp.array([0, 0, 0, 1e6]))


def measure_patch(patch: Patch, diameter: Array) -> Measurements:
    """Return the measurements for an object of `diameter`. A `patch.mask` without true pixels excludes nothing."""
    size, center, extent = len(patch.depth), patch.box[:2] + patch.box[2:] / 2, _GRID_MARGIN * patch.box[2:]
    depth = materialize_array(patch.depth * patch.depth_unit * jnp.where(patch.mask | ~patch.mask.any(), 1, -1))
    grid_pixels = center + extent * ((create_pixel_grid(_GRID_SIZE, _GRID_SIZE) + 0.5) / _GRID_SIZE - 0.5)
    signed_points = _measure_points(depth, patch.intrinsics, grid_pixels)
    points, is_valid = signed_points * jnp.sign(signed_points[2]), signed_points[2].ravel() > 0
    central_depths = jnp.sort(jnp.where(is_valid, points[2].ravel(), jnp.inf)[::13])
    distance = jnp.nan_to_num(central_depths[jnp.isfinite(central_depths).sum() // 3], posinf=1.0)
    tolerance = compute_tolerance(diameter, distance)
    pixel_size = distance / patch.intrinsics[0, 0]

    ring_pixels = (create_pixel_grid(_RING_SIZE, _RING_SIZE).reshape(-1, 2) + 0.5) * size / _RING_SIZE
    ring_points = _measure_points(jnp.abs(depth), patch.intrinsics, ring_pixels)
    is_in_ring = (jnp.abs(ring_pixels - center) > extent / 2).any(axis=1) & (ring_points[2] > 0)
    gray = sum_unrolled(patch.rgb / 765)
    sigmas = [jnp.clip(sigma * diameter / pixel_size, 0.5, size / 16) for sigma in COLOR_BLUR_SIGMAS]
    return Measurements(
        intrinsics=patch.intrinsics,
        box=patch.box,
        depth=depth,
        colors=materialize_array(pack_colors(patch.rgb)),
        intensities=jnp.stack([blur_image(gray, sigma) for sigma in sigmas]),
        plane=fit_plane(ring_points, is_in_ring, 0.7 * tolerance),
        tolerance=tolerance,
        points=points.reshape(3, -1),
        normals=_estimate_normals(points, 6 * pixel_size * extent.max() / _GRID_SIZE + tolerance).reshape(3, -1),
        is_valid=is_valid,
    )
