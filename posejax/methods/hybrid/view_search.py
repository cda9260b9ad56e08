"""A search for the poses whose visible points match the descriptors of a color crop.

Each cell has a distribution over the object's keypoints. A pose is scored against all of it, so an ambiguous cell
still counts as evidence, whereas PnP on the best matches would discard it.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.numerics import matmul
from posejax.geometry.platforms import materialize_array
from posejax.geometry.transforms import convert_rotation_vector_to_matrix
from posejax.methods.hybrid.view_tables import ViewTable
from posejax.registration.matching import Evidence
from posejax.types import Pose

_LOGIT_SCALE, _FOREGROUND_ODDS = 1.5, 0.5  # They recalibrate the evidence, whose defaults suit a search with depth.
_OUTLIER_PROBABILITY = 0.1  # that a cell on the object matches no keypoint in particular
_OCCLUSION_LIKELIHOOD, _CLUTTER_LIKELIHOOD = 0.3, 0.3  # of background on the object, and of the object elsewhere
_BOX_WEIGHT, _BOX_TOLERANCE = 4.0, 0.05  # of a Cauchy loss per side. The tolerance is a fraction of the box size.
_DISTINCT_ANGLE = 0.5  # radians
_SEED_COUNT, _SAMPLE_COUNT = 12, 48
_SEED_STEP_SIZES, _FINAL_STEP_SIZES = (1.0, 0.8, 0.6), (0.7, 0.5, 0.5, 0.35, 0.25)
_STEP_STD = np.array([0.1, 0.1, 0.1, 0.04, 0.04, 0.06], np.float32)  # radians, then fractions of the box and distance


class MatchMap(NamedTuple):
    """The evidence of one crop, in the frame of a camera that faces its box."""

    log_ratios: Array  # [G, G, M]: the log likelihood that a cell shows a keypoint, relative to no part of the object
    focal_length: Array  # in cells
    half_box: Array  # [2]: half the width and the height of the box, in cells


def create_match_map(evidence: Evidence, box: Array, margin: float) -> MatchMap:
    """Convert the `evidence` of a crop that spans `margin` times `box`."""
    foreground, keypoint_count = evidence.foreground[..., None], len(evidence.keypoint_descriptors)
    foreground *= _FOREGROUND_ODDS / (1 - (1 - _FOREGROUND_ODDS) * foreground)
    logits = matmul(_LOGIT_SCALE * evidence.descriptors, evidence.keypoint_descriptors.T)
    ratios = keypoint_count * jax.nn.softmax(logits)
    on_object = foreground * ((1 - _OUTLIER_PROBABILITY) * ratios + _OUTLIER_PROBABILITY)
    on_object += (1 - foreground) * _OCCLUSION_LIKELIHOOD
    log_ratios = jnp.log(on_object / (1 - foreground + _CLUTTER_LIKELIHOOD * foreground))
    half_box = len(foreground) / margin / 2 * box[2:] / box[2:].max()
    return MatchMap(materialize_array(log_ratios), evidence.view.intrinsics[0, 0], half_box)


def _project_points(points: Array, poses: Pose, focal_length: Array) -> tuple[Array, Array]:
    """Return x and y [N, P] in cells from the crop's center, of `points` [N, P, 3] at `poses` [N]."""
    x, y, z = (
        sum((poses.rotation[:, i, j, None] * points[..., j] for j in range(3)), poses.translation[:, i, None])
        for i in range(3)
    )
    return materialize_array(focal_length * x / z), materialize_array(focal_length * y / z)


def _find_nearest_views(table: ViewTable, rotations: Array) -> Array:
    return jnp.argmin(matmul(rotations[:, 2], table.view_directions.T), axis=1)


def _project_bounds(table: ViewTable, views: Array, poses: Pose, focal_length: Array) -> tuple[Array, Array]:
    """Return the minimum and the maximum corner [N, 2] of each pose's silhouette."""
    x, y = _project_points(table.contour_points[views], poses, focal_length)
    return jnp.stack([x.min(axis=1), y.min(axis=1)], axis=1), jnp.stack([x.max(axis=1), y.max(axis=1)], axis=1)


def score_poses(table: ViewTable, matches: MatchMap, poses: Pose) -> Array:
    """Return the log likelihood ratio of each of `poses` [N] of the centered object, including its fit to the box."""
    views, (size, _, keypoint_count) = _find_nearest_views(table, poses.rotation), matches.log_ratios.shape
    x, y = (
        jnp.clip(offsets + (size - 1) / 2, 0, size - 1.001)
        for offsets in _project_points(table.visible_points[views], poses, matches.focal_length)
    )
    cells = jnp.floor(y).astype(int) * size + jnp.floor(x).astype(int)
    indices = materialize_array(cells * keypoint_count + table.keypoint_indices[views])
    a, b, c, d = (
        materialize_array(jnp.take(matches.log_ratios.ravel(), indices + offset * keypoint_count, mode="clip"))
        for offset in (0, 1, size, size + 1)
    )
    x_weight, y_weight = x - jnp.floor(x), y - jnp.floor(y)
    values = (a + (b - a) * x_weight) * (1 - y_weight) + (c + (d - c) * x_weight) * y_weight
    cell_counts = table.areas[views] * jnp.square(matches.focal_length / poses.translation[:, 2])
    min_corners, max_corners = _project_bounds(table, views, poses, matches.focal_length)
    box_errors = jnp.concatenate([min_corners + matches.half_box, max_corners - matches.half_box], axis=1)
    box_costs = jnp.log1p(jnp.square(box_errors / (2 * _BOX_TOLERANCE * matches.half_box.max()))).sum(axis=1)
    return cell_counts * values.mean(axis=1) - _BOX_WEIGHT * box_costs


def _fit_to_box(table: ViewTable, matches: MatchMap) -> Pose:
    """Return a pose for each of the table's rotations, whose silhouette has the center and perimeter of the box."""
    rotations, focal_length = jnp.asarray(table.rotations), matches.focal_length
    views = _find_nearest_views(table, rotations)
    distance = focal_length * jnp.abs(table.contour_points[0]).max() / matches.half_box.max()
    translations = jnp.broadcast_to(distance * jnp.eye(3)[2], (len(rotations), 3))
    for _ in range(2):
        min_corners, max_corners = _project_bounds(table, views, Pose(rotations, translations), focal_length)
        distances = translations[:, 2:]
        offsets = translations[:, :2] - (min_corners + max_corners) / 2 * distances / focal_length
        scales = (max_corners - min_corners).sum(axis=1, keepdims=True) / (2 * matches.half_box.sum())
        translations = jnp.concatenate([offsets, distances * scales], axis=1)
    return Pose(rotations, translations)


def _select_distinct_poses(poses: Pose, scores: Array, symmetries: Array, count: int) -> Pose:
    """Apply non-maximum suppression over rotations, which are equal if they differ by one of `symmetries` [S, 3, 3]."""
    flat_rotations, indices = poses.rotation.reshape(-1, 9), []
    remaining_scores = scores
    for _ in range(count):
        indices.append(jnp.argmax(remaining_scores))
        traces = matmul(flat_rotations, matmul(poses.rotation[indices[-1]], symmetries).reshape(-1, 9).T).max(axis=1)
        remaining_scores -= 1e3 * (traces > 1 + 2 * np.cos(_DISTINCT_ANGLE))
    return jax.tree.map(lambda x: x[jnp.stack(indices)], poses)


def _take_best_steps(table: ViewTable, matches: MatchMap, poses: Pose, steps: Array) -> tuple[Pose, Array]:
    """Apply to each of `poses` the best-scored of `steps` [_SAMPLE_COUNT, 6], and return the scores too."""
    rotations = matmul(jax.vmap(convert_rotation_vector_to_matrix)(steps[:, :3]), poses.rotation[:, None])
    box_angle = 2 * matches.half_box.max() / matches.focal_length
    offsets = poses.translation[:, None, 2:] * steps[:, 3:] * jnp.stack([box_angle, box_angle, 1])
    candidates = Pose(rotations.reshape(-1, 3, 3), (poses.translation[:, None] + offsets).reshape(-1, 3))
    scores = score_poses(table, matches, jax.tree.map(materialize_array, candidates)).reshape(-1, len(steps))
    indices = len(steps) * jnp.arange(len(scores)) + jnp.argmax(scores, axis=1)
    return jax.tree.map(lambda x: x[indices], candidates), scores.max(axis=1)


def search_views(table: ViewTable, matches: MatchMap, symmetries: Array, count: int) -> tuple[Pose, Array]:
    """Return `count` distinct poses of the centered object, best first, and their scores."""
    poses, rng = _fit_to_box(table, matches), np.random.default_rng(0)
    scores = score_poses(table, matches, poses)
    for pose_count, step_sizes in ((max(_SEED_COUNT, count), _SEED_STEP_SIZES), (count, _FINAL_STEP_SIZES)):
        poses = _select_distinct_poses(poses, scores, symmetries, pose_count)
        steps = rng.normal(size=(len(step_sizes), _SAMPLE_COUNT, 6)) * _STEP_STD * np.reshape(step_sizes, (-1, 1, 1))
        steps[:, 0] = 0  # No step lowers a score.
        poses, all_scores = jax.lax.scan(
            partial(_take_best_steps, table, matches), poses, jnp.asarray(steps, jnp.float32)
        )
        scores = all_scores[-1]
    sorted_scores, indices = jax.lax.top_k(scores, count)
    return jax.tree.map(lambda x: x[indices], poses), sorted_scores
