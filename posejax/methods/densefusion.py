"""DenseFusion (Wang et al., 2019), the RGB-D paper's baseline. State dicts with its keys can be imported."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from posejax.layers.basic import Dense, Mode
from posejax.layers.heads import PointHypotheses, apply_correction_heads, pose_heads
from posejax.layers.psp import ColourNet
from posejax.methods.regression import Regression


class DenseFeatures(nn.Module):
    """Per-point features [B, N, 384] and a global one [B, 1024]. The refiner's global one reads both levels."""

    use_both_levels: bool

    @nn.compact
    def __call__(self, cloud: Array, embeddings: Array) -> tuple[Array, Array]:
        geometry, color, levels = cloud.astype(embeddings.dtype), embeddings, []
        for i, width in ((1, 64), (2, 128)):
            geometry = nn.relu(Dense(width, name=f"conv{i}")(geometry))
            color = nn.relu(Dense(width, name=f"e_conv{i}")(color))
            levels += [geometry, color]
        local_features = jnp.concatenate(levels, axis=-1)
        x = nn.relu(
            Dense(512, name="conv5")(local_features if self.use_both_levels else jnp.concatenate(levels[2:], axis=-1))
        )
        return local_features, nn.relu(Dense(1024, name="conv6")(x)).mean(axis=1)


class PoseNet(nn.Module):
    """Predict a pose and a confidence from every point."""

    object_count: int
    unit: float
    rotation_size: int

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
        embeddings = ColourNet("resnet18", name="cnn.model.module")(image, pixels, mode, dropout_keys)
        local_features, global_features = DenseFeatures(False, name="feat")(cloud / self.unit, embeddings)
        hypotheses = pose_heads(
            cloud,
            local_features,
            global_features,
            (640, 256, 128),
            self.rotation_size,
            self.object_count,
            object_index,
            best_only,
        )
        return hypotheses._replace(offsets=hypotheses.offsets * self.unit), embeddings


class PoseRefineNet(nn.Module):
    """Predict one correction from the global feature of the transformed cloud."""

    object_count: int
    unit: float

    @nn.compact
    def __call__(self, cloud: Array, embeddings: Array, object_index: Array, mode: Mode) -> tuple[Array, Array]:
        _, global_features = DenseFeatures(True, name="feat")(cloud / self.unit, embeddings)
        wxyz, translation = apply_correction_heads(global_features, self.object_count, object_index)
        return wxyz, translation * self.unit


@dataclass(frozen=True)
class DenseFusion(Regression):
    """`densefusion`."""

    confidence_weight: float = 0.015

    def get_defaults(self, mesh_only: bool) -> Mapping[str, Any]:
        # Without batch norm, it is unstable at the base class's learning rate.
        return {**super().get_defaults(mesh_only), "optimiser.learning_rate": 3e-4}

    def infer_torch_config(self, state_keys: Mapping[str, Collection[str]], benchmark: str) -> Mapping[str, Any]:
        inputs = {"model.snapped_crops": True, "model.byte_colours": True}
        return {
            **super().infer_torch_config(state_keys, benchmark),
            **inputs,
            "model.points": 1000 if benchmark == "ycbv" else 500,
        }

    @property
    def network(self) -> nn.Module:
        return PoseNet(self.object_count, self.unit, self.rotation_size)

    @property
    def refiner(self) -> nn.Module:
        return PoseRefineNet(self.object_count, self.unit)
