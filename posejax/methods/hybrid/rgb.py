"""The `hybrid_rgb` method: the hybrid without depth, with a render-and-compare refiner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from posejax.methods.base import check_field
from posejax.methods.hybrid.descriptor_estimator import DescriptorEstimator, HypothesisSelector
from posejax.methods.hybrid.estimator import CoordinateEstimator
from posejax.methods.hybrid.method import Hybrid
from posejax.methods.hybrid.refiner import FlowRefiner
from posejax.pipeline.composition import Pipeline
from posejax.pipeline.protocols import Refiner, TrainingStage
from posejax.types import AXIS_NAMES

_BACKBONES = ("shufflenet", "resnet18")
_AUGMENTATION = {
    "roll": 30.0,
    "zoom": 0.15,
    "blur": 0.7,
    "shading": 0.3,
    "background": 0.5,
    "occlusion": 0.5,
    "occluder_size": 0.7,
}


@dataclass(frozen=True)
class HybridRGB(Hybrid):
    """`hybrid_rgb`. Distance follows only from the object's apparent size, so the network is wider and finer."""

    use_depth: bool = False
    width: int = 40
    fine_blocks: int = 2
    learnt_weights: bool = True
    step_weight: float = 0.1
    refiner_share: float = 0.5  # Its fraction of the training budget. With 0 there is no refiner.
    refiner_steps: int = 8  # The poses of the second half of the steps are averaged.
    refiner_backbone: str = "shufflenet"  # "resnet18" accepts `backbone_weights`, and also reads the mesh's colors.
    refiner_noise: float = 1.0  # scales the errors of the poses that the refiner is trained on
    encoder: str = ""  # DINOv2's weights, as for `zero_shot`. A search on its descriptors replaces the first network.
    view_count: int = 192  # with `encoder`: the templates per object
    hypotheses: int = 4  # with `encoder`: the poses that the refiner selects among
    support_axis: str = ""  # for objects that stand upright on one plane: their axis that points up, such as "z"

    prediction_settings = (*Hybrid.prediction_settings, "refiner_steps", "hypotheses", "support_axis")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_field(self, "refiner_share", 0 <= self.refiner_share < 1, "in [0, 1)")
        check_field(self, "refiner_steps", 0 <= self.refiner_steps <= 32, "in [0, 32]")
        check_field(self, "refiner_backbone", self.refiner_backbone in _BACKBONES, f"one of {', '.join(_BACKBONES)}")
        check_field(self, "view_count", 16 <= self.view_count <= 2048, "in [16, 2048]")
        check_field(self, "hypotheses", 1 <= self.hypotheses <= 16, "in [1, 16]")
        check_field(
            self, "support_axis", self.support_axis in ("", *AXIS_NAMES), f"empty, or one of {', '.join(AXIS_NAMES)}"
        )
        check_field(self, "refiner_share", self.refiner_share > 0 or not self.encoder, "positive with model.encoder")

    @property
    def stages(self) -> Sequence[TrainingStage]:
        if self.encoder:
            return [FlowRefiner(self)]
        estimator = CoordinateEstimator(self, 1 - self.refiner_share)
        return [estimator, FlowRefiner(self)] if self.refiner_share else [estimator]

    @property
    def pipeline(self) -> Pipeline:
        # The setting is applied on the host, so it must not be part of the compilation's key.
        method = replace(self, support_axis="")
        pipeline = replace(super(HybridRGB, method).pipeline, support_axis=self.support_axis)
        refiners: tuple[Refiner, ...] = (FlowRefiner(method),) if self.refiner_share and self.refiner_steps else ()
        if self.encoder:
            pipeline = replace(pipeline, coarse_estimator=DescriptorEstimator(method))
            refiners = refiners and (HypothesisSelector(FlowRefiner(method)), *refiners)
        return replace(pipeline, refiners=refiners)

    def get_defaults(self, mesh_only: bool) -> Mapping[str, Any]:
        defaults = {**super().get_defaults(mesh_only), "optimiser.name": "muon"}
        defaults |= {"renders.share": 0.5, "renders.reuse": 8}
        return defaults | {f"augment.{name}": value for name, value in _AUGMENTATION.items()}
