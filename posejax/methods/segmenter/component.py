"""The segmenter as a `Detector` and a `TrainingStage`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from posejax.inputs.compositing import NO_OBJECT, Composite, create_composite
from posejax.layers.basic import Mode
from posejax.layers.segmenter import BOX_SIZE_RANGE, SegmenterNet
from posejax.methods.base import InputImages, Model, check_field
from posejax.methods.segmenter.detection import find_regions
from posejax.pipeline.protocols import Collections, DetectionContext, Loss, Observation, PipelineInputs, TrainingContext
from posejax.types import Patch, Region

DEFAULT_BUDGET_FRACTION = 0.35  # if the segmenter is requested without `segmenter_share`


def _create_training_composites(patches: Patch, keys: Array, context: TrainingContext) -> Composite:
    assert context.backgrounds is not None
    color_keys, keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    composites = jax.vmap(create_composite, (0, 0, None))(keys, patches, context.backgrounds)
    return composites._replace(color=jax.vmap(context.augmentation.augment_colors)(color_keys, composites.color))


@dataclass(frozen=True)
class Segmenter:
    """Its fields, after `object_count`, are part of every method's `model` section."""

    object_count: int
    segmenter_share: float = 0.0  # Its fraction of the training budget. With 0 there is no segmenter.
    segmenter_width: int = 16
    segmenter_side: int = 320  # An image's longer side is scaled to this many pixels.

    name = "segmenter"
    requires_frames = True

    def __post_init__(self) -> None:
        check_field(self, "segmenter_share", 0 <= self.segmenter_share < 1, "in [0, 1)")
        check_field(self, "segmenter_width", self.segmenter_width >= 1, "positive")
        is_valid_size = self.segmenter_side % 32 == 0 and 160 <= self.segmenter_side <= 2048
        check_field(self, "segmenter_side", is_valid_size, "a multiple of 32 in [160, 2048]")

    @property
    def network(self) -> SegmenterNet:
        return SegmenterNet(self.object_count, self.segmenter_width)

    @property
    def budget_fraction(self) -> float:
        """Relative to the method's own stages, whose fractions sum to 1."""
        return self.segmenter_share / (1 - self.segmenter_share)

    def extend_model(self, model: Model) -> Model:
        """Return `model` with the segmenter as its detector and its last stage, unless it is disabled."""
        if not self.segmenter_share:
            return model
        pipeline = replace(model.pipeline, detector=self)
        return Model(model.method, (*model.stages, self), pipeline, (*model.prediction_settings, "segmenter_side"))

    def detect_regions(
        self, context: DetectionContext, observation: Observation, object_ids: Sequence[int]
    ) -> list[Region]:
        collections = context.variables[self.name]
        return find_regions(self.network, collections, sorted(context.objects), observation.rgb, self.segmenter_side)

    def initialize_variables(self, key: Array) -> Collections:
        return dict(self.network.init(key, jnp.zeros((1, 16, 16, 3)), Mode()))

    def create_input_images(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> InputImages:
        colors, target_ids, *_ = _create_training_composites(inputs.patches, keys, context)
        label_colors = 0.5 + 0.5 * jnp.cos(2.4 * target_ids[..., None] + 2 * jnp.pi / 3 * jnp.arange(3))
        return InputImages(colors, label_colors, target_ids != NO_OBJECT)

    def compute_loss(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> Loss:
        import optax  # Prediction does not need it.

        colors, target_ids, target_boxes, annotated_ids = _create_training_composites(inputs.patches, keys, context)
        votes, updates = self.network.apply(inputs.variables[self.name], colors, context.mode, mutable="batch_stats")

        min_size, max_size = BOX_SIZE_RANGE
        sizes = jnp.maximum(target_boxes[..., 2:].max(axis=-1), 1)
        is_positive = (target_ids != NO_OBJECT) & (sizes > 0.7 * min_size) & (sizes < 1.3 * max_size)
        is_annotated = (annotated_ids == NO_OBJECT)[..., None] | (annotated_ids[..., None] == inputs.objects.ids)
        class_weights = (is_positive | (target_ids == NO_OBJECT))[..., None] & is_annotated
        cross_entropy = optax.sigmoid_binary_cross_entropy(votes.logits, target_ids[..., None] == inputs.objects.ids)
        # The last factor compensates for the larger number of cells on a larger object.
        box_errors = is_positive * jnp.abs(votes.boxes - target_boxes).mean(axis=-1) / sizes * (min_size * 2 / sizes)
        terms = {"classes": jnp.sum(cross_entropy * class_weights, axis=-1).mean(), "boxes": box_errors.mean()}
        return Loss(10 * (terms["classes"] + 3 * terms["boxes"]), terms, dict(updates))
