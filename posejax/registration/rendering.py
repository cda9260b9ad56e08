"""Sparse rendering of a surface model at a pose, beside the measurements at the same pixels."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import matmul
from posejax.geometry.platforms import materialize_array
from posejax.registration.measurements import Measurements, lookup_pixels
from posejax.registration.surfaces import SurfaceModel
from posejax.registration.vectors import (
    dot_columns,
    gather_columns,
    normalize_columns,
    project_columns,
    rotate_columns,
    transform_columns,
)
from posejax.types import Pose


class RenderedPoints(NamedTuple):
    """Points on the visible surface or on the contour, in the camera frame."""

    points: Array  # [3, N]
    normals: Array  # [3, N]
    pixels: Array  # [2, N]

    @property
    def cosines(self) -> Array:
        """The cosine [N] between each normal and the direction to the camera."""
        return -dot_columns(self.normals, normalize_columns(self.points))


def find_nearest_view(surface: SurfaceModel, pose: Pose) -> Array:
    """Return the index of the prerendered view from the direction of the camera."""
    return jnp.argmin(dot_columns(surface.view_directions.T, matmul(pose.translation, pose.rotation)[:, None]))


def _render_points(points: Array, normals: Array, pose: Pose, intrinsics: Array) -> RenderedPoints:
    points, normals = map(materialize_array, (transform_columns(pose, points), rotate_columns(pose.rotation, normals)))
    return RenderedPoints(points, normals, materialize_array(project_columns(intrinsics, points)))


def render_surface(surface: SurfaceModel, indices: Array, pose: Pose, intrinsics: Array) -> RenderedPoints:
    """Return the surface points at `indices`."""
    return _render_points(
        gather_columns(surface.points, indices), gather_columns(surface.normals, indices), pose, intrinsics
    )


def render_contour(
    surface: SurfaceModel, view_index: Array, count: int, pose: Pose, intrinsics: Array
) -> RenderedPoints:
    """Return the first `count` contour points of a view."""
    points, normals = (
        materialize_array(x[view_index, :count].T.astype(jnp.float32))
        for x in (surface.contour_points, surface.contour_normals)
    )
    return _render_points(points * surface.diameter, normals, pose, intrinsics)


def compute_contour_directions(contour: RenderedPoints) -> Array:
    """Return the outward unit normals [2, N] of `contour` in the image."""
    return normalize_columns(contour.normals[:2] - contour.points[:2] * (contour.normals[2] / contour.points[2]))


def lookup_colors(measurements: Measurements, pixels: Array) -> Array:
    """Return the colors [3, ...] in [0, 1] nearest to `pixels` [2, ...]."""
    packed_colors = lookup_pixels(measurements.colors, pixels)
    return jnp.stack([packed_colors >> shift & 255 for shift in (0, 8, 16)]) / 255
