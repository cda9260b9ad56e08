"""Parity of FusionNetV2 and its baselines with the reference outputs of their PyTorch implementations."""

from collections import defaultdict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from posejax import methods
from posejax.layers import Mode
from posejax.layers.ebb import apply_released_ebb
from posejax.layers.gde import build_sine_positions
from posejax.pipeline.model_size import count_parameters
from posejax.runs.pytorch.importer import convert_network_weights
from posejax.runs.pytorch.state_dicts import get_torch_key
from tests import vectors

# The method name, its fields, and the PyTorch parameter count without the constant Sobel kernels and sine positions.
NETWORKS = {
    "fusionnetv2_s12": ("fusionnetv2", {}, 17_760_577 - 18 * 240),
    "fusionnetv2_s2": ("fusionnetv2", {"ebb_stages": (2,)}, 16_977_068 - 18 * 160),
    "fusionnet_atb": ("fusionnet", {}, 16_227_578 - 1024 * 256),
    "fusionnet_released": ("fusionnet", {"atb_stages": (), "encoder_layers": 1}, 14_408_839 - 1024 * 256),
    "epropnp_resnet34": ("epropnp", {}, 27_189_319),
}
pytestmark = pytest.mark.usefixtures("fast_compilation", "full_precision")
IMAGES = vectors.generate_rgb_input().transpose(0, 2, 3, 1)


def load_reference_case(network_name):
    """Return the Flax module for `network_name`, its variables with the reference weights, and the expected outputs."""
    method_name, fields, _ = NETWORKS[network_name]
    method = methods.METHODS[method_name](1, **fields)
    template = jax.eval_shape(method.stages[0].initialize_variables, jax.random.key(0))
    variables = convert_network_weights(vectors.generate_rgb_weights(network_name), template)
    return method.network, variables, vectors.load_arrays(f"rgb/net_{network_name}")


def to_channels_first(array):
    return np.moveaxis(np.asarray(array), -1, 1)


@pytest.mark.parametrize("network_name", NETWORKS)
def test_forward_pass_matches_reference(network_name):
    network, variables, expected = load_reference_case(network_name)

    @jax.jit
    def apply_network(variables, images):
        return network.apply(variables, images, Mode(), mutable="intermediates")

    (maps, _), collections = apply_network(variables, IMAGES)
    for stage, (activations,) in collections["intermediates"]["backbone"].items():
        expected_means = expected.get(f"chmean_ebb{stage[-1]}_out", expected[f"chmean_{stage}"])
        np.testing.assert_allclose(np.asarray(activations).mean(axis=(1, 2)), expected_means, atol=1e-4, rtol=0)
    for actual, key in zip(maps, ("noc", "w2d_raw", "scale")):
        np.testing.assert_allclose(to_channels_first(actual), expected[key], atol=1e-4, rtol=0)
    assert count_parameters(variables) == NETWORKS[network_name][2]


@pytest.mark.slow
@pytest.mark.parametrize("network_name", ["fusionnetv2_s12", "epropnp_resnet34"])
def test_training_pass_matches_reference(network_name):
    network, variables, expected = load_reference_case(network_name)

    def compute_loss(params, images):
        (maps, _), updates = network.apply(variables | {"params": params}, images, Mode(True), mutable="batch_stats")
        return jnp.mean(maps.coordinates**2) + jnp.mean(maps.logits**2) + jnp.log(maps.scale).mean(), (maps, updates)

    compute_loss_and_gradients = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
    (loss, (maps, updates)), gradients = compute_loss_and_gradients(variables["params"], IMAGES)
    assert float(loss) == pytest.approx(float(expected["train_loss"]), abs=1e-4)
    # Batch statistics amplify rounding errors: PyTorch in float32 also differs from the reference by 1e-4.
    coordinates = to_channels_first(maps.coordinates[:, ::4, ::4])
    np.testing.assert_allclose(coordinates, expected["train_noc"], atol=3e-4, rtol=0)
    statistics = updates["batch_stats"]["backbone"]["layer4.0"]["bn1"]
    for key in ("mean", "var"):
        np.testing.assert_allclose(statistics[key], expected[f"train_running_{key}"], atol=1e-4, rtol=0)
    manifest = vectors.load_json(f"rgb/manifest_{network_name.removesuffix('_s12')}")
    expected_norms = defaultdict(float, zip(manifest, expected["train_grad_norm"]))
    gradients_by_key = {get_torch_key(path): leaf for path, leaf in flatten_dict({"params": gradients}).items()}
    relative_errors = {
        key: abs(np.linalg.norm(gradients_by_key[key]) / expected_norm - 1)
        for key, expected_norm in expected_norms.items()
        if expected_norm > 1e-6
    }
    assert np.median(list(relative_errors.values())) < 1e-3
    # The gradient of a scalar EBB parameter is a sum over all pixels with cancellation, so its tolerance is larger.
    tolerances = {key: 0.1 if gradients_by_key[key].size == 1 else 0.05 for key in relative_errors}
    assert {key: error for key, error in relative_errors.items() if error > tolerances[key]} == {}


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("is_training", [False, True])
def test_released_ebb_output_and_gradient_match_reference(stage, is_training):
    class ReleasedEBB(nn.Module):
        @nn.compact
        def __call__(self, x):
            return apply_released_ebb(x, 256, stage, Mode(is_training))

    expected, key_prefix = vectors.load_arrays("rgb/ebb"), f"s{stage}_{'train' if is_training else 'eval'}"
    inputs = np.moveaxis(expected[f"s{stage}_input"], 1, -1).astype(np.float32)
    shapes = jax.eval_shape(ReleasedEBB().init, jax.random.key(0), inputs)
    template = {name: {"backbone": collection} for name, collection in shapes.items()}
    state_dict = vectors.generate_rgb_weights("fusionnetv2", ("backbone.sobel", f"backbone.eam{stage}"))
    network_variables = convert_network_weights(state_dict, template)
    variables = {name: collection["backbone"] for name, collection in network_variables.items()}

    @jax.jit
    def compute_output_and_gradient(variables, inputs):
        output, apply_vjp = jax.vjp(lambda x: ReleasedEBB().apply(variables, x, mutable="batch_stats")[0], inputs)
        return output, apply_vjp(output)[0]

    for actual, key in zip(compute_output_and_gradient(variables, inputs), ("output", "grad_input")):
        sampled_channels = to_channels_first(actual)[:, ::4]
        np.testing.assert_allclose(sampled_channels, expected[f"{key_prefix}_{key}"], atol=1e-4, rtol=1e-4)
    _, gradient_at_zero = compute_output_and_gradient(jax.tree.map(np.zeros_like, variables), 0 * inputs)
    assert np.isfinite(gradient_at_zero).all()  # The PyTorch implementation returns NaN.


def test_build_sine_positions_matches_reference():
    expected_rows = vectors.load_arrays("rgb/sine_position")["table_rows"]
    np.testing.assert_allclose(build_sine_positions(32, 256)[::31, 0], expected_rows, atol=1e-5)
