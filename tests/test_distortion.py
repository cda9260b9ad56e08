"""Tests of the lens models and of undistortion, against OpenCV."""

import cv2
import numpy as np
import pytest

from posejax import UserError
from posejax.geometry.cameras import compute_mask_box
from posejax.geometry.distortion import create_distortion
from posejax.inputs.calibrated_frames import create_calibrated_frame
from posejax.inputs.undistortion import get_undistortion

INTRINSICS, SHAPE = np.array([[280.0, 0, 163], [0, 284, 118], [0, 0, 1]]), (240, 320)
LENSES = {
    "barrel": ("plumb_bob", [-0.4, 0.2, 0.002, -0.001, 0]),
    "pincushion": ("radtan", [0.3, 0.05, 0, 0]),
    "tangential": ("opencv", [0, 0, 0.04, 0.04, 0]),
    "rational": ("rational_polynomial", [0.5, -2.7, 0.001, 0, 1.6, 0.38, -2.5, 1.5]),
    "thin_prism": ("opencv", [-0.1, 0.02, 0, 0, 0, 0.2, 0, 0, 0.01, -0.005, 0.008, 0.002]),
    "tilted": ("opencv", [-0.1, *[0] * 11, 0.03, -0.05]),
    "equidistant": ("equidistant", [0, 0, 0, 0]),
    "fisheye": ("fisheye", [-0.02, 0.04, -0.03, 0.005]),
}


def project_with_opencv(points, intrinsics, model, coefficients):
    """Return the distorted pixels [N, 2] of camera-frame `points` [N, 3]."""
    project = cv2.fisheye.projectPoints if model in ("equidistant", "fisheye") else cv2.projectPoints
    return project(points[None], np.zeros(3), np.zeros(3), intrinsics, np.array(coefficients, float))[0].reshape(-1, 2)


def compute_source_pixels(intrinsics, shape, model, coefficients):
    """Return the distorted pixel [H, W, 2] of each pixel of the pinhole camera `intrinsics`."""
    rows, columns = np.indices(shape).reshape(2, -1)
    rays = np.linalg.solve(intrinsics, [columns, rows, np.ones_like(rows)]).T.copy()
    return project_with_opencv(rays, INTRINSICS, model, coefficients).reshape(*shape, 2)


@pytest.mark.parametrize("lens", LENSES)
def test_distortion_and_its_inverse_match_opencv(lens):
    (model, coefficients), points = LENSES[lens], np.random.default_rng(0).uniform(-0.6, 0.6, (2, 200))
    expected = project_with_opencv(np.column_stack([*points, np.ones(200)]), np.eye(3), model, coefficients).T
    distortion = create_distortion(coefficients, model)
    np.testing.assert_allclose(distortion.distort_points(*points), expected, atol=1e-12)
    np.testing.assert_allclose(distortion.undistort_points(*expected), points, atol=1e-8)


@pytest.mark.parametrize("lens", LENSES)
def test_create_calibrated_frame_matches_opencv_remap_and_covers_the_view(lens):
    (model, coefficients), rng = LENSES[lens], np.random.default_rng(1)
    rgb = cv2.GaussianBlur(rng.integers(0, 256, (*SHAPE, 3), np.uint8), (0, 0), 1)
    depth = rng.uniform(0.5, 2, SHAPE).astype(np.float32)
    frame = create_calibrated_frame(rgb, INTRINSICS, depth, create_distortion(coefficients, model))
    pixels = compute_source_pixels(frame.intrinsics, frame.depth.shape, model, coefficients).astype(np.float32)
    is_inside = ((pixels >= 0) & (pixels <= [319, 239])).all(axis=-1)
    color_errors = abs(frame.rgb.astype(int) - cv2.remap(rgb, pixels, None, cv2.INTER_LINEAR))
    assert color_errors[is_inside].max() <= 2
    assert np.mean(frame.depth == cv2.remap(depth, pixels, None, cv2.INTER_NEAREST)) > 0.999
    block_indices = pixels[is_inside].astype(int) // 8
    assert len(np.unique(block_indices @ [1, 40])) == 40 * 30


@pytest.mark.parametrize("lens", LENSES)
def test_undistort_box_encloses_undistorted_mask_and_distort_box_inverts_it(lens):
    undistortion = get_undistortion(INTRINSICS, create_distortion(*LENSES[lens][::-1]), SHAPE)
    mask = cv2.ellipse(np.zeros(SHAPE, np.uint8), (275, 40), (30, 22), 0, 0, 360, 1, -1) > 0
    box = undistortion.undistort_box(compute_mask_box(mask))
    np.testing.assert_allclose(box, compute_mask_box(undistortion.undistort_map(mask)), atol=2.5)
    np.testing.assert_allclose(undistortion.distort_box(box), compute_mask_box(mask), atol=2.5)


def test_undistortion_omits_pixels_beyond_the_polynomial_maximum():
    undistortion = get_undistortion(INTRINSICS, create_distortion([-0.45, 0, 0, 0, 0]), SHAPE)
    rows, columns = np.nonzero(undistortion.undistort_map(np.ones(SHAPE, bool)))
    radii = np.hypot(*np.linalg.solve(undistortion.intrinsics, [columns, rows, np.ones_like(rows)])[:2])
    assert radii.max() == pytest.approx((3 * 0.45) ** -0.5, abs=0.02)


def test_get_undistortion_caches_maps_and_skips_identity():
    first, second = (get_undistortion(INTRINSICS.copy(), create_distortion([0.1, 0, 0, 0]), SHAPE) for _ in range(2))
    assert first is second is not None
    assert get_undistortion(INTRINSICS, create_distortion([0.5, -2.5, 0, 0, 1.5, 0.5, -2.5, 1.5]), SHAPE) is None


@pytest.mark.parametrize(
    ("coefficients", "model", "message"),
    [
        ([np.nan, 0, 0, 0], "opencv", "finite"),
        ([0.1, 0.1, 0.1], "opencv", "4, 5, 8, 12 or 14"),
        ([0.1] * 5, "fisheye", "4 distortion coefficients"),
        ([0.9], "fov", "'fov' is not supported"),
        ([-80, 0, 0, 0], "opencv", "not invertible"),
    ],
)
def test_get_undistortion_rejects_invalid_lens(coefficients, model, message):
    with pytest.raises(UserError, match=message):
        get_undistortion(INTRINSICS, create_distortion(coefficients, model), SHAPE)
