"""BOP's visible surface discrepancy (VSD)."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.caching import jit_cached
from posejax.evaluation.culling import find_back_faces
from posejax.geometry.depth_rendering import cast_to_float32, transfer_mesh
from posejax.geometry.meshes import get_padded_length
from posejax.geometry.rasterizer import rasterise
from posejax.types import VSD_DELTA, AnyArray, Mesh, ObjectModel, Pose

MISALIGNMENT_TOLERANCES = np.arange(1, 11) / 20  # misalignment tolerances, in diameters
_WINDOW_SIZE = 256  # in pixels. Each window size is a separate compilation, so larger objects use the whole image.


def compute_discrepancy(
    estimated_depth: Array,
    target_depth: Array,
    measured_depth: Array,
    intrinsics: Array,
    diameter: AnyArray,
    delta: AnyArray = VSD_DELTA,
) -> Array:
    """Return VSD per tolerance in `MISALIGNMENT_TOLERANCES`, from three depth maps [H, W] in meters."""
    height, width = measured_depth.shape
    x = (jnp.arange(width) - intrinsics[0, 2]) / intrinsics[0, 0]
    y = (jnp.arange(height) - intrinsics[1, 2]) / intrinsics[1, 1]
    ray_lengths = jnp.sqrt(1 + x * x + (y * y)[:, None])  # Converts z to the distance from the camera center.

    def compute_visibility_mask(depth: Array) -> Array:
        return (depth > 0) & (((depth - measured_depth) * ray_lengths <= delta) | (measured_depth == 0))

    target_mask = compute_visibility_mask(target_depth)
    estimated_mask = compute_visibility_mask(estimated_depth) | (target_mask & (estimated_depth > 0))
    distances = jnp.where(
        target_mask & estimated_mask, jnp.abs(estimated_depth - target_depth) * ray_lengths / diameter, jnp.inf
    )
    # One reduction computes all 11 counts in a single pass over the image.
    indicators = tuple(
        mask.astype(jnp.int32)
        for mask in (target_mask | estimated_mask, *(distances < tau for tau in MISALIGNMENT_TOLERANCES.tolist()))
    )
    union_count, *inlier_counts = jax.lax.reduce(
        indicators, (0,) * len(indicators), lambda left, right: tuple(map(jnp.add, left, right)), (0, 1)
    )
    return 1 - jnp.stack(inlier_counts) / jnp.maximum(union_count, 1)


@jit_cached()
def compute_vsd_from_mesh(
    mesh: tuple[Array, Array],
    estimate: Pose,
    ground_truth: Pose,
    measured_depth: Array,
    intrinsics: Array,
    diameter: Array,
    delta: AnyArray = VSD_DELTA,
) -> Array:
    """Return VSD per tolerance, by rendering `mesh` (vertices, faces) at `estimate` and `ground_truth`.

    The faces are [F, 3], or [2, F, 3] with separate faces for each pose.
    """
    # The BOP toolkit's renderer samples pixel (u, v) at (u + 0.5, v + 0.5).
    (vertices, faces), render_intrinsics = mesh, intrinsics.at[:2, 2].add(-0.5)
    shape: Any = measured_depth.shape

    def render_depth(view: tuple[Pose, Array]) -> Array:
        return rasterise(vertices, view[1], view[0], render_intrinsics, shape)[0]

    views = (
        jax.tree.map(lambda *x: jnp.stack(x), estimate, ground_truth),
        jnp.broadcast_to(faces, (2, *faces.shape[-2:])),
    )
    estimated_depth, target_depth = jax.lax.map(render_depth, views)  # The rasterizer is compiled once.
    return compute_discrepancy(estimated_depth, target_depth, measured_depth, intrinsics, diameter, delta)


@lru_cache(maxsize=64)
def _compute_box_corners(mesh: Mesh) -> np.ndarray:
    return np.array(list(product(*zip(mesh.vertices.min(axis=0), mesh.vertices.max(axis=0)))))


def _crop_to_object(
    mesh: Mesh, poses: Sequence[Pose], depth: np.ndarray, intrinsics: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `depth` and `intrinsics` for a window that contains `mesh` at all `poses`, or else for the whole image."""
    corners = np.vstack([_compute_box_corners(mesh) @ np.transpose(rotation) + offset for rotation, offset in poses])
    if min(depth.shape) < _WINDOW_SIZE or not (np.isfinite(corners).all() and corners[:, 2].min() > 0):
        return depth, intrinsics
    pixels, image_size = corners @ intrinsics[:2].T / corners[:, 2:], np.array(depth.shape[::-1])
    x, y = origin = np.clip(pixels.min(axis=0) - 1, 0, image_size - _WINDOW_SIZE).astype(int)
    if np.any(np.minimum(pixels.max(axis=0) + 1, image_size) > origin + _WINDOW_SIZE):
        return depth, intrinsics
    return depth[y : y + _WINDOW_SIZE, x : x + _WINDOW_SIZE], intrinsics - [[0, 0, x], [0, 0, y], [0, 0, 0]]


def _select_front_faces(mesh: Mesh, poses: Sequence[Pose]) -> np.ndarray:
    """Return the zero-padded faces [len(poses), F, 3] that can be visible. F has two values per mesh size."""
    face_indices = [np.flatnonzero(~find_back_faces(mesh, pose)) for pose in poses]
    capacity = get_padded_length(len(mesh.faces))
    if max(map(len, face_indices)) <= capacity * 5 // 8:
        capacity = capacity * 5 // 8
    faces = np.zeros((len(poses), capacity, 3), np.int32)
    for pose_faces, indices in zip(faces, face_indices):
        pose_faces[: len(indices)] = mesh.faces.take(indices, axis=0)
    return faces


def compute_vsd(
    model: ObjectModel,
    estimate: Pose,
    ground_truth: Pose,
    intrinsics: np.ndarray,
    measured_depth: np.ndarray,
    delta: float = VSD_DELTA,
) -> np.ndarray:
    """Return VSD per tolerance in `MISALIGNMENT_TOLERANCES`, given `measured_depth` [H, W] and `delta` in meters."""
    mesh, poses = model.scoring_mesh, (estimate, ground_truth)
    window = _crop_to_object(mesh, poses, measured_depth, intrinsics)
    arguments = cast_to_float32((*poses, *window, model.diameter, delta))
    visible_mesh = transfer_mesh(mesh)[0], _select_front_faces(mesh, poses)
    return np.asarray(compute_vsd_from_mesh(visible_mesh, *arguments), float)
