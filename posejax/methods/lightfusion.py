"""Zuo, Liu and Li's lightweight color and geometry fusion (2024). The paper has no public code."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from posejax.layers.assa import ASSA
from posejax.layers.basic import Mode
from posejax.layers.heads import PointHypotheses, apply_correction_heads, pose_heads
from posejax.layers.psp import BACKBONES, ColourNet
from posejax.methods.base import check_field
from posejax.methods.regression import Regression

_FIRST_CENTER_COUNT = 64
_ASSA_WIDTHS = ((128, 128, 256), (256, 256, 512), (512, 512, 1024))


class PointNetwork(nn.Module):
    """Return the regions' centers, their features and a global feature from three ASSA blocks."""

    method: "LightFusion"

    @nn.compact
    def __call__(self, cloud: Array, embeddings: Array, mode: Mode) -> tuple[Array, Array, Array]:
        method = self.method
        x = jnp.concatenate([(cloud / method.unit).astype(embeddings.dtype), embeddings], axis=-1)
        blocks = zip(_ASSA_WIDTHS, (_FIRST_CENTER_COUNT, method.regions or 16, None), method.radii, method.neighbours)
        first, second, third = (ASSA(*fields, name=f"block{index}") for index, fields in enumerate(blocks, 1))
        centers, local_features = second(*first(cloud, x, mode), mode)
        _, x = third(centers, local_features, mode)
        return centers, local_features, x.mean(axis=1)


class LightFusionNet(nn.Module):
    """The paper's Figure 1, from the crop to the hypotheses."""

    method: "LightFusion"

    @nn.compact
    def __call__(
        self,
        image: Array,
        pixels: Array,
        cloud: Array,
        object_index: Array,
        mode: Mode,
        dropout_keys: Array | None = None,
        best_only: bool = False,
    ) -> tuple[PointHypotheses, Array]:
        method = self.method
        embeddings = ColourNet(method.backbone, name="cnn")(image, pixels, mode, dropout_keys)
        centers, local_features, global_features = PointNetwork(method, name="feat")(cloud, embeddings, mode)
        anchors, features = (centers, local_features) if method.regions else (cloud.mean(axis=1, keepdims=True), None)
        hypotheses = pose_heads(
            anchors,
            features,
            global_features,
            (640, 256),
            method.rotation_size,
            method.object_count,
            object_index,
            best_only,
        )
        return hypotheses._replace(offsets=hypotheses.offsets * method.unit), embeddings


class LightFusionRefiner(nn.Module):
    """The paper's Figure 5: one correction from the global feature of the transformed cloud."""

    method: "LightFusion"

    @nn.compact
    def __call__(self, cloud: Array, embeddings: Array, object_index: Array, mode: Mode) -> tuple[Array, Array]:
        *_, global_features = PointNetwork(self.method, name="feat")(cloud, embeddings, mode)
        wxyz, translation = apply_correction_heads(global_features, self.method.object_count, object_index)
        return wxyz, translation * self.method.unit


@dataclass(frozen=True)
class LightFusion(Regression):
    """`lightfusion`."""

    backbone: str = "shufflenet"  # or, for the paper's Table 5, "resnet18" or "resnet34"
    regions: int = 16  # With 0, one pose comes from the global feature alone.
    radii: tuple[float, ...] = (0.03, 0.06, 0.3)  # meters
    neighbours: tuple[int, ...] = (32, 16, 16)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_field(self, "backbone", self.backbone in BACKBONES, f"one of {', '.join(BACKBONES)}")
        check_field(self, "regions", self.regions <= _FIRST_CENTER_COUNT, f"at most {_FIRST_CENTER_COUNT}")
        for name in ("radii", "neighbours"):
            check_field(self, name, len(getattr(self, name)) == 3, "3 numbers")

    def infer_torch_config(self, state_keys: Mapping[str, Collection[str]], benchmark: str) -> Mapping[str, Any]:
        return {**super().infer_torch_config(state_keys, benchmark), "model.crop_size": 120}

    @property
    def network(self) -> nn.Module:
        return LightFusionNet(self)

    @property
    def refiner(self) -> nn.Module:
        return LightFusionRefiner(self)
