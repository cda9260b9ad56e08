"""The base of EPro-PnP and the FusionNets: a backbone and a coordinate head, trained through the PnP layer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from posejax import pnp
from posejax.layers.basic import Mode
from posejax.layers.coordinate_head import CoordinateHead, CoordinateMaps
from posejax.methods.base import check_field
from posejax.methods.dense_pnp_estimator import DensePnPEstimator
from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.protocols import TrainingStage
from posejax.types import PatchSpec

_PATCH_TO_CROP_RATIO = 1.6  # in field of view. It covers the largest zoom and shift.


class PoseNet(nn.Module):
    """A backbone and the head. It also stores the loss normalizer, under the originals' state dict key."""

    backbone: nn.Module
    rot_head_net: CoordinateHead

    @nn.compact
    def __call__(self, image: Array, mode: Mode, dropout_keys: Array | None = None) -> tuple[CoordinateMaps, Array]:
        maps = self.rot_head_net(self.backbone(image, mode, dropout_keys), mode)
        normalizer = self.variable("batch_stats", "monte_carlo_pose_loss.norm_factor", jnp.ones, ())
        if mode.train:
            normalizer.value = mode.average_over_devices(pnp.update_normaliser(normalizer.value, maps.scale))
        return maps, normalizer.value


@dataclass(frozen=True)
class DensePnP:
    """A method whose subclass supplies the backbone. One network serves all objects, without an object id input."""

    object_count: int
    crop_size: int = 256
    crop_margin: float = 1.5  # the crop's size divided by the box's longer side
    facing: bool = False  # The hybrid's facing crops, which allow `augment.roll`. The originals' crops are upright.
    head_widths: tuple[int, ...] = (256, 256, 256)
    softmax: bool = False  # EPro-PnP-v2's weights and initialization
    points: int = 512  # the number of cells in the pose losses
    samples: int = 512
    coordinate_weight: float = 1.0
    monte_carlo_weight: float = 0.02
    derivative_weight: float = 0.0
    dropout: bool = True
    edge_threshold: float = 0.0  # Prediction uses only cells with at least this brightness gradient per pixel.
    dtype: str = "float32"

    prediction_settings = ("edge_threshold", "dtype")
    ambiguous_torch_settings: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        check_field(self, "crop_size", self.crop_size > 0 and self.crop_size % 32 == 0, "a positive multiple of 32")
        check_field(self, "crop_margin", self.crop_margin > 0, "positive")
        check_field(self, "points", self.points >= 16, "at least 16")
        check_field(self, "samples", self.samples >= 32 and self.samples % 4 == 0, "a multiple of 4, at least 32")
        self._check_integer_tuples(head_widths=3)

    def _check_integer_tuples(self, **lengths: int) -> None:
        for name, length in lengths.items():
            values = getattr(self, name)
            is_valid = len(values) == length and all(isinstance(value, int) and value > 0 for value in values)
            check_field(self, name, is_valid, f"{length} positive integers")

    @property
    def backbone(self) -> nn.Module:
        raise NotImplementedError

    @property
    def network(self) -> PoseNet:
        return PoseNet(self.backbone, CoordinateHead(self.head_widths, self.softmax))

    @property
    def patch_spec(self) -> PatchSpec:
        return PatchSpec(self.crop_size * 3 // 2, _PATCH_TO_CROP_RATIO * self.crop_margin)

    @property
    def stages(self) -> Sequence[TrainingStage]:
        return [DensePnPEstimator(self)]

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(InputSpec(self.patch_spec), DensePnPEstimator(self))

    def get_defaults(self, mesh_only: bool) -> Mapping[str, Any]:
        optimizer = {"name": "rmsprop", "learning_rate": 1e-4, "scaling": "none", "schedule": "steps"}
        optimizer |= {"drops": (50 / 320, 100 / 320, 150 / 320), "weight_decay": 0, "clip_norm": 0, "warmup": 0}
        augmentation = {"zoom": 0.25, "shift": 0.25, "roll": 0, "colour": 0, "hue": 0, "background": 0.5}
        return {
            **{f"optimiser.{name}": value for name, value in optimizer.items()},
            **{f"augment.{name}": value for name, value in augmentation.items()},
            "steps": 24_000,  # 320 epochs of one object's 200 real and 1,000 rendered images
            "renders.share": 5 / 6,
        }

    def infer_torch_config(self, state_keys: Mapping[str, Collection[str]], benchmark: str) -> Mapping[str, Any]:
        return {}
