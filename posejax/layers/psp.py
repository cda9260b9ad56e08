"""DenseFusion's color network: a backbone, pyramid pooling, and three 2x upsampling stages to the input resolution."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.layers.basic import Dense, JoinedDense, Mode
from posejax.layers.resnet import DilatedResNet
from posejax.layers.shufflenet import ShuffleNetLite
from posejax.ops.resizing import (
    build_pooling_matrix,
    build_resizing_matrix,
    upsample_and_convolve,
    upsample_and_convolve_at,
)

BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "shufflenet": ShuffleNetLite,
    "resnet18": DilatedResNet,
    "resnet34": partial(DilatedResNet, (3, 4, 6, 3)),
}
_BIN_COUNTS = (1, 2, 3, 6)


class PyramidPooling(nn.Module):
    """The PSP module. The bottleneck is applied to each pooled prior before resizing instead of after."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch_size, height, width, channel_count = x.shape

        def resample_pixels(matrix: np.ndarray, features: Array) -> Array:
            return jnp.broadcast_to(jnp.asarray(matrix, x.dtype), (batch_size, *matrix.shape)) @ features

        pooling_matrix = np.vstack(
            [np.kron(build_pooling_matrix(height, bins), build_pooling_matrix(width, bins)) for bins in _BIN_COUNTS]
        )
        resizing_matrix = np.hstack(
            [np.kron(build_resizing_matrix(bins, height), build_resizing_matrix(bins, width)) for bins in _BIN_COUNTS]
        )
        flat_features = x.reshape(batch_size, -1, channel_count)
        split_indices = np.cumsum(np.square(_BIN_COUNTS))[:-1]
        levels = jnp.split(resample_pixels(pooling_matrix, flat_features), split_indices, axis=1)
        priors = [Dense(channel_count, use_bias=False, name=f"stages.{i}.1")(level) for i, level in enumerate(levels)]
        *prior_terms, input_term = JoinedDense(self.features, name="bottleneck")([*priors, flat_features])
        resized_priors = resample_pixels(resizing_matrix, jnp.concatenate(prior_terms, axis=1))
        return nn.relu(input_term + resized_priors).reshape(batch_size, height, width, -1)


class _UpsamplingConv(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: Array, pixels: Array | None) -> Array:
        kernel_init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", in_axis=(0, 1, 2))
        taps = self.param("taps", kernel_init, (x.shape[-1], 3, 3, self.features)).astype(x.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return bias + (upsample_and_convolve(x, taps) if pixels is None else upsample_and_convolve_at(x, taps, pixels))


class _PReLU(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        return jnp.where(x > 0, x, self.param("slope", nn.initializers.constant(0.25), (1,)).astype(x.dtype) * x)


class ColourNet(nn.Module):
    """Map `image` [B, H, W, 3] to embeddings [B, N, 32] at the flat pixel indices `pixels` [B, N].

    H and W must be multiples of 8. `dropout_keys` [B] enables channel dropout, as in the reference implementation.
    """

    backbone: str

    @nn.compact
    def __call__(self, image: Array, pixels: Array, mode: Mode, dropout_keys: Array | None = None) -> Array:
        x = PyramidPooling(1024, name="psp")(BACKBONES[self.backbone](name="feats")(image, mode))
        for i, (dropout_rate, features) in enumerate([(0.3, 256), (0.15, 64), (0.15, 64)], 1):
            if dropout_keys is not None:
                sample_masks = jax.vmap(_sample_dropout_mask, (0, None, None, None))
                x *= sample_masks(dropout_keys, i, dropout_rate, x.shape[-1]).astype(x.dtype)
            x = _UpsamplingConv(features, name=f"up_{i}.conv.1")(x, pixels if i == 3 else None)
            x = _PReLU(name=f"up_{i}.conv.2")(x)
        return nn.log_softmax(Dense(32, name="final.0")(x).astype(jnp.float32)).astype(x.dtype)


def _sample_dropout_mask(key: Array, layer_index: int, rate: float, channel_count: int) -> Array:
    return jax.random.bernoulli(jax.random.fold_in(key, layer_index), 1 - rate, (1, 1, channel_count)) / (1 - rate)
