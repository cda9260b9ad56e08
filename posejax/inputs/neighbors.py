"""Other meshes in contact with a rendered object: beside it, on top of it, or as its support."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import apply_matrix, matmul, normalize_vectors
from posejax.geometry.platforms import materialize_array
from posejax.inputs.packed_meshes import PackedMeshes
from posejax.ops.noise import sample_normal, sample_uniform
from posejax.types import Pose

_SUPPORT_PROBABILITY, _STACKING_PROBABILITY, _OMISSION_PROBABILITY = 0.35, 0.12, 0.15
_MIN_VISIBLE_FRACTION = 0.5  # of the object. A neighbor that hides more is omitted.


class Neighbors(NamedTuple):
    """The rendering of all neighbors."""

    depth: Array  # [S, S], infinite at other pixels
    color: Array  # [3, S, S]
    has_color: Array  # [S, S] bool: whether the pixel's mesh has colors
    table_offset: Array  # along the table's normal, so that the lowest object rests on it


def _sample_basis(key: Array, stream: Array, up: Array) -> Array:
    """Return a random rotation matrix whose last row is `up`."""
    x_axis = normalize_vectors(jnp.cross(sample_normal(key, (3,), stream), up))
    return jnp.stack([x_axis, jnp.cross(up, x_axis), up])


def render_neighbors(
    key: Array, meshes: PackedMeshes, count: int, points: Array, surface: Array, table_normal: Array, intrinsics: Array
) -> Neighbors:
    """Render `count` random `meshes` around an object with the camera-frame `points` and the depth image `surface`.

    Each rests on one of its coordinate planes, and its bounding box touches or slightly overlaps the object's.
    """

    def add_neighbor(neighbors: Neighbors, index: Array) -> tuple[Neighbors, None]:
        stream = 16 + 4 * index
        mesh_sample, axis_sample, role_sample, gap_sample, shift_sample = sample_uniform(key, (5,), stream)
        mesh = meshes.select_row((mesh_sample * len(meshes.object_ids)).astype(int))
        up_axis = jnp.concatenate([jnp.eye(3), -jnp.eye(3)])[(6 * axis_sample).astype(int)]
        camera_to_table = materialize_array(_sample_basis(key, stream + 1, table_normal))
        mesh_to_table = materialize_array(_sample_basis(key, stream + 2, up_axis))
        (object_min, object_max), (mesh_min, mesh_max) = (
            (coordinates.min(axis=1), coordinates.max(axis=1))
            for coordinates in (matmul(camera_to_table, points.T), matmul(mesh_to_table, mesh.vertices.T))
        )
        is_support = (index == 0) & (role_sample < _SUPPORT_PROBABILITY)
        is_stacked = role_sample > 1 - _STACKING_PROBABILITY
        is_omitted = ~is_support & ~is_stacked & (role_sample > 1 - _STACKING_PROBABILITY - _OMISSION_PROBABILITY)
        contact_distances = (object_max - object_min + mesh_max - mesh_min) / 2
        gap = jnp.select([is_support, is_stacked], [0.4 * gap_sample, 0.3 + 0.5 * gap_sample], 0.85 + 0.4 * gap_sample)
        position = (object_min + object_max - mesh_min - mesh_max) / 2
        position += contact_distances * jnp.array([gap, 0.8 * shift_sample - 0.4, 0])
        bottom = jnp.select(
            [is_support, is_stacked], [object_min[2] - (mesh_max - mesh_min)[2], object_max[2]], neighbors.table_offset
        )
        pose = Pose(
            matmul(camera_to_table.T, mesh_to_table), matmul(position.at[2].set(bottom - mesh_min[2]), camera_to_table)
        )
        rendering = mesh.render_albedo(jax.tree.map(materialize_array, pose), intrinsics, surface.shape)
        is_nearest = rendering.mask & (rendering.depth < neighbors.depth)
        visible_area = jnp.sum((surface > 0) & (surface < jnp.where(is_nearest, rendering.depth, neighbors.depth)))
        is_kept = ~is_omitted & (visible_area >= _MIN_VISIBLE_FRACTION * jnp.sum(surface > 0))
        is_nearest &= is_kept
        return Neighbors(
            jnp.where(is_nearest, rendering.depth, neighbors.depth),
            jnp.where(is_nearest, materialize_array(rendering.color).transpose(2, 0, 1), neighbors.color),
            jnp.where(is_nearest, ~mesh.is_uncolored, neighbors.has_color),
            jnp.where(is_kept & is_support, bottom, neighbors.table_offset),
        ), None

    shape, table_offset = surface.shape, apply_matrix(table_normal[None], points).min()
    empty = Neighbors(jnp.full(shape, jnp.inf), jnp.zeros((3, *shape)), jnp.zeros(shape, bool), table_offset)
    return jax.lax.scan(add_neighbor, empty, jnp.arange(count))[0]
