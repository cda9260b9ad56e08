"""EPro-PnP's dense coordinate head, called the rotation head in the reference implementations."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from posejax.layers.basic import Conv, Dense, Mode, Norm
from posejax.ops.convolutions import convolve_transposed


class CoordinateMaps(NamedTuple):
    """The float32 outputs of `CoordinateHead` for a batch."""

    coordinates: Array  # [B, S, S, 3], in units of the half extents of the object's bounding box
    logits: Array  # [B, S, S, 2], of the correspondence weights along x and y
    scale: Array  # [B, 2]


class CoordinateHead(nn.Module):
    """Decode a feature map in three stages, each a 2x transposed convolution followed by two convolutions."""

    widths: tuple[int, ...]
    use_v2_init: bool  # Initialize as in EPro-PnP-v2: He-uniform kernels, uniform logits and a scale of e^3.

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> CoordinateMaps:
        small_normal_init = nn.initializers.normal(0.001)
        kernel_init = nn.initializers.he_uniform() if self.use_v2_init else small_normal_init
        for start_index, width in zip((0, 9, 18), self.widths):
            kernel = self.param(f"features.{start_index}.spread", kernel_init, (3, 3, x.shape[-1], width))
            x = convolve_transposed(x, kernel.astype(x.dtype))
            for i in range(start_index, start_index + 9, 3):
                x = Conv(width, kernel_init=kernel_init, name=f"features.{i}")(x) if i > start_index else x
                x = nn.relu(Norm(name=f"features.{i + 1}")(x, mode))
        x = x.astype(jnp.float32)
        y = Dense(5, kernel_init=small_normal_init, name="out_layer")(x)
        log_scale = Dense(2, True, small_normal_init, 3.0 * self.use_v2_init, name="scale_branch")(x.mean(axis=(1, 2)))
        return CoordinateMaps(y[..., :3], y[..., 3:], jnp.exp(log_scale))
