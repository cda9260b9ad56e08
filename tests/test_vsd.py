"""VSD's window and back-face culling, which must not change its value."""

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from posejax.evaluation.culling import find_back_faces
from posejax.evaluation.vsd import compute_discrepancy, compute_vsd
from posejax.geometry.depth_rendering import render_depth
from posejax.types import Mesh, ObjectModel, Pose

INTRINSICS = np.array([[400.0, 0, 200], [0, 400, 150], [0, 0, 1]])
ROTATION = Rotation.from_euler("xy", [50, 20], degrees=True).as_matrix()
TORUS = trimesh.creation.torus(0.05, 0.02, 16, 12)
VERTICES, FACES = np.array(TORUS.vertices), np.int32(TORUS.faces)
# The vertices, the faces, and whether back faces are invisible.
MESHES = {
    "closed": (VERTICES, FACES, True),
    "inverted": (VERTICES, FACES[:, ::-1], True),
    "unshared_vertices": (VERTICES[FACES.ravel()], np.arange(FACES.size, dtype=np.int32).reshape(-1, 3), True),
    "open": (VERTICES, FACES[:200], False),
    "mixed_winding": (np.r_[VERTICES, VERTICES / 2 + 0.05], np.r_[FACES, FACES[:, ::-1] + len(VERTICES)], False),
}


@pytest.mark.parametrize("mesh_name", MESHES)
def test_find_back_faces_selects_only_faces_of_solids_beyond_near_plane(mesh_name):
    vertices, faces, is_solid = MESHES[mesh_name]
    mesh = Mesh(vertices, faces, np.ones_like(vertices))
    fraction = find_back_faces(mesh, Pose(ROTATION, np.array([0, 0, 0.5]))).mean()
    assert 0.4 < fraction < 0.6 if is_solid else fraction == 0
    assert not find_back_faces(mesh, Pose(np.eye(3), np.array([0.05, 0, 0]))).any()


@pytest.mark.parametrize("mesh_name", ["closed", "inverted", "unshared_vertices", "open"])
@pytest.mark.parametrize("translation", [(0, 0, 0.5), (0.24, -0.17, 0.5), (0, 0, 0.15), (0.02, 0, 0.03), (2, 0, 0.5)])
def test_compute_vsd_matches_discrepancy_of_whole_renderings(mesh_name, translation):
    vertices, faces, _ = MESHES[mesh_name]
    mesh, target = Mesh(vertices, faces, np.ones_like(vertices)), Pose(ROTATION, np.array(translation, float))
    estimate = Pose(ROTATION @ Rotation.from_euler("x", 0.2).as_matrix(), target.translation + 0.004)
    render_intrinsics = INTRINSICS - 0.5 * np.outer([1, 1, 0], [0, 0, 1])
    depths = [render_depth(mesh, pose, render_intrinsics, (300, 400)) for pose in (estimate, target)]
    measured_depth = depths[1] - np.random.default_rng(0).uniform(0, 0.02, (300, 400)).astype(np.float32)
    actual = compute_vsd(ObjectModel(1, "torus", mesh, mesh, 0.14), estimate, target, INTRINSICS, measured_depth)
    np.testing.assert_allclose(actual, compute_discrepancy(*depths, measured_depth, INTRINSICS, 0.14), atol=2e-4)
