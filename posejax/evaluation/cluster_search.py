"""A vectorized nearest-neighbor search for CPUs, between the vertices of a mesh and a transformed copy of them.

The vertices form compact clusters. Each cluster of queries is compared with only the nearest clusters of vertices,
and a bound on the distance to all other clusters shows for which queries that is sufficient.
"""

from functools import lru_cache, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.caching import jit_cached
from posejax.geometry.platforms import materialize_array
from posejax.types import Mesh

_CLUSTER_SIZE = 32  # a power of two
_CANDIDATE_COUNT = 20  # of vertex clusters per query cluster
_MAX_CLUSTER_COUNT = 512  # All meshes are padded to it, and share one compilation.
_BATCH_SIZE = 512  # in query clusters
SUPPORTED_VERTEX_COUNTS = range(2048, _MAX_CLUSTER_COUNT * _CLUSTER_SIZE + 1)


class Clusters(NamedTuple):
    """The vertices of a mesh in L clusters."""

    vertex_indices: np.ndarray  # [L * _CLUSTER_SIZE]: a permutation, padded with its last index
    centers: np.ndarray  # [L, 3]
    radii: np.ndarray  # [L]
    coordinates: Array  # [_MAX_CLUSTER_COUNT, 3, _CLUSTER_SIZE]


def _sort_spatially(vertices: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Reorder `indices` of `vertices` by recursive splits of the longest axis, at multiples of `_CLUSTER_SIZE`."""
    if len(indices) <= _CLUSTER_SIZE:
        return indices
    points, split_index = vertices[indices], -(-len(indices) // _CLUSTER_SIZE) // 2 * _CLUSTER_SIZE
    indices = indices[np.argpartition(points[:, np.ptp(points, axis=0).argmax()], split_index)]
    return np.concatenate([_sort_spatially(vertices, half) for half in np.split(indices, [split_index])])


@lru_cache(maxsize=64)
def build_clusters(mesh: Mesh) -> Clusters:
    """Return the clusters of `mesh`, whose vertex count must be in `SUPPORTED_VERTEX_COUNTS`."""
    indices = _sort_spatially(mesh.vertices, np.arange(len(mesh.vertices)))
    indices = np.pad(indices, (0, -len(indices) % _CLUSTER_SIZE), "edge")
    points = mesh.vertices[indices].reshape(-1, _CLUSTER_SIZE, 3).astype(np.float32)
    centers = (points.min(axis=1) + points.max(axis=1)) / 2
    radii = np.linalg.norm(points - centers[:, None], axis=2).max(axis=1)
    return Clusters(
        indices, centers, radii, jax.device_put(np.resize(points.mT, (_MAX_CLUSTER_COUNT, 3, _CLUSTER_SIZE)))
    )


def _compute_squared_distances(queries: Array, points: Array) -> Array:
    """Return the squared distances [B, S] between `queries` [B, 3, S] and `points` [B, 3]."""
    return reduce(jnp.add, (jnp.square(queries[:, i] - points[:, i, None]) for i in range(3)))


@jit_cached()
def _search_candidates(coordinates: Array, queries: Array, centers: Array, candidates: Array, bounds: Array) -> Array:
    """Return the nearest vertex [B, S] to `queries` [B, 3, S] in the clusters `candidates` [B, K], or -1 if unproven.

    The vertices of all other clusters are at least `bounds` [B] from `centers` [B, 3].
    """

    def visit_clusters(state: tuple[Array, Array], cluster_indices: Array) -> tuple[tuple[Array, Array], None]:
        points = materialize_array(coordinates[cluster_indices])
        # Nonnegative floats sort like their bits. With the index in the lowest bits, one minimum also gives the argmin.
        keys = (
            _compute_squared_distances(queries, points[..., i]).view(jnp.int32) & -_CLUSTER_SIZE | i
            for i in range(_CLUSTER_SIZE)
        )
        min_keys = materialize_array(reduce(jnp.minimum, keys, state[0]))
        return (min_keys, jnp.where(min_keys < state[0], cluster_indices[:, None], state[1])), None

    initial_keys = jnp.full_like(queries[:, 0], jnp.inf).view(jnp.int32)
    (keys, cluster_indices), _ = jax.lax.scan(visit_clusters, (initial_keys, 0 * initial_keys), candidates.T)
    search_radii = jnp.sqrt(keys.view(jnp.float32)) + jnp.sqrt(_compute_squared_distances(queries, centers))
    return jnp.where(search_radii < 0.999 * bounds[:, None], cluster_indices * _CLUSTER_SIZE + keys % _CLUSTER_SIZE, -1)


def find_nearest_vertices(clusters: Clusters, queries: np.ndarray) -> np.ndarray:
    """Return the index of the nearest vertex to each of `queries` [P, N, 3], or -1 where it is not determined.

    `queries` are P transformed copies of the vertices at `clusters.vertex_indices`. Distances are compared in float32.
    """
    query_clusters, results = queries.reshape(-1, _CLUSTER_SIZE, 3), []
    for start in range(0, len(query_clusters), _BATCH_SIZE):
        batch = query_clusters[start : start + _BATCH_SIZE].mT.astype(np.float32, order="C")
        batch = np.resize(batch, (_BATCH_SIZE, 3, _CLUSTER_SIZE))
        centers = batch.mean(axis=2)
        squared_distances = sum(np.square(centers[:, i, None] - clusters.centers[:, i].copy()) for i in range(3))
        lower_bounds = np.sqrt(squared_distances) - clusters.radii
        order = np.argpartition(lower_bounds, _CANDIDATE_COUNT, axis=1)
        candidates, bounds = order[:, :_CANDIDATE_COUNT], lower_bounds[range(_BATCH_SIZE), order[:, _CANDIDATE_COUNT]]
        results.append(_search_candidates(clusters.coordinates, batch, centers, candidates.astype(np.int32), bounds))
    positions = np.concatenate(results)[: len(query_clusters)].reshape(queries.shape[:2])
    return np.append(clusters.vertex_indices, -1)[positions]
