"""FusionNetV2 and EPro-PnP benchmarks against PyTorch: float32, a 256 x 256 crop, and no PnP."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.baselines import rgb
from benchmarks.harness import Case
from benchmarks.torch_device import build_network_case, use_jax_device
from posejax import methods
from posejax.layers import Mode
from posejax.runs.pytorch.importer import convert_network_weights


def _build_network_pair(name: str, batch_size: int) -> tuple[Any, Any, jax.Array, torch.nn.Module, torch.Tensor]:
    """Return the Flax network, its variables and its images, then a PyTorch module with equal weights and images."""
    use_jax_device()
    method: Any = methods.METHODS[name](object_count=1)
    module, images = rgb.PoseNet(name), np.random.default_rng(0).random((batch_size, 3, 256, 256), np.float32)
    state_dict = {key: value.cpu().numpy() for key, value in module.state_dict().items()}
    template = jax.eval_shape(method.stages[0].initialize_variables, jax.random.key(0))
    variables = jax.device_put(convert_network_weights(state_dict, template))
    return method.network, variables, jax.device_put(images.transpose(0, 2, 3, 1).copy()), module, torch.tensor(images)


def build_inference_case(name: str, batch_size: int) -> Case:
    """Build the case that maps crops to coordinates, weights and scales."""
    network, variables, images, module, torch_images = _build_network_pair(name, batch_size)
    apply_network = jax.jit(lambda *arguments: network.apply(*arguments, Mode()))
    return build_network_case(
        lambda: apply_network(variables, images), module.eval(), lambda module, x: module(x), [[torch_images]]
    )


def build_training_case(name: str, batch_size: int) -> Case:
    """Build the case of a forward pass with dropout, a loss on all three outputs and a backward pass.

    Neither implementation takes an optimizer step.
    """
    network, variables, images, module, torch_images = _build_network_pair(name, batch_size)

    def compute_loss(params: Any, images: jax.Array, dropout_keys: jax.Array) -> tuple[jax.Array, Any]:
        collections = variables | {"params": params}
        (maps, _), updates = network.apply(collections, images, Mode(True), dropout_keys, mutable="batch_stats")
        return jnp.mean(maps.coordinates**2) + jnp.mean(maps.logits**2) + jnp.log(maps.scale).mean(), updates

    def compute_baseline_loss(module: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
        coordinates, logits, scale = module(images)
        return coordinates.square().mean() + logits.square().mean() + scale.log().mean()

    compute_gradients = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
    dropout_keys = jax.random.split(jax.random.key(0), batch_size)
    run_posejax = partial(compute_gradients, variables["params"], images, dropout_keys)
    return build_network_case(run_posejax, module, compute_baseline_loss, [[torch_images]])
