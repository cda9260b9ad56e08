"""PyTorch baselines of the released FusionNetV2 and EPro-PnP ResNet-34, without their unused translation head."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)


def _append_norm_relu(layer: nn.Module, width: int) -> list[nn.Module]:
    return [layer, nn.BatchNorm2d(width), nn.ReLU(True)]


class ResidualBlock(nn.Module):
    """A residual block that applies `convs`, each followed by a batch norm."""

    def __init__(self, convs: list[nn.Conv2d], stride: int) -> None:
        super().__init__()
        in_channels, out_channels, self.conv_count = convs[0].in_channels, convs[0].out_channels, len(convs)
        for i, conv in enumerate(convs, 1):
            self.add_module(f"conv{i}", conv)
            self.add_module(f"bn{i}", nn.BatchNorm2d(out_channels))
        projection = [_build_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels)]
        self.downsample = nn.Sequential(*projection * (in_channels != out_channels))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for i in range(1, self.conv_count + 1):
            y = self.get_submodule(f"bn{i}")(self.get_submodule(f"conv{i}")(F.relu(y, True) if i > 1 else y))
        return F.relu(y + self.downsample(x), True)


class ResNetBackbone(nn.Module):
    def __init__(self, widths: tuple[int, ...], block_counts: tuple[int, ...], grouped: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = _build_conv(3, widths[0], 7, 2), nn.BatchNorm2d(widths[0])
        for stage, block_count in enumerate(block_counts, 1):
            blocks, width = [], widths[stage]
            for i in range(block_count):
                in_channels, stride = (width, 1) if i else (widths[stage - 1], min(stage, 2))
                if grouped:
                    convs = [
                        _build_conv(in_channels, width),
                        _build_conv(width, width, 3 if stage == 1 else 5, stride, 16),
                        _build_conv(width, width),
                    ]
                else:
                    convs = [_build_conv(in_channels, width, 3, stride), _build_conv(width, width, 3)]
                blocks.append(ResidualBlock(convs, stride))
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))

    def apply_stem(self, image: Tensor) -> Tensor:
        return F.max_pool2d(F.relu(self.bn1(self.conv1(image)), True), 3, 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        return self.layer4(self.layer3(self.layer2(self.layer1(self.apply_stem(image)))))


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn, self.dropout = nn.MultiheadAttention(256, 8, dropout=0.1), nn.Dropout(0.1)
        self.linear1, self.linear2 = nn.Linear(256, 1024), nn.Linear(1024, 256)
        self.norm1, self.norm2 = nn.LayerNorm(256), nn.LayerNorm(256)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        position_encoded = x + positions
        x = self.norm1(x + self.dropout(self.self_attn(position_encoded, position_encoded, x)[0]))
        return self.norm2(x + self.dropout(self.linear2(self.dropout(F.relu(self.linear1(x))))))


def _build_sobel_filter(channels: int, kernel: Tensor) -> nn.Module:
    conv = _build_conv(channels, 1, 3).requires_grad_(False)
    conv.weight.copy_(kernel)
    return nn.Sequential(conv, nn.BatchNorm2d(1))


def _build_gate(channels: int) -> nn.Module:
    pointwise_layers = _append_norm_relu(nn.Conv2d(channels, channels, 1), channels)
    pointwise_block = nn.Sequential(OrderedDict(zip(("conv", "bn", "relu"), pointwise_layers)))
    conv_blocks = [
        nn.Sequential(OrderedDict(block=nn.Sequential(*_append_norm_relu(_build_conv(in_channels, 256, 3), 256))))
        for in_channels in (channels, 256)
    ]
    return nn.Sequential(OrderedDict(reduce1=pointwise_block, block=nn.Sequential(*conv_blocks, nn.Conv2d(256, 1, 1))))


class FusionBackbone(ResNetBackbone):
    def __init__(self) -> None:
        super().__init__((48, 80, 160, 304, 608), (4, 6, 7, 3), grouped=True)
        kernel = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
        self.sobel_x1, self.sobel_y1 = _build_sobel_filter(80, kernel), _build_sobel_filter(80, kernel.T)
        self.eam1 = _build_gate(80)
        self.sobel_x2, self.sobel_y2 = _build_sobel_filter(160, kernel), _build_sobel_filter(160, kernel.T)
        self.eam2 = _build_gate(160)
        self.l2_reshape, self.reduce = _build_conv(160, 128), _build_conv(128, 256)
        self.down, self.reshape = _build_conv(256, 304, 1, 2), _build_conv(608, 304)
        self.pos_embedding = nn.Parameter(torch.randn(1024, 1, 256))
        self.global_encoder = nn.ModuleDict({"layers": nn.ModuleList(EncoderLayer() for _ in range(3))})

    def apply_ebb(self, x: Tensor, stage: int) -> Tensor:
        sobel_x, sobel_y, gate = (self.get_submodule(f"{name}{stage}") for name in ("sobel_x", "sobel_y", "eam"))
        return x * gate(x * (sobel_x(x).square() + sobel_y(x).square()).sqrt().sigmoid()).sigmoid()

    def forward(self, image: Tensor) -> Tensor:
        x = self.apply_ebb(self.layer2(self.apply_ebb(self.layer1(self.apply_stem(image)), 1)), 2)
        tokens = self.reduce(self.l2_reshape(x)).flatten(2).permute(2, 0, 1)
        for layer in self.global_encoder.layers:
            tokens = layer(tokens, self.pos_embedding)
        branches = self.layer3(x), self.down(tokens.permute(1, 2, 0).unflatten(2, (32, 32)))
        return self.layer4(self.reshape(torch.cat(branches, dim=1)))


class RotationHead(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        convs = []
        for in_channels in (channels, 256, 256):
            transposed_conv = nn.ConvTranspose2d(in_channels, 256, 3, 2, 1, 1, bias=False)
            convs += [transposed_conv, _build_conv(256, 256, 3), _build_conv(256, 256, 3)]
        self.features = nn.Sequential(*(layer for conv in convs for layer in _append_norm_relu(conv, 256)))
        self.out_layer, self.scale_branch = nn.Conv2d(256, 5, 1), nn.Linear(256, 2)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.features(x)
        return *self.out_layer(x).split([3, 2], dim=1), self.scale_branch(x.mean(dim=(2, 3))).exp()


class PoseNet(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        if name == "fusionnetv2":
            self.backbone, channels = FusionBackbone(), 608
        else:
            self.backbone, channels = ResNetBackbone((64, 64, 128, 256, 512), (3, 4, 6, 3), grouped=False), 512
        self.rot_head_net = RotationHead(channels)
        self.monte_carlo_pose_loss = nn.Module()
        self.monte_carlo_pose_loss.register_buffer("norm_factor", torch.tensor(1.0))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return self.rot_head_net(self.backbone(image))
