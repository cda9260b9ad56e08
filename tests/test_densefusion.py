"""Parity of DenseFusion's inputs, networks and losses with the reference outputs of its PyTorch implementation."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from scipy.spatial import KDTree

from data_pipelines.io.catalog import LINEMOD_INTRINSICS
from posejax.geometry import invert_pose, transform_points
from posejax.inputs.patches import create_snapped_window, extract_patch
from posejax.inputs.point_sampling import sample_pixels
from posejax.layers import Mode
from posejax.layers.heads import PointHypotheses
from posejax.methods.densefusion import DenseFusion
from posejax.methods.point_losses import confidence_loss, decode_poses, mean_distances
from posejax.methods.regression import Sample
from posejax.runs.pytorch.state_dicts import convert_state_dict, get_torch_key
from posejax.types import Pose
from tests import vectors

pytestmark = pytest.mark.usefixtures("full_precision")
INPUTS = vectors.load_arrays("rgbd/densefusion_input")
FORWARD_VECTORS = vectors.load_arrays("rgbd/densefusion_forward")
LOSS_VECTORS = vectors.load_arrays("rgbd/densefusion_loss")
MANIFESTS = {name: vectors.load_json(f"rgbd/densefusion_{name}_manifest") for name in ("posenet", "refiner")}
METHOD = DenseFusion(13, snapped_crops=True, byte_colours=True, centred=False, quaternions=True, refiner_steps=4)
SAMPLE = Sample(INPUTS["image"].transpose(1, 2, 0)[None], INPUTS["choose"][None], INPUTS["points"][None], None, None)
OBJECT_INDICES = INPUTS["obj"].reshape(1)
# The `points`, `targets` and `symmetric` arguments of the losses.
LOSS_TARGETS = INPUTS["model_points"][None], INPUTS["target"][None], np.zeros(1, bool)


@pytest.fixture(scope="module")
def variables():
    """The variables of both stages, with the weights that produced the reference outputs."""
    collections_by_stage = {}
    for stage, network_name in zip(METHOD.stages, ("posenet", "refiner"), strict=True):
        shapes = {key: shape for key, shape in MANIFESTS[network_name].items() if "classifier" not in key}
        state_dict = vectors.generate_rgbd_weights(network_name, shapes)
        template = jax.eval_shape(stage.initialize_variables, jax.random.key(0))
        collections_by_stage[stage.name] = convert_state_dict(state_dict, template)
    return collections_by_stage


def compute_gradient_norms(gradients, manifest):
    """Return the norm of `gradients` for each state dict key in `manifest`, in order."""
    squared_norms = dict.fromkeys(manifest, 0.0)
    for path, gradient in flatten_dict(gradients).items():
        squared_norms[get_torch_key(path)] += np.sum(np.square(gradient, dtype=float))
    return np.sqrt(list(squared_norms.values()))


def assert_matches_loss_vector(actual, key, tolerance=1e-4):
    """Compare `actual` with `LOSS_VECTORS[key]`. `tolerance` is relative to the largest expected magnitude."""
    expected = LOSS_VECTORS[key]
    absolute_tolerance = tolerance * abs(expected).max()
    np.testing.assert_allclose(np.reshape(actual, expected.shape), expected, atol=absolute_tolerance, err_msg=key)


def test_create_snapped_window_matches_reference():
    for box, expected_bounds in zip(INPUTS["snap_xywh"], INPUTS["snap_box"]):
        x, y, width, height, _ = create_snapped_window(box.astype(float), (480, 640))
        assert [y, y + height, x, x + width] == expected_bounds.tolist()


def test_sample_matches_reference_inputs():
    top, bottom, left, right = INPUTS["box"]
    padding = [(top, 480 - bottom), (left, 640 - right)]
    rgb = np.pad(INPUTS["rgb"], [*padding, (0, 0)])
    depth = np.pad(INPUTS["depth_mm"], padding) / 1000
    mask = np.pad(INPUTS["mask"] > 0, padding)
    box = INPUTS["mask_xywh"].astype(float)
    window = METHOD.pipeline.input_spec.create_window(box, mask, rgb.shape)
    patch = extract_patch(window, rgb, depth, mask, LINEMOD_INTRINSICS, box, 1)
    np.testing.assert_allclose(jax.jit(METHOD.sample)(patch).image, SAMPLE.image[0], rtol=1e-5, atol=1e-4)
    # Restrict the mask to the reference's randomly sampled pixels, so that the same indices are selected.
    reference_mask = np.isin(np.arange(patch.mask.size), INPUTS["choose"]).reshape(patch.mask.shape)
    sample = jax.jit(METHOD.sample)(patch._replace(mask=reference_mask))
    np.testing.assert_array_equal(sample.pixels, INPUTS["choose"])
    np.testing.assert_allclose(sample.cloud, INPUTS["points"], atol=2e-5)


def test_sample_pixels_repeats_small_masks_and_stratifies_large_masks():
    assert sample_pixels(np.array([0, 1, 1, 0, 1], bool), 7).tolist() == [1, 2, 4, 1, 2, 4, 1]
    assert sample_pixels(np.arange(40) >= 10, 3).tolist() == [15, 25, 35]


def test_network_outputs_and_gradients_match_reference(variables):
    def compute_loss(collections, inputs, targets):
        outputs, captured = METHOD.network.apply(collections, *inputs, Mode(), capture_intermediates=True)
        intermediates = captured["intermediates"]["cnn.model.module"]
        return confidence_loss(outputs[0], *targets, 0.015)[0], (*outputs, intermediates)

    arguments = variables["pose"], (*SAMPLE[:3], OBJECT_INDICES), LOSS_TARGETS
    loss, (hypotheses, embeddings, intermediates) = jax.jit(compute_loss)(*arguments)
    # The last PReLU's gradient is a sum that nearly cancels. In float32, one ReLU input near 0 can change it by 0.1%.
    with jax.enable_x64():
        float64_arguments = jax.tree.map(lambda x: x.astype(float if x.dtype.kind == "f" else x.dtype), arguments)
        gradients, _ = jax.device_get(jax.jit(jax.grad(compute_loss, has_aux=True))(*float64_arguments))
    for key, layer_name, channel_stride in (
        ("layer4", "feats", 16),
        ("psp", "psp", 32),
        ("up1", "up_1.conv.2", 16),
        ("up2", "up_2.conv.2", 8),
    ):
        activations = intermediates[layer_name]["__call__"][0][0].transpose(2, 0, 1)
        np.testing.assert_allclose(activations[::channel_stride], FORWARD_VECTORS[key], atol=1e-4)
    actual_outputs = {
        "emb": embeddings[0].T,
        "quat": hypotheses.rotations[0],
        "offset": hypotheses.offsets[0],
        "conf": jax.nn.sigmoid(hypotheses.logits[0]),
        "train_loss": loss,
    }
    for key, actual in actual_outputs.items():
        np.testing.assert_allclose(actual, FORWARD_VECTORS[key].reshape(actual.shape), atol=1e-4, err_msg=key)
    gradient_norms = compute_gradient_norms(gradients, MANIFESTS["posenet"])
    np.testing.assert_allclose(gradient_norms, FORWARD_VECTORS["posenet_grad_norm"], rtol=1e-3)
    color_gradients = gradients["params"]["cnn.model.module"]
    for key, gradient in (
        ("grad_stem", color_gradients["feats"]["conv1"]["kernel"].transpose(3, 2, 0, 1)),
        ("grad_final", color_gradients["final.0"]["kernel"].T),
    ):
        expected = FORWARD_VECTORS[key]
        assert np.linalg.norm(gradient - expected.reshape(gradient.shape)) < 1e-3 * np.linalg.norm(expected)


def test_refined_poses_and_gradients_match_reference(variables):
    initial_pose, _, embeddings = jax.jit(METHOD.regress_pose)(variables["pose"], SAMPLE, OBJECT_INDICES)

    def compute_loss(collections):
        def predict_correction(cloud):
            return METHOD.refiner.apply(collections, cloud, embeddings, OBJECT_INDICES, Mode())

        refined_poses = METHOD.refinements(predict_correction, initial_pose, SAMPLE.cloud)
        poses = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves, axis=1), initial_pose, *refined_poses)
        add_errors = mean_distances(poses, *LOSS_TARGETS)[0]
        add_s_errors = mean_distances(poses, *LOSS_TARGETS[:2], np.ones(1, bool))[0]
        return add_errors[1:3].sum(), (poses, add_errors, add_s_errors)

    gradients, (poses, add_errors, add_s_errors) = jax.jit(jax.grad(compute_loss, has_aux=True))(variables["refiner"])
    actual_outputs = {
        "pose_R": poses.rotation[0],
        "pose_t": poses.translation[0],
        "add": add_errors,
        "adds": add_s_errors,
        "refiner_train_loss": add_errors[1:3],
    }
    for key, actual in actual_outputs.items():
        np.testing.assert_allclose(actual, FORWARD_VECTORS[key], atol=1e-4, err_msg=key)
    gradient_norms = compute_gradient_norms(gradients, MANIFESTS["refiner"])
    np.testing.assert_allclose(gradient_norms, FORWARD_VECTORS["refiner_grad_norm"], rtol=1e-3)


@pytest.mark.parametrize("symmetry", ["asym", "sym"])
@pytest.mark.parametrize("anchor_type", ["dense", "region"])
def test_confidence_loss_matches_reference(anchor_type, symmetry):
    def compute_loss(wxyz, offsets, confidences):
        logits = jax.scipy.special.logit(confidences).reshape(1, -1)
        hypotheses = PointHypotheses(wxyz, LOSS_VECTORS[f"{anchor_type}_anchors"][None], offsets, logits)
        targets = LOSS_VECTORS["model_points"][None], LOSS_VECTORS["target"][None], np.array([symmetry == "sym"])
        return confidence_loss(hypotheses, *targets, LOSS_VECTORS[f"{anchor_type}_w"])

    input_names = ("quat", "offset", "conf")
    inputs = [LOSS_VECTORS[f"{anchor_type}_{name}"][None] for name in input_names]
    (loss, best_distance), gradients = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2), has_aux=True))(*inputs)
    assert_matches_loss_vector(loss, f"{anchor_type}_{symmetry}_loss")
    assert_matches_loss_vector(best_distance, f"{anchor_type}_{symmetry}_best_dist")
    gradient_tolerance = 1e-2 if (anchor_type, symmetry) == ("dense", "sym") else 1e-4
    for name, gradient in zip(input_names, gradients):
        assert_matches_loss_vector(gradient, f"{anchor_type}_{symmetry}_grad_{name}", gradient_tolerance)


@pytest.mark.parametrize("symmetry", ["asym", "sym"])
def test_refiner_loss_matches_reference(symmetry):
    def compute_loss(wxyz, translation, target):
        pose = decode_poses(wxyz[None, None], translation[None, None])
        is_symmetric = np.array([symmetry == "sym"])
        return mean_distances(pose, LOSS_VECTORS["model_points"][None], target[None], is_symmetric)[0, 0]

    target, step_results = LOSS_VECTORS["dense_asym_new_target"], []
    for wxyz, translation in zip(LOSS_VECTORS["refine_quat"], LOSS_VECTORS["refine_t"]):
        loss, gradients = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(wxyz, translation, target)
        target = transform_points(invert_pose(decode_poses(wxyz, translation)), target)
        step_results.append((loss, *gradients, target))
    for key, values in zip(("loss", "grad_quat", "grad_t", "new_target"), zip(*step_results)):
        assert_matches_loss_vector(np.array(values), f"refine_{symmetry}_{key}")


def test_shape_weight_mixes_add_and_add_s_for_objects_without_symmetries():
    rng = np.random.default_rng(0)
    points, targets = rng.normal(size=(2, 2, 50, 3)).astype(np.float32)
    poses = Pose(np.tile(np.eye(3), (2, 1, 1, 1)), np.zeros((2, 1, 3)))
    add_errors = np.linalg.norm(points - targets, axis=2).mean(axis=1)
    add_s_errors = [KDTree(y).query(x)[0].mean() for x, y in zip(points, targets)]
    distances = mean_distances(poses, points, targets, np.array([False, True]), 0.7)[:, 0]
    np.testing.assert_allclose(distances, [0.3 * add_errors[0] + 0.7 * add_s_errors[0], add_s_errors[1]], rtol=1e-5)
