"""The hypothesis search: poses from single oriented correspondences, pruned in stages of increasing cost."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.numerics import matmul
from posejax.geometry.platforms import materialize_array
from posejax.ops.noise import sample_uniform
from posejax.registration.matching import Matches
from posejax.registration.measurements import Measurements, lookup_pixels
from posejax.registration.surfaces import SurfaceModel
from posejax.registration.vectors import (
    apply_increment,
    compute_gram_matrix,
    cross_columns,
    dot_columns,
    gather_columns,
    gather_values,
    normalize_columns,
    project_columns,
    rotate_columns,
    solve_least_squares,
    transform_columns,
)
from posejax.types import Pose

_ROLL_COUNT = 12  # rotations about the normal, per correspondence
_VOTING_POINT_COUNT, _COARSE_POINT_COUNT, _FINE_POINT_COUNT = 24, 48, 160
_AFFINITY_WEIGHT, _FREE_SPACE_WEIGHT, _BOX_WEIGHT = 0.4, 1.0, 0.4
_DUPLICATE_ANGLE, _DUPLICATE_DISTANCE = 0.2, 0.08  # in radians and diameters


class NearestPoints(NamedTuple):
    """Measured points in the object frame, with the surface points nearest to them."""

    points: Array  # [3, N]
    offsets: Array  # [3, N], from the surface to the measured point
    indices: Array  # [N], into the surface model's points


def find_nearest_points(surface: SurfaceModel, pose: Pose, camera_points: Array) -> NearestPoints:
    """Look up `camera_points` [3, N] in the grid of `surface` at `pose`."""
    size = len(surface.grid_point_indices)
    points = materialize_array(rotate_columns(pose.rotation.T, camera_points - pose.translation[:, None]))
    cells = (points * (size / 2 / surface.grid_half_sizes[:, None]) + size / 2).astype(jnp.int32)
    x, y, z = jnp.clip(cells, 0, size - 1)
    indices = gather_values(surface.grid_point_indices, materialize_array((x * size + y) * size + z)).astype(jnp.int32)
    return NearestPoints(points, points - gather_columns(surface.points, indices), indices)


def lookup_affinities(surface: SurfaceModel, matches: Matches, indices: Array) -> Array:
    """Return the affinity [N] of each of the first N matches with the surface point at `indices` [N]."""
    row_starts = jnp.arange(len(indices)) * matches.affinities.shape[1]
    return gather_values(matches.affinities, row_starts + gather_values(surface.keypoint_indices, indices))


def _score_fit(
    surface: SurfaceModel, measurements: Measurements, matches: Matches, count: int, tolerance: Array, pose: Pose
) -> Array:
    """Return a quick score of `pose` from `count` matches and `count` keypoints.

    It rewards matches within `tolerance` of the surface, and penalizes keypoints in free space or outside the box.
    """
    nearest = find_nearest_points(surface, pose, matches.points[:, :count])
    proximities = jnp.maximum(1 - dot_columns(nearest.offsets, nearest.offsets) / tolerance**2, 0)
    rewards = proximities * (1 + _AFFINITY_WEIGHT * lookup_affinities(surface, matches, nearest.indices))
    # The first keypoints are the extremities, which lie on the contour.
    points = transform_columns(pose, 0.93 * surface.points[:count].T)
    pixels = materialize_array(project_columns(measurements.intrinsics, points))
    is_free = jnp.abs(lookup_pixels(measurements.depth, pixels)) > points[2] + tolerance
    return jnp.mean(rewards - _FREE_SPACE_WEIGHT * is_free - _BOX_WEIGHT * measurements.is_outside_box(pixels))


def _build_frames(normals: Array, rolls: Array) -> Array:
    """Return orthonormal frames [axis, 3, ...] whose last axes are `normals` [3, ...], rotated by `rolls`."""
    reference = jnp.stack([jnp.abs(normals[0]) < 0.7, jnp.abs(normals[0]) >= 0.7, jnp.zeros(normals.shape[1:])])
    tangents = normalize_columns(cross_columns(normals, reference))
    tangents = jnp.cos(rolls) * tangents + jnp.sin(rolls) * cross_columns(normals, tangents)
    normals = jnp.broadcast_to(normals, tangents.shape)
    return materialize_array(jnp.stack([tangents, cross_columns(normals, tangents), normals]))


def _propose_poses(surface: SurfaceModel, matches: Matches) -> Pose:
    """Return the poses that align each match with one keypoint, drawn by affinity, at every roll."""
    count = matches.points.shape[1]
    uniform_samples = sample_uniform(jax.random.key(0), matches.affinities.shape)
    keypoints = jnp.argmax(materialize_array(matches.affinities - jnp.log(-jnp.log(uniform_samples))), axis=-1)
    rolls = jnp.arange(_ROLL_COUNT)[:, None] + sample_uniform(jax.random.key(1), (count,))
    measured_frames = _build_frames(matches.normals[:, None], 2 * np.pi / _ROLL_COUNT * rolls)
    object_frames = _build_frames(gather_columns(surface.normals, keypoints)[:, None], jnp.zeros(()))
    rotations = materialize_array(sum(a[:, None] * b for a, b in zip(measured_frames, object_frames)))
    object_points = gather_columns(surface.points, keypoints)
    translations = matches.points[:, None] - dot_columns(rotations.swapaxes(0, 1), object_points)
    return Pose(
        materialize_array(rotations.reshape(9, -1).T).reshape(-1, 3, 3),
        materialize_array(translations.reshape(3, -1).T),
    )


def _run_icp(surface: SurfaceModel, matches: Matches, count: int, tolerances: Array, pose: Pose) -> Pose:
    """Take one robust point-to-plane step on the first `count` matches for each of `tolerances`."""

    def take_step(pose: Pose, tolerance: Array) -> tuple[Pose, None]:
        points, offsets, indices = find_nearest_points(surface, pose, matches.points[:, :count])
        normals, measured_normals = gather_columns(surface.normals, indices), matches.normals[:, :count]
        agreements = jnp.abs(dot_columns(normals, rotate_columns(pose.rotation.T, measured_normals)))
        weights = (0.1 + agreements**2) / jnp.square(1 + dot_columns(offsets, offsets) / tolerance**2)
        # A point beyond the edge of a face pulls along its offset, which the face's normal cannot express.
        lengths = jnp.sqrt(dot_columns(offsets, offsets))
        directions = jnp.where(lengths > 0.05 * surface.diameter, offsets / jnp.maximum(lengths, 1e-9), normals)
        moments, residuals = cross_columns(points, directions), dot_columns(directions, offsets)
        rows = jnp.concatenate([directions, moments / surface.diameter, residuals[None] / surface.diameter])
        increment = solve_least_squares(compute_gram_matrix(materialize_array(rows), weights / count), 3e-4)
        camera_increment = rotate_columns(pose.rotation, increment.reshape(2, 3).T).T.ravel()
        return apply_increment(pose, camera_increment, surface.diameter), None

    return jax.lax.scan(take_step, pose, tolerances)[0]


def select_distinct_poses(poses: Pose, scores: Array, count: int, diameter: Array) -> Pose:
    """Return the `count` best of `poses`. One that is close to a better one ranks after all others."""
    rotations, translations = poses.rotation.reshape(-1, 9), poses.translation.T / diameter
    offsets = translations[:, :, None] - translations[:, None]
    is_close = matmul(rotations, rotations.T) > 1 + 2 * np.cos(_DUPLICATE_ANGLE)
    is_close &= dot_columns(offsets, offsets) < _DUPLICATE_DISTANCE**2
    scores = jnp.nan_to_num(scores, nan=-1e3) - 1e-6 * jnp.arange(len(scores))
    is_duplicate = jnp.any(is_close & (scores > scores[:, None]), axis=1)
    return jax.tree.map(lambda x: x[jax.lax.top_k(scores - 100 * is_duplicate, count)[1]], poses)


def search_poses(
    surface: SurfaceModel, measurements: Measurements, matches: Matches, initial_poses: Pose, count: int
) -> Pose:
    """Return `count` distinct poses of the centered `surface` that fit `matches`, and the fitted `initial_poses`."""
    diameter, tolerance = surface.diameter, measurements.tolerance
    poses = _propose_poses(surface, matches)
    scores = jax.vmap(partial(_score_fit, surface, measurements, matches, _VOTING_POINT_COUNT, 0.1 * diameter))(poses)
    best_indices = jax.lax.top_k(jnp.nan_to_num(scores), 8 * count)[1]
    poses = jax.tree.map(lambda x: x[best_indices], poses)
    poses = jax.vmap(partial(_run_icp, surface, matches, _COARSE_POINT_COUNT, diameter * jnp.array([0.1, 0.07, 0.05])))(
        poses
    )
    scores = jax.vmap(
        partial(_score_fit, surface, measurements, matches, 2 * _COARSE_POINT_COUNT, 0.03 * diameter + tolerance)
    )(poses)
    poses = jax.tree.map(
        lambda *x: jnp.concatenate(x), select_distinct_poses(poses, scores, count, diameter), initial_poses
    )
    tolerances = tolerance + diameter * jnp.array([0.04, 0.03, 0.02, 0.01, 0.01])
    return jax.vmap(partial(_run_icp, surface, matches, _FINE_POINT_COUNT, tolerances))(poses)
