import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from data_pipelines.io.meshes import write_mesh
from data_pipelines.layouts import open_dataset
from posejax.evaluation.matching import Matching, Target
from posejax.evaluation.pair_errors import PairErrors
from posejax.evaluation.protocols import PROTOCOLS
from posejax.evaluation.results import read_results, write_results
from posejax.evaluation.scoring import score
from posejax.geometry import get_symmetry_transforms
from posejax.types import Dataset, Frame, Instance, Pose, Result, UserError
from tests import vectors
from tests.commands import run_command
from tests.test_errors import load_reference_model

SCENE = vectors.load_json("metrics/bop19_scene")
INTRINSICS = np.array([[570.0, 0, 320], [0, 570, 240], [0, 0, 1]])
FRONTAL_POSE = Pose(np.eye(3), np.array([0, 0, 0.8]))


@pytest.fixture(scope="module")
def bop_scene(tmp_path_factory):
    root = tmp_path_factory.mktemp("scene")
    scene_directory = root / "test" / "000002"
    (scene_directory / "depth").mkdir(parents=True)
    (root / "models_eval").mkdir()
    for name in ("scene_gt", "scene_gt_info", "scene_camera"):
        (scene_directory / f"{name}.json").write_text(json.dumps(SCENE[name]))
    depths = vectors.load_arrays("metrics/bop19_scene_depth")
    for image_id, depth in zip(depths["im_ids"], depths["depth"]):
        Image.fromarray(depth).save(scene_directory / "depth" / f"{image_id:06d}.png")
    for object_id, mesh_name in SCENE["mesh_of_obj_id"].items():
        write_mesh(root / "models_eval" / f"obj_{int(object_id):06d}.ply", load_reference_model(mesh_name).mesh, 1e-3)
    (root / "models_eval" / "models_info.json").write_text(json.dumps(SCENE["models_info"]))
    (root / "test_targets_bop19.json").write_text(json.dumps(SCENE["targets"]))
    (root / "results.csv").write_text(SCENE["results_csv"])
    return root


def get_percentages(metrics):
    return {
        key: metric["percent"]
        for protocol in metrics["protocols"].values()
        for key, metric in protocol["metrics"].items()
    }


def test_score_command_matches_bop_toolkit(bop_scene, tmp_path):
    run_command("score", bop_scene / "results.csv", "--data", bop_scene, "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert {key: metrics[key] for key in SCENE["scores"]} == pytest.approx(SCENE["scores"], abs=1e-6)


def test_match_targets_recalls_match_bop_toolkit(bop_scene):
    errors = score(open_dataset(bop_scene), read_results(bop_scene / "results.csv"), ["bop19"]).errors
    for key, metric in PROTOCOLS["bop19"].metrics.items():
        columns = np.atleast_2d(errors[metric.error_name].T)
        recalls = [
            [np.mean(errors.matching.match_targets(column, threshold) >= 0) for threshold in metric.thresholds]
            for column in columns
        ]
        np.testing.assert_allclose(np.squeeze(recalls), np.squeeze(SCENE[f"recall_{key}"]), atol=1e-9)


def test_score_command_reproduces_official_megapose_scores(real_data, tmp_path):
    data_directory = real_data / "lmo_scoring"
    results_path = data_directory / "megapose_lmo-test.csv"
    assert "VSD is absent" in run_command("score", results_path, "--data", data_directory, "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["benchmark"], metrics["count"], metrics["symmetric_objects"]) == ("occlusion", 1445, [10, 11])
    assert metrics["bop19_average_recall_mssd"] == pytest.approx(0.494118, abs=1e-6)
    assert metrics["bop19_average_recall_mspd"] == pytest.approx(0.606713, abs=1e-6)


def generate_ground_truth_results(dataset, apply_symmetry=False):
    for frame in dataset.frames:
        for instance in filter(lambda instance: instance.is_target, frame.instances):
            symmetries = get_symmetry_transforms(dataset.objects[instance.object_id])
            symmetry, (rotation, translation) = symmetries[apply_symmetry * 2 * len(symmetries) // 3], instance.pose
            pose = Pose(rotation @ symmetry[:3, :3], rotation @ symmetry[:3, 3] + translation)
            yield Result(frame.scene_id, frame.image_id, instance.object_id, 1.0, pose)


def test_score_returns_100_for_ground_truth_and_symmetric_poses(bop_scene):
    dataset = open_dataset(bop_scene)
    exact_scores = get_percentages(
        score(dataset, list(generate_ground_truth_results(dataset)), list(PROTOCOLS)).metrics
    )
    assert len(exact_scores) == 19 and exact_scores == pytest.approx(dict.fromkeys(exact_scores, 100), abs=1e-3)
    symmetric_results = list(generate_ground_truth_results(dataset, apply_symmetry=True))
    symmetric_scores = get_percentages(score(dataset, symmetric_results, list(PROTOCOLS)).metrics)
    assert [symmetric_scores[key] for key in ("add_0.1d", "adds_2cm", "mssd", "mspd")] == [100] * 4
    assert symmetric_scores["10deg_10cm"] < 100


def build_dataset(model, frame_count):
    frames = [
        Frame(0, image_id, INTRINSICS, (Instance(model.id, FRONTAL_POSE),), None, None)
        for image_id in range(frame_count)
    ]
    return Dataset(Path("synthetic"), "test", "custom", {model.id: model}, frames, 640)


@pytest.mark.parametrize("name", ["typical", "misses", "wide", "single", "all_missed"])
def test_score_matches_ycb_toolbox(name):
    case, model = vectors.load_arrays("rgbd/ycb_metrics"), load_reference_model("blob")
    errors = case[f"{name}_errors"]
    # With a single vertex at the origin, ADD-S equals the translation error.
    point_model = replace(model, scoring_mesh=replace(model.mesh, vertices=np.zeros((1, 3))))
    results = [
        Result(0, image_id, 1, 1, Pose(np.eye(3), np.array([error, 0, 0.8])))
        for image_id, error in enumerate(errors)
        if error < np.inf
    ]
    actual = get_percentages(score(build_dataset(point_model, len(errors)), results, ["ycbv"]).metrics)
    expected = np.nan_to_num([case[f"{name}_{key}"] for key in ("auc", "auc_exact", "under_2cm")])
    assert [actual[key] for key in ("adds_auc", "adds_auc_exact", "adds_2cm")] == pytest.approx(expected, abs=1e-6)


def test_score_reports_wilson_interval_and_counts_misses_unless_dropped():
    dataset = build_dataset(load_reference_model("blob"), 20)
    results = [Result(0, image_id, 1, 1, FRONTAL_POSE) for image_id in range(15)]
    summary = score(dataset, results, ["linemod"]).metrics["protocols"]["linemod"]["metrics"]["add_0.1d"]
    assert summary["percent"] == 75
    assert summary["interval"] == pytest.approx(100 * np.array(binomtest(15, 20).proportion_ci(method="wilson")))
    quirk_metrics = score(dataset, results, ["linemod", "bop19"], ["drop-misses"]).metrics
    quirk_scores = get_percentages(quirk_metrics)
    assert (quirk_scores["add_0.1d"], quirk_scores["mssd"], quirk_metrics["quirks"]) == (100, 75, ["drop-misses"])


def test_score_flips_eggbox_only_with_quirk():
    dataset = build_dataset(replace(load_reference_model("box"), name="eggbox"), 1)
    results = [Result(0, 0, 1, 1, Pose(np.diag([-1.0, -1, 1]), FRONTAL_POSE.translation))]
    for quirks, expected in (([], 0), (["eggbox-flip"], 100)):
        scores = get_percentages(score(dataset, results, ["fusionnetv2"], quirks).metrics)
        assert scores["reprojection_5px"] == scores["5deg_5cm"] == expected


def test_pair_errors_reverses_add_s_search_only_with_quirk():
    case, cone = vectors.load_arrays("metrics/pose_errors"), load_reference_model("cone")
    index = abs(case["cone__adi"] - case["cone__adi_reversed"]).argmax()
    estimate, ground_truth = (
        Pose(case[f"cone__R_{suffix}"][index], case[f"cone__t_{suffix}"][index] / 1000) for suffix in ("est", "gt")
    )
    dataset = build_dataset(cone, 1)
    matching = Matching([Target(dataset.frames[0], Instance(1, ground_truth))], [Result(0, 0, 1, 1, estimate)])
    for quirks, key in (([], "adi"), (["reverse-search"], "adi_reversed")):
        actual = 1000 * PairErrors(dataset, matching, quirks)["add(-s)"]
        assert actual == pytest.approx(case[f"cone__{key}"][index])


def test_score_rejects_results_in_meters():
    results = [Result(0, 0, 1, 1, Pose(np.eye(3), FRONTAL_POSE.translation / 1000))]
    with pytest.raises(UserError, match="millimeters"):
        score(build_dataset(load_reference_model("blob"), 1), results)


def test_read_results_parses_csv_variants_identically(bop_scene, tmp_path):
    expected, path, text = read_results(bop_scene / "results.csv"), tmp_path / "saved.csv", SCENE["results_csv"]
    quoted_text = "\n".join(",".join(f'"{field}"' for field in line.split(",")) for line in text.splitlines())
    for variant in (
        "\ufeff" + text,
        text.replace("\n", "\r\n\r\n"),
        text.split("\n", 1)[1],
        "\n" + text + " \n",
        quoted_text,
    ):
        path.write_bytes(variant.encode())
        np.testing.assert_equal(read_results(path), expected)
    write_results(path, expected)
    np.testing.assert_allclose(
        [result.pose.translation for result in read_results(path)], [result.pose.translation for result in expected]
    )


@pytest.mark.parametrize(
    "line",
    ["2,3,1,1,1 0 0,0 0 1,-1", "2,3,1", "2,x,1,1,1 0 0 0 1 0 0 0 1,0 0 1,-1", "2,3,1,nan,1 0 0 0 1 0 0 0 1,0 0 1,-1"],
)
def test_score_command_reports_malformed_line_number(bop_scene, tmp_path, line):
    (tmp_path / "malformed.csv").write_text("\n".join([*SCENE["results_csv"].splitlines()[:2], "", line]))
    assert "malformed.csv, line 4" in run_command(
        "score", tmp_path / "malformed.csv", "--data", bop_scene, "--out", tmp_path, status=2
    )
