"""PyTorch baselines of the color networks of DenseFusion and LightFusion."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, dilation, dilation, bias=False)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, dilation, dilation, bias=False)
        projection = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
        self.downsample = nn.Sequential(*[projection] * (in_channels != out_channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.conv2(F.relu(self.conv1(x), True)) + self.downsample(x), True)


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.layer1 = nn.Sequential(ResidualBlock(64, 64), ResidualBlock(64, 64))
        self.layer2 = nn.Sequential(ResidualBlock(64, 128, stride=2), ResidualBlock(128, 128))
        self.layer3 = nn.Sequential(ResidualBlock(128, 256), ResidualBlock(256, 256, dilation=2))
        self.layer4 = nn.Sequential(ResidualBlock(256, 512), ResidualBlock(512, 512, dilation=4))

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x), True), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))


class ShuffleUnit(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        branch_width, self.changes_width = out_channels // 2, in_channels != out_channels
        if self.changes_width:
            self.side_depthwise = nn.Conv2d(in_channels, in_channels, 3, stride, 1, groups=in_channels, bias=False)
            self.side_depthwise_norm = nn.BatchNorm2d(in_channels)
            self.side_mix = nn.Conv2d(in_channels, branch_width, 1, bias=False)
            self.side_mix_norm = nn.BatchNorm2d(branch_width)
        self.mix = nn.Conv2d(in_channels if self.changes_width else branch_width, branch_width, 1, bias=False)
        self.mix_norm = nn.BatchNorm2d(branch_width)
        self.depthwise = nn.Conv2d(branch_width, branch_width, 3, stride, 1, groups=branch_width, bias=False)
        self.depthwise_norm = nn.BatchNorm2d(branch_width)

    def forward(self, x: Tensor) -> Tensor:
        if self.changes_width:
            shortcut = F.relu(self.side_mix_norm(self.side_mix(self.side_depthwise_norm(self.side_depthwise(x)))), True)
        else:
            shortcut, x = x.chunk(2, dim=1)
        main = self.depthwise_norm(self.depthwise(F.relu(self.mix_norm(self.mix(x)), True)))
        return torch.stack([shortcut, main], dim=2).flatten(1, 2)


class ShuffleNetLite(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.stem_norm = nn.Conv2d(3, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24)
        self.stage1, self.stage2, self.stage3 = (
            nn.Sequential(ShuffleUnit(width // 2, width, stride), ShuffleUnit(width, width), ShuffleUnit(width, width))
            for width, stride in ((48, 2), (96, 1), (192, 1))
        )
        self.widen, self.widen_norm = nn.Conv2d(192, 512, 1, bias=False), nn.BatchNorm2d(512)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.stem_norm(self.stem(x)), True), 3, 2, 1)
        return F.relu(self.widen_norm(self.widen(self.stage3(self.stage2(self.stage1(x))))), True)


class PyramidPooling(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(bins), nn.Conv2d(512, 512, 1, bias=False)) for bins in (1, 2, 3, 6)
        )
        self.bottleneck = nn.Conv2d(2560, 1024, 1)

    def forward(self, x: Tensor) -> Tensor:
        priors = [F.interpolate(stage(x), x.shape[2:], mode="bilinear") for stage in self.stages]
        return F.relu(self.bottleneck(torch.cat([*priors, x], dim=1)))


def _build_upsampling_stage(in_channels: int, out_channels: int) -> nn.Module:
    upsample = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
    layers = nn.Sequential(upsample, nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.PReLU())
    return nn.ModuleDict({"conv": layers})


class ColorNet(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.feats, self.psp = backbone, PyramidPooling()
        self.up_1 = _build_upsampling_stage(1024, 256)
        self.up_2 = _build_upsampling_stage(256, 64)
        self.up_3 = _build_upsampling_stage(64, 64)
        self.final = nn.Sequential(nn.Conv2d(64, 32, 1), nn.LogSoftmax(dim=1))
        self.dropout = True

    def forward(self, image: Tensor, pixel_indices: Tensor) -> Tensor:
        x = self.psp(self.feats(image))
        for dropout_rate, stage in ((0.3, self.up_1), (0.15, self.up_2), (0.15, self.up_3)):
            x = stage.conv(F.dropout2d(x, dropout_rate, self.training and self.dropout))
        return self.final(x).flatten(2).gather(2, pixel_indices[:, None].expand(-1, 32, -1))
