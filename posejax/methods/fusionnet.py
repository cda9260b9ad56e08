"""FusionNetV2 (Ye and Park, 2024), and its baselines FusionNet and EPro-PnP."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn

from posejax.layers.fusionnet import FusionBackbone
from posejax.layers.gde import GDE
from posejax.layers.resnet import ResNet
from posejax.methods.base import check_field
from posejax.methods.dense_pnp import DensePnP


@dataclass(frozen=True)
class EProPnP(DensePnP):
    """`epropnp`: the head on ResNet-34."""

    widths: tuple[int, ...] = (64, 64, 128, 256, 512)  # of the stem and the four stages
    blocks: tuple[int, ...] = (3, 4, 6, 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integer_tuples(widths=5, blocks=4)

    @property
    def backbone(self) -> nn.Module:
        return ResNet(self.widths, self.blocks)


@dataclass(frozen=True)
class FusionNetV2(DensePnP):
    """`fusionnetv2`."""

    widths: tuple[int, ...] = (48, 80, 160, 304, 608)  # of the stem and the four stages
    blocks: tuple[int, ...] = (4, 6, 7, 3)
    kernels: tuple[int, ...] = (3, 5, 5, 5)
    groups: int = 16
    ebb_stages: tuple[int, ...] = (1, 2)
    ebb_width: int = 256  # of the released block. With 0, the block is that of the paper's Eq. 3.
    atb_stages: tuple[int, ...] = ()
    encoder_layers: int = 3
    encoder_width: int = 256  # a multiple of 32, the width of one head
    learnt_positions: bool = True  # Otherwise they are sinusoidal.
    linear_attention: bool = False
    fast_feed_forward: bool = False

    ambiguous_torch_settings: ClassVar[Mapping[str, str]] = {
        "model.ebb_stages": "The state dict holds EBBs for all four stages, and does not record which of them ran. "
        "Which did (--ebb: 1,2 for the paper's model, 2 for the released code)"
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integer_tuples(widths=5, blocks=4, kernels=4)
        for name in ("ebb_stages", "atb_stages"):
            check_field(self, name, set(getattr(self, name)) <= {1, 2, 3, 4}, "a list of stages in [1, 4]")
        divides_widths = self.groups >= 1 and not any(width % self.groups for width in self.widths[1:])
        check_field(self, "groups", divides_widths, f"a divisor of each stage's width {self.widths[1:]}")
        check_field(self, "kernels", all(size % 2 for size in self.kernels), "odd")
        is_valid_width = self.encoder_width > 0 and self.encoder_width % 32 == 0
        check_field(self, "encoder_width", is_valid_width, "a positive multiple of 32")
        check_field(self, "encoder_layers", self.encoder_layers >= 1, "at least 1")

    @property
    def backbone(self) -> nn.Module:
        encoder = GDE(self.encoder_layers, self.encoder_width // 32, self.linear_attention, self.fast_feed_forward)
        trunk = self.widths, self.blocks, self.kernels, self.groups, self.ebb_stages, self.ebb_width, self.atb_stages
        return FusionBackbone(*trunk, encoder, self.encoder_width, self.learnt_positions)


@dataclass(frozen=True)
class FusionNet(FusionNetV2):
    """`fusionnet`: attention blocks instead of the EBBs."""

    ebb_stages: tuple[int, ...] = ()
    atb_stages: tuple[int, ...] = (1, 3, 4)
    learnt_positions: bool = False

    ambiguous_torch_settings: ClassVar[Mapping[str, str]] = {}

    def infer_torch_config(self, state_keys: Mapping[str, Collection[str]], benchmark: str) -> Mapping[str, Any]:
        """Read the attention blocks and the encoder's depth from the keys. They differ between FusionNet's versions."""
        keys = state_keys["pose"]
        atb_stages = tuple(i for i in range(1, 5) if f"backbone.layer{i}.0.attention.conv_mask.bias" in keys)
        layer_count = sum(key.endswith("self_attn.in_proj_bias") for key in keys)
        return {"model.atb_stages": atb_stages, "model.encoder_layers": max(layer_count, 1)}
