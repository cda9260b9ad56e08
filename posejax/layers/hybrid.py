"""The hybrid's network.

The color branch is the RGB-D paper's ShuffleNet-lite with FusionNetV2's edge boosting blocks. With depth, an ASSA
block processes the fused point cloud. Each cell of a half-resolution grid then predicts an object coordinate, its
expected error, and a foreground logit.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from posejax.layers.assa import ASSA
from posejax.layers.basic import PYTORCH_DEFAULT_INIT, Conv, Dense, Mode, Norm, ObjectHead
from posejax.layers.ebb import ImageEBB
from posejax.layers.shufflenet import ShuffleStage
from posejax.ops.resizing import upsample_2x

STRIDE = 2  # of the output grid


class HybridInputs(NamedTuple):
    """The network's inputs. Lengths are in object radii."""

    image: Array  # [S, S, 3], or [S, S, 5] with relative depth and its validity
    cloud: Array | None  # [S / 4, S / 4, 3]
    rendering: Array | None = None  # [S, S, C], for the refiner: the posed mesh's coordinates, mask and any colors


class Correspondences(NamedTuple):
    """The network's outputs for each cell of the output grid. Lengths are in object radii."""

    coordinates: Array  # [N, 3], relative to the center of the object's bounding box
    log_error: Array  # [N]: the log of the expected mean absolute error per axis
    foreground: Array  # [N] logits
    log_weights: Array | None  # [N, 2]: the logs of factors on the cell's PnP weight along x and y
    flow: Array | None = None  # [N, 2]: the offset from the cell to the point's observed position, in cells


def predict_correspondences(
    x: Array, skip: Array, width: int, object_count: int, object_index: Array, learned_weights: bool, is_refiner: bool
) -> Correspondences:
    """Decode `x` at stride 4 and `skip` at stride 2, with submodules of the calling module."""
    batch_size, size = x.shape[:2]
    # Pixel shuffle: each of the four subcells has its own weights, so the last layers need no spatial kernel.
    x = Dense(4 * width, use_bias=False, name="up3")(x).reshape(batch_size, size, size, 2, 2, width)
    x = x.swapaxes(2, 3).reshape(*skip.shape[:3], width) + Dense(width, name="skip")(skip)
    x = nn.relu(x).reshape(batch_size, -1, width)
    # With a zero head, an untrained refiner predicts no foreground and leaves the coarse pose unchanged.
    head_init = nn.initializers.zeros if is_refiner else PYTORCH_DEFAULT_INIT
    x = ObjectHead(object_count, 5 + 2 * learned_weights, head_init, name="head")(x, object_index)
    log_weights = 3 * jnp.tanh(x[..., 5:] / 3) if learned_weights else None
    return Correspondences(x[..., :3], jnp.clip(x[..., 3] - 1, -6, 2), x[..., 4], log_weights)


class HybridNet(nn.Module):
    """Map a batch of `HybridInputs` to a batch of `Correspondences`."""

    object_count: int
    width: int
    ebb: bool
    assa: bool
    fine_blocks: int
    learned_weights: bool

    def _boost_edges(self, x: Array, image: Array, mode: Mode, name: str) -> Array:
        return ImageEBB(name=name)(x, image, mode)

    def _encode_points(self, cloud: Array, features: Array, mode: Mode) -> Array:
        """Return ASSA features [B, S * S / 4, C] of `cloud` [B, S, S, 3] and its `features` [B, S * S, D].

        Every second row and column is a center, which aggregates its neighbors in 3D.
        """
        size, width = cloud.shape[1], self.width
        centers = tuple(size * row + column for row in range(0, size, 2) for column in range(0, size, 2))
        block = ASSA((2 * width, 3 * width, 4 * width), centers, 0.6, 16, name="assa")
        return block(cloud.reshape(len(cloud), -1, 3), features, mode)[1]

    @nn.compact
    def __call__(self, inputs: HybridInputs, object_index: Array, mode: Mode) -> Correspondences:
        def apply_convolution(x: Array, features: int, name: str, stride: int = 1) -> Array:
            return nn.relu(Norm(name=f"{name}_norm")(Conv(features, stride=stride, name=name)(x), mode))

        def apply_stage(x: Array, features: int, index: int) -> Array:
            x = ShuffleStage(features, 2, 1, name=f"stage{index}")(x, mode)
            return self._boost_edges(x, inputs.image, mode, f"ebb{index}") if self.ebb else x

        width, (image, cloud, rendering) = self.width, inputs
        half = apply_convolution(
            image if rendering is None else jnp.concatenate([image, rendering], axis=-1), width, "stem", 2
        )
        quarter = apply_stage(half, 2 * width, 1)
        eighth = apply_stage(quarter, 4 * width, 2)
        batch_size, size = quarter.shape[:2]
        if self.assa and cloud is not None:
            fused = jnp.concatenate([cloud.astype(quarter.dtype), quarter], axis=-1).reshape(batch_size, size**2, -1)
            eighth += self._encode_points(cloud, fused, mode).reshape(eighth.shape)
        x = ShuffleStage(8 * width, 2, 1, name="stage3")(eighth, mode)
        x += nn.Embed(self.object_count, 8 * width, name="objects")(object_index)[:, None, None].astype(x.dtype)
        x = apply_convolution(x, 4 * width, "context1")
        x = apply_convolution(x, 4 * width, "context2")
        x = apply_convolution(upsample_2x(x) + eighth, 2 * width, "up1")
        x = apply_convolution(upsample_2x(x) + quarter, 2 * width if self.fine_blocks else width, "up2")
        for index in range(self.fine_blocks):
            x += apply_convolution(x, 2 * width, f"fine{index}")
        is_refiner = rendering is not None
        return predict_correspondences(
            x, half, width, self.object_count, object_index, self.learned_weights, is_refiner
        )
