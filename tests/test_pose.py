"""`Pose` conversions, against OpenCV and homogeneous matrices."""

import cv2
import numpy as np
import pytest

from posejax import Pose, UserError

RNG = np.random.default_rng(0)
ROTATION_VECTORS, TRANSLATIONS, POINTS = RNG.uniform(-1.5, 1.5, (3, 20, 3))
POSES = Pose(np.array([cv2.Rodrigues(vector)[0] for vector in ROTATION_VECTORS]), TRANSLATIONS)


def transform_points(pose, points):
    return np.einsum("...ij,...j->...i", pose.rotation, points) + pose.translation


def test_get_matrix_transforms_homogeneous_points():
    matrices = POSES.get_matrix()
    homogeneous = np.einsum("nij,nj->ni", matrices, np.column_stack([POINTS, np.ones(20)]))
    np.testing.assert_allclose(homogeneous, np.column_stack([transform_points(POSES, POINTS), np.ones(20)]))
    np.testing.assert_equal(tuple(Pose.from_matrix(matrices[3].tolist())), (POSES.rotation[3], TRANSLATIONS[3]))


@pytest.mark.parametrize("order", ["xyzw", "wxyz"])
def test_quaternions_match_the_axis_angle_formula(order):
    angles = np.linalg.norm(ROTATION_VECTORS, axis=1, keepdims=True)
    vector_parts, scalar_parts = np.sin(angles / 2) * ROTATION_VECTORS / angles, np.cos(angles / 2)
    expected = np.hstack([vector_parts, scalar_parts] if order == "xyzw" else [scalar_parts, vector_parts])
    np.testing.assert_allclose(POSES.get_quaternion(order=order), expected, atol=1e-12)
    pose = Pose.from_quaternion(-2 * expected[0], TRANSLATIONS[0], order=order)
    np.testing.assert_allclose(pose.get_matrix(), POSES.get_matrix()[0], atol=1e-12)


def test_invert_matches_the_matrix_inverse():
    np.testing.assert_allclose(POSES.invert().get_matrix(), np.linalg.inv(POSES.get_matrix()), atol=1e-12)


def test_compose_applies_its_argument_first():
    outer = Pose(POSES.rotation[0], TRANSLATIONS[0])
    expected = transform_points(outer, transform_points(POSES, POINTS))
    np.testing.assert_allclose(transform_points(outer.compose(POSES), POINTS), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pose.from_matrix(np.eye(3)), r"shape \[4, 4\]"),
        (lambda: Pose.from_matrix(POSES.get_matrix()[0].T), "transpose"),
        (lambda: POSES.get_quaternion(order="WXYZ"), "order must be"),
    ],
)
def test_invalid_conversion_raises_user_error(call, message):
    with pytest.raises(UserError, match=message):
        call()
