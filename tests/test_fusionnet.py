"""Tests of the `DensePnP` methods: cropping, pose solving, training, weight import and the encoder's variants."""

from functools import partial

import cv2
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from PIL import Image
from scipy.special import softmax

from data_pipelines.layouts import open_dataset
from data_pipelines.records.extraction import extract_records
from posejax import methods
from posejax.config.overrides import resolve_config
from posejax.inputs.crops import compute_target_coordinates
from posejax.inputs.patches import extract_patch
from posejax.layers import Mode
from posejax.layers.coordinate_head import CoordinateMaps
from posejax.layers.gde import FastFeedForward
from posejax.ops.attention import apply_linear_attention, apply_softmax_attention
from posejax.pipeline.objects import pack_objects
from posejax.runs.directory import open_run
from posejax.training.trainer import Trainer
from tests import vectors
from tests.commands import read_weights, run_command

SMALL_MODEL_CONFIG = {
    "crop_size": 64,
    "head_widths": "32,16,16",
    "widths": "8,16,16,32,32",
    "blocks": "1,1,1,1",
    "groups": 1,
    "encoder_layers": 1,
    "encoder_width": 32,
    "ebb_width": 0,
    "points": 64,
    "samples": 32,
    "softmax": True,
}


@pytest.mark.parametrize("box", [[100.0, 60, 67, 40], [-20, 180, 80, 90]])
def test_crop_patch_matches_cdpn_crop(box):
    rgb = cv2.GaussianBlur(np.random.default_rng(0).integers(256, size=(240, 320, 3), dtype=np.uint8), (0, 0), 1)
    box, intrinsics = np.array(box), np.array([[400.0, 0, 160], [0, 400, 120], [0, 0, 1]])
    pipeline = methods.METHODS["epropnp"](1).pipeline
    window = pipeline.input_spec.create_window(box, None, rgb.shape)
    crop = jax.jit(pipeline.coarse_estimator.crop_patch)(extract_patch(window, rgb, None, None, intrinsics, box, 1))
    center, size = (box[:2] + box[2:] / 2).astype(int), int(1.5 * box[2:].max())
    x, y = np.floor(center - size / 2 + 0.5).astype(int) + 200
    padded_rgb = np.pad(rgb, ((200, 200), (200, 200), (0, 0)))
    expected_image = cv2.resize(padded_rgb[y : y + size, x : x + size] / 255, (256, 256))
    np.testing.assert_allclose(crop.image[2:-2, 2:-2, ::-1], expected_image[2:-2, 2:-2], atol=1e-3)
    cell_pixel = intrinsics @ np.linalg.inv(crop.grid.intrinsics) @ [10, 20, 1]
    np.testing.assert_allclose(cell_pixel[:2], center - size / 2 + size / 64 * np.array([10, 20]), atol=1e-3)


@pytest.mark.parametrize("fields", [{}, {"facing": True, "softmax": True, "edge_threshold": 0.01}])
def test_solve_pose_recovers_pose_from_ground_truth_maps(demo_data, fields, fast_compilation):
    dataset = open_dataset(demo_data)
    estimator = methods.METHODS["fusionnetv2"](1, crop_size=128, **fields).pipeline.coarse_estimator
    patch = extract_records(dataset.frames[0], dataset.objects, 192, 2.4)[0].patch
    object_row = jax.tree.map(lambda column: column[0], pack_objects(dataset.objects))

    @jax.jit
    def solve_from_ground_truth(patch):
        crop = estimator.crop_patch(patch)
        points, mask = compute_target_coordinates(patch, crop.grid, 32)
        coordinates = (points - object_row.centers) / object_row.half_sizes * mask[:, None]
        maps = CoordinateMaps(coordinates, 12.0 * mask[:, None] * np.ones(2), np.ones(2))
        return estimator.solve_pose(maps, crop, object_row)

    estimate = solve_from_ground_truth(patch)
    assert estimate.valid and estimate.score > 0.9
    np.testing.assert_allclose(estimate.pose.rotation, patch.rotation, atol=5e-3)
    np.testing.assert_allclose(estimate.pose.translation, patch.translation, atol=1e-3)


@pytest.mark.slow
def test_train_backpropagates_through_pnp_and_features_draws_maps(demo_data, tmp_path, fast_compilation):
    overrides = [f"model.{key}={value}" for key, value in SMALL_MODEL_CONFIG.items()]
    overrides += ["batch_size=6", "optimiser.learning_rate=2e-3", "optimiser.drops=0.9"]
    overrides += ["data.holdout=0", "log.points=3"]
    options = [*(f"--set={override}" for override in overrides), "--steps=30", "--objects=duck"]
    run_directory = tmp_path / "run"
    run_command("train", "--model", "fusionnetv2", "--data", demo_data, "--out", run_directory, *options)
    first_row, *_, last_row = open_run(run_directory).read_history()
    assert last_row["pose/coordinates"] < first_row["pose/coordinates"]
    assert not last_row["skipped_steps"]
    collections = read_weights(run_directory)["pose"]
    # This bias is initialized to 3, and only the PnP loss has a gradient with respect to it.
    assert abs(collections["params"]["rot_head_net"]["scale_branch"]["bias"] - 3).min() > 1e-3
    # The normalizer is a moving average of the scale: it starts at 1 and approaches exp(3).
    assert collections["batch_stats"]["monte_carlo_pose_loss.norm_factor"] > 2
    run_command("features", run_directory, "--data", demo_data, "--count", 2, "--out", tmp_path / "maps.png")
    grid_image = np.asarray(Image.open(tmp_path / "maps.png"))
    assert grid_image.shape == (32 + 2 * 192, 3 * 192, 3) and grid_image[32:, 192:].std(axis=(0, 1)).min() > 5


def test_import_torch_requires_ebb_stages_and_infers_fusionnet_config(demo_data, tmp_path):
    def import_network(network_name, method_name, *options, status=0):
        weights_path = tmp_path / f"{network_name}.safetensors"
        safetensors.numpy.save_file(vectors.generate_rgb_weights(network_name), weights_path)
        arguments = ["--model", method_name, "--data", demo_data, "--out", tmp_path / network_name, *options]
        return run_command("import-torch", weights_path, *arguments, status=status)

    assert "--ebb" in import_network("fusionnetv2_s2", "fusionnetv2", status=2)
    import_network("fusionnetv2_s2", "fusionnetv2", "--ebb", "2")
    assert open_run(tmp_path / "fusionnetv2_s2").build_model().method.ebb_stages == (2,)
    assert "pos_embedding" in import_network("fusionnetv2_s12", "fusionnet", status=2)
    import_network("fusionnet_released", "fusionnet")
    method = open_run(tmp_path / "fusionnet_released").build_model().method
    assert (method.atb_stages, method.encoder_layers) == ((), 1)
    stored_bias = read_weights(tmp_path / "fusionnet_released")["pose"]["params"]["rot_head_net"]["out_layer"]["bias"]
    expected_bias = vectors.generate_rgb_weights("fusionnet_released", ("rot_head",))["rot_head_net.out_layer.bias"]
    np.testing.assert_array_equal(stored_bias, expected_bias)


def test_initialize_state_loads_resnet_classifier_weights(demo_data, tmp_path, fast_compilation):
    prefixes = ("backbone.conv1", "backbone.bn1", *(f"backbone.layer{i}.0" for i in range(1, 5)))
    backbone_weights = vectors.generate_rgb_weights("epropnp_resnet34", prefixes)
    state_dict = {key.removeprefix("backbone."): value for key, value in backbone_weights.items()}
    state_dict["fc.bias"] = np.zeros(1000, "f4")
    weights_path = tmp_path / "resnet.safetensors"
    safetensors.numpy.save_file(state_dict, weights_path)
    model_overrides = {"model.name": "epropnp", "model.blocks": (1,) * 4, "model.head_widths": (8,) * 3}
    config = resolve_config({**model_overrides, "backbone_weights": str(weights_path)})
    trainer = Trainer(methods.build_model(config.model, 2), config, open_dataset(demo_data).objects)
    variables_by_path = flatten_dict(trainer.initialize_state().variables["pose"], sep="/")
    expected_kernel = state_dict["conv1.weight"].transpose(2, 3, 1, 0)
    expected_variance = state_dict["layer4.0.bn2.running_var"]
    np.testing.assert_array_equal(variables_by_path["params/backbone/conv1/kernel"], expected_kernel)
    np.testing.assert_array_equal(variables_by_path["batch_stats/backbone/layer4.0/bn2/var"], expected_variance)


def test_attention_matches_definitions_and_finite_differences(full_precision, platform_form):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 12, 2, 4)).astype(np.float32)
    compute_dot_products = partial(np.einsum, "bqhc,bkhc->bhqk")
    kernel = compute_dot_products(*(np.where(x > 0, x + 1, np.exp(x)) for x in (q, k)))
    for actual, expected_weights in (
        (apply_softmax_attention(q, k, v, None, 0.0), softmax(compute_dot_products(q, k) / 2, axis=-1)),
        (apply_linear_attention(q, k, v), kernel / kernel.sum(axis=-1, keepdims=True)),
    ):
        np.testing.assert_allclose(actual, np.einsum("bhqk,bkhc->bqhc", expected_weights, v), atol=1e-5)
    dropout_keys = jax.random.split(jax.random.key(0))

    @jax.jit
    def compute_loss(step):
        output = apply_softmax_attention(q + step[0] * v, k + step[1] * q, v + step[2] * k, dropout_keys, 0.3)
        return (output * k).sum()

    finite_differences = [(compute_loss(step) - compute_loss(-step)) / 0.02 for step in 0.01 * np.eye(3)]
    np.testing.assert_allclose(jax.grad(compute_loss)(np.zeros(3)), finite_differences, rtol=5e-3, atol=5e-3)


def test_fast_feed_forward_routes_each_token_to_one_leaf():
    layer = FastFeedForward(depth=3, leaf_width=2)
    tokens = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)
    params = jax.device_get(layer.init(jax.random.key(0), tokens, Mode()))["params"]
    node_kernel, hidden_kernel, output_kernel = (params[name]["kernel"] for name in ("nodes", "hidden", "out"))
    for token, actual in zip(tokens, layer.apply({"params": params}, tokens, Mode())):
        node_index = 0
        while node_index < 7:
            node_index = 2 * node_index + 1 + (token @ node_kernel[:, node_index] > 0)
        leaf_index = node_index - 7
        leaf_slice = slice(2 * leaf_index, 2 * (leaf_index + 1))
        hidden = np.maximum(token @ hidden_kernel[:, leaf_slice], 0)
        expected = hidden @ output_kernel[leaf_slice] + output_kernel[16 + leaf_index]
        np.testing.assert_allclose(actual, expected, atol=1e-6)
