"""Parity with the PyTorch baselines, and the import of `torch.save` files."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

torch = pytest.importorskip("torch")

import posejax
from benchmarks import networks
from benchmarks.baselines import epropnp, rgb, rgbd
from data_pipelines.detections import GroundTruthDetector
from data_pipelines.layouts import open_dataset
from posejax.layers import Mode
from posejax.methods.lightfusion import LightFusion
from posejax.methods.point_losses import confidence_loss
from posejax.pipeline.protocols import Observation
from posejax.runs.directory import open_run
from posejax.runs.pytorch.state_dicts import convert_state_dict
from posejax.runs.pytorch.torch_files import read_state_dict
from tests import vectors
from tests.commands import run_command
from tests.precision import to_float64, use_float64
from tests.test_densefusion import FORWARD_VECTORS, LOSS_TARGETS, MANIFESTS, OBJECT_INDICES, SAMPLE
from tests.test_warm_start import assert_warm_start_loads_all_variables

pytestmark = pytest.mark.usefixtures("full_precision")


@pytest.fixture
def double_precision():
    with use_float64():
        yield


def load_seeded_weights(model, network_name):
    """Return `model` in evaluation mode, with weights seeded by `network_name` that keep activations at unit scale."""
    shapes = {key: tuple(value.shape) for key, value in model.state_dict().items()}
    weights = vectors.generate_rgbd_weights(network_name, shapes)
    model.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    return model.eval()


def concatenate_leaves(tree):
    """Return the leaves of `tree` as one vector, sorted by path."""
    return np.concatenate([np.ravel(leaf) for _, leaf in sorted(flatten_dict(tree).items())])


def test_densefusion_baseline_matches_reference():
    baseline = load_seeded_weights(rgbd.DenseFusion(13), "posenet")
    tensors = networks.convert_to_torch((*SAMPLE[:3], OBJECT_INDICES, *LOSS_TARGETS[:2]))
    outputs = baseline(*tensors[:4])
    np.testing.assert_allclose(outputs[0][0].detach(), FORWARD_VECTORS["quat"], atol=1e-4)
    loss = rgbd.compute_asymmetric_loss(outputs, *tensors[4:], 0.015)
    np.testing.assert_allclose(loss.item(), FORWARD_VECTORS["train_loss"], atol=1e-4)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.slow
def test_lightfusion_outputs_and_gradients_match_baseline(is_training, double_precision):
    """Compare in float64. In float32, rounding one ReLU input across zero changes the gradient by up to 1%."""
    baseline = load_seeded_weights(rgbd.LightFusion(13), "light").train(is_training)
    baseline.cnn.dropout = False
    arrays = to_float64(networks.generate_inputs(2, size=48))
    method, variables = networks.convert_baseline("lightfusion", baseline)
    collections, tensors = to_float64(variables)["pose"], networks.convert_to_torch(arrays)
    expected_outputs = baseline.double()(*tensors[:4])
    rgbd.compute_asymmetric_loss(expected_outputs, *tensors[4:], 0.01).backward()

    def compute_loss(params):
        outputs, _ = method.network.apply(collections | params, *arrays[:4], Mode(is_training), mutable=True)
        return confidence_loss(outputs[0], *arrays[4:], np.zeros(2, bool), 0.01)[0], outputs

    params = {"params": collections["params"]}
    gradients, (hypotheses, embeddings) = jax.jit(jax.grad(compute_loss, has_aux=True))(params)
    translations, confidences = hypotheses.anchors + hypotheses.offsets, jax.nn.sigmoid(hypotheses.logits)
    for actual, expected in zip((hypotheses.rotations, translations, confidences, embeddings.mT), expected_outputs):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
    baseline_gradients = {key: value.grad.numpy() for key, value in baseline.named_parameters()}
    expected_gradient = concatenate_leaves(convert_state_dict(baseline_gradients, params))
    assert np.linalg.norm(concatenate_leaves(gradients) - expected_gradient) < 1e-5 * np.linalg.norm(expected_gradient)


def test_lightfusion_refiner_matches_baseline():
    baseline = load_seeded_weights(rgbd.Refiner(rgbd.PointNetwork(), 13), "light")
    _, _, cloud, object_indices, *_ = networks.generate_inputs(2)
    embeddings = np.random.default_rng(1).normal(size=(2, 500, 32)).astype(np.float32)
    method = LightFusion(13, centred=False)
    _, refiner_stage = method.stages
    template = jax.eval_shape(refiner_stage.initialize_variables, jax.random.key(0))
    state_dict = {key: value.numpy() for key, value in baseline.state_dict().items()}

    @jax.jit
    def apply_refiner(collections):
        return method.refiner.apply(collections, cloud, embeddings, object_indices, Mode())

    actual_outputs = apply_refiner(convert_state_dict(state_dict, template))
    expected_outputs = baseline(*networks.convert_to_torch((cloud, embeddings.mT, object_indices)))
    for actual, expected in zip(actual_outputs, expected_outputs):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)


@pytest.mark.parametrize("use_zip_format", [True, False])
def test_read_state_dict_preserves_values_and_rejects_truncated_file(tmp_path, use_zip_format):
    base_tensor = torch.arange(24.0).reshape(4, 6)
    state_dict = {
        "contiguous": base_tensor,
        "view": base_tensor[1:, ::2].T,
        "float16": base_tensor.half(),
        "bfloat16": base_tensor.bfloat16(),
        "scalar": torch.tensor(7),
        "parameter": torch.nn.Parameter(base_tensor + 1),
    }
    path, truncated_path = tmp_path / "file.pth", tmp_path / "truncated.pth"
    torch.save({"epoch": 3, "state_dict": state_dict}, path, _use_new_zipfile_serialization=use_zip_format)
    actual = {key: value.astype(float) for key, value in read_state_dict(path).items()}
    np.testing.assert_equal(actual, {key: value.detach().double().numpy() for key, value in state_dict.items()})
    truncated_path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(posejax.UserError, match=r"truncated\.pth"):
        read_state_dict(truncated_path)


@pytest.mark.parametrize("use_zip_format", [True, False])
def test_read_state_dict_executes_no_pickled_code(tmp_path, use_zip_format):
    marker_path = tmp_path / "marker"

    class MarkerFileCreator:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    for content in (torch.nn.Linear(2, 2), {"weight": MarkerFileCreator()}):
        torch.save(content, tmp_path / "file.pth", _use_new_zipfile_serialization=use_zip_format)
        with pytest.raises(posejax.UserError, match="runs no code"):
            read_state_dict(tmp_path / "file.pth")
    assert not marker_path.exists()


@pytest.mark.slow
def test_imported_densefusion_matches_baseline_poses(demo_data, tmp_path):
    baseline = load_seeded_weights(rgbd.DenseFusion(2), "posenet")
    refiner = load_seeded_weights(rgbd.Refiner(rgbd.DenseFeatures(True), 2), "refiner")
    unused_weights = {key: torch.zeros(shape) for key, shape in MANIFESTS["posenet"].items() if "classifier" in key}
    pose_path, refiner_path, run_directory = tmp_path / "pose.pth", tmp_path / "refiner.pth", tmp_path / "run"
    torch.save(baseline.state_dict() | unused_weights, pose_path, _use_new_zipfile_serialization=False)
    torch.save(refiner.state_dict(), refiner_path)
    command = ["import-torch", pose_path, "--model", "densefusion", "--data", demo_data, "--out", run_directory]
    program = "import sys; from posejax.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, *command, "--refiner", refiner_path], check=True)
    assert "already holds a run" in run_command(*command, status=2)

    dataset, estimator = open_dataset(demo_data), posejax.load(run_directory)
    frame = dataset.frames[0]
    region, color, depth = GroundTruthDetector(dataset).get_regions(frame)[1], frame.read_rgb(), frame.read_depth()
    boxes, masks, object_ids = [region.box], [region.read_mask()], [region.object_id]
    (prediction,) = estimator.predict(color, frame.intrinsics, depth, boxes, masks, object_ids)
    patch = estimator.extract_patch(Observation(lambda: (color, depth), frame.intrinsics), region)
    sample = open_run(run_directory).build_model().method.sample(patch)
    arrays = (*(np.array(field)[None] for field in sample[:3]), np.array([1]))
    image, pixels, cloud, object_indices = networks.convert_to_torch(arrays)
    with torch.no_grad():
        wxyz, translations, confidences, embeddings = baseline(image, pixels.long(), cloud, object_indices)
        best_index = confidences.argmax()
        rotation, translation = rgbd.convert_wxyz_to_matrix(wxyz[0, best_index]), translations[0, best_index]
        for _ in range(2):
            delta_wxyz, delta_translation = refiner((cloud - translation) @ rotation, embeddings, object_indices)
            translation = translation + rotation @ delta_translation[0]
            rotation = rotation @ rgbd.convert_wxyz_to_matrix(delta_wxyz[0])
    np.testing.assert_allclose(prediction.pose.rotation, rotation, atol=1e-4)
    np.testing.assert_allclose(prediction.pose.translation, translation, atol=1e-4)
    fine_tuning_config = assert_warm_start_loads_all_variables(run_directory)
    assert fine_tuning_config.model.byte_colours and not fine_tuning_config.model.snapped_crops


@pytest.mark.parametrize(
    ("modify_state_dict", "expected_message"),
    [
        (lambda state_dict: state_dict.pop("conv2_t.bias"), "lacks the key 'conv2_t.bias'"),
        (lambda state_dict: state_dict.update(unexpected=torch.zeros(1)), "extra key 'unexpected'"),
        (
            lambda state_dict: state_dict.update({"conv3_r.bias": torch.zeros(52)}),
            "'conv3_r.bias' has shape (52,), and the model needs (8,)",
        ),
    ],
)
def test_import_torch_reports_mismatched_key(demo_data, tmp_path, modify_state_dict, expected_message):
    state_dict = rgbd.LightFusion(2).state_dict()
    modify_state_dict(state_dict)
    pose_path, run_directory = tmp_path / "pose.pth", tmp_path / "run"
    torch.save(state_dict, pose_path)
    command = ["import-torch", pose_path, "--model", "lightfusion", "--data", demo_data, "--out", run_directory]
    assert expected_message in run_command(*command, status=2)
    assert not run_directory.exists()


def test_benchmark_command_writes_timings(tmp_path, pytestconfig):
    output_path = tmp_path / "timings.json"
    command = [sys.executable, "-m", "benchmarks", "score/mssd", "--seconds", "0", "--json", output_path]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    (row,) = json.loads(output_path.read_text())
    assert row["name"] == "score/mssd" and min(row["ours_s"], row["baseline_s"]) > 0
    assert row["compiled_baseline_s"] is None


@pytest.mark.parametrize("network_name", ["fusionnetv2_s12", "epropnp_resnet34"])
def test_rgb_baseline_matches_reference(network_name):
    with torch.device("meta"):
        baseline = rgb.PoseNet(network_name.split("_")[0]).eval()
    state_dict = {key: torch.tensor(value) for key, value in vectors.generate_rgb_weights(network_name).items()}
    missing_keys, _ = baseline.load_state_dict(state_dict, strict=False, assign=True)
    assert not missing_keys
    manifest = vectors.load_json(f"rgb/manifest_{network_name.removesuffix('_s12')}")
    assert all(list(value.shape) == manifest[key] for key, value in baseline.state_dict().items())
    with torch.no_grad():
        outputs = baseline(torch.tensor(vectors.generate_rgb_input()[:1]))
    expected = vectors.load_arrays(f"rgb/net_{network_name}")
    for actual, key in zip(outputs, ("noc", "w2d_raw", "scale")):
        np.testing.assert_allclose(actual, expected[key][:1], atol=1e-4)


def test_pnp_baseline_matches_reference():
    reference = {key: torch.tensor(value).float() for key, value in vectors.load_arrays("rgb/pnp").items()}
    bounds = torch.stack([reference["lb"], reference["ub"]], dim=1)
    problems = epropnp.build_problems(reference["x3d"], reference["x2d"], reference["w2d"], reference["cam"], bounds)
    poses, _, _ = epropnp.run_levenberg_marquardt(problems, reference["pose_init"], 5)
    np.testing.assert_allclose(poses, reference["lm_pose"], atol=1e-4)
    torch.manual_seed(0)
    losses = torch.stack([epropnp.run_training_forward(problems, reference["pose_gt"])[0] for _ in range(8)])
    assert (abs(losses.mean(dim=0) - reference["mc_loss_mean"]) < 1.5 * reference["mc_loss_std"]).all()
