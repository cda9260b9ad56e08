"""Detected and declared symmetries, declared diameters, and the identification of benchmark objects."""

import json

import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from data_pipelines.io.catalog import LINEMOD
from data_pipelines.io.custom_meshes import read_custom_objects
from data_pipelines.io.meshes import read_mesh
from data_pipelines.io.objects import build_catalog_model, read_model_infos, read_models_directory
from posejax.geometry import get_symmetry_transforms
from posejax.types import UserError

BOX = trimesh.creation.box((30, 40, 120))  # Its diameter is 130.
TILT = trimesh.transformations.euler_matrix(0.4, 1.1, 2.0)


def detect_symmetries(path, shape):
    shape.copy().apply_transform(TILT).apply_translation([100, 0, 50]).export(path)
    return read_custom_objects([path], "mm", ["auto"])[1]


@pytest.mark.parametrize(
    ("shape", "expected_count"),
    [
        (trimesh.creation.cylinder(20, 30, 5), 10),
        (trimesh.creation.cylinder(4, 150, 6), 12),
        (trimesh.creation.cone(20, 30, 7), 7),
        (trimesh.creation.box((30, 30, 30)), 24),
        (trimesh.creation.icosahedron().apply_scale(30), 60),
    ],
)
def test_auto_symmetry_finds_complete_rotation_group(tmp_path, shape, expected_count):
    model = detect_symmetries(tmp_path / "part.stl", shape)
    transforms, corners = get_symmetry_transforms(model), model.mesh.vertices
    distances, _ = KDTree(corners).query(corners @ transforms[:, :3, :3].mT + transforms[:, None, :3, 3])
    assert len(transforms) == expected_count and distances.max() < 0.01 * model.diameter


def test_auto_symmetry_finds_continuous_axis_when_variances_are_equal(tmp_path):
    model = detect_symmetries(tmp_path / "part.stl", trimesh.creation.cylinder(20, 34))
    ((axis, _),) = model.continuous_symmetries
    assert abs(axis @ TILT[:3, 2]) > 0.9999 and len(model.discrete_symmetries) == 1


def read_model(directory, shape, model_info, object_id=1):
    shape.export(directory / f"obj_{object_id:06d}.ply")
    (directory / "models_info.json").write_text(json.dumps({object_id: model_info}))
    return read_models_directory(directory)[object_id]


def declare_transform(linear_part, translation=(0, 0, 0)):
    return {"symmetries_discrete": [[*np.column_stack([linear_part, translation]).ravel().tolist(), 0, 0, 0, 1]]}


@pytest.mark.parametrize(
    ("model_info", "expected_message"),
    [
        ({"diameter": 145}, "diameter of object 1: it is 145.* 130"),
        ({"diameter": 115}, "it is 115"),
        ({"diameter": float("nan")}, "it is nan"),
        ({"symmetries_continuous": [{"axis": [1, 0, 0], "offset": [0, 0, 0]}]}, "is no symmetry"),
        ({"symmetries_continuous": [{"axis": [0, 0, 0], "offset": [0, 0, 0]}]}, "nonzero axis"),
        (declare_transform(2 * np.eye(3)), "not a rotation"),
        (declare_transform(np.diag([1, 1, -1])), "not a rotation"),
        (declare_transform([[1, 0, 0], [0, 0, -1], [0, 1, 0]]), "is no symmetry"),
        (declare_transform(np.diag([-1, -1, 1]), [20, 0, 0]), "is no symmetry"),
    ],
)
def test_read_models_directory_rejects_entry_that_contradicts_mesh(tmp_path, model_info, expected_message):
    with pytest.raises(UserError, match=f"models_info.json.*{expected_message}"):
        read_model(tmp_path, BOX, model_info)


def test_read_models_directory_accepts_approximate_entry(tmp_path):
    rotation = Rotation.from_euler("zx", [179, 1], degrees=True).as_matrix().round(3)
    model = read_model(tmp_path, BOX, {"diameter": 131} | declare_transform(rotation, [0.2, 0.7, 0]))
    assert model.symmetric and model.diameter == pytest.approx(0.131)


@pytest.mark.parametrize(("name", "expected_name"), [(None, "obj_000001"), ("", "obj_000001"), (" lid ", "lid")])
def test_read_models_directory_strips_name_and_replaces_empty_name(tmp_path, name, expected_name):
    assert read_model(tmp_path, BOX, {"name": name}).name == expected_name


def test_read_model_infos_rejects_conflicting_diameters(tmp_path):
    for name, diameter in (("models", 240), ("models_eval", 130)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "models_info.json").write_text(json.dumps({1: {"diameter": diameter}}))
    with pytest.raises(UserError, match=r"240 in .* 130 in"):
        read_model_infos([tmp_path / "models", tmp_path / "models_eval"])


@pytest.mark.parametrize(("object_id", "diameter", "is_declared_symmetric"), [(1, 102.0, True), (10, 164.5, False)])
def test_custom_object_with_benchmark_id_and_diameter_stays_custom(
    tmp_path, object_id, diameter, is_declared_symmetric
):
    axes = [{"axis": [0, 0, 1], "offset": [0, 0, 0]}] * is_declared_symmetric
    cone = trimesh.creation.cone(0.28 * diameter, 0.96 * diameter)
    model = read_model(tmp_path, cone, {"diameter": diameter, "symmetries_continuous": axes}, object_id)
    assert (model.name, model.symmetric) == (f"obj_{object_id:06d}", is_declared_symmetric)


def test_build_catalog_model_measures_namesake_of_benchmark_object(tmp_path):
    BOX.export(path := tmp_path / "eggbox.ply")
    model = build_catalog_model(10, LINEMOD[10], read_mesh(path, 1e-3), path)
    assert model.diameter == pytest.approx(0.13) and not model.symmetric
