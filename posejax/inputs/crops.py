"""Cropping of patches through a virtual camera, on the device.

The virtual camera rotates about its optical center to face the object, then zooms and rolls. A camera rotation warps
the image and transforms the pose exactly, independently of depth, so a crop is invariant to the image position.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from posejax.geometry.cameras import back_project, create_pixel_grid
from posejax.geometry.numerics import compute_norm, matmul, normalize_vectors
from posejax.geometry.platforms import materialize_array
from posejax.geometry.transforms import (
    convert_rotation_vector_to_matrix,
    convert_wxyz_to_matrix,
    invert_pose,
    transform_points,
)
from posejax.types import AnyArray, Patch, Pose


class View(NamedTuple):
    """A virtual camera with the same optical center as the real camera."""

    rotation: Array  # [3, 3]: from the real camera frame to the virtual camera frame
    intrinsics: Array  # [3, 3]

    def to_view(self, pose: Pose) -> Pose:
        """Transform `pose` from the real camera frame to the virtual camera frame."""
        return Pose(matmul(self.rotation, pose.rotation), matmul(self.rotation, pose.translation))

    def to_camera(self, pose: Pose) -> Pose:
        """Transform `pose` from the virtual camera frame to the real camera frame."""
        return Pose(matmul(self.rotation.T, pose.rotation), matmul(self.rotation.T, pose.translation))

    def covariance_to_camera(self, covariance: Array) -> Array:
        """Transform the `covariance` [6, 6] of a translation and a rotation vector to the real camera frame."""
        block_rotation = jnp.kron(jnp.eye(2), self.rotation)
        return matmul(matmul(block_rotation.T, covariance), block_rotation)

    def subsample(self, stride: int) -> "View":
        """Return the view whose pixel (i, j) is this view's pixel `stride` * (i, j), as in a strided layer."""
        return View(self.rotation, self.intrinsics / jnp.array([[stride], [stride], [1]]))


class CropMaps(NamedTuple):
    """The per-pixel geometry of a patch, resampled in a view."""

    depth: Array  # [S, S] in meters, 0 where not measured
    surface: Array  # [S, S] in meters, 0 outside the silhouette of the posed mesh
    mask: Array  # [S, S] bool


def compute_tight_box(mask: Array) -> Array:
    """Return the bounding box (x, y, width, height) of `mask`, with a width and height of at least 1 pixel."""
    projections = mask.any(axis=0), mask.any(axis=1)
    min_corner = jnp.array([jnp.argmax(projection) for projection in projections])
    max_corner = jnp.array([len(projection) - 1 - jnp.argmax(projection[::-1]) for projection in projections])
    return jnp.concatenate([min_corner, jnp.maximum(max_corner - min_corner, 1)]).astype(jnp.float32)


def create_facing_view(intrinsics: Array, box: Array, size: int, margin: float, roll: AnyArray = 0.0) -> View:
    """Return the view centered on `box` in which `size` pixels span `margin` times the longer box dimension."""
    ray = back_project(intrinsics, box[:2] + box[2:] / 2)
    x, y, z = normalize_vectors(ray)
    facing_rotation = convert_wxyz_to_matrix(normalize_vectors(jnp.array([1 + z, y, -x, 0])))
    rotation = matmul(convert_rotation_vector_to_matrix(jnp.array([0, 0, roll])), facing_rotation)
    # Off the optical axis, the real camera magnifies by approximately the norm of `ray`.
    focal_length = size * compute_norm(ray) / (margin * jnp.max(box[2:] / jnp.diag(intrinsics)[:2]))
    principal_point = (size - 1) / 2
    view_intrinsics = jnp.array([[focal_length, 0, principal_point], [0, focal_length, principal_point], [0, 0, 1]])
    return View(rotation, view_intrinsics)


def create_upright_views(intrinsics: Array, box: Array, size: int, margin: float, stride: int) -> tuple[View, View]:
    """Return the views of CDPN's zoom-only crop of `box` and of its output grid with `stride`.

    The output grid is aligned with the corner of the crop, as in EPro-PnP.
    """
    center, window_size = jnp.floor(box[:2] + box[2:] / 2), jnp.maximum(jnp.floor(margin * box[2:].max()), 1)

    def create_view(origin: Array, step: Array) -> View:
        return View(jnp.eye(3), intrinsics.at[:2].set(intrinsics[:2].at[:, 2].subtract(origin) / step))

    step = window_size / size
    crop_view = create_view(jnp.floor(center - window_size / 2 + 0.5) + (step - 1) / 2, step)
    return crop_view, create_view(center - window_size / 2, stride * step)


def _compute_source_coordinates(patch: Patch, view: View, size: int) -> tuple[Array, Array, Array]:
    """Return x and y in `patch` for each pixel of `view`, and the ratio of real-camera z to virtual-camera z."""
    corner_rays = back_project(view.intrinsics, jnp.array([[0.0, 0], [size, 0], [0, size]]))
    top_left, top_right, bottom_left = matmul(matmul(corner_rays, view.rotation), patch.intrinsics.T)
    fractions = jnp.arange(size) / size
    x, y, z = (
        top_left[i] + fractions * (top_right - top_left)[i] + fractions[:, None] * (bottom_left - top_left)[i]
        for i in range(3)
    )
    return x / z, y / z, z


def gather_pixels(image: Array, x: Array, y: Array) -> Array:
    """Return the values of `image` [H, W] at integer coordinates `x` and `y`, or 0 if out of bounds."""
    height, width = image.shape
    in_bounds = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    flat_index = materialize_array(jnp.where(in_bounds, y * width + x, -1).astype(jnp.int32))
    return jnp.ravel(image).at[flat_index].get(mode="clip", wrap_negative_indices=False) * (flat_index >= 0)


def pack_colors(rgb: AnyArray) -> AnyArray:
    """Pack uint8 `rgb` [..., 3] into one int32 per pixel, so that reading a pixel takes one gather."""
    red, green, blue = (rgb[..., i].astype("int32") for i in range(3))
    return red | green << 8 | blue << 16


def unpack_colors(packed_colors: Array) -> Array:
    """Unpack `packed_colors` into float32 RGB [..., 3] in [0, 255]."""
    return (packed_colors[..., None] >> jnp.array([0, 8, 16]) & 255).astype(jnp.float32)


def interpolate_colors(gather_colors: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """Return bilinearly interpolated colors [..., 3] in [0, 1] at `x` and `y`.

    `gather_colors` returns packed colors at integer coordinates.
    """
    left, top = jnp.floor(x), jnp.floor(y)
    x_weight, y_weight = (x - left)[..., None], (y - top)[..., None]
    a, b, c, d = (unpack_colors(gather_colors(left + i, top + j)) for j in (0, 1) for i in (0, 1))
    return ((a + (b - a) * x_weight) * (1 - y_weight) + (c + (d - c) * x_weight) * y_weight) / 255


def sample_color(patch: Patch, view: View, size: int) -> Array:
    """Resample the colors of `patch` in `view`, as [size, size, 3] in [0, 1]."""
    return interpolate_colors(
        partial(gather_pixels, materialize_array(pack_colors(patch.rgb))),
        *_compute_source_coordinates(patch, view, size)[:2],
    )


def sample_maps(patch: Patch, view: View, size: int) -> CropMaps:
    """Resample the depth maps and the mask of `patch` in `view`.

    Sampling is nearest-neighbor, because interpolation would create spurious surfaces at depth discontinuities.
    """
    x, y, depth_ratio = _compute_source_coordinates(patch, view, size)
    depth, surface, mask = (
        gather_pixels(image, jnp.round(x), jnp.round(y)) for image in (patch.depth, patch.surface, patch.mask)
    )
    return CropMaps(depth * (patch.depth_unit / depth_ratio), surface * (patch.depth_unit / depth_ratio), mask)


def compute_target_coordinates(patch: Patch, view: View, size: int) -> tuple[Array, Array]:
    """Return the object-frame point [size * size, 3] at each pixel of `view`, and the mask of visible object pixels."""
    maps = sample_maps(patch, view, size)
    camera_points = back_project(view.intrinsics, create_pixel_grid(size, size), maps.surface).reshape(-1, 3)
    coordinates = transform_points(invert_pose(view.to_view(Pose(patch.rotation, patch.translation))), camera_points)
    return coordinates, (maps.mask & (maps.surface > 0)).ravel()
