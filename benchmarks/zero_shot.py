"""`zero_shot` against the encoder of `transformers`, with random weights of dinov2-small's size."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import torch
import transformers

import posejax
from benchmarks.encoder_weights import create_random_weights, write_random_encoder
from benchmarks.harness import Case
from benchmarks.torch_device import build_network_case, use_jax_device
from data_pipelines.demo_objects import create_demo_objects, render_demo_frames
from data_pipelines.io.bop_writer import write_objects
from posejax.geometry.cameras import compute_mask_box
from posejax.inputs.textures import generate_textures
from posejax.layers.dinov2 import convert_dinov2_weights
from posejax.methods.zero_shot.descriptors import encode_images
from posejax.methods.zero_shot.method import ZeroShot
from posejax.registration.surfaces import build_surface_model

_METHOD, _BLOCK_COUNT = ZeroShot(1), 10
_ENCODER_ONLY = "PyTorch, encoder only"


def _build_case(
    run_posejax: Callable[[], object], baseline_name: str, image_count: int = 1, batch_size: int = 1
) -> Case:
    use_jax_device()
    config = transformers.Dinov2Config(
        hidden_size=384, num_hidden_layers=_BLOCK_COUNT, num_attention_heads=6, image_size=518
    )
    model, images = transformers.Dinov2Model(config).eval(), torch.rand(batch_size, 3, *[_METHOD.crop_size] * 2)
    batches = [[images]] * (image_count // batch_size)
    return build_network_case(run_posejax, model, lambda module, x: module(x), batches, baseline_name)


def _create_encoder_params() -> dict:
    return jax.device_put(convert_dinov2_weights(create_random_weights(), _BLOCK_COUNT))


def build_encoder_case() -> Case:
    """Build the case that encodes one crop."""
    params, images = _create_encoder_params(), jax.device_put(np.ones((1, *[_METHOD.crop_size] * 2, 3), np.float32))
    return _build_case(lambda: encode_images(params, images), "PyTorch")


def build_inference_case(has_initial_pose: bool = False) -> Case:
    """Build the case that maps an image and a box or an initial pose in host memory to a verified pose."""
    objects = {1: create_demo_objects()[1]}
    with tempfile.TemporaryDirectory() as name:
        write_objects(directory := Path(name), objects)
        overrides = {"model.encoder": write_random_encoder(directory / "encoder")}
        estimator = posejax.onboard_meshes(directory / "run", meshes=directory / "models", overrides=overrides)
    frame = next(render_demo_frames(objects, 1, seed=0))
    arguments, (instance,) = (frame.read_rgb(), frame.intrinsics, frame.read_depth()), frame.instances
    region = (
        {"initial_poses": instance.pose} if has_initial_pose else {"boxes": [compute_mask_box(instance.read_mask())]}
    )
    return _build_case(lambda: estimator.predict(*arguments, **region), _ENCODER_ONLY)


def build_onboarding_case() -> Case:
    """Build the case that computes one object's surface model and descriptors."""
    model, constants = create_demo_objects()[1], (_create_encoder_params(), jax.device_put(generate_textures()))

    def onboard_object() -> object:
        return _METHOD.describe_object(model, build_surface_model(replace(model)), *constants)  # A copy is not cached.

    return _build_case(onboard_object, _ENCODER_ONLY, _METHOD.view_count, 4)
