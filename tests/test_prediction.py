"""Tests of prediction and evaluation with a trained run, through the command line and the Python API."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from data_pipelines.demo_objects import create_demo_objects
from data_pipelines.detections import GroundTruthDetector
from data_pipelines.io.bop_writer import write_objects
from data_pipelines.layouts import open_dataset
from posejax import UserError, load
from posejax.evaluation.inference import extract_detected_patches, predict_patches
from posejax.evaluation.results import read_results
from posejax.evaluation.scoring import score
from posejax.geometry import get_symmetry_transforms, transform_points
from posejax.methods.hybrid.losses import TrainingTargets, _select_nearest_symmetric_targets
from posejax.pipeline.estimator import Estimator
from posejax.types import Pose
from tests.commands import create_shared_directory, run_command, start_command, wait_for_exit
from tests.test_docs import read_examples


@pytest.fixture(scope="module")
def evaluation_directory(demo_data, demo_run, tmp_path_factory):
    def run_evaluation(output_directory):
        run_command("eval", demo_run, "--data", demo_data, "--out", output_directory)

    return create_shared_directory(tmp_path_factory, "scores", run_evaluation)


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_one_network_learns_asymmetric_and_symmetric_objects(evaluation_directory):
    scores = read_metrics(evaluation_directory)
    assert (scores["count"], scores["regions"], scores["symmetric_objects"]) == (24, "truth", [3])
    for object_scores in scores["protocols"]["fusionnetv2"]["metrics"]["add_0.1d"]["objects"].values():
        assert object_scores["percent"] > 80
    assert scores["bop19_average_recall"] > 0.6
    assert len(list(evaluation_directory.glob("overlays/*.jpg"))) == 12
    assert "Training loss" in (evaluation_directory / "report.html").read_text()


def test_score_matches_eval(evaluation_directory, demo_data, tmp_path):
    run_command("score", evaluation_directory / "results.csv", "--data", demo_data, "--out", tmp_path)
    assert read_metrics(tmp_path)["protocols"] == read_metrics(evaluation_directory)["protocols"]


@pytest.mark.slow
def test_eval_is_independent_of_batch_size_and_device_count(evaluation_directory, demo_data, demo_run, tmp_path):
    command = ["eval", demo_run, "--data", demo_data, "--out", tmp_path, "--protocol", "fusionnetv2"]
    process = start_command(*command, devices=4)
    dataset, default_estimator = open_dataset(demo_data), load(demo_run)
    estimator = Estimator(
        default_estimator.pipeline, default_estimator.variables, default_estimator.objects, batch_size=1
    )
    patches = extract_detected_patches(estimator, GroundTruthDetector(dataset), dataset.frames, dataset.objects)
    unbatched_metrics = score(dataset, predict_patches(estimator, patches)[0], ["fusionnetv2"]).metrics
    wait_for_exit(process)
    expected = read_metrics(evaluation_directory)["protocols"]["fusionnetv2"]
    assert (
        unbatched_metrics["protocols"]["fusionnetv2"] == read_metrics(tmp_path)["protocols"]["fusionnetv2"] == expected
    )


def test_predict_matches_eval(evaluation_directory, demo_data, demo_run):
    dataset, estimator = open_dataset(demo_data), load(demo_run)
    frame = dataset.frames[0]
    boxes = [region.box for region in GroundTruthDetector(dataset).get_regions(frame)]
    predictions = estimator.predict(frame.read_rgb(), frame.intrinsics, frame.read_depth(), boxes, objects=["duck", 3])
    for prediction, expected in zip(predictions, read_results(evaluation_directory / "results.csv")):
        np.testing.assert_allclose(prediction.pose.translation, expected.pose.translation, atol=1e-4)
        np.testing.assert_allclose(prediction.pose.rotation, expected.pose.rotation, atol=2e-3)


def test_predict_returns_no_pose_for_empty_regions_and_rejects_invalid_arguments(demo_data, demo_run):
    frame, estimator = open_dataset(demo_data).frames[0], load(demo_run)
    rgb, depth, mask = frame.read_rgb(), frame.read_depth(), frame.instances[0].read_mask()
    boxes = [[400, 10, 50, 50], [10, 10, 0, 0], [np.nan, 0, 9, 9]]
    predictions = estimator.predict(rgb, frame.intrinsics, depth, boxes, objects=[1] * 3)
    predictions += estimator.predict(rgb, frame.intrinsics, 0 * depth, masks=[mask], objects=[1])
    assert [prediction[:3] for prediction in predictions] == [(1, None, 0.0)] * 4
    with pytest.raises(UserError, match="meters"):
        estimator.predict(rgb, frame.intrinsics, (1000 * depth).astype(np.uint16), masks=[mask], objects=[1])
    with pytest.raises(UserError, match="duck"):
        estimator.predict(rgb, frame.intrinsics, depth, masks=[mask])


def test_predict_returns_no_nan_for_border_boxes_and_single_pixel_mask(demo_data, demo_run):
    frame, estimator = open_dataset(demo_data).frames[0], load(demo_run)
    rgb, depth = frame.read_rgb(), frame.read_depth()
    single_pixel_mask = np.arange(240 * 320).reshape(240, 320) == 38_560
    boxes = [[-30, 90, 60, 60], [290, 90, 60, 60], [130, -30, 60, 60], [130, 210, 60, 60], [-50, -50, 420, 340]]
    for prediction in estimator.predict(rgb, frame.intrinsics, depth, boxes, objects=[1] * 5):
        assert np.isfinite(prediction.score)
        assert prediction.pose is None or np.isfinite(np.append(*prediction.pose)).all()
    assert estimator.predict(rgb, frame.intrinsics, depth, masks=[single_pixel_mask], objects=[1])[0].pose is None
    with pytest.raises(UserError, match="at most 1,000"):
        estimator.predict(rgb, frame.intrinsics, depth, boxes * 201)


def test_predict_does_not_recompile_for_image_size_or_box_count(demo_data, demo_run):
    frame, estimator, box = open_dataset(demo_data).frames[0], load(demo_run), [100, 80, 70, 70]
    rgb, depth = frame.read_rgb(), frame.read_depth()
    for box_count in (1, 16):
        estimator.predict(rgb, frame.intrinsics, depth, [box] * box_count, objects=[1] * box_count)
    with jax.no_tracing():
        for box_count in (3, 11, 40):
            crop = np.s_[: 240 - box_count, : 320 - box_count]
            boxes, object_ids = [box] * box_count, [1] * box_count
            predictions = estimator.predict(rgb[crop], frame.intrinsics, depth[crop], boxes, None, object_ids)
            assert len(predictions) == box_count


def test_readme_example_predicts_ground_truth_translation(demo_data, demo_run, tmp_path, monkeypatch):
    dataset = open_dataset(demo_data)
    frame = dataset.frames[0]
    x, y, width, height = GroundTruthDetector(dataset).get_regions(frame)[0].box
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/cat").symlink_to(demo_run)
    monkeypatch.chdir(tmp_path)
    namespace = {"rgb": frame.read_rgb(), "depth": frame.read_depth(), "intrinsics": frame.intrinsics}
    namespace |= {"x": x, "y": y, "width": width, "height": height}
    exec(read_examples("../README.md")[0].replace('"cat"]', '"duck"]'), namespace)
    expected_translation = frame.instances[0].pose.translation
    np.testing.assert_allclose(namespace["prediction"].pose.translation, expected_translation, atol=0.015)


def test_eval_counts_undetected_targets_as_misses(demo_data, demo_run, tmp_path):
    dataset = open_dataset(demo_data, objects="duck")
    detector = GroundTruthDetector(dataset)
    boxes = [detector.get_regions(frame)[0].box.tolist() for frame in dataset.frames[:3]]
    detections = [
        {"scene_id": 0, "image_id": image_id, "category_id": 1, "score": 1, "bbox": box}
        for image_id, box in enumerate(boxes)
    ]
    (tmp_path / "boxes.json").write_text(json.dumps(detections))
    options = ["--objects", "duck", "--detections", tmp_path / "boxes.json", "--protocol", "linemod"]
    run_command("eval", demo_run, "--data", demo_data, "--out", tmp_path, *options)
    scores = read_metrics(tmp_path)
    assert (scores["count"], scores["misses"]) == (12, 9)
    assert 0 < scores["protocols"]["linemod"]["metrics"]["add_0.1d"]["percent"] <= 25


def test_eval_rejects_different_model_frame(demo_data, demo_run, tmp_path):
    data_directory = shutil.copytree(demo_data, tmp_path / "data", ignore=shutil.ignore_patterns("train"))
    duck, spool = open_dataset(data_directory).objects.values()
    rotated_mesh = replace(duck.mesh, vertices=duck.mesh.vertices * [1, -1, -1])
    write_objects(data_directory, {1: replace(duck, mesh=rotated_mesh), 3: spool})
    output = run_command("eval", demo_run, "--data", data_directory, "--out", tmp_path / "out", status=2)
    assert "model frame differs" in output


def test_select_nearest_symmetric_targets_matches_exhaustive_search():
    rng, symmetries = np.random.default_rng(0), get_symmetry_transforms(create_demo_objects()[3])[:, :3]
    target_points, predicted_points = rng.normal(0, 0.03, (50, 3)), rng.normal(0, 0.03, (50, 3))
    mask = rng.random(50) < 0.6
    candidates = target_points @ symmetries[:, :, :3].mT + symmetries[:, None, :, 3]
    expected_points = candidates[np.sum((candidates - predicted_points)[:, mask] ** 2, axis=(1, 2)).argmin()]
    targets = TrainingTargets(target_points, mask, Pose(np.eye(3), np.zeros(3)), np.eye(3))
    selected = jax.jit(_select_nearest_symmetric_targets)(targets, predicted_points, symmetries)
    np.testing.assert_allclose(selected.coordinates, expected_points, atol=1e-6)
    np.testing.assert_allclose(transform_points(selected.pose, selected.coordinates), target_points, atol=1e-6)


@pytest.mark.parametrize("script", ["train.py", "eval.py"])
def test_script_help_does_not_import_jax(script, pytestconfig):
    command = [sys.executable, "-X", "importtime", pytestconfig.rootpath / script, "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--data" in process.stdout and " jax" not in process.stderr


def test_demo_rejects_non_empty_output_directory(tmp_path):
    (tmp_path / "data").mkdir()
    assert "new or empty directory" in run_command("demo", "--out", tmp_path, status=2)
    assert [path.name for path in tmp_path.rglob("*")] == ["data"]
