"""Pinhole camera model. Pixels are (x, y), and integer coordinates are pixel centers."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.numerics import apply_matrix
from posejax.types import AnyArray, Pose


def project_points(intrinsics: Array, points: Array) -> Array:
    """Project camera-frame `points` [..., 3] to pixels [..., 2]."""
    homogeneous = apply_matrix(intrinsics, points)
    return homogeneous[..., :2] / homogeneous[..., 2:]


def back_project(intrinsics: Array, pixels: AnyArray, depth: AnyArray = 1.0) -> Array:
    """Back-project `pixels` [..., 2] with z coordinates `depth` [...] to camera-frame points [..., 3]."""
    y = (pixels[..., 1] - intrinsics[1, 2]) / intrinsics[1, 1]
    x = (pixels[..., 0] - intrinsics[0, 2] - intrinsics[0, 1] * y) / intrinsics[0, 0]
    return jnp.stack([x, y, jnp.ones_like(x)], axis=-1) * jnp.asarray(depth)[..., None]


def create_pixel_grid(height: int, width: int) -> Array:
    """Return the (x, y) coordinates of every pixel, [`height`, `width`, 2]."""
    return jnp.stack(jnp.meshgrid(jnp.arange(width), jnp.arange(height)), axis=-1).astype(jnp.float32)


def is_valid_intrinsics(matrix: np.ndarray) -> bool:
    """Return whether `matrix` is a valid pinhole intrinsic matrix. Runs on the host."""
    if matrix.shape != (3, 3):
        return False
    (fx, skew, cx), (y_skew, fy, cy), last_row = matrix.tolist()
    is_triangular = last_row == [0, 0, 1] and abs(y_skew) < 1e-6
    return is_triangular and 0 < fy / 4 < fx < 4 * fy and abs(skew) < fx and math.isfinite(fx + cx + cy)


def compute_window_intrinsics(intrinsics: np.ndarray, origin: AnyArray, step: AnyArray = 1.0) -> np.ndarray:
    """Return the intrinsics whose pixel (i, j) is pixel `origin + step * (i, j)` of `intrinsics`. Runs on the host."""
    window_intrinsics = np.array(intrinsics, np.float64)
    window_intrinsics[:2, 2] -= origin
    window_intrinsics[:2] /= np.reshape(step, (-1, 1))
    return window_intrinsics


def project_with_depths(intrinsics: np.ndarray, pose: Pose, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels [N, 2] and depths [N] of object-frame `points` at `pose`. Runs on the host."""
    homogeneous = (intrinsics @ pose.rotation) @ points.T + (intrinsics @ pose.translation)[:, None]
    return (homogeneous[:2] / np.maximum(homogeneous[2], 1e-6)).T, homogeneous[2]


def project_on_host(intrinsics: np.ndarray, pose: Pose, points: np.ndarray) -> np.ndarray:
    """Return the pixels [N, 2] of object-frame `points` at `pose`. Uses NumPy, so a new N causes no compilation."""
    return project_with_depths(intrinsics, pose, points)[0]


def compute_bounding_box(pixels: np.ndarray) -> np.ndarray:
    """Return the box (x, y, width, height) of `pixels` [N, 2], on the host. As in BOP, a size is max minus min."""
    min_corner = np.array([pixels[:, 0].min(), pixels[:, 1].min()], np.float64)
    return np.concatenate([min_corner, [pixels[:, 0].max(), pixels[:, 1].max()] - min_corner])


def compute_mask_box(mask: np.ndarray) -> np.ndarray:
    """Return the bounding box of `mask`, or zeros if `mask` is empty. Runs on the host."""
    columns, rows = np.flatnonzero(mask.any(axis=0)), np.flatnonzero(mask.any(axis=1))
    if not len(rows):
        return np.zeros(4)
    return compute_bounding_box(np.array([[columns[0], rows[0]], [columns[-1], rows[-1]]]))
