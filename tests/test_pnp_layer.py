"""Tests of the EPro-PnP layer against one recorded call of the reference code and its statistics over 128 seeds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.transform import Rotation

from posejax import pnp
from posejax.pnp.amis import compute_log_integral, draw_importance_samples
from posejax.pnp.cost import build_normal_equations, compute_cost, compute_mean_cost_gradient, unpack_pose
from posejax.pnp.layer import compute_regularization
from posejax.pnp.levenberg_marquardt import compute_step_covariance
from posejax.pnp.proposals import Proposal, draw_noise
from posejax.pnp.random_samples import estimate_initial_translation, initialize_from_subsets, sample_initial_guesses
from tests.test_pnp import INTRINSICS, VECTORS, assert_scaled_close, build_reference_problems, generate_correspondences


def get_batch_major_array(name):
    return VECTORS[name].swapaxes(0, 1)


def set_adaptive_delta(problem):
    return problem.replace(delta=pnp.adaptive_delta(problem.pixels.T, problem.weights.T))


def test_initialize_from_subsets_matches_recorded_pose(fast_compilation):
    problems = build_reference_problems()
    assert_scaled_close(jax.vmap(set_adaptive_delta)(problems).delta, VECTORS["delta"], 1e-5)
    assert_scaled_close(jax.vmap(estimate_initial_translation)(problems), VECTORS["center_init"], 1e-5)
    subsets, quaternions = get_batch_major_array("run_rslm_indices"), get_batch_major_array("run_rslm_quat")
    poses = jax.jit(jax.vmap(initialize_from_subsets))(problems, subsets, quaternions)
    assert_scaled_close(poses, VECTORS["run_rslm_pose"], 1e-3)


def test_sample_initial_guesses_samples_by_weight_without_replacement():
    problem = jax.tree.map(lambda leaf: leaf[0], build_reference_problems())
    subsets = np.asarray(
        jax.jit(sample_initial_guesses, static_argnums=(2, 3))(jax.random.key(0), problem, 4000, 16)[0]
    )
    assert all(len(set(subset)) == 16 for subset in subsets)
    weights = problem.weights.mean(axis=0)
    assert np.mean(VECTORS["is_object"][0][subsets[:, 0]]) == pytest.approx(
        weights[VECTORS["is_object"][0] > 0].sum() / weights.sum(), abs=0.012
    )


def test_draw_importance_samples_matches_recorded_samples_and_gradients(fast_compilation):
    expected_poses, centers, translation_factors, rotation_factors = map(
        get_batch_major_array, ("run_samples", "run_t_loc", "run_t_tril", "run_q_tril")
    )
    round_poses = expected_poses.reshape(8, 4, 128, 7)
    translation_noise = np.linalg.solve(translation_factors, (round_poses[..., :3] - centers[:, :, None]).mT)
    rotation_noise = np.linalg.solve(rotation_factors, round_poses[..., 3:].mT)
    noise = np.concatenate([translation_noise.mT, rotation_noise.mT], axis=-1)

    @jax.jit
    @jax.vmap
    def replay_sampling(problem, optimal_pose, noise, target):
        covariance = compute_step_covariance(build_normal_equations(problem, optimal_pose)[0])
        samples = draw_importance_samples(problem, Proposal.build_from_solution(optimal_pose, covariance), noise)

        def compute_loss(problem):
            target_cost = compute_cost(set_adaptive_delta(problem), target)
            return target_cost + compute_log_integral(set_adaptive_delta(problem), *samples[:2])

        return samples, jax.value_and_grad(compute_loss)(problem)

    with jax.enable_x64():  # Every proposal is fitted to the previous samples, so an exact comparison needs float64.
        outputs = replay_sampling(build_reference_problems(), VECTORS["run_pose_opt"], noise, VECTORS["pose_gt"])
        samples, (loss, gradient) = jax.device_get(outputs)
    expected_arrays = centers, translation_factors, rotation_factors, expected_poses
    for actual, expected in zip((*samples.proposals, samples.poses), expected_arrays):
        assert_scaled_close(actual, expected, 1e-6)
    np.testing.assert_allclose(samples.log_weights, get_batch_major_array("run_logweights"), atol=1e-5)
    np.testing.assert_allclose(loss, VECTORS["run_loss"], atol=1e-5)
    assert_scaled_close(gradient.points.mT, VECTORS["run_grad_x3d"], 1e-6)
    assert_scaled_close(gradient.weights.mT, VECTORS["run_grad_w2d"], 1e-6)


def test_compute_mean_cost_gradient_matches_autodiff(fast_compilation, platform_form):
    problems, pose_weights = build_reference_problems(), np.float32([0.5, 0.3, 0.2])
    # Some of these poses have clamped projections.
    poses = np.stack([VECTORS["pose_init"], VECTORS["pose_gt"], VECTORS["lm_pose"]], axis=1)

    def compute_mean_cost(problem, item_poses):
        return pose_weights @ jax.vmap(compute_cost, (None, 0))(problem, item_poses)

    actual = jax.jit(jax.vmap(compute_mean_cost_gradient, (0, 0, None)))(problems, poses, pose_weights)
    expected = jax.jit(jax.vmap(jax.grad(compute_mean_cost)))(problems, poses)
    for field in ("points", "pixels", "weights", "delta"):
        assert_scaled_close(getattr(actual, field), np.asarray(getattr(expected, field)), 1e-4)


def test_compute_regularization_matches_recorded_losses_and_gradients(fast_compilation):
    def compute_total_loss(problem, optimal_pose, target):
        losses = compute_regularization(set_adaptive_delta(problem), optimal_pose, target)
        return sum(losses), losses

    inputs = build_reference_problems(), VECTORS["lm_from_gt_pose"], VECTORS["pose_gt"]
    gradient, (translation_loss, rotation_loss) = jax.jit(jax.vmap(jax.grad(compute_total_loss, has_aux=True)))(*inputs)
    np.testing.assert_allclose(
        np.stack([translation_loss, rotation_loss]), [VECTORS["loss_t"], VECTORS["loss_r"]], atol=2e-6, rtol=1e-3
    )
    assert_scaled_close(gradient.points.mT, VECTORS["grad_reg_x3d"], 5e-3)
    assert_scaled_close(gradient.weights.mT, VECTORS["grad_reg_w2d"], 5e-3)


@jax.jit
def compute_gradients_and_losses(seed, points, weights):
    def compute_total_loss(points, weights):
        target, bounds = jax.vmap(unpack_pose)(VECTORS["pose_gt"]), build_reference_problems().bounds
        key = jax.random.key(seed)
        losses = pnp.pose_loss(key, points, VECTORS["x2d"], VECTORS["cam"], weights, target, bounds=bounds)
        return losses.monte_carlo.sum(), losses

    return jax.grad(compute_total_loss, (0, 1), has_aux=True)(points, weights)


def test_pose_loss_matches_reference_mean_and_zeroes_invalid_items():
    results = [compute_gradients_and_losses(seed, VECTORS["x3d"], VECTORS["w2d"]) for seed in range(64)]
    monte_carlo_losses = np.array([losses.monte_carlo for _, losses in results])
    standard_error = VECTORS["mc_loss_std"] * np.sqrt(1 / 64 + 1 / 128)
    assert (abs(monte_carlo_losses.mean(axis=0) - VECTORS["mc_loss_mean"]) < 4 * standard_error).all()
    gradient_errors = np.mean([gradients[0] for gradients, _ in results], axis=0) - VECTORS["mc_grad_x3d_mean"]
    assert np.median(abs(gradient_errors) / VECTORS["mc_grad_x3d_std"]) < 0.2

    points, weights = VECTORS["x3d"].copy(), VECTORS["w2d"].copy()
    weights[0], weights[1, 5], points[2, 7], weights[3] = 0, np.nan, np.nan, 1e9 * weights[3]
    gradients, losses = compute_gradients_and_losses(0, points, weights)
    assert losses.valid.tolist() == [False] * 4 + [True] * 4
    for actual, expected in zip((*gradients, *losses[:3]), (*results[0][0], *results[0][1][:3])):
        np.testing.assert_array_equal(actual[:4], 0)
        np.testing.assert_array_equal(actual[4:], expected[4:])


def test_proposal_translation_matches_scipy_student_t():
    factor = np.float32([[2, 0, 0], [0.5, 1, 0], [-1, 0.3, 0.4]])
    proposal = Proposal(jnp.ones(3), factor, jnp.eye(4))
    poses = proposal.transform_noise(draw_noise(jax.random.key(0), 5000))
    expected = stats.multivariate_t(np.ones(3), factor @ factor.T, df=3).logpdf(poses[:, :3]) - np.log(2 * np.pi**2)
    np.testing.assert_allclose(proposal.compute_log_density(poses), expected, atol=1e-3)
    assert stats.kstest((poses[:, 0] - 1) / 2, stats.t(3).cdf).pvalue > 0.01


@pytest.mark.slow
def test_sample_poses_matches_solver_covariance(fast_compilation):
    points, pixels, _ = generate_correspondences(2)
    weights = np.ones((2, 40, 1)) * [[[1]], [[0]]]
    (rotations, translations), sample_weights = pnp.sample_poses(
        jax.random.key(0), points, pixels, INTRINSICS, weights, samples=8192
    )
    solution = pnp.solve(points[0], pixels[0], INTRINSICS)
    rotation_vectors = Rotation.from_matrix(np.asarray(rotations[0] @ solution.pose.rotation.T)).as_rotvec()
    sample_covariance = np.cov(np.hstack([translations[0], rotation_vectors]).T, aweights=sample_weights[0])
    np.testing.assert_allclose(np.diag(sample_covariance), np.diag(solution.covariance), rtol=0.2)
    assert not sample_weights[1].any() and np.isfinite(rotations[1]).all()


def test_weight_functions_and_update_normaliser_match_formulas():
    logits, scale = np.log([[1.0, 2], [4, 2]]), np.array([3.0, 5])
    np.testing.assert_allclose(pnp.mean_weights(logits, scale), [[0.75, 2.5], [3, 2.5]], rtol=1e-6)
    np.testing.assert_allclose(pnp.softmax_weights(logits, scale), [[0.6, 2.5], [2.4, 2.5]], rtol=1e-6)
    assert float(pnp.update_normaliser(1.0, np.array([3, np.nan, 5]))) == pytest.approx(1.03)
