"""Tests of the refinement of initial poses, with a pipeline whose network is not used and needs no training."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import posejax
from data_pipelines.demo_objects import INTRINSICS, create_demo_objects, render_demo_frames
from data_pipelines.io.bop_writer import write_objects, write_scene
from data_pipelines.pose_files import InitialPoseDetector
from posejax import Pose, UserError
from posejax.api import evaluation, prediction
from posejax.evaluation.results import read_results, write_results
from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.initial_poses import validate_poses
from posejax.types import CONFIDENCE_THRESHOLD, Dataset, Frame, Instance, Result
from tests.commands import run_command
from tests.poses import compute_max_distance

OBJECTS = {1: create_demo_objects()[1]}
POSE = Pose(Rotation.from_rotvec([0.1, 0.2, 0.3]).as_matrix(), np.array([0.01, 0.02, 0.8]))


@pytest.fixture(scope="module")
def estimator():
    return Estimator(Pipeline(InputSpec(None, needs_depth=True, needs_mask=True), None), {}, OBJECTS)


@pytest.fixture(scope="module")
def frames():
    return list(render_demo_frames(OBJECTS, 4, seed=1))


def perturb_pose(pose, degrees=10):
    rotation = Rotation.from_rotvec([0, degrees, 0], degrees=True).as_matrix() @ pose.rotation
    return Pose(rotation, pose.translation + np.array([0.005, -0.005, 0.025]))


def refine_poses(estimator, frame, poses, depth_factor=1):
    return estimator.predict(frame.read_rgb(), frame.intrinsics, depth_factor * frame.read_depth(), initial_poses=poses)


def create_dataset(scene_count=1):
    frames = [
        Frame(scene_id, 7, INTRINSICS, (Instance(1, POSE),), None, lambda: np.linspace(0.7, 1.5, 100))
        for scene_id in range(scene_count)
    ]
    return Dataset(Path("data"), "test", "custom", OBJECTS, frames, 320)


def test_validate_poses_accepts_poses_matrices_and_batches():
    batch = Pose(1.005 * POSE.rotation[None], POSE.translation[None])
    for poses in (POSE, [POSE], batch, POSE.get_matrix(), POSE.get_matrix()[None], [POSE.get_matrix().tolist()]):
        (actual,) = validate_poses(poses)
        np.testing.assert_allclose(actual.get_matrix(), POSE.get_matrix(), atol=1e-12)


@pytest.mark.parametrize(
    "pose", [None, np.eye(3), POSE.get_matrix().T, Pose(-np.eye(3), [0, 0, 1]), Pose(np.eye(3), [0, np.nan, 1])]
)
def test_validate_poses_names_index_of_invalid_pose(pose):
    with pytest.raises(UserError, match=r"initial_poses\[1\]"):
        validate_poses([POSE, pose])


@pytest.mark.parametrize(
    ("object_id", "factor", "message"),
    [(1, 0.001, "millimeters"), (1, 0.1, "millimeters"), (1, 1000, "millimeters"), (1, -1, "OpenGL"), (9, 1, "obj_id")],
)
def test_initial_pose_detector_names_file_and_cause(tmp_path, object_id, factor, message):
    pose = Pose(POSE.rotation, factor * POSE.translation)
    write_results(path := tmp_path / "initial.csv", [Result(0, 7, object_id, 1.0, pose)])
    with pytest.raises(UserError, match=f"initial.csv.*{message}"):
        InitialPoseDetector(create_dataset(), path)


def test_initial_pose_detector_reads_best_pose_of_json_by_object_name(tmp_path):
    row = {"object_id": 4, "name": "duck", "rotation": POSE.rotation.tolist()}
    rows = [row | {"translation": [0, 0, z], "confidence": score} for z, score in ((0.9, 0.2), (0.8, 0.6))]
    document = {"images": [{"image": "color_07.png", "poses": [*rows, row | {"rotation": None}]}]}
    (path := tmp_path / "poses.json").write_text(json.dumps(document))
    (region,) = InitialPoseDetector(dataset := create_dataset(), path).get_regions(dataset.frames[0])
    assert region.object_id == 1 and region.pose.translation.tolist() == [0, 0, 0.8]
    with pytest.raises(UserError, match="no scene ids"):
        InitialPoseDetector(create_dataset(2), path)


def test_predict_rejects_initial_poses_with_boxes_millimeters_or_color_only_run(estimator):
    arguments = np.zeros((240, 320, 3), np.uint8), INTRINSICS, np.ones((240, 320))
    with pytest.raises(UserError, match="not both"):
        estimator.predict(*arguments, boxes=[[0, 0, 9, 9]], initial_poses=POSE)
    with pytest.raises(UserError, match="translations in meters"):
        estimator.predict(*arguments, initial_poses=Pose(POSE.rotation, 1000 * POSE.translation))
    with pytest.raises(UserError, match="RGB-D run"):
        Estimator(Pipeline(InputSpec(None), None), {}, OBJECTS).predict(*arguments, initial_poses=POSE)


@pytest.mark.slow
@pytest.mark.parametrize("degrees", [10, 120])
def test_predict_refines_perturbed_poses(estimator, frames, degrees):
    for frame in frames:
        expected = frame.instances[0].pose
        (actual,) = refine_poses(estimator, frame, perturb_pose(expected, degrees))
        assert compute_max_distance(OBJECTS[1], actual.pose, expected) < 0.05 and actual.score >= CONFIDENCE_THRESHOLD


@pytest.mark.slow
def test_predict_keeps_poses_that_cannot_be_improved(estimator, frames):
    pose = frames[0].instances[0].pose
    poses = [pose, pose, Pose(pose.rotation, [0.9, 0, 0.3]), Pose(pose.rotation, -pose.translation)]
    for depth_factor, confident_count in ((1, 1), (0, 0)):
        predictions = refine_poses(estimator, frames[0], poses, depth_factor)
        assert sum(x.score >= CONFIDENCE_THRESHOLD for x in predictions) == confident_count
        for actual, expected in zip(predictions, poses, strict=True):
            np.testing.assert_allclose(actual.pose.get_matrix(), expected.get_matrix(), atol=1e-6)


@pytest.mark.slow
def test_predict_and_eval_refine_pose_files(estimator, frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prediction, "load", lambda *_: estimator)
    run = SimpleNamespace(objects=OBJECTS, config={"model": {"name": "stub"}}, read_history=list)
    run.build_model, run.config["data"] = lambda _: estimator, {"patch_size": 128, "patch_margin": 2.0}
    monkeypatch.setattr(evaluation, "open_run", lambda _: run)
    monkeypatch.setattr(evaluation, "restore_estimator", lambda *_: (estimator, 0))
    monkeypatch.setattr(evaluation, "check_training_overlap", lambda *_, **__: 0)
    monkeypatch.setattr(evaluation, "describe_run", lambda *_, **__: {})
    monkeypatch.setattr(evaluation, "write_evaluation", lambda *_: None)
    write_objects(Path("data"), OBJECTS)
    write_scene(scene := Path("data/test/000002"), [replace(frame, scene_id=2) for frame in frames])
    results = [Result(2, frame.image_id, 1, 1.0, perturb_pose(frame.instances[0].pose)) for frame in frames]
    write_results(Path("initial.csv"), results)
    command = ["predict", ".", f"--rgb={scene}/rgb", f"--depth={scene}/depth", f"--camera={scene}/scene_camera.json"]
    run_command(*command, "--initial-poses=initial.csv", "--out=out")
    assert "would replace" in run_command(*command, "--initial-poses=out/poses.json", "--out=out", status=2)
    for path in ("initial.csv", "out/poses.json"):
        posejax.evaluate_run(".", data="data", initial_poses=path, protocols="linemod", output_directory="scores")
        for result, frame in zip(read_results(Path("scores/results.csv")), frames, strict=True):
            assert compute_max_distance(OBJECTS[1], result.pose, frame.instances[0].pose) < 0.05
    write_results(Path("meters.csv"), [x._replace(pose=Pose(x.pose[0], x.pose[1] / 1000)) for x in results])
    assert "meters.csv: the poses are" in run_command(*command, "--initial-poses=meters.csv", "--out=out", status=2)
