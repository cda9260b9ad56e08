"""Pose errors with batch axes, and ADD-S of dense meshes."""

import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from data_pipelines.io.meshes import create_point_cloud
from posejax.evaluation import batched_errors, cluster_search, errors
from posejax.types import ObjectModel, Pose


def test_errors_return_one_value_per_pose():
    batch_size, rng = 3, np.random.default_rng(0)  # A batch axis of size 3 can be confused with a coordinate axis.
    rotations, offsets = Rotation.random(batch_size, rng=rng), rng.normal(0, 0.01, (batch_size, 3))
    truth, points = Pose(np.eye(3), np.array([0, 0, 1.0])), rng.normal(0, 0.05, (20, 3))
    estimates, targets = Pose(rotations.as_matrix(), truth.translation + offsets), points + truth.translation
    moved_points = points @ estimates.rotation.mT + estimates.translation[:, None]
    distances = np.linalg.norm(moved_points - targets, axis=2)
    pixel_distances = np.linalg.norm(moved_points / moved_points[..., 2:] - targets / targets[:, 2:], axis=2)
    for actual, expected in [
        (errors.translation_distance(estimates, truth), np.linalg.norm(offsets, axis=1)),
        (errors.rotation_degrees(estimates, truth), np.rad2deg(rotations.magnitude())),
        (errors.add(estimates, truth, points=points, weights=None), distances.mean(axis=1)),
        (errors.add_s(estimates, truth, points), [cdist(targets, x).min(axis=1).mean() for x in moved_points]),
        (errors.reprojection(estimates, truth, points, np.eye(3)), pixel_distances.mean(axis=1)),
        (errors.mssd(estimates, truth, points, np.eye(4)[None]), distances.max(axis=1)),
        (errors.mspd(estimates, truth, points, np.eye(4)[None], np.eye(3)), pixel_distances.max(axis=1)),
    ]:
        np.testing.assert_allclose(np.float64(actual), expected, rtol=1e-4, strict=True)


def test_translation_distance_rejects_column_vector():
    with pytest.raises(ValueError, match=r"estimate.translation has shape \(3, 1\)"):
        errors.translation_distance(Pose(np.eye(3), np.zeros((3, 1))), Pose(np.eye(3), np.zeros(3)))


def test_compute_add_s_of_many_pairs_matches_kd_tree_for_small_and_large_errors():
    rng, vertices = np.random.default_rng(0), np.array(trimesh.creation.torus(0.05, 0.02, 61, 50).vertices)
    mesh, scales = create_point_cloud(vertices), np.r_[0, np.geomspace(1e-3, 3, 19)][:, None]
    rotations = Rotation.from_rotvec(scales * rng.normal(size=(20, 3))).as_matrix()
    estimates = list(map(Pose, rotations, 0.1 * scales * rng.normal(size=(20, 3))))
    expected = [KDTree(vertices @ rotation.T + offset).query(vertices)[0].mean() for rotation, offset in estimates]
    pairs = batched_errors.PosePairs.from_rows((x, Pose(np.eye(3), np.zeros(3)), np.eye(3)) for x in estimates)
    actual = batched_errors.compute_add_s(ObjectModel(1, "torus", mesh, mesh, 0.14), pairs)
    np.testing.assert_allclose(actual, expected, atol=1e-9, rtol=0)
    clusters = cluster_search.build_clusters(mesh)
    indices = cluster_search.find_nearest_vertices(clusters, vertices[clusters.vertex_indices][None])
    np.testing.assert_array_equal(indices[0], clusters.vertex_indices)


def test_compute_add_s_of_dense_mesh_matches_exact_value_with_bounded_query_count(monkeypatch):
    mesh = create_point_cloud(np.array(trimesh.creation.torus(0.05, 0.02, 400, 300).vertices))
    estimate = Pose(Rotation.from_euler("x", 10, degrees=True).as_matrix(), np.array([0.005, 0, 0]))
    expected = KDTree(mesh.vertices @ estimate.rotation.T + estimate.translation).query(mesh.vertices)[0].mean()
    query_counts = []

    class CountingTree(KDTree):
        def query(self, points, **options):
            query_counts.append(points.size // 3)
            return super().query(points, **options)

    monkeypatch.setattr("scipy.spatial.KDTree", CountingTree)
    pairs = batched_errors.PosePairs.from_rows([(estimate, Pose(np.eye(3), np.zeros(3)), np.eye(3))])
    actual = batched_errors.compute_add_s(ObjectModel(1, "torus", mesh, mesh, 0.14), pairs)
    assert actual == pytest.approx([expected], abs=1e-5) and sum(query_counts) < 40_000
