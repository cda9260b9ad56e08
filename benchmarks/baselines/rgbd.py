"""PyTorch baselines of DenseFusion and LightFusion, with their refiners and their loss."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.baselines.color import ColorNet, ResNet18, ShuffleNetLite


class MultiHeadModule(nn.Module):
    """A base class with pointwise heads named as in DenseFusion. The output layers have channels for all objects."""

    def add_heads(
        self, widths: list[int], object_count: int, output_sizes: dict[str, int], linear: bool = False
    ) -> None:
        self.output_sizes, self.layer_count = output_sizes, len(widths)
        for suffix, output_size in output_sizes.items():
            for i, shape in enumerate(pairwise([*widths, object_count * output_size]), 1):
                self.add_module(f"conv{i}_{suffix}", nn.Linear(*shape) if linear else nn.Conv1d(*shape, 1))

    def apply_heads(self, features: Tensor, object_index: Tensor) -> list[Tensor]:
        outputs = []
        for suffix, output_size in self.output_sizes.items():
            x = features
            for i in range(1, self.layer_count):
                x = F.relu(self.get_submodule(f"conv{i}_{suffix}")(x))
            x = self.get_submodule(f"conv{self.layer_count}_{suffix}")(x).unflatten(1, (-1, output_size))
            outputs.append(x[torch.arange(len(x)), object_index].movedim(1, -1))
        return outputs

    def predict_hypotheses(
        self, anchors: Tensor, local_features: Tensor, global_features: Tensor, object_index: Tensor
    ) -> tuple[Tensor, ...]:
        expanded_global_features = global_features[..., None].expand(-1, -1, local_features.shape[2])
        features = torch.cat([local_features, expanded_global_features], dim=1)
        wxyz, offsets, logits = self.apply_heads(features, object_index)
        return wxyz, anchors + offsets, logits[..., 0].sigmoid()


class DenseFeatures(nn.Module):
    def __init__(self, use_both_levels: bool) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv1d(3, 64, 1), nn.Conv1d(64, 128, 1)
        self.e_conv1, self.e_conv2 = nn.Conv1d(32, 64, 1), nn.Conv1d(64, 128, 1)
        self.conv5, self.conv6 = nn.Conv1d(384 if use_both_levels else 256, 512, 1), nn.Conv1d(512, 1024, 1)

    def forward(self, cloud: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        geometry, color = F.relu(self.conv1(cloud.mT)), F.relu(self.e_conv1(embeddings))
        local_features = torch.cat([geometry, color, F.relu(self.conv2(geometry)), F.relu(self.e_conv2(color))], dim=1)
        x = F.relu(self.conv5(local_features[:, -self.conv5.in_channels :]))
        return cloud, local_features, F.relu(self.conv6(x)).mean(dim=2)


def _gather_points(values: Tensor, indices: Tensor) -> Tensor:
    """Gather `values` [B, C, N] at `indices` [B, ...] and return [B, C, ...]."""
    return values.gather(2, indices.flatten(1)[:, None].expand(-1, values.shape[1], -1)).unflatten(2, indices.shape[1:])


def sample_farthest_points(cloud: Tensor, count: int) -> Tensor:
    min_squared_distances = torch.full(cloud[:, 0].shape, 1e10)
    sample_indices = [torch.zeros(len(cloud), 1, dtype=torch.long)]
    for _ in range(count - 1):
        squared_distances = (cloud - _gather_points(cloud, sample_indices[-1])).square().sum(dim=1)
        min_squared_distances = torch.minimum(min_squared_distances, squared_distances)
        sample_indices.append(min_squared_distances.argmax(dim=1, keepdim=True))
    return torch.cat(sample_indices, dim=1)


def ball_query(centers: Tensor, cloud: Tensor, radius: float, count: int) -> Tensor:
    squared_distances, indices = (cloud[:, :, None] - centers[..., None]).square().sum(1).topk(count, largest=False)
    return torch.where(squared_distances < radius**2, indices, indices[..., :1])


def _build_conv_norm(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [nn.Conv1d(in_channels, out_channels, 1, bias=False), nn.BatchNorm1d(out_channels)]


class ASSA(nn.Module):
    def __init__(
        self, widths: tuple[int, int, int], center_count: int | None, radius: float, neighbor_count: int
    ) -> None:
        super().__init__()
        in_channels, hidden_width, out_channels = widths
        self.center_count, self.radius, self.neighbor_count = center_count, radius, neighbor_count
        axis_width = -(-hidden_width // 3)
        self.pre_conv = nn.Sequential(
            *_build_conv_norm(in_channels, hidden_width),
            nn.ReLU(),
            *_build_conv_norm(hidden_width, axis_width),
            nn.ReLU(),
        )
        self.post_conv = nn.Sequential(*_build_conv_norm(3 * axis_width, out_channels))
        self.post_short_cut = nn.Sequential(*_build_conv_norm(axis_width, out_channels))

    def forward(self, cloud: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self.pre_conv(features)
        center_indices = (
            sample_farthest_points(cloud, self.center_count)
            if self.center_count
            else torch.arange(cloud.shape[2]).expand(len(cloud), -1)
        )
        centers = _gather_points(cloud, center_indices)
        neighbor_indices = ball_query(centers, cloud, self.radius, self.neighbor_count)
        offsets = (_gather_points(cloud, neighbor_indices) - centers[..., None]) / self.radius
        reduced = (offsets[:, :, None] * _gather_points(x, neighbor_indices)[:, None]).mean(dim=-1).flatten(1, 2)
        return centers, F.relu(self.post_conv(reduced) + self.post_short_cut(_gather_points(x, center_indices)))


class PointNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.block1, self.block2 = ASSA((35, 128, 256), 64, 0.03, 32), ASSA((256, 256, 512), 16, 0.06, 16)
        self.block3 = ASSA((512, 512, 1024), None, 0.3, 16)

    def forward(self, cloud: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        centers, local_features = self.block2(*self.block1(cloud.mT, torch.cat([cloud.mT, embeddings], dim=1)))
        return centers.mT, local_features, self.block3(centers, local_features)[1].mean(dim=2)


class DenseFusion(MultiHeadModule):
    def __init__(self, object_count: int) -> None:
        super().__init__()
        self.cnn = nn.ModuleDict({"model": nn.ModuleDict({"module": ColorNet(ResNet18())})})
        self.feat = DenseFeatures(use_both_levels=False)
        self.add_heads([1408, 640, 256, 128], object_count, {"r": 4, "t": 3, "c": 1})

    def forward(self, image: Tensor, pixel_indices: Tensor, cloud: Tensor, object_index: Tensor) -> tuple[Tensor, ...]:
        embeddings = self.cnn.model.module(image, pixel_indices)
        return *self.predict_hypotheses(*self.feat(cloud, embeddings), object_index), embeddings


class LightFusion(MultiHeadModule):
    def __init__(self, object_count: int) -> None:
        super().__init__()
        self.cnn, self.feat = ColorNet(ShuffleNetLite()), PointNetwork()
        self.add_heads([1536, 640, 256], object_count, {"r": 4, "t": 3, "c": 1})

    def forward(self, image: Tensor, pixel_indices: Tensor, cloud: Tensor, object_index: Tensor) -> tuple[Tensor, ...]:
        embeddings = self.cnn(image, pixel_indices)
        return *self.predict_hypotheses(*self.feat(cloud, embeddings), object_index), embeddings


class Refiner(MultiHeadModule):
    def __init__(self, feature_extractor: nn.Module, object_count: int) -> None:
        super().__init__()
        self.feat = feature_extractor
        self.add_heads([1024, 512, 128], object_count, {"r": 4, "t": 3}, linear=True)

    def forward(self, cloud: Tensor, embeddings: Tensor, object_index: Tensor) -> list[Tensor]:
        return self.apply_heads(self.feat(cloud, embeddings)[2], object_index)


def convert_wxyz_to_matrix(wxyz: Tensor) -> Tensor:
    w, x, y, z = F.normalize(wxyz, dim=-1).unbind(-1)
    half_terms = [-y * y - z * z, x * y - w * z, x * z + w * y]
    half_terms += [x * y + w * z, -x * x - z * z, y * z - w * x]
    half_terms += [x * z - w * y, y * z + w * x, -x * x - y * y]
    return torch.eye(3) + 2 * torch.stack(half_terms, dim=-1).unflatten(-1, (3, 3))


def compute_asymmetric_loss(outputs: tuple[Tensor, ...], points: Tensor, targets: Tensor, weight: float) -> Tensor:
    wxyz, translations, confidences, _ = outputs
    transformed_points = points[:, None] @ convert_wxyz_to_matrix(wxyz).mT + translations[:, :, None]
    distances = (transformed_points - targets[:, None]).norm(dim=-1).mean(dim=-1)
    return (confidences * distances - weight * confidences.log()).mean()
