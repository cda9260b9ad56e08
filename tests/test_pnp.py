"""Tests of the PnP solver against EPro-PnP's reference vectors, OpenCV and synthetic ground truth."""

import cv2
import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from posejax import pnp
from posejax.pnp.cost import Problem, build_normal_equations, compute_cost
from posejax.pnp.levenberg_marquardt import compute_step_covariance, run_levenberg_marquardt, take_gauss_newton_step
from tests import vectors

INTRINSICS = np.array([[572.0, 0, 325], [0, 573, 242], [0, 0, 1]])
VECTORS = vectors.load_arrays("rgb/pnp")


def build_reference_problems():
    bounds = np.stack([VECTORS["lb"], VECTORS["ub"]], axis=1)
    points, pixels, weights = VECTORS["x3d"].mT, VECTORS["x2d"].mT, VECTORS["w2d"].mT
    return Problem(points, pixels, weights, VECTORS["cam"], VECTORS["delta"], bounds=bounds)


def assert_scaled_close(actual, expected, tolerance):
    """Assert that `actual` is within `tolerance` of `expected`, relative to the maximum magnitude per batch item."""
    scale = abs(expected).reshape(len(expected), -1).max(axis=1).reshape(-1, *[1] * (expected.ndim - 1))
    np.testing.assert_allclose(actual / scale, expected / scale, atol=tolerance, rtol=0)


def test_cost_and_normal_equations_match_epropnp():
    problems, initial_poses = build_reference_problems(), VECTORS["pose_init"]
    assert_scaled_close(jax.jit(jax.vmap(compute_cost))(problems, initial_poses), VECTORS["cost_init"], 1e-5)
    hessian, gradient = jax.jit(jax.vmap(build_normal_equations))(problems, initial_poses)
    assert_scaled_close(hessian, VECTORS["init_jtj"], 1e-4)
    assert_scaled_close(gradient, VECTORS["init_jtr"], 1e-4)
    updated_poses = jax.jit(jax.vmap(take_gauss_newton_step))(problems, initial_poses)
    assert_scaled_close(updated_poses, VECTORS["gn_pose_from_init"], 1e-3)


def test_run_levenberg_marquardt_matches_epropnp():
    @jax.jit
    @jax.vmap
    def solve_problem(problem, initial_pose, iteration_count):
        pose, cost, hessian = run_levenberg_marquardt(problem, initial_pose, iteration_count)
        return pose, cost, compute_step_covariance(hessian)

    for prefix, initial_pose_key in (("lm", "pose_init"), ("lm_from_gt", "pose_gt")):
        outputs = solve_problem(build_reference_problems(), VECTORS[initial_pose_key], np.full(8, 5))
        for actual, suffix, tolerance in zip(outputs, ("pose", "cost", "cov"), (1e-4, 1e-5, 1e-3)):
            assert_scaled_close(actual, VECTORS[f"{prefix}_{suffix}"], tolerance)
    for iteration_count in range(1, 11):
        _, cost, _ = solve_problem(build_reference_problems(), VECTORS["pose_init"], np.full(8, iteration_count))
        assert_scaled_close(cost, VECTORS["lm_trace_cost"][iteration_count - 1], 1e-4)


def generate_correspondences(batch_size, half_sizes=(0.05, 0.05, 0.05), noise_std=1.0, point_count=40, seed=0):
    """Return object-frame points, noisy pixels and ground-truth camera-frame points for `batch_size` random poses."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(-1, 1, (batch_size, point_count, 3)) * half_sizes
    rotations = Rotation.random(batch_size, rng=rng).as_matrix()
    translations = rng.uniform([-0.2, -0.2, 0.5], [0.2, 0.2, 1.2], (batch_size, 3))
    camera_points = points @ rotations.mT + translations[:, None]
    projections = (camera_points @ INTRINSICS.T)[..., :2] / camera_points[..., 2:]
    return points, projections + rng.normal(0, noise_std, (batch_size, point_count, 2)), camera_points


def compute_add(pose, points, camera_points):
    rotation, translation = map(np.asarray, pose)
    return np.linalg.norm(points @ rotation.mT + translation[..., None, :] - camera_points, axis=-1).mean(axis=-1)


def compute_opencv_errors(solver, points, pixels, camera_points):
    errors = []
    for item in zip(points, pixels, camera_points):
        success, rotation_vector, translation = solver(*item[:2], INTRINSICS, None)[:3]
        errors.append(
            compute_add((cv2.Rodrigues(rotation_vector)[0], translation[:, 0]), item[0], item[2]) if success else np.inf
        )
    return np.array(errors)


@pytest.mark.parametrize("half_sizes", [(0.05, 0.05, 0.05), (0.08, 0.05, 0.004), (0.08, 0.05, 0)])
def test_solve_matches_accuracy_of_best_opencv_method(half_sizes):
    points, pixels, camera_points = generate_correspondences(1000, half_sizes)
    solution = pnp.solve(points, pixels, INTRINSICS)
    errors = np.where(solution.status == pnp.Status.OK, compute_add(solution.pose, points, camera_points), np.inf)
    assert (solution.pose.translation[solution.status == pnp.Status.OK, 2] > 0).all()
    is_planar = not half_sizes[2]
    method_flags = [cv2.SOLVEPNP_ITERATIVE, cv2.SOLVEPNP_EPNP, cv2.SOLVEPNP_SQPNP] + [cv2.SOLVEPNP_IPPE] * is_planar
    for flag in method_flags:
        opencv_errors = compute_opencv_errors(
            lambda *arguments, flag=flag: cv2.solvePnP(*arguments, flags=flag), points, pixels, camera_points
        )
        assert np.minimum(errors, 0.05).mean() <= 1.01 * np.fmin(opencv_errors, 0.05).mean()


@pytest.mark.parametrize("half_sizes", [(0.05, 0.05, 0.05), (0.08, 0.05, 0.004), (0.08, 0.05, 0)])
def test_solve_matches_ransac_accuracy_with_40_percent_outliers(half_sizes):
    points, pixels, camera_points = generate_correspondences(1000, half_sizes, seed=1)
    min_pixel, max_pixel = pixels.min(axis=1, keepdims=True) - 30, pixels.max(axis=1, keepdims=True) + 30
    pixels[:, :16] = np.random.default_rng(2).uniform(min_pixel, max_pixel, (1000, 16, 2))
    solution = pnp.solve(points, pixels, INTRINSICS)
    errors = np.where(solution.status == pnp.Status.OK, compute_add(solution.pose, points, camera_points), np.inf)
    opencv_errors = compute_opencv_errors(cv2.solvePnPRansac, points, pixels, camera_points)
    assert np.minimum(errors, 0.05).mean() <= 1.01 * np.fmin(opencv_errors, 0.05).mean()


def test_solve_is_accurate_for_batch_of_12000():
    points, pixels, camera_points = generate_correspondences(12_000, noise_std=0, point_count=8)
    assert np.quantile(compute_add(pnp.solve(points, pixels, INTRINSICS).pose, points, camera_points), 0.999) < 1e-3


def test_solve_covariance_matches_empirical_covariance():
    points, pixels, camera_points = (array[0] for array in generate_correspondences(1, noise_std=0))
    noisy_pixels = pixels + np.random.default_rng(1).normal(size=(1000, *pixels.shape))
    solution = pnp.solve(np.tile(points, (1000, 1, 1)), noisy_pixels, INTRINSICS)
    rotations = Rotation.from_matrix(np.asarray(solution.pose.rotation))
    translation_errors = solution.pose.translation - solution.pose.translation.mean(axis=0)
    errors = np.hstack([translation_errors, (rotations * rotations.mean().inv()).as_rotvec()])
    whitened_errors = errors @ np.linalg.cholesky(np.linalg.inv(np.asarray(solution.covariance, float).mean(axis=0)))
    np.testing.assert_allclose(np.cov(whitened_errors.T), np.eye(6), atol=0.15)
    assert compute_add(solution.pose, points, camera_points).mean() < 0.01


def test_solve_halves_error_with_50_percent_valid_depths():
    points, pixels, camera_points = generate_correspondences(50)
    depths = camera_points[..., 2] + np.random.default_rng(1).normal(0, 0.002, (50, 40))
    depths[:, :10], depths[:, 10:20] = 0, np.nan
    poses = (pnp.solve(points, pixels, INTRINSICS, depths=input_depths).pose for input_depths in (depths, 0 * depths))
    error_with_depths, error_without_depths = (compute_add(pose, points, camera_points).mean() for pose in poses)
    assert error_with_depths < error_without_depths / 2 < 0.004


def test_solve_ignores_depths_of_points_with_zero_weight():
    points, pixels, camera_points = generate_correspondences(4, noise_std=0)
    depths, weights, padded_points = camera_points[..., 2].copy(), np.ones((4, 40, 1)), points.copy()
    weights[:, :24] = 0
    depths[:, :24] += 0.3
    padded_points[2:, :24] = np.nan
    solution = pnp.solve(padded_points, pixels, INTRINSICS, weights, depths=depths, triples=0)
    assert (solution.status == pnp.Status.OK).all() and compute_add(solution.pose, points, camera_points).max() < 1e-4


def test_solve_reports_invalid_items_and_preserves_valid_items():
    points, pixels, _ = generate_correspondences(6)
    weights = np.ones((6, 40, 1))
    reference_solution = pnp.solve(points, pixels, INTRINSICS, weights)
    points[0] = np.linspace([0, 0, 0], [0.1, 0.05, 0.02], 40)
    weights[1] = 0
    pixels[2, 3] = np.nan
    pixels[3, 3], weights[3, 3] = np.nan, 0
    solution = pnp.solve(points, pixels, INTRINSICS, weights)
    expected_statuses = [pnp.Status.DEGENERATE, pnp.Status.TOO_FEW_POINTS, pnp.Status.NOT_FINITE, *[pnp.Status.OK] * 3]
    assert solution.status.tolist() == expected_statuses
    assert np.isfinite(solution.pose.rotation).all() and np.isfinite(solution.pose.translation).all()
    for expected, actual in zip(jax.tree.leaves(reference_solution), jax.tree.leaves(solution)):
        np.testing.assert_array_equal(expected[4:], actual[4:])
