"""Tests of `model.search` on a small `hybrid` run: accuracy, confidence, masks and competition."""

import shutil
from copy import copy

import numpy as np
import pytest
import trimesh
from scipy.ndimage import binary_dilation
from scipy.spatial.transform import Rotation

from data_pipelines.demo_objects import create_demo_objects
from data_pipelines.layouts import open_dataset
from data_pipelines.sources import open_data_source
from posejax import load
from posejax.api.training_setup import resolve_source_config
from posejax.geometry.cameras import compute_mask_box
from posejax.pipeline.size_monitor import SizeMonitor
from posejax.types import CONFIDENCE_THRESHOLD, Pose
from tests.poses import compute_max_distance


@pytest.fixture(scope="module")
def estimator(demo_run):
    return load(demo_run, {"model.search": True})


@pytest.fixture(scope="module")
def views(demo_data):
    """Return the image, intrinsics, depth, mask and pose of each test frame's duck."""
    return [
        (
            frame.read_rgb(),
            frame.intrinsics,
            frame.read_depth(),
            frame.instances[0].read_mask(),
            frame.instances[0].pose,
        )
        for frame in open_dataset(demo_data).frames
    ]


def predict_duck(estimator, rgb, intrinsics, depth, mask, **arguments):
    return estimator.predict(rgb, intrinsics, depth, [compute_mask_box(mask)], objects=["duck"], **arguments)[0]


def test_search_gives_precise_confident_poses_inside_their_covariance(estimator, views):
    errors = []
    for *inputs, expected in views:
        prediction = predict_duck(estimator, *inputs)
        errors.append(compute_max_distance(estimator.objects[1], prediction.pose, expected))
        rotation_error = Rotation.from_matrix(expected.rotation @ prediction.pose.rotation.T).as_rotvec()
        error = np.append(expected.translation - prediction.pose.translation, rotation_error)
        assert error @ np.linalg.solve(prediction.covariance, error) < 16.8  # The 99% quantile for 6 parameters.
        assert prediction.score >= CONFIDENCE_THRESHOLD and prediction.size_ratio == pytest.approx(1, abs=0.03)
    assert np.median(errors) < 0.025 and max(errors) < 0.1


def test_search_is_correct_or_unconfident_for_a_camera_that_is_upside_down(estimator, views):
    is_correct = []
    for rgb, intrinsics, depth, mask, expected in views:
        prediction = predict_duck(estimator, rgb[::-1, ::-1], intrinsics, depth[::-1, ::-1], mask[::-1, ::-1])
        rotated = Pose(np.diag([-1, -1, 1]), np.zeros(3)).compose(expected)
        is_correct.append(compute_max_distance(estimator.objects[1], prediction.pose, rotated) < 0.1)
        assert is_correct[-1] or prediction.score < CONFIDENCE_THRESHOLD
    assert np.mean(is_correct) >= 0.75


@pytest.mark.parametrize(("depth_factor", "focal_factor"), [(0.8, 1), (0.9, 1), (1.1, 1), (1.2, 1), (1, 1.25)])
def test_wrong_calibration_gives_no_confident_pose_and_names_the_cause(
    estimator, views, depth_factor, focal_factor, caplog
):
    estimator = copy(estimator)
    estimator._size_monitor = SizeMonitor()  # Each monitor warns once.
    for rgb, intrinsics, depth, mask, _ in views:
        arguments = rgb, intrinsics * [[focal_factor], [focal_factor], [1]], depth * depth_factor, mask
        assert predict_duck(estimator, *arguments).score < CONFIDENCE_THRESHOLD
    assert "depth scale or the intrinsics" in caplog.text


def test_object_without_depth_is_not_confident(estimator, views):
    for rgb, intrinsics, depth, mask, _ in views:
        erased_depth = np.where(binary_dilation(mask, iterations=3), 0, depth)
        assert predict_duck(estimator, rgb, intrinsics, erased_depth, mask).score < CONFIDENCE_THRESHOLD


def test_present_object_wins_a_box_against_an_absent_one(estimator, views):
    for rgb, intrinsics, depth, mask, _ in views:
        spool, duck = estimator.predict(rgb, intrinsics, depth, [compute_mask_box(mask)] * 2, objects=["spool", "duck"])
        assert spool.score < CONFIDENCE_THRESHOLD <= duck.score


def test_pixels_outside_a_given_mask_are_ignored(estimator, views):
    for *inputs, _ in views[:4]:
        mask = inputs[-1]
        assert predict_duck(estimator, *inputs, masks=[mask]).score >= CONFIDENCE_THRESHOLD
        assert predict_duck(estimator, *inputs, masks=[~mask]).score < CONFIDENCE_THRESHOLD
        assert predict_duck(estimator, *inputs, masks=[mask & False]).pose is None


def test_two_boxes_on_one_instance_give_one_confident_pose(estimator, views):
    for rgb, intrinsics, depth, mask, expected in views:
        boxes = compute_mask_box(mask) + np.array([[0, 0, 0, 0], [4, -3, 2, 5]])
        predictions = estimator.predict(rgb, intrinsics, depth, boxes, objects=[1, 1])
        (confident,) = (prediction for prediction in predictions if prediction.score >= CONFIDENCE_THRESHOLD)
        assert compute_max_distance(estimator.objects[1], confident.pose, expected) < 0.1


def test_train_disables_the_search_for_objects_without_faces(demo_data, tmp_path):
    data = shutil.copytree(demo_data, tmp_path / "data", ignore=shutil.ignore_patterns("test"))
    trimesh.PointCloud(1000 * create_demo_objects()[1].mesh.vertices).export(data / "models" / "obj_000001.ply")
    assert resolve_source_config(open_data_source(demo_data), tmp_path, {}).model.search
    assert not resolve_source_config(open_data_source(data), tmp_path, {}).model.search
