"""The losses of DenseFusion and LightFusion: distances between model points under two poses."""

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import compute_safe_sqrt, normalize_vectors
from posejax.geometry.transforms import convert_axes_to_matrix, convert_wxyz_to_matrix, transform_points
from posejax.layers.heads import PointHypotheses
from posejax.ops.points import find_nearest_neighbors
from posejax.types import Pose


def decode_poses(raw_rotations: Array, translations: Array) -> Pose:
    """Build poses from `raw_rotations`: a network's unnormalized wxyz quaternions [..., 4] or axis pairs [..., 6]."""
    if raw_rotations.shape[-1] == 6:
        return Pose(jnp.vectorize(convert_axes_to_matrix, signature="(6)->(3,3)")(raw_rotations), translations)
    quaternions = normalize_vectors(raw_rotations)
    return Pose(jnp.vectorize(convert_wxyz_to_matrix, signature="(4)->(3,3)")(quaternions), translations)


def mean_distances(poses: Pose, points: Array, targets: Array, symmetric: Array, shape_weight: float = 0.0) -> Array:
    """Return the mean distance [B, H] from `points` [B, M, 3], transformed by `poses` [B, H], to `targets` [B, M, 3].

    This is Eq. 2 of the LightFusion paper. Where `symmetric` [B] is true, each transformed point is matched to its
    nearest target instead (Eq. 3). Elsewhere, Eq. 3 has the weight `shape_weight`.
    """
    if shape_weight:
        shape_distances = mean_distances(poses, points, targets, jnp.ones_like(symmetric))
        point_distances = mean_distances(poses, points, targets, jnp.zeros_like(symmetric))
        weights = jnp.where(symmetric, 1, shape_weight)[:, None]
        return weights * shape_distances + (1 - weights) * point_distances
    (batch_size, hypothesis_count), point_count = poses.translation.shape[:2], points.shape[1]

    def gather_nearest_targets() -> Array:
        transformed_points = jax.vmap(jax.vmap(transform_points, (0, None)))(jax.lax.stop_gradient(poses), points)
        nearest_indices = jax.vmap(find_nearest_neighbors)(transformed_points.reshape(batch_size, -1, 3), targets)
        nearest_indices = nearest_indices.reshape(batch_size, hypothesis_count, point_count)
        target_indices = jnp.where(symmetric[:, None, None], nearest_indices, jnp.arange(point_count))
        return jax.vmap(lambda cloud, indices: cloud.T[:, indices])(targets, target_indices)

    def broadcast_targets() -> Array:
        return jnp.broadcast_to(targets.mT[:, :, None], (batch_size, 3, hypothesis_count, point_count))

    matches = jax.lax.stop_gradient(jax.lax.cond(symmetric.any(), gather_nearest_targets, broadcast_targets))
    # The point index is the last axis, so that XLA can vectorize over it.
    rotation, translation = (x[..., None] for x in poses)
    x, y, z = (
        sum((rotation[:, :, i, j] * points[:, None, :, j] for j in range(3)), translation[:, :, i] - matches[:, i])
        for i in range(3)
    )
    return compute_safe_sqrt(x * x + y * y + z * z).mean(axis=-1)


def confidence_loss(
    hypotheses: PointHypotheses,
    points: Array,
    targets: Array,
    symmetric: Array,
    weight: float,
    shape_weight: float = 0.0,
) -> tuple[Array, Array]:
    """Return the batch means of the LightFusion paper's Eq. 4 and of the highest-confidence hypothesis's distance."""
    raw_rotations, anchors, offsets, logits = hypotheses
    distances = mean_distances(decode_poses(raw_rotations, anchors + offsets), points, targets, symmetric, shape_weight)
    loss = jax.nn.sigmoid(logits) * distances - weight * jax.nn.log_sigmoid(logits)
    return loss.mean(), jnp.take_along_axis(distances, jnp.argmax(logits, axis=1, keepdims=True), axis=1).mean()
