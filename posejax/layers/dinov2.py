"""DINOv2 (Oquab et al., 2024): a vision transformer whose patch tokens are dense image descriptors."""

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax import Array

PATCH_SIZE = 14
_HEAD_WIDTH = 64
_IMAGENET_MEAN, _IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def _build_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Return the [output_size, input_size] weights of PyTorch's bicubic resize, whose kernel differs from JAX's."""
    positions = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    taps = np.floor(positions).astype(int)[:, None] + np.arange(-1, 3)
    x, a = np.abs(positions[:, None] - taps), -0.75
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    return np.einsum("ot,oti->oi", weights, np.eye(input_size)[np.clip(taps, 0, input_size - 1)]).astype(np.float32)


class _Block(nn.Module):
    """Attention and a feed-forward network. The original's layer scales are folded into the output layers."""

    hidden_width: int
    is_gated: bool  # SwiGLU, as in the giant model

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch_size, token_count, width = x.shape
        projections = nn.Dense(3 * width, name="qkv")(nn.LayerNorm(name="norm1")(x))
        queries, keys, values = projections.reshape(batch_size, token_count, 3, -1, _HEAD_WIDTH).transpose(
            2, 0, 3, 1, 4
        )
        attention = nn.softmax(queries @ keys.mT / math.sqrt(_HEAD_WIDTH))
        x += nn.Dense(width, name="projection")((attention @ values).swapaxes(1, 2).reshape(x.shape))
        hidden = nn.Dense(self.hidden_width, name="fc1")(nn.LayerNorm(name="norm2")(x))
        if self.is_gated:
            gates, hidden = jnp.split(hidden, 2, axis=-1)
            hidden *= nn.silu(gates)
        else:
            hidden *= 0.5 + 0.5 * jax.lax.erf(hidden * math.sqrt(0.5))
        return x + nn.Dense(width, name="fc2")(hidden)


class DINOv2(nn.Module):
    """Map images [B, H, W, 3] in [0, 1] to normalized tokens [B, H / 14, W / 14, width] after `block_count` blocks."""

    width: int
    block_count: int
    hidden_width: int
    is_gated: bool = False
    grid_size: int = 37  # of the position embedding

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> "DINOv2":
        """Return the module whose sizes are those of `params`."""
        block, block_count = params["block0"], sum(name.startswith("block") for name in params)
        width, hidden_width = block["fc1"]["kernel"].shape
        is_gated = len(block["fc2"]["kernel"]) != hidden_width
        return cls(width, block_count, hidden_width, is_gated, len(params["positions"]))

    @nn.compact
    def __call__(self, images: Array) -> Array:
        batch_size, rows, columns = len(images), images.shape[1] // PATCH_SIZE, images.shape[2] // PATCH_SIZE
        patches = ((images - _IMAGENET_MEAN) / _IMAGENET_STD).reshape(batch_size, rows, PATCH_SIZE, columns, -1)
        x = nn.Dense(self.width, name="embedding")(patches.swapaxes(2, 3).reshape(batch_size, rows * columns, -1))
        initializer = nn.initializers.normal(0.02)
        positions = self.param("positions", initializer, (self.grid_size, self.grid_size, self.width))
        row_weights, column_weights = (_build_bicubic_matrix(self.grid_size, size) for size in (rows, columns))
        x += (jnp.tile(column_weights, (rows, 1, 1)) @ jnp.tensordot(row_weights, positions, 1)).reshape(-1, self.width)
        class_token = self.param("class_token", initializer, (self.width,))
        x = jnp.concatenate([jnp.broadcast_to(class_token, (batch_size, 1, self.width)), x], axis=1)
        for index in range(self.block_count):
            x = _Block(self.hidden_width, self.is_gated, name=f"block{index}")(x)
        return nn.LayerNorm(name="norm")(x[:, 1:]).reshape(batch_size, rows, columns, self.width)


def convert_dinov2_weights(weights: Mapping[str, np.ndarray], block_count: int) -> dict[str, Any]:
    """Return the parameters of `DINOv2` from the state dict of a `transformers` Dinov2Model."""
    params: dict[str, np.ndarray] = {}

    def add_dense(name: str, sources: list[str], output_scale: Any = 1) -> None:
        params[f"{name}/kernel"] = np.concatenate([weights[f"{source}.weight"] for source in sources]).T * output_scale
        params[f"{name}/bias"] = np.concatenate([weights[f"{source}.bias"] for source in sources]) * output_scale

    def add_norm(name: str, source: str) -> None:
        params[f"{name}/scale"], params[f"{name}/bias"] = weights[f"{source}.weight"], weights[f"{source}.bias"]

    kernel, positions = (
        weights["embeddings.patch_embeddings.projection.weight"],
        weights["embeddings.position_embeddings"][0],
    )
    params["embedding/kernel"] = kernel.transpose(2, 3, 1, 0).reshape(3 * PATCH_SIZE**2, len(kernel))
    params["embedding/bias"] = weights["embeddings.patch_embeddings.projection.bias"]
    params["class_token"] = weights["embeddings.cls_token"][0, 0] + positions[0]
    params["positions"] = positions[1:].reshape(math.isqrt(len(positions) - 1), -1, len(kernel))
    add_norm("norm", "layernorm")
    for index in range(block_count):
        name, source = f"block{index}", f"encoder.layer.{index}"
        first, second = ("fc1", "fc2") if f"{source}.mlp.fc1.weight" in weights else ("weights_in", "weights_out")
        add_norm(f"{name}/norm1", f"{source}.norm1")
        add_dense(f"{name}/qkv", [f"{source}.attention.attention.{part}" for part in ("query", "key", "value")])
        add_dense(f"{name}/projection", [f"{source}.attention.output.dense"], weights[f"{source}.layer_scale1.lambda1"])
        add_norm(f"{name}/norm2", f"{source}.norm2")
        add_dense(f"{name}/fc1", [f"{source}.mlp.{first}"])
        add_dense(f"{name}/fc2", [f"{source}.mlp.{second}"], weights[f"{source}.layer_scale2.lambda1"])
    return unflatten_dict({name: np.ascontiguousarray(x, np.float32) for name, x in params.items()}, sep="/")
