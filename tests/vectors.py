"""Load the reference test vectors, and regenerate the seeded weights and inputs that produced them."""

import json
import zlib
from pathlib import Path

import numpy as np

from posejax.layers.gde import build_sine_positions

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
_WEIGHT_SCALES = {
    "posenet/cnn.model.module.feats.conv1.weight": 0.002,
    "posenet/feat.e_conv1.weight": 0.25,
    "refiner/feat.e_conv1.weight": 0.25,
    "refiner/feat.conv1.weight": 10,
    "posenet/conv4_t.weight": 0.02,
    "posenet/conv4_t.bias": 0.02,
    "refiner/conv3_t.weight": 0.02,
    "refiner/conv3_t.bias": 0.02,
}
_HE_GAIN_SUBSTRINGS = ("features", "linears", ".conv1.", ".conv2.", ".conv3.", ".reduce1.", ".block.0.", ".block.1.")


def load_arrays(name):
    with np.load(REFERENCE_DIRECTORY / f"{name}.npz") as archive:
        return dict(archive)


def load_json(name):
    return json.loads((REFERENCE_DIRECTORY / f"{name}.json").read_text())


def generate_rgbd_weights(network, manifest):
    """Generate a state dict for `network` ("posenet", "refiner" or "assa"). `manifest` maps its keys to shapes."""
    weights = {}
    for key, shape in manifest.items():
        z = np.asarray(np.random.RandomState(zlib.crc32(f"{network}/{key}".encode())).standard_normal(shape))
        if key.endswith("num_batches_tracked"):
            value = 0 * z
        elif len(shape) > 1:
            value = z * np.sqrt((1 if ".layer" in key or ".psp." in key else 2) / np.prod(shape[1:]))
        elif key.endswith(".conv.2.weight"):
            value = 0.25 + 0.05 * z
        elif key.endswith("running_var"):
            value = np.exp(0.2 * z)
        else:
            value = key.endswith(".weight") + 0.1 * z
        weights[key] = np.asarray(value * _WEIGHT_SCALES.get(f"{network}/{key}", 1), np.float32)
    return weights


def generate_rgb_weights(network, prefixes=("",)):
    """Generate the state dict of `network`, one of the five RGB networks, for the keys that start with `prefixes`.

    The translation head's 86M parameters are omitted.
    """
    is_v2, weights = network.startswith("fusionnetv2"), {}
    for key, shape in load_json(f"rgb/manifest_{'fusionnetv2' if is_v2 else network}").items():
        if key.startswith("trans_head_net") or not key.startswith(prefixes):
            continue
        rng = np.random.RandomState(zlib.crc32(key.encode()))
        if key.endswith(("num_batches_tracked", "norm_factor")):
            value = key.endswith("norm_factor")
        elif "sobel" in key and len(shape) == 4:
            value = np.outer(*[[1, 2, 1], [1, 0, -1]][:: 1 if "sobel_x" in key else -1])
        elif key.endswith(("pos_embedding", "ori_pos")):
            value = rng.standard_normal(shape) if is_v2 else build_sine_positions(32, 256)
        elif key.endswith("running_var"):
            value = rng.uniform(0.5, 1.5, shape) * (4000 if "sobel" in key else 1)
        elif key.endswith(("running_mean", "bias")):
            value = 0.1 * rng.standard_normal(shape)
        elif len(shape) in (1, 3):
            last_norm_key = "bn2.weight" if network.startswith("epropnp") else "bn3.weight"
            value = rng.uniform(0.8, 1.2, shape) * (0.25 if key.endswith(last_norm_key) else 1)
        elif key in [f"rot_head_net.features.{i}.weight" for i in (0, 9, 18)]:
            value = rng.standard_normal(shape) * np.sqrt(2 / (2.25 * shape[0]))
        else:
            uses_he_gain = any(substring in key for substring in _HE_GAIN_SUBSTRINGS)
            gain = 2 if uses_he_gain else 1 / 16 if "channel_add_conv.3" in key else 1
            value = rng.standard_normal(shape) * np.sqrt(gain / np.prod(shape[1:]))
        weights[key] = np.broadcast_to(value, shape).astype(np.float32)
    return weights


def generate_rgb_input():
    """Generate the RGB networks' input images [2, 3, 256, 256] as a weighted sum of noise at four resolutions."""
    rng = np.random.RandomState(zlib.crc32(b"input"))
    levels = [
        rng.uniform(0, 1, (2, 3, size, size)).repeat(256 // size, 2).repeat(256 // size, 3) for size in (4, 16, 64, 256)
    ]
    return np.tensordot([0.4, 0.3, 0.2, 0.1], levels, 1).astype(np.float32)
