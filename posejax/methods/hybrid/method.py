"""The `hybrid` method: its settings, defaults and components."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from posejax.layers.hybrid import HybridNet
from posejax.methods.base import check_field
from posejax.methods.hybrid.estimator import CoordinateEstimator
from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.protocols import TrainingStage
from posejax.types import PatchSpec

_CROP_TO_PATCH_RATIO = 0.6  # in field of view


@dataclass(frozen=True)
class Hybrid:
    """`hybrid`, which reads color and depth."""

    object_count: int
    use_depth: bool = True
    crop_size: int = 64
    crop_margin: float = 1.2  # the crop's size divided by the box's longer side
    width: int = 32  # channels after the stem
    ebb: bool = True
    assa: bool = True
    fine_blocks: int = 0  # additional convolutions at a quarter of the crop's size
    learnt_weights: bool = False  # per-axis PnP weights, trained through the pose losses
    depth_weight: float = 0.6  # of a depth residual, relative to a lateral one of the same length
    step_weight: float = 0.0  # of the loss on the pose after one Gauss-Newton step from the ground truth
    monte_carlo_weight: float = 0.0
    looks: int = 1  # Test-time views. Later ones are centered on the first pose and rolled, and poses are averaged.
    refine: bool = True  # ICP against the mesh, if there is depth
    sensor_error: float = 0.003  # meters. ICP dominates where the network's expected error is larger.
    dtype: str = "float32"

    prediction_settings: ClassVar[tuple[str, ...]] = ("depth_weight", "looks", "refine", "sensor_error", "dtype")

    def __post_init__(self) -> None:
        check_field(self, "crop_size", self.crop_size > 0 and self.crop_size % 16 == 0, "a positive multiple of 16")
        check_field(self, "crop_margin", self.crop_margin > 0, "positive")
        check_field(self, "width", self.width > 0, "positive")
        check_field(self, "looks", 1 <= self.looks <= 16, "in [1, 16]")

    @property
    def network_class(self) -> type[HybridNet]:
        return HybridNet

    @property
    def network(self) -> HybridNet:
        return self.network_class(
            self.object_count, self.width, self.ebb, self.assa, self.fine_blocks, self.learnt_weights
        )

    @property
    def stages(self) -> Sequence[TrainingStage]:
        return [CoordinateEstimator(self)]

    @property
    def pipeline(self) -> Pipeline:
        patch_spec = PatchSpec(2 * self.crop_size, self.crop_margin / _CROP_TO_PATCH_RATIO)
        return Pipeline(InputSpec(patch_spec, self.use_depth), CoordinateEstimator(self))

    def get_defaults(self, mesh_only: bool) -> Mapping[str, Any]:
        defaults: dict[str, Any] = {"augment.occlusion": 0.3, "model.search": self.use_depth, "norm_batch_size": 32}
        if mesh_only:
            defaults |= {"optimiser.name": "muon", "renders.reuse": 8, "renders.neighbors": 2 * self.use_depth}
            defaults |= {"augment.occlusion": 0.15, "model.sensor_error": 0.0}
        return defaults
