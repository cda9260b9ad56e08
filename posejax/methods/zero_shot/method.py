"""The `zero_shot` method: its settings, its coarse estimator, and the onboarding of one object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.inputs.crops import create_facing_view, sample_color
from posejax.inputs.packed_meshes import PackedMeshes
from posejax.layers.dinov2 import PATCH_SIZE
from posejax.methods.base import check_field
from posejax.methods.zero_shot.descriptors import (
    DescriptorModel,
    compute_foreground_probabilities,
    encode_images,
    fit_descriptor_model,
)
from posejax.methods.zero_shot.detection import DescriptorDetector
from posejax.methods.zero_shot.templates import render_template
from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.protocols import PipelineInputs, PoseHypotheses, TrainingStage
from posejax.pipeline.registration import add_registration
from posejax.registration.matching import Evidence
from posejax.registration.surfaces import KEYPOINT_COUNT, SurfaceModel, create_view_rotations
from posejax.types import ObjectModel, Patch, PatchSpec, Pose

_PATCH_SPEC = PatchSpec(256, 1.6)
CROP_MARGIN = 1.1
_TEMPERATURE = 0.07  # of the cosine similarities
_TEMPLATE_BATCH_SIZE = 4
_MIN_FACE_COUNT = 65536  # Meshes are padded to it, so that they share a compiled renderer.


@dataclass(frozen=True)
class ZeroShot:
    """`zero_shot`, which is its own `CoarseEstimator`: it proposes no pose, but gives the search its evidence."""

    object_count: int
    encoder: str = "facebook/dinov2-small"  # a Hugging Face repository, or a directory with model.safetensors
    crop_size: int = 168
    view_count: int = 128  # the templates per object

    stages: ClassVar[Sequence[TrainingStage]] = ()
    prediction_settings: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        is_valid_size = self.crop_size % PATCH_SIZE == 0 and 56 <= self.crop_size <= 448
        check_field(self, "crop_size", is_valid_size, f"a multiple of {PATCH_SIZE} in [56, 448]")
        check_field(self, "view_count", 16 <= self.view_count <= 2048, "in [16, 2048]")

    @property
    def pipeline(self) -> Pipeline:
        return add_registration(Pipeline(InputSpec(_PATCH_SPEC), self, detector=DescriptorDetector()))

    def get_defaults(self, mesh_only: bool) -> Mapping[str, Any]:
        return {"model.search": True}

    def describe_object(
        self,
        model: ObjectModel,
        surface: SurfaceModel,
        encoder_params: Any,
        backgrounds: Array,
        rotations: np.ndarray | None = None,
    ) -> DescriptorModel:
        """Render `model` on the textures `backgrounds`, and fit its descriptor model.

        `rotations` default to `view_count` views from all sides.
        """
        mesh = PackedMeshes.from_objects({model.id: model}, self.crop_size / CROP_MARGIN, _MIN_FACE_COUNT).select_row(0)
        scene = jax.device_put((mesh, surface.points[:KEYPOINT_COUNT], surface.normals[:KEYPOINT_COUNT], backgrounds))
        if rotations is None:
            rolls = np.random.default_rng(0).uniform(0, 2 * np.pi, self.view_count)
            rotations = create_view_rotations(self.view_count, rolls).astype(np.float32)
        templates = [render_template(*view, *scene, self.crop_size, CROP_MARGIN) for view in enumerate(rotations)]
        images, *annotations = map(np.stack, zip(*jax.device_get(templates)))
        batches = batched(images / np.float32(255), _TEMPLATE_BATCH_SIZE)
        tokens = jax.device_get([encode_images(encoder_params, np.stack(batch)) for batch in batches])
        return fit_descriptor_model(np.concatenate(tokens), *annotations)

    def compute_evidence(self, inputs: PipelineInputs) -> Evidence:
        """Encode each patch's box, and compare its tokens with the "descriptors" of its object."""

        def crop_patch(patch: Patch) -> Array:
            view = create_facing_view(patch.intrinsics, patch.box, self.crop_size, CROP_MARGIN)
            return sample_color(patch, view, self.crop_size)

        def create_evidence(patch: Patch, tokens: Array, index: Array) -> Evidence:
            model = DescriptorModel(
                *(jnp.asarray(inputs.variables["descriptors"][x])[index] for x in DescriptorModel._fields)
            )
            descriptors, similarities = model.describe_tokens(tokens)
            view = create_facing_view(patch.intrinsics, patch.box, len(tokens), CROP_MARGIN)
            foreground = compute_foreground_probabilities(similarities)
            return Evidence(view, foreground, descriptors / _TEMPERATURE, model.keypoint_descriptors)

        indices, _ = inputs.objects.select_rows(inputs.patches.object_id)
        tokens = encode_images(inputs.variables["encoder"], jax.vmap(crop_patch)(inputs.patches))
        return jax.vmap(create_evidence)(inputs.patches, tokens, indices)

    def estimate_poses(self, inputs: PipelineInputs) -> PoseHypotheses:
        evidence, shape = self.compute_evidence(inputs), (len(inputs.patches.rgb), 0)
        no_poses = Pose(jnp.zeros((*shape, 3, 3)), jnp.zeros((*shape, 3)))
        return PoseHypotheses(no_poses, jnp.zeros(shape), jnp.zeros(shape, bool), evidence=evidence)
