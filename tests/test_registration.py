"""Tests of the parts of registration: surface models, measurements, textures and the neighbors in renders."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from data_pipelines.io.custom_meshes import read_custom_objects
from data_pipelines.io.meshes import read_mesh
from posejax.geometry import Texture, render_mesh
from posejax.geometry.meshes import sample_surface_colors, sample_surface_points, simplify_mesh
from posejax.inputs.neighbors import render_neighbors
from posejax.inputs.packed_meshes import PackedMeshes
from posejax.inputs.patches import Window, extract_patch
from posejax.pipeline.size_monitor import SizeMonitor
from posejax.registration.measurements import fit_plane, measure_patch
from posejax.registration.surfaces import build_surface_model, create_view_rotations
from posejax.runs.object_store import load_objects, save_objects
from posejax.types import Mesh, ObjectModel, Pose, Prediction

INTRINSICS = np.array([[100.0, 0, 31.5], [0, 100, 31.5], [0, 0, 1]])
CHECKERBOARD = np.uint8(np.indices((8, 8)).sum(axis=0) % 2)[..., None] * np.uint8([0, 255, 0])
CHECKERBOARD[:4, :, 0] = 255  # The upper half is reddish, which detects a vertical flip.


def create_box_model(extents=(0.1, 0.06, 0.04)):
    box = trimesh.creation.box(extents)
    mesh = Mesh(np.array(box.vertices), np.int32(box.faces), np.full((8, 3), 0.7))
    return ObjectModel(1, "box", mesh, mesh, np.linalg.norm(extents))


@pytest.fixture
def textured_square(tmp_path):
    """Return the path of an OBJ square of 64 mm, whose two triangles show `CHECKERBOARD` with y up."""
    Image.fromarray(CHECKERBOARD.repeat(16, axis=0).repeat(16, axis=1)).save(tmp_path / "print.png")
    (tmp_path / "square.mtl").write_text("newmtl print\nmap_Kd print.png\n")
    corners = [(0, 0), (1, 0), (1, 1), (0, 1)]
    lines = [f"v {64 * u - 32} {64 * v - 32} 0" for u, v in corners] + [f"vt {u} {v}" for u, v in corners]
    lines = ["mtllib square.mtl", "usemtl print", *lines, "f 1/1 2/2 3/3", "f 1/1 3/3 4/4"]
    (tmp_path / "square.obj").write_text("\n".join(lines))
    return tmp_path / "square.obj"


def test_render_mesh_samples_texture_per_pixel(textured_square):
    mesh, pose = read_mesh(textured_square, 0.001), Pose(np.diag([1.0, -1, -1]), np.array([0, 0, 0.1]))
    texture = Texture(mesh.uv, mesh.texture)
    rendering = render_mesh(
        mesh.vertices, mesh.faces, mesh.colors, pose, INTRINSICS, (64, 64), ambient=1.0, texture=texture
    )
    np.testing.assert_allclose(255 * rendering.color, CHECKERBOARD.repeat(8, axis=0).repeat(8, axis=1), atol=1e-3)


def test_texture_survives_storage_and_simplification(textured_square, tmp_path):
    objects = read_custom_objects([textured_square], None, ())
    mesh = load_objects(tmp_path, save_objects(tmp_path, objects))[1].mesh
    simplified = simplify_mesh(mesh, 0.004)
    assert len(simplified.faces) < len(mesh.faces) / 10
    x, y, _ = sample_surface_points(simplified, 500).T
    expected = CHECKERBOARD[((0.032 - y) / 0.008).astype(int), ((x + 0.032) / 0.008).astype(int)]
    np.testing.assert_allclose(255 * sample_surface_colors(simplified, 500), expected)


def test_create_view_rotations_covers_all_directions():
    rotations = create_view_rotations(512, np.arange(512))
    np.testing.assert_allclose(Rotation.from_matrix(rotations).as_matrix(), rotations, atol=1e-9)
    directions = Rotation.random(1000, rng=0).apply([0, 0, 1])
    assert np.degrees(np.arccos((directions @ rotations[:, 2].T).max(axis=1))).max() < 7


def test_surface_model_of_box_with_internal_faces_and_mixed_winding_matches_its_geometry():
    model, half_sizes = create_box_model(), np.array([0.05, 0.03, 0.02])
    vertices, faces = model.mesh.vertices, model.mesh.faces.copy()
    faces[::2] = faces[::2, ::-1]
    mesh = Mesh(np.vstack([vertices, vertices / 2]) + 0.3, np.vstack([faces, faces + 8]), np.ones((16, 3)))
    surface = build_surface_model(replace(model, mesh=mesh))
    np.testing.assert_allclose(surface.center, 0.3, atol=1e-6)
    np.testing.assert_allclose(np.abs(surface.points / half_sizes).max(axis=1), 1, atol=1e-4)
    face_normals = np.round(surface.points / half_sizes, 4).astype(int)
    assert np.quantile(np.sum(face_normals * surface.normals, axis=1), 0.01) > 0.5

    cameras = 4 * model.diameter * surface.view_directions[:, None]
    rays = cameras - surface.points[surface.visible_indices]
    assert np.mean(np.sum(rays * face_normals[surface.visible_indices], axis=-1) > 0) > 0.99
    # A ray through a contour point grazes the box: by the slab test, it enters where it exits.
    directions = model.diameter * surface.contour_points.astype(float) - cameras
    near, far = np.sort([(-half_sizes - cameras) / directions, (half_sizes - cameras) / directions], axis=0)
    assert np.median(np.abs(far.min(axis=-1) - near.max(axis=-1))) * 4 < 0.015

    cells = np.random.default_rng(0).integers(48, size=(200, 3))
    centers = ((cells + 0.5) / 24 - 1) * surface.grid_half_sizes
    distances = np.linalg.norm(surface.points[surface.grid_point_indices[tuple(cells.T)]] - centers, axis=1)
    np.testing.assert_allclose(distances, KDTree(surface.points).query(centers)[0], rtol=0.06)


@pytest.mark.parametrize("seed", range(3))
def test_fit_plane_ignores_outliers_and_invalid_points(seed):
    rng = np.random.default_rng(seed)
    normal = np.array([*rng.uniform(-0.6, 0.6, 2), -1])
    normal /= np.linalg.norm(normal)
    rays = np.vstack([rng.uniform(-0.3, 0.3, (2, 600)), np.ones(600)])
    depths = -0.8 / (normal @ rays) + rng.normal(0, 0.001, 600)
    depths[:200], depths[500:] = rng.uniform(0.4, 0.7, 200), 0
    plane = jax.jit(fit_plane)(rays * depths, depths > 0, 0.004)
    np.testing.assert_allclose(plane, [*normal, 0.8], atol=0.005)


def test_measure_patch_negates_the_depth_outside_the_mask():
    depth, mask = np.random.default_rng(0).uniform(0.5, 1, (64, 64)), np.tri(64, dtype=bool)
    rgb, box = np.zeros((64, 64, 3), np.uint8), np.array([16.0, 16, 32, 32])
    patch = extract_patch(Window(0, 0, 64, 64), rgb, depth, mask, INTRINSICS, box, 1)
    measured_depth = jax.jit(lambda patch: measure_patch(patch, 0.1).depth)(patch)
    np.testing.assert_allclose(measured_depth, np.where(mask, depth, -depth), atol=1e-4)


def test_render_neighbors_adds_nearby_objects_that_leave_half_visible():
    model = create_box_model()
    meshes, pose = PackedMeshes.from_objects({1: model}, 32), Pose(np.eye(3), np.array([0, 0, 0.4]))
    surface, normal = meshes.select_row(0).render_albedo(pose, INTRINSICS, (64, 64)).depth, np.array([0, 0, -1.0])
    points = model.mesh.vertices + pose.translation

    def render(key):
        return render_neighbors(key, jax.device_put(meshes), 2, points, surface, normal, INTRINSICS)

    neighbors = jax.device_get(jax.jit(lambda keys: jax.lax.map(render, keys))(jax.random.split(jax.random.key(0), 40)))
    assert np.isfinite(neighbors.depth).any(axis=(1, 2)).mean() > 0.9
    visible_fractions = np.mean((surface < neighbors.depth)[:, surface > 0], axis=1)
    assert 0.5 <= visible_fractions.min() < 0.9
    # The table is at the object's far face, or lower by one of a supporting box's extents.
    assert set(np.round(-neighbors.table_offset.astype(float), 3)) == {0.42, 0.46, 0.48, 0.52}
    assert np.all(np.isinf(neighbors.depth) | (neighbors.depth <= 1e-4 - neighbors.table_offset[:, None, None]))


@pytest.mark.parametrize(("ratios", "warning_count"), [([1.1] * 20, 1), ([1.0, 1.0, 1.2, 0.8] * 5, 0), ([0.8] * 3, 0)])
def test_size_monitor_warns_once_about_a_consistent_ratio(ratios, warning_count, caplog):
    monitor = SizeMonitor()
    for ratio in ratios:
        monitor.add_predictions([Prediction(1, None, 0.1, size_ratio=ratio)])
    assert caplog.text.count("depth scale or the intrinsics") == warning_count
