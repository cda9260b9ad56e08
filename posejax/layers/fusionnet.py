"""The backbone of FusionNet and FusionNetV2: a ViPNAS ResNet with a Transformer parallel to its third stage."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from posejax.layers.basic import Conv, Dense, Mode, Norm, apply_dense_norm, apply_layer_norm
from posejax.layers.ebb import LightEBB, apply_released_ebb
from posejax.layers.gde import GDE, build_sine_positions
from posejax.layers.resnet import apply_shortcut, apply_stem


class AtB(nn.Module):
    """FusionNet's attention block, identical to GCNet's: it adds one global context vector at every position."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        logits = Dense(1, kernel_init=nn.initializers.he_normal(), name="conv_mask")(x)
        context = jnp.sum(nn.softmax(logits, axis=(1, 2)) * x, axis=(1, 2), keepdims=True)
        context = Dense(max(16, x.shape[-1] // 16), name="channel_add_conv.0")(context)
        context = nn.relu(apply_layer_norm(context, "channel_add_conv.1"))
        return x + Dense(x.shape[-1], kernel_init=nn.initializers.zeros, name="channel_add_conv.3")(context)


class BottleneckBlock(nn.Module):
    """A residual bottleneck block without expansion. The first block of a stage has a projection shortcut."""

    width: int
    kernel_size: int
    stride: int
    groups: int
    use_projection: bool
    use_atb: bool

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        y = nn.relu(apply_dense_norm(x, self.width, mode, "conv1", "bn1"))
        y = nn.relu(
            Norm(name="bn2")(Conv(self.width, self.kernel_size, self.stride, groups=self.groups, name="conv2")(y), mode)
        )
        y = apply_dense_norm(y, self.width, mode, "conv3", "bn3")
        y = AtB(name="attention")(y) if self.use_atb else y
        return nn.relu(y + (apply_shortcut(x, self.width, self.stride, mode) if self.use_projection else x))


class FusionBackbone(nn.Module):
    """Map `image` to a feature map at stride 32, and record each stage's output in the "intermediates" collection."""

    widths: tuple[int, ...]  # of the stem and the four stages
    block_counts: tuple[int, ...]
    kernel_sizes: tuple[int, ...]
    groups: int
    ebb_stages: tuple[int, ...]
    ebb_width: int  # 0 selects `LightEBB` (Eq. 3) instead of the released block.
    atb_stages: tuple[int, ...]
    encoder: GDE
    encoder_width: int
    use_learned_positions: bool

    def _apply_stage(self, x: Array, stage: int, mode: Mode) -> Array:
        width, kernel_size, use_atb = self.widths[stage], self.kernel_sizes[stage - 1], stage in self.atb_stages
        for i in range(self.block_counts[stage - 1]):
            stride = 2 if stage > 1 and not i else 1
            block = BottleneckBlock(width, kernel_size, stride, self.groups, not i, use_atb, name=f"layer{stage}.{i}")
            x = block(x, mode)
        if stage in self.ebb_stages:
            if self.ebb_width:
                x = apply_released_ebb(x, self.ebb_width, stage, mode)
            else:
                x = LightEBB(name=f"ebb{stage}")(x, mode)
        self.sow("intermediates", f"stage{stage}", x)
        return x

    @nn.compact
    def __call__(self, image: Array, mode: Mode, dropout_keys: Array | None = None) -> Array:
        x = self._apply_stage(self._apply_stage(apply_stem(image, self.widths[0], mode), 1, mode), 2, mode)
        grid_size, width = x.shape[1], self.encoder_width
        if self.use_learned_positions:
            positions = self.param("pos_embedding", nn.initializers.normal(1), (grid_size * grid_size, 1, width))
        else:
            positions = jnp.asarray(build_sine_positions(grid_size, width))
        tokens = Dense(width, False, name="reduce")(Dense(width // 2, False, name="l2_reshape")(x))
        tokens = self.encoder.copy(name="global_encoder")(tokens, positions, mode, dropout_keys)
        branches = self._apply_stage(x, 3, mode), Dense(self.widths[3], False, name="down")(tokens)
        fused = Dense(self.widths[3], False, name="reshape")(jnp.concatenate(branches, axis=-1))
        return self._apply_stage(fused, 4, mode)
