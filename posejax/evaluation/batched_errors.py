"""Batched pose errors for one object, computed in bounded memory and returned as float64 NumPy arrays."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array

from posejax.caching import jit_cached
from posejax.evaluation import cluster_search, errors
from posejax.geometry.depth_rendering import cast_to_float32
from posejax.geometry.meshes import get_padded_length
from posejax.geometry.symmetries import get_symmetry_transforms
from posejax.terminal import show_progress
from posejax.types import AnyArray, Mesh, ObjectModel, Pose

if TYPE_CHECKING:
    from scipy.spatial import KDTree

_MAX_POINTS_PER_BATCH = 1 << 19
# ADD-S of a mesh with more than `_MAX_EXACT_VERTEX_COUNT` vertices is averaged over `_QUERY_COUNT` of them.
_MAX_EXACT_VERTEX_COUNT, _QUERY_COUNT = 100_000, 1 << 15
_MIN_CLUSTER_SEARCH_PAIR_COUNT = 16  # Fewer pairs do not amortize loading its compiled program.


class PosePairs(NamedTuple):
    """Estimated poses, ground-truth poses and camera intrinsics, with one leading batch axis."""

    estimate: Pose
    ground_truth: Pose
    intrinsics: AnyArray

    @classmethod
    def from_rows(cls, rows: Iterable[tuple[Pose, Pose, np.ndarray]]) -> "PosePairs":
        """Stack `rows` of (estimate, ground truth, intrinsics)."""
        estimates, ground_truths, intrinsics = zip(*rows)
        estimate, ground_truth = (
            Pose(*(np.array(component, float) for component in zip(*poses))) for poses in (estimates, ground_truths)
        )
        return cls(estimate, ground_truth, np.array(intrinsics, float))

    def select_pairs(self, index: Any) -> "PosePairs":
        """Return the pairs at `index` of the batch axis."""
        return jax.tree.map(lambda array: array[index], self)

    def swap_poses(self) -> "PosePairs":
        """Return the pairs with `estimate` and `ground_truth` exchanged."""
        return PosePairs(self.ground_truth, self.estimate, self.intrinsics)


class _PaddedModel(NamedTuple):
    """An object's arrays, padded so that objects of similar size reuse one compilation.

    The padding repeats entries, which changes no minimum or maximum.
    """

    points: AnyArray
    weights: AnyArray
    symmetries: AnyArray


@lru_cache(maxsize=64)
def _pad_model(model: ObjectModel) -> _PaddedModel:
    vertices, symmetries = model.scoring_mesh.vertices, get_symmetry_transforms(model)
    point_count, symmetry_count = get_padded_length(len(vertices)), 1 << (len(symmetries) - 1).bit_length()
    padded_model = _PaddedModel(
        np.resize(vertices, (point_count, 3)),
        np.arange(point_count) < len(vertices),
        np.resize(symmetries, (symmetry_count, 4, 4)),
    )
    return jax.device_put(cast_to_float32(padded_model))


@jit_cached(static=["compute_error"])
def _compute_batch(compute_error: Callable[..., Array], pairs: PosePairs, model: _PaddedModel | None) -> Array:
    return jax.vmap(compute_error, (0, None))(pairs, model)


def _vectorize_error(
    compute_error: Callable[[PosePairs, _PaddedModel], Array],
) -> Callable[[ObjectModel | None, PosePairs], np.ndarray]:
    """Return a function that applies `compute_error` to all pairs, in batches.

    The batch size depends only on the mesh, so a pair's result does not depend on the other pairs.
    """

    def compute_errors(model: ObjectModel | None, pairs: PosePairs) -> np.ndarray:
        padded_model, pair_count = _pad_model(model) if model else None, len(pairs.intrinsics)
        batch_size = int(np.clip(_MAX_POINTS_PER_BATCH // len(padded_model.points), 1, 64)) if padded_model else 256
        pairs = cast_to_float32(pairs)
        batch_indices = (
            np.minimum(np.arange(start, start + batch_size), pair_count - 1)
            for start in range(0, pair_count, batch_size)
        )
        batch_errors = [_compute_batch(compute_error, pairs.select_pairs(x), padded_model) for x in batch_indices]
        pair_errors = np.concatenate(jax.device_get(batch_errors))
        return np.where(np.isnan(pair_errors), np.inf, pair_errors)[:pair_count].astype(float)

    return compute_errors


compute_add = _vectorize_error(
    lambda pair, model: errors.add(pair.estimate, pair.ground_truth, model.points, model.weights)
)
compute_add_s_on_device = _vectorize_error(
    lambda pair, model: errors.add_s(pair.estimate, pair.ground_truth, model.points, model.weights)
)
compute_reprojection_error = _vectorize_error(
    lambda pair, model: errors.reprojection(
        pair.estimate, pair.ground_truth, model.points, pair.intrinsics, model.weights
    )
)
compute_rotation_error = partial(
    _vectorize_error(lambda pair, _: errors.rotation_degrees(pair.estimate, pair.ground_truth)), None
)
compute_translation_error = partial(
    _vectorize_error(lambda pair, _: errors.translation_distance(pair.estimate, pair.ground_truth)), None
)
compute_mssd = _vectorize_error(
    lambda pair, model: errors.mssd(pair.estimate, pair.ground_truth, model.points, model.symmetries)
)
compute_mspd = _vectorize_error(
    lambda pair, model: errors.mspd(pair.estimate, pair.ground_truth, model.points, model.symmetries, pair.intrinsics)
)


@lru_cache(maxsize=64)
def _build_kd_tree(mesh: Mesh) -> tuple["KDTree", np.ndarray]:
    """Return a KD-tree of `mesh` and its vertices in tree order, so consecutive queries traverse the same nodes.

    For a dense mesh, the vertices are a stratified sample: one from each of `_QUERY_COUNT` equal runs in that order.
    """
    from scipy.spatial import KDTree

    tree = KDTree(mesh.vertices, leafsize=32, balanced_tree=False, compact_nodes=False)
    if tree.n <= _MAX_EXACT_VERTEX_COUNT:
        return tree, mesh.vertices[tree.indices]
    positions = (np.arange(_QUERY_COUNT) + np.random.default_rng(0).random(_QUERY_COUNT)) * tree.n / _QUERY_COUNT
    return tree, mesh.vertices[tree.indices[positions.astype(int)]]


def _compute_add_s_with_kd_tree(model: ObjectModel, pairs: PosePairs) -> np.ndarray:
    """Compute ADD-S by querying in the estimate's object frame, so that all `pairs` use one KD-tree.

    For many pairs, the faster `cluster_search` resolves most queries first.
    """
    (tree, points), pair_count, clusters = _build_kd_tree(model.scoring_mesh), len(pairs.intrinsics), None
    if pair_count >= _MIN_CLUSTER_SEARCH_PAIR_COUNT and tree.n in cluster_search.SUPPORTED_VERTEX_COUNTS:
        clusters = cluster_search.build_clusters(model.scoring_mesh)
        points = tree.data[clusters.vertex_indices]
    batch_size, mean_distances = max(1, _MAX_POINTS_PER_BATCH // 4 // len(points)), []
    with show_progress(f"ADD-S of {model.name}", pair_count, transient=True) as update_progress:
        for start in range(0, pair_count, batch_size):
            estimate, target, _ = pairs.select_pairs(slice(start, start + batch_size))
            target_points = target.rotation @ points.T + (target.translation - estimate.translation)[..., None]
            queries = (np.linalg.pinv(estimate.rotation) @ target_points).mT
            indices = (
                cluster_search.find_nearest_vertices(clusters, queries) if clusters else np.full(queries.shape[:2], -1)
            )
            indices[indices < 0] = tree.query(queries[indices < 0], workers=-1)[1]
            residuals = estimate.rotation @ tree.data.take(indices, axis=0).mT - target_points
            mean_distances.append(np.sqrt(np.einsum("bcn,bcn->bn", residuals, residuals))[:, : tree.n].mean(axis=1))
            update_progress(start + len(residuals), "")
    return np.concatenate(mean_distances)


def compute_add_s(model: ObjectModel, pairs: PosePairs) -> np.ndarray:
    """Compute ADD-S of `pairs`, with a KD-tree on a CPU or for a dense mesh, and otherwise with a compiled search."""
    is_cpu = jax.local_devices()[0].platform == "cpu"
    is_dense = len(model.scoring_mesh.vertices) > _MAX_EXACT_VERTEX_COUNT
    return (_compute_add_s_with_kd_tree if is_cpu or is_dense else compute_add_s_on_device)(model, pairs)


def compute_add_or_add_s(model: ObjectModel, pairs: PosePairs) -> np.ndarray:
    """Compute ADD(-S) of `pairs`: ADD-S if `model` is symmetric, and ADD otherwise."""
    return (compute_add_s if model.symmetric else compute_add)(model, pairs)
