"""A lightweight, fully convolutional network that detects and segments objects in an uncropped image."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from posejax.geometry.cameras import create_pixel_grid
from posejax.layers.basic import Conv, Dense, Mode, Norm
from posejax.ops.resizing import upsample_2x

STRIDE = 4
BOX_SIZE_RANGE = (20.0, 80.0)  # of the training boxes, in pixels. An image pyramid scales objects into this range.
_ANCHOR_SIZE = 40.0


class Votes(NamedTuple):
    """The per-cell predictions. Cell (i, j) is at pixel (4 i, 4 j)."""

    logits: Array  # [B, H, W, K]: one logit per object
    boxes: Array  # [B, H, W, 4]: x, y, width and height of the object's amodal box, which includes occluded parts


class SegmenterNet(nn.Module):
    """Map `image` [B, H, W, 3] with values in [0, 1] to `Votes`. H and W must be multiples of 16."""

    object_count: int
    width: int

    @nn.compact
    def __call__(self, image: Array, mode: Mode) -> Votes:
        def apply_conv(x: Array, features: int, name: str, stride: int = 1) -> Array:
            return nn.relu(Norm(name=f"{name}_norm")(Conv(features, stride=stride, name=name)(x), mode))

        width = self.width
        stride4_features = apply_conv(apply_conv(4 * jnp.sqrt(image) - 2.5, width, "stem", 2), 2 * width, "down1", 2)
        stride8_features = apply_conv(apply_conv(stride4_features, 3 * width, "down2", 2), 3 * width, "middle")
        x = apply_conv(stride8_features, 5 * width, "down3", 2)
        x += apply_conv(apply_conv(x, 5 * width, "context1"), 5 * width, "context2")
        x = apply_conv(upsample_2x(Dense(3 * width, name="narrow1")(x)) + stride8_features, 2 * width, "up1")
        x = apply_conv(upsample_2x(x) + stride4_features, 2 * width, "up2").astype(jnp.float32)
        offsets, log_sizes = jnp.split(Dense(4, name="boxes")(x), 2, axis=-1)
        sizes = _ANCHOR_SIZE * jnp.exp(jnp.clip(0.5 * log_sizes, -3, 3))
        corners = STRIDE * create_pixel_grid(*x.shape[1:3]) + _ANCHOR_SIZE / 2 * offsets - sizes / 2
        logits = Dense(self.object_count, initial_bias=-3.0, name="classes")(x)
        return Votes(logits, jnp.concatenate([corners, sizes], axis=-1))
