import numpy as np
import pytest

from posejax.evaluation import batched_errors
from posejax.evaluation.batched_errors import PosePairs
from posejax.evaluation.protocols import compute_exact_auc, compute_toolbox_auc
from posejax.evaluation.vsd import compute_discrepancy, compute_vsd
from posejax.geometry import get_symmetry_transforms
from posejax.types import Mesh, ObjectModel, Pose
from tests import vectors

MESH_ARRAYS, MESH_METADATA = vectors.load_arrays("metrics/meshes"), vectors.load_json("metrics/meshes")


def load_reference_model(name):
    vertices, model_info = MESH_ARRAYS[f"{name}__vertices"] / 1000, MESH_METADATA["models_info"][name]
    mesh = Mesh(vertices, MESH_ARRAYS[f"{name}__faces"].astype(np.int32), np.ones_like(vertices))
    discrete_symmetries = np.array(model_info.get("symmetries_discrete", []), float).reshape(-1, 4, 4)
    discrete_symmetries[:, :3, 3] /= 1000
    symmetry_axes = [
        [symmetry["axis"], np.divide(symmetry["offset"], 1000)]
        for symmetry in model_info.get("symmetries_continuous", [])
    ]
    return ObjectModel(
        1,
        name,
        mesh,
        mesh,
        model_info["diameter"] / 1000,
        name != "blob",
        discrete_symmetries,
        np.reshape(symmetry_axes, (-1, 2, 3)),
    )


def build_pose_pairs(case):
    return PosePairs(Pose(case["R_est"], case["t_est"] / 1000), Pose(case["R_gt"], case["t_gt"] / 1000), case["K"])


@pytest.mark.parametrize("name", MESH_METADATA["meshes"])
def test_batched_errors_match_bop_toolkit(name):
    case = {
        key.split("__")[1]: array
        for key, array in vectors.load_arrays("metrics/pose_errors").items()
        if key.startswith(f"{name}__")
    }
    model, pairs = load_reference_model(name), build_pose_pairs(case)
    np.testing.assert_allclose(get_symmetry_transforms(model)[:, :3, :3], case["sym_R"], atol=1e-9)
    np.testing.assert_allclose(1000 * get_symmetry_transforms(model)[:, :3, 3], case["sym_t"], atol=1e-6)
    actual_errors = [
        ("add", 1000 * batched_errors.compute_add(model, pairs)),
        ("adi", 1000 * batched_errors.compute_add_s(model, pairs)),
        ("adi", 1000 * batched_errors.compute_add_s_on_device(model, pairs)),
        ("adi_reversed", 1000 * batched_errors.compute_add_s(model, pairs.swap_poses())),
        ("te", 1000 * batched_errors.compute_translation_error(pairs)),
        ("mssd", 1000 * batched_errors.compute_mssd(model, pairs)),
        ("proj", batched_errors.compute_reprojection_error(model, pairs)),
        ("mspd", batched_errors.compute_mspd(model, pairs)),
        ("re", batched_errors.compute_rotation_error(pairs)),
    ]
    for key, actual in actual_errors:
        np.testing.assert_allclose(actual, case[key], atol=0.05 if key == "re" else 0.01, rtol=0, err_msg=key)


def test_compute_vsd_matches_bop_toolkit():
    cases = vectors.load_arrays("metrics/vsd")
    for case_index, mesh_index in enumerate(cases["mesh"]):
        model = load_reference_model(MESH_METADATA["meshes"][mesh_index])
        estimate, ground_truth, intrinsics = build_pose_pairs(cases).select_pairs(case_index)
        depths = [cases[f"depth_{suffix}"][case_index] / 1000 for suffix in ("est", "gt", "test")]
        expected = cases["vsd"][case_index]
        np.testing.assert_allclose(compute_discrepancy(*depths, intrinsics, model.diameter), expected, atol=2e-4)
        np.testing.assert_allclose(
            compute_vsd(model, estimate, ground_truth, intrinsics, depths[2]), expected, atol=0.002
        )


@pytest.mark.parametrize("name", ["typical", "misses", "wide", "ties", "edges", "single", "all_missed"])
def test_auc_functions_match_ycb_toolbox(name):
    case = vectors.load_arrays("rgbd/ycb_metrics")
    errors = case[f"{name}_errors"]
    assert 100 * compute_toolbox_auc(errors) == pytest.approx(np.nan_to_num(case[f"{name}_auc"]), abs=1e-9)
    assert 100 * compute_exact_auc(errors) == pytest.approx(case[f"{name}_auc_exact"], abs=1e-9)


def test_compute_add_and_add_s_match_ffb6d():
    case = vectors.load_arrays("rgbd/ycb_metrics")
    mesh = Mesh(case["model_points"].astype(float), np.zeros((0, 3)), None)
    model = ObjectModel(1, "points", mesh, mesh, 1)
    pairs = PosePairs(
        *(Pose(case[key][..., :3], case[key][..., 3]) for key in ("pose_pred", "pose_gt")), np.zeros((8, 3, 3))
    )
    np.testing.assert_allclose(batched_errors.compute_add(model, pairs), case["add"], atol=1e-5)
    np.testing.assert_allclose(batched_errors.compute_add_s(model, pairs), case["adds_gt_to_pred"], atol=1e-5)
    reversed_add_s = batched_errors.compute_add_s(model, pairs.swap_poses())
    np.testing.assert_allclose(reversed_add_s, case["adds_pred_to_gt"], atol=1e-5)
