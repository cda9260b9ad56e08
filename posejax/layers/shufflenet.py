"""ShuffleNet-lite: ShuffleNet V2 without the last 1x1 convolution of each unit's main branch."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from posejax.layers.basic import Conv, Mode, Norm, apply_dense_norm
from posejax.ops.convolutions import apply_max_pool


class ShuffleUnit(nn.Module):
    """A ShuffleNet-lite unit. If it changes the width or the resolution, both branches receive all input channels."""

    features: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        def apply_depthwise_conv(x: Array, name: str) -> Array:
            x = Conv(x.shape[-1], stride=self.stride, groups=x.shape[-1], name=name)(x)
            return Norm(name=f"{name}_norm")(x, mode)

        branch_width = self.features // 2
        if self.stride == 1 and x.shape[-1] == self.features:
            shortcut, main = x[..., :branch_width], x[..., branch_width:]
        else:
            shortcut, main = apply_depthwise_conv(x, "side_depthwise"), x
            shortcut = nn.relu(apply_dense_norm(shortcut, branch_width, mode, "side_mix"))
        main = apply_depthwise_conv(nn.relu(apply_dense_norm(main, branch_width, mode, "mix")), "depthwise")
        # Channel shuffle: interleave the channels of the two branches.
        return jnp.stack([shortcut, main], axis=-1).reshape(*main.shape[:-1], self.features)


class ShuffleStage(nn.Module):
    """A sequence of `unit_count` units. Only the first applies `stride`."""

    features: int
    stride: int
    unit_count: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        for i in range(self.unit_count):
            x = ShuffleUnit(self.features, self.stride if i == 0 else 1, name=str(i))(x, mode)
        return x


class ShuffleNetLite(nn.Module):
    """LightFusion's backbone, which maps `image` to 512 channels at stride 8."""

    @nn.compact
    def __call__(self, image: Array, mode: Mode) -> Array:
        x = apply_max_pool(nn.relu(Norm(name="stem_norm")(Conv(24, stride=2, name="stem")(image), mode)))
        for i, (features, stride) in enumerate([(48, 2), (96, 1), (192, 1)], 1):
            x = ShuffleStage(features, stride, 3, name=f"stage{i}")(x, mode)
        return nn.relu(apply_dense_norm(x, 512, mode, "widen"))
