"""Tests of rotations, projection, mesh measurement and rasterization."""

import cv2
import jax
import numpy as np
import pytest
import trimesh
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from posejax import geometry
from posejax.geometry.meshes import compute_diameter
from posejax.types import Pose

INTRINSICS = np.array([[300.0, 0, 40.3], [0, 310, 29.6], [0, 0, 1]])
IMAGE_SHAPE = (60, 80)


def create_rotations():
    """Return 50 random rotations and the edge cases: the identity, and angles of 1e-5 and pi."""
    edge_cases = np.vstack([np.zeros((1, 3)), 1e-5 * np.eye(3), np.pi * np.eye(3)])
    return Rotation.concatenate([Rotation.random(50, rng=0), Rotation.from_rotvec(edge_cases)])


def test_rotation_conversions_match_scipy():
    matrices, wxyz = create_rotations().as_matrix(), create_rotations().as_quat(scalar_first=True)
    np.testing.assert_allclose(jax.vmap(geometry.convert_wxyz_to_matrix)(wxyz), matrices, atol=1e-6)
    rotation_vectors = create_rotations().as_rotvec()
    np.testing.assert_allclose(
        jax.vmap(geometry.convert_rotation_vector_to_matrix)(rotation_vectors), matrices, atol=1e-6
    )
    np.testing.assert_allclose(
        abs(np.sum(jax.vmap(geometry.convert_matrix_to_wxyz)(matrices) * wxyz, axis=1)), 1, atol=1e-6
    )


def test_convert_axes_to_matrix_orthonormalizes_axes():
    matrices = create_rotations().as_matrix()
    axes = np.hstack([3 * matrices[..., 0], 0.5 * matrices[..., 1] + matrices[..., 0]])
    np.testing.assert_allclose(jax.vmap(geometry.transforms.convert_axes_to_matrix)(axes), matrices, atol=1e-6)


def test_matrix_from_rotation_vector_has_analytic_jacobian_at_zero():
    jacobian = jax.jacobian(geometry.convert_rotation_vector_to_matrix)(np.zeros(3))
    np.testing.assert_allclose(jacobian[..., 2], [[0, -1, 0], [1, 0, 0], [0, 0, 0]], atol=1e-6)


def test_project_points_matches_opencv_and_back_project_inverts_it():
    points = np.random.default_rng(0).normal(0, 0.05, (100, 3))
    pose = Pose(create_rotations()[0].as_matrix(), np.array([0.02, -0.03, 0.8]))
    camera_points = geometry.transform_points(pose, points)
    expected = cv2.projectPoints(points, create_rotations()[0].as_rotvec(), pose.translation, INTRINSICS, None)[0][:, 0]
    np.testing.assert_allclose(geometry.project_points(INTRINSICS, camera_points), expected, atol=1e-3)
    np.testing.assert_allclose(
        geometry.back_project(INTRINSICS, expected, camera_points[:, 2]), camera_points, atol=1e-6
    )
    np.testing.assert_allclose(geometry.compose_poses(geometry.invert_pose(pose), pose).rotation, np.eye(3), atol=1e-6)


def test_compute_diameter_returns_max_pairwise_distance():
    points = np.random.default_rng(0).normal(size=(700, 3))
    assert compute_diameter(points) == pytest.approx(pdist(points).max())
    assert compute_diameter(trimesh.creation.box((30, 40, 120)).vertices) == pytest.approx(130)


def create_camera_rays():
    x, y = np.meshgrid(np.arange(IMAGE_SHAPE[1]), np.arange(IMAGE_SHAPE[0]))
    return np.stack([x, y, np.ones_like(x)], axis=-1) @ np.linalg.inv(INTRINSICS).T


def test_render_mesh_matches_ray_casting_for_box_under_vmap():
    half_sizes = np.array([0.03, 0.02, 0.06])
    box = trimesh.creation.box(2 * half_sizes)
    poses = Pose(Rotation.random(6, rng=1).as_matrix(), np.linspace([0, 0, 0.2], [0.07, 0.05, 0.7], 6))
    colors = box.vertices / (2 * half_sizes) + 0.5

    def render_box(pose):
        return geometry.render_mesh(box.vertices, box.faces, colors, pose, INTRINSICS, IMAGE_SHAPE, ambient=1.0)

    rendering = jax.device_get(jax.jit(jax.vmap(render_box))(poses))
    for i, (rotation, translation) in enumerate(zip(*poses)):
        origin, directions = -translation @ rotation, create_camera_rays() @ rotation
        slab_depths = np.stack([(-half_sizes - origin) / directions, (half_sizes - origin) / directions])
        entry_depth, exit_depth = slab_depths.min(axis=0).max(axis=-1), slab_depths.max(axis=0).min(axis=-1)
        assert np.sum(rendering.mask[i] != (entry_depth < exit_depth)) <= 1 < rendering.mask[i].sum()
        common_mask = rendering.mask[i] & (entry_depth < exit_depth)
        intersections = (origin + directions * entry_depth[..., None])[common_mask]
        np.testing.assert_allclose(rendering.depth[i][common_mask], entry_depth[common_mask], atol=2e-5)
        np.testing.assert_allclose(rendering.coordinates[i][common_mask], intersections, atol=2e-5)
        np.testing.assert_allclose(rendering.color[i][common_mask], intersections / (2 * half_sizes) + 0.5, atol=2e-3)


def test_render_mesh_covers_and_shades_sphere_with_30000_faces():
    sphere, center = trimesh.creation.uv_sphere(0.05, count=(88, 88)), np.array([0, 0, 0.6])
    assert len(sphere.faces) >= 30_000
    pose, colors = Pose(create_rotations()[1].as_matrix(), center), np.ones(sphere.vertices.shape)
    render_mesh = jax.jit(geometry.render_mesh, static_argnames="shape")
    rendering = jax.device_get(
        render_mesh(sphere.vertices, sphere.faces, colors, pose, INTRINSICS, IMAGE_SHAPE, ambient=0.0)
    )
    rays = create_camera_rays()
    ray_distances = np.linalg.norm(np.cross(rays, center), axis=-1) / np.linalg.norm(rays, axis=-1)
    assert rendering.mask[ray_distances < 0.0499].all() and not rendering.mask[ray_distances > 0.05].any()
    normals = (rays * rendering.depth[..., None] - center)[rendering.mask] / 0.05
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1, atol=2e-3)
    np.testing.assert_allclose(rendering.color[rendering.mask][:, 0], -normals[:, 2], atol=0.03)


def test_rasterise_culls_mesh_behind_camera():
    box = trimesh.creation.box((0.1, 0.1, 0.1))
    pose = Pose(np.eye(3), np.array([0, 0, -1.0]))
    depth, face_indices = geometry.rasterise(box.vertices, box.faces, pose, INTRINSICS, IMAGE_SHAPE)
    assert not depth.any() and (face_indices == -1).all()
