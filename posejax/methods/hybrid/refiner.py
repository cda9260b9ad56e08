"""The render-and-compare refiner of `hybrid_rgb`."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.platforms import map_examples
from posejax.geometry.transforms import average_poses
from posejax.inputs.augment import Augmentation
from posejax.inputs.crops import View, create_facing_view, sample_color
from posejax.layers.basic import Mode
from posejax.layers.flow import ResidualFlowNet
from posejax.layers.hybrid import HybridInputs, HybridNet
from posejax.methods.base import InputImages
from posejax.methods.hybrid.estimator import (
    VIEW_ROLL,
    compute_batch_loss,
    convert_to_images,
    normalize_colors,
)
from posejax.methods.hybrid.flow import (
    FlowFit,
    compute_flow_targets,
    convert_to_flow,
    fit_pose_to_flow,
    perturb_pose,
    render_coordinates,
)
from posejax.methods.hybrid.losses import TrainingTargets
from posejax.methods.hybrid.pose_fitting import project_bounding_box
from posejax.pipeline.objects import ObjectArrays
from posejax.pipeline.protocols import Collections, Loss, PipelineInputs, PoseHypotheses, TrainingContext
from posejax.types import Patch, Pose

if TYPE_CHECKING:
    from posejax.methods.hybrid.rgb import HybridRGB

_GOLDEN_ANGLE = 2.4  # The sines of its first n multiples are evenly distributed for any n.


@dataclass(frozen=True)
class FlowRefiner:
    """A `TrainingStage` and a `Refiner`: it predicts the flow from a rendering to the crop, and fits a pose to it."""

    method: "HybridRGB"

    name = "refiner"
    requires_frames = False

    @property
    def budget_fraction(self) -> float:
        return 1.0 if self.method.encoder else self.method.refiner_share

    @property
    def _reads_appearance(self) -> bool:
        return self.method.refiner_backbone == "resnet18"

    @property
    def network(self) -> HybridNet | ResidualFlowNet:
        if self._reads_appearance:
            return ResidualFlowNet(self.method.object_count)
        return self.method.network.clone(width=2 * round(0.4 * self.method.width), fine_blocks=1, learned_weights=True)

    def _create_network_inputs(self, colors: Array, renderings: Array) -> HybridInputs:
        dtype = self.method.dtype
        return HybridInputs(normalize_colors(colors).astype(dtype), None, (2 * renderings).astype(dtype))

    def _crop_and_render(
        self, patches: Patch, poses: Pose, models: ObjectArrays, rolls: Array
    ) -> tuple[Array, Array, View]:
        """Return the crops around `poses`, the renderings of `poses`, and the views of both."""
        size = self.method.crop_size

        def create_view(intrinsics: Array, pose: Pose, model: ObjectArrays, roll: Array) -> View:
            box = project_bounding_box(pose, intrinsics, model)
            return create_facing_view(intrinsics, box, size, self.method.crop_margin, roll)

        views = jax.vmap(create_view)(patches.intrinsics, poses, models, rolls)
        renderings = map_examples(
            lambda example: render_coordinates(*example, size=size, with_appearance=self._reads_appearance),
            (poses, views, models),
        )
        return jax.vmap(partial(sample_color, size=size))(patches, views), renderings, views

    def initialize_variables(self, key: Array) -> Collections:
        size = self.method.crop_size
        network_inputs = self._create_network_inputs(
            jnp.zeros((1, size, size, 3)), jnp.zeros((1, size, size, 9 if self._reads_appearance else 4))
        )
        return dict(self.network.init(key, network_inputs, jnp.zeros(1, int), Mode()))

    def _create_training_examples(
        self, patches: Patch, models: ObjectArrays, keys: Array, augmentation: Augmentation
    ) -> tuple[HybridInputs, Array, TrainingTargets]:
        """Return the network's inputs, the renderings of perturbed poses in them, and the targets."""
        box_keys, color_keys, pose_keys = jax.vmap(partial(jax.random.split, num=3), out_axes=1)(keys)
        initial_poses = jax.vmap(partial(perturb_pose, magnitude=self.method.refiner_noise))(
            pose_keys, Pose(patches.rotation, patches.translation), models
        )
        _, rolls = jax.vmap(augmentation.augment_box)(box_keys, patches.box)
        colors, renderings, views = self._crop_and_render(patches, initial_poses, models, rolls)
        colors = jax.vmap(augmentation.augment_colors)(color_keys, colors)
        targets = jax.vmap(compute_flow_targets)(patches, views, renderings, models)
        return self._create_network_inputs(colors, renderings), renderings, targets

    def compute_loss(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> Loss:
        object_indices, models = inputs.objects.select_rows(inputs.patches.object_id)
        examples = self._create_training_examples(inputs.patches, models, keys, context.augmentation)
        network_inputs, renderings, targets = examples
        outputs, updates = self.network.apply(
            inputs.variables[self.name], network_inputs, object_indices, context.mode, mutable=["batch_stats"]
        )
        flows = jax.vmap(convert_to_flow)(outputs, renderings)
        return compute_batch_loss(self.method, flows, targets, models, keys, updates)

    def create_input_images(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> InputImages:
        _, models = inputs.objects.select_rows(inputs.patches.object_id)
        examples = self._create_training_examples(inputs.patches, models, keys, context.augmentation)
        network_inputs, renderings, targets = examples
        images = convert_to_images(network_inputs, targets, models)
        return images._replace(rendering=renderings[..., 3:4] * (0.5 + 0.5 * renderings[..., :3]))

    def iterate_fits(self, inputs: PipelineInputs, poses: Pose, step_count: int) -> FlowFit:
        """Render and compare `step_count` times from `poses` [batch], and return the fits [step, batch]."""
        object_indices, models = inputs.objects.select_rows(inputs.patches.object_id)

        def take_step(poses: Pose, roll: Array) -> tuple[Pose, FlowFit]:
            rolls = jnp.full(len(object_indices), roll)
            colors, renderings, views = self._crop_and_render(inputs.patches, poses, models, rolls)
            network_inputs = self._create_network_inputs(colors, renderings)
            outputs: Any = self.network.apply(inputs.variables[self.name], network_inputs, object_indices, Mode())
            fits = jax.vmap(fit_pose_to_flow)(poses, jax.vmap(convert_to_flow)(outputs, renderings), views, models)
            return fits.pose, fits

        return jax.lax.scan(take_step, poses, jnp.asarray(VIEW_ROLL * np.sin(_GOLDEN_ANGLE * np.arange(step_count))))[1]

    def refine_poses(self, inputs: PipelineInputs, hypotheses: PoseHypotheses) -> PoseHypotheses:
        """Refine one hypothesis per example. If it has no covariance, it gets that of the last fit."""
        step_count, (_, models) = self.method.refiner_steps, inputs.objects.select_rows(inputs.patches.object_id)
        fits = self.iterate_fits(inputs, jax.tree.map(lambda x: x.squeeze(1), hypotheses.pose), step_count)
        is_averaged = np.arange(step_count) >= step_count // 2
        weights = jnp.asarray(is_averaged / is_averaged.sum())
        poses = jax.vmap(average_poses, (1, None, 0))(fits.pose, weights, models.centers)
        covariances = fits.covariance[-1, :, None] if hypotheses.covariance is None else hypotheses.covariance
        return hypotheses._replace(pose=jax.tree.map(lambda x: x[:, None], poses), covariance=covariances)
