"""The prior for objects that stand on one plane."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from data_pipelines.demo_objects import create_demo_objects
from posejax.inputs.patches import create_blank_patch
from posejax.pipeline.support_plane import align_with_support_planes
from posejax.types import Pose, Prediction

OBJECTS = create_demo_objects()
WORLD_TO_CAMERA = Rotation.from_euler("xz", [130, 20], degrees=True).as_matrix()
PATCH = create_blank_patch(8)


def create_scene(rng, count):
    """Return the exact poses of `count` upright objects, and predictions whose errors are mostly in the distance."""
    expected_poses, predictions = [], []
    for object_id in np.resize(list(OBJECTS), count):
        rotation = WORLD_TO_CAMERA @ Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)).as_matrix()
        position = [*rng.uniform(-0.2, 0.2, 2), -OBJECTS[object_id].mesh.vertices[:, 2].min()]
        translation = WORLD_TO_CAMERA @ position + [0, 0, 1]
        factor = np.diag([0.001] * 3 + [0.06] * 3)
        factor[:3, 2] = 0.025 * translation
        error = factor @ rng.normal(size=6)
        pose = Pose(Rotation.from_rotvec(error[3:]).as_matrix() @ rotation, translation + error[:3])
        expected_poses.append(Pose(rotation, translation))
        predictions.append(Prediction(int(object_id), pose, 1.0, factor @ factor.T / 4))
    return expected_poses, predictions


def align_predictions(predictions, objects=OBJECTS, axis="z"):
    return align_with_support_planes([PATCH] * len(predictions), predictions, objects, axis)


def compute_errors(predictions, expected_poses):
    """Return the translation error and the tilt [N, 2] of each prediction."""
    return [
        (np.linalg.norm(p.pose.translation - translation), np.linalg.norm((p.pose.rotation - rotation)[:, 2]))
        for p, (rotation, translation) in zip(predictions, expected_poses, strict=True)
    ]


def test_plane_halves_distance_errors_and_tilts():
    rng, errors_before, errors_after = np.random.default_rng(0), [], []
    for _ in range(20):
        expected_poses, predictions = create_scene(rng, 8)
        errors_before += compute_errors(predictions, expected_poses)
        errors_after += compute_errors(align_predictions(predictions), expected_poses)
    assert (np.mean(errors_after, axis=0) < 0.6 * np.mean(errors_before, axis=0)).all()


def test_exact_poses_are_a_fixed_point():
    expected_poses, predictions = create_scene(np.random.default_rng(1), 5)
    aligned = align_predictions([p._replace(pose=pose) for p, pose in zip(predictions, expected_poses)])
    np.testing.assert_allclose(compute_errors(aligned, expected_poses), 0, atol=1e-8)


@pytest.mark.parametrize(("tilt", "height"), [(90, 0), (180, 0), (0, 0.3)])
def test_pose_off_the_plane_is_unchanged_and_has_no_effect(tilt, height):
    _, (outlier, *predictions) = create_scene(np.random.default_rng(2), 6)
    rotation = outlier.pose.rotation @ Rotation.from_euler("x", tilt, degrees=True).as_matrix()
    outlier = outlier._replace(pose=Pose(rotation, outlier.pose.translation + height * WORLD_TO_CAMERA[:, 2]))
    first, *others = align_predictions([outlier, *predictions])
    assert first is outlier
    np.testing.assert_allclose(compute_errors(others, [p.pose for p in align_predictions(predictions)]), 0, atol=1e-4)


def test_images_are_independent_and_misses_are_kept():
    _, predictions = create_scene(np.random.default_rng(3), 4)
    predictions.append(Prediction(1, None, 0.0))
    patches = [PATCH._replace(image_id=image_id) for image_id in (0, 0, 0, 1, 1)]
    *first_image, single, miss = align_with_support_planes(patches, predictions, OBJECTS, "z")
    assert single is predictions[3] and miss is predictions[4]
    np.testing.assert_equal(first_image, align_predictions(predictions[:3]))
    assert not np.allclose(first_image[0].pose.translation, predictions[0].pose.translation)


def test_result_is_independent_of_the_model_frame():
    _, predictions = create_scene(np.random.default_rng(4), 5)
    z_to_minus_y, offset = Rotation.from_euler("x", 90, degrees=True).as_matrix(), np.array([0.3, -0.2, 0.5])
    objects = {
        object_id: replace(x, mesh=replace(x.mesh, vertices=(x.mesh.vertices + offset) @ z_to_minus_y.T))
        for object_id, x in OBJECTS.items()
    }

    def convert_prediction(prediction):
        (rotation, translation), jacobian = prediction.pose, np.eye(6)
        x, y, z = rotation @ offset
        jacobian[:3, 3:] = [[0, -z, y], [z, 0, -x], [-y, x, 0]]
        pose = Pose(rotation @ z_to_minus_y.T, translation - rotation @ offset)
        return prediction._replace(pose=pose, covariance=jacobian @ prediction.covariance @ jacobian.T)

    actual = align_predictions(list(map(convert_prediction, predictions)), objects, "-y")
    expected_poses = [convert_prediction(p).pose for p in align_predictions(predictions)]
    np.testing.assert_allclose(compute_errors(actual, expected_poses), 0, atol=1e-6)
