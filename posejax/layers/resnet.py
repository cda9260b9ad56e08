"""Residual backbones."""

import flax.linen as nn
from jax import Array

from posejax.layers.basic import Conv, Dense, Mode, Norm, apply_dense_norm
from posejax.ops.convolutions import apply_max_pool

_HE_FAN_OUT = nn.initializers.variance_scaling(2, "fan_out", "normal")


class DilatedResNet(nn.Module):
    """DenseFusion's backbone, which has no batch norm. It maps `image` to 512 channels at stride 8."""

    block_counts: tuple[int, int, int, int] = (2, 2, 2, 2)

    @nn.compact
    def __call__(self, image: Array, mode: Mode) -> Array:
        x = apply_max_pool(nn.relu(Conv(64, 7, 2, kernel_init=_HE_FAN_OUT, name="conv1")(image)))
        for stage, (block_count, stage_dilation) in enumerate(zip(self.block_counts, (1, 1, 2, 4)), 1):
            width = 32 << stage
            for block_index in range(block_count):
                name = f"layer{stage}.{block_index}"
                stride, dilation = 2 if (stage, block_index) == (2, 0) else 1, stage_dilation if block_index else 1
                y = nn.relu(Conv(width, 3, stride, dilation, kernel_init=_HE_FAN_OUT, name=f"{name}.conv1")(x))
                y = Conv(width, 3, 1, dilation, kernel_init=_HE_FAN_OUT, name=f"{name}.conv2")(y)
                if x.shape[-1] != width:
                    x = Dense(width, False, _HE_FAN_OUT, name=f"{name}.downsample.0")(x[:, ::stride, ::stride])
                x = nn.relu(x + y)
        return x


def apply_stem(image: Array, width: int, mode: Mode) -> Array:
    """Map `image` to `width` channels at stride 4 with a ResNet stem, as submodules of the calling module."""
    return apply_max_pool(nn.relu(Norm(name="bn1")(Conv(width, 7, 2, name="conv1")(image), mode)))


def apply_shortcut(x: Array, width: int, stride: int, mode: Mode) -> Array:
    """Apply a residual block's projection shortcut to `x`, as submodules of the calling module."""
    return apply_dense_norm(x[:, ::stride, ::stride], width, mode, "downsample.0", "downsample.1")


class BasicBlock(nn.Module):
    """A residual block with two 3x3 convolutions."""

    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        y = nn.relu(Norm(name="bn1")(Conv(self.width, 3, self.stride, kernel_init=_HE_FAN_OUT, name="conv1")(x), mode))
        y = Norm(name="bn2")(Conv(self.width, kernel_init=_HE_FAN_OUT, name="conv2")(y), mode)
        return nn.relu(y + (x if x.shape == y.shape else apply_shortcut(x, self.width, self.stride, mode)))


class ResNet(nn.Module):
    """Map `image` to a feature map at stride 32. Layer names match torchvision's, and `dropout_keys` is unused."""

    widths: tuple[int, ...] = (64, 64, 128, 256, 512)  # of the stem and the four stages
    block_counts: tuple[int, ...] = (3, 4, 6, 3)

    @nn.compact
    def __call__(self, image: Array, mode: Mode, dropout_keys: Array | None = None) -> Array:
        x = apply_stem(image, self.widths[0], mode)
        for stage, (width, block_count) in enumerate(zip(self.widths[1:], self.block_counts), 1):
            for i in range(block_count):
                x = BasicBlock(width, 2 if stage > 1 and not i else 1, name=f"layer{stage}.{i}")(x, mode)
            self.sow("intermediates", f"stage{stage}", x)
        return x
