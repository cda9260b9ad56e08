"""A minimal method in a separate package: the centroid of the masked depth, plus a learned offset per object."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from posejax import Pose
from posejax.geometry.cameras import back_project, create_pixel_grid
from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.protocols import Loss, PoseEstimate
from posejax.types import PatchSpec


def compute_centroid(patch):
    points = back_project(patch.intrinsics, create_pixel_grid(*patch.mask.shape), patch.depth * patch.depth_unit)
    return jnp.mean(points, axis=(0, 1), where=(patch.mask & (patch.depth > 0))[..., None])


@dataclass(frozen=True)
class CentroidEstimator:
    """A `TrainingStage` and a `CoarseEstimator`."""

    object_count: int

    name = "offset"
    budget_fraction = 1.0
    requires_frames = False

    def initialize_variables(self, key):
        return {"params": {"offsets": jnp.zeros((self.object_count, 3))}}

    def estimate_poses(self, inputs):
        indices, _ = inputs.objects.select_rows(inputs.patches.object_id)
        translations = jax.vmap(compute_centroid)(inputs.patches)
        translations += inputs.variables[self.name]["params"]["offsets"][indices]
        poses = Pose(jnp.tile(jnp.eye(3), (len(indices), 1, 1)), translations)
        return PoseEstimate(poses, jnp.ones(len(indices)), jnp.ones(len(indices), bool)).to_hypotheses()

    def compute_loss(self, inputs, keys, context):
        errors = self.estimate_poses(inputs).pose.translation[:, 0] - inputs.patches.translation
        return Loss(jnp.square(errors).sum(axis=1).mean(), {}, {})


@dataclass(frozen=True)
class Centroid:
    """A `Method`. `patch_size` becomes the setting `model.patch_size`."""

    object_count: int
    patch_size: int = 32

    prediction_settings = ()

    @property
    def stages(self):
        return [CentroidEstimator(self.object_count)]

    @property
    def pipeline(self):
        input_spec = InputSpec(PatchSpec(self.patch_size, 2.0), needs_depth=True, needs_mask=True)
        return Pipeline(input_spec, CentroidEstimator(self.object_count))

    def get_defaults(self, mesh_only):
        return {"data.patch_size": self.patch_size, "optimiser.learning_rate": 1e-3}
