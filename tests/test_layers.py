"""Tests of the ASSA, edge boosting and ShuffleNet layers."""

import flax.linen as nn
import jax
import numpy as np
from scipy import ndimage
from scipy.special import expit

from posejax import ops
from posejax.layers import ASSA, ImageEBB, LightEBB, Mode, ShuffleStage
from posejax.layers.ebb import compute_sobel_gradients
from posejax.runs.pytorch.state_dicts import convert_state_dict
from tests import vectors


class ASSAStack(nn.Module):
    @nn.compact
    def __call__(self, positions, x, mode):
        configs = [((128, 128, 256), 64, 0.03, 32), ((256, 256, 512), 16, 0.06, 16), ((512, 512, 1024), None, 0.3, 16)]
        outputs = []
        for i, config in enumerate(configs, 1):
            positions, x = ASSA(*config, nearest=False, name=f"block{i}")(positions, x, mode)
            outputs.append(x.swapaxes(1, 2))
        return outputs


def test_assa_matches_assanet(full_precision):
    expected = vectors.load_arrays("rgbd/assa_blocks")
    positions, features = expected["xyz"], expected["features"].swapaxes(1, 2)
    for cloud, center_indices, expected_neighbors in zip(positions, expected["block1_fps"], expected["block1_ball"]):
        np.testing.assert_array_equal(ops.farthest_point_sample(cloud, 64), center_indices)
        actual_neighbors = ops.ball_query(cloud[center_indices], cloud, 0.03, 32, nearest=False)
        np.testing.assert_array_equal(actual_neighbors, expected_neighbors)
    template = jax.eval_shape(lambda: ASSAStack().init(jax.random.key(0), positions, features, Mode()))
    variables = convert_state_dict(
        vectors.generate_rgbd_weights("assa", vectors.load_json("rgbd/assa_manifest")), template
    )

    def compute_loss(features):
        outputs = ASSAStack().apply(variables, positions, features, Mode())
        return (outputs[2] ** 2).mean() / 2, outputs

    def apply_in_train_mode(variables):
        return ASSAStack().apply(variables, positions, features, Mode(True), mutable=["batch_stats"])

    gradient, eval_outputs = jax.jit(jax.grad(compute_loss, has_aux=True))(features)
    train_outputs, updates = jax.jit(apply_in_train_mode)(variables)
    for i in range(3):
        np.testing.assert_allclose(eval_outputs[i], expected[f"block{i + 1}_eval"], atol=1e-4)
        np.testing.assert_allclose(train_outputs[i][:, ::4], expected[f"block{i + 1}_train"], atol=1e-4)
    expected_gradient = expected["grad_features"]
    np.testing.assert_allclose(gradient.swapaxes(1, 2), expected_gradient, atol=1e-4 * abs(expected_gradient).max())
    for name, value in updates["batch_stats"]["block1"]["post_conv.1"].items():
        np.testing.assert_allclose(value, expected[f"block1_post_running_{name}"], atol=1e-5)


def test_compute_sobel_gradients_matches_scipy():
    image = np.random.default_rng(0).normal(size=(7, 9))
    for actual, axis in zip(compute_sobel_gradients(image[None], "edge"), (1, 0)):
        np.testing.assert_allclose(actual[0], ndimage.sobel(image, axis, mode="nearest"), atol=1e-5)


def test_light_ebb_gate_is_per_pixel_and_between_half_and_one():
    x = np.random.default_rng(0).uniform(1, 2, (2, 8, 8, 4)).astype(np.float32)
    gate = jax.jit(lambda x: LightEBB().init_with_output(jax.random.key(0), x, Mode(True))[0])(x) / x
    np.testing.assert_allclose(gate, gate[..., :1].repeat(4, axis=-1), rtol=1e-5)
    assert 0.499 < gate.min() < 0.6 < gate.max() < 1


def test_shuffle_stage_output_shape_and_parameter_count_match_paper():
    stage, x = ShuffleStage(48, 2, 3), np.zeros((1, 30, 30, 24), np.float32)
    y, variables = jax.eval_shape(lambda: stage.init_with_output(jax.random.key(0), x, Mode()))
    assert y.shape == (1, 15, 15, 48)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == 3552


def test_image_ebb_matches_per_cell_scipy_reference():
    rng = np.random.default_rng(0)
    x, image = rng.normal(size=(2, 3, 3, 6)), rng.normal(0, 0.3, (2, 12, 12, 2))
    variables = jax.jit(lambda: ImageEBB().init(jax.random.key(0), x, image, Mode()))()
    first_kernel, second_kernel = (
        variables["params"][name]["kernel"] / np.sqrt(1 + 1e-5) for name in ("first", "second")
    )
    actual = jax.jit(lambda: ImageEBB().apply(variables, x, image, Mode()))()
    for b, i, j in np.ndindex(2, 3, 3):
        gradients = [
            np.dstack([ndimage.sobel(channel, axis, mode="nearest") for channel in image[b].transpose(2, 0, 1)])
            for axis in (1, 0)
        ]
        edges = expit(np.ravel([gradient[4 * i : 4 * i + 4, 4 * j : 4 * j + 4] for gradient in gradients]))
        expected = 2 * x[b, i, j] * expit(np.maximum(edges @ first_kernel, 0) @ second_kernel)
        np.testing.assert_allclose(actual[b, i, j], expected, atol=1e-5)
