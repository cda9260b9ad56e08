"""The hybrid's coordinate network, as a `TrainingStage` and a `CoarseEstimator`."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.cameras import back_project, create_pixel_grid
from posejax.geometry.numerics import matmul, sum_unrolled
from posejax.geometry.transforms import average_poses
from posejax.inputs.augment import Augmentation
from posejax.inputs.crops import View, compute_target_coordinates, create_facing_view, sample_color, sample_maps
from posejax.layers.basic import Mode
from posejax.layers.hybrid import STRIDE, Correspondences, HybridInputs
from posejax.methods.base import InputImages
from posejax.methods.hybrid.losses import TrainingTargets, compute_losses
from posejax.methods.hybrid.pose_fitting import fit_pose, project_bounding_box
from posejax.pipeline.objects import ObjectArrays, find_nearest_symmetric_pose
from posejax.pipeline.protocols import Collections, Loss, PipelineInputs, PoseEstimate, PoseHypotheses, TrainingContext
from posejax.registration.matching import Evidence, create_coordinate_evidence
from posejax.registration.surfaces import SurfaceModel
from posejax.types import Patch, Pose

if TYPE_CHECKING:
    from posejax.methods.hybrid.method import Hybrid

VIEW_ROLL = 0.3  # the largest roll of a test-time view, in radians
_AGREEMENT_THRESHOLD = 0.15  # between the poses of two views, in diameters
_ERROR_TO_SIGMA, _MIN_SIGMA = 2.0, 0.15  # of a predicted coordinate in the search. The minimum is in radii.


def normalize_colors(colors: Array) -> Array:
    """Map `colors` in [0, 1] to the networks' input range."""
    return 4 * colors - 2


def convert_to_images(inputs: HybridInputs, targets: TrainingTargets, models: ObjectArrays) -> InputImages:
    """Return a batch of the network's `inputs` and `targets` for display."""
    image = inputs.image.astype(float)
    grid_shape = image[:, ::STRIDE, ::STRIDE].shape[:3]
    return InputImages(
        (image[..., :3] + 2) / 4,
        models.color_points(targets.coordinates).reshape(*grid_shape, 3),
        targets.mask.reshape(grid_shape),
        None if inputs.cloud is None else image[..., 4] * (0.6 - image[..., 3] / 6),
    )


def compute_batch_loss(
    method: "Hybrid", outputs: Any, targets: TrainingTargets, models: ObjectArrays, keys: Array, updates: Any
) -> Loss:
    """Return the weighted sum of the batch means of `compute_losses`."""
    pose_weights = {"step": method.step_weight, "monte_carlo": method.monte_carlo_weight}
    weights = {"coordinates": 1.0, "uncertainty": 0.02, "foreground": 0.3}
    weights |= {name: weight for name, weight in pose_weights.items() if weight}
    terms = jax.tree.map(
        jnp.mean, jax.vmap(partial(compute_losses, term_names=weights))(outputs, targets, models, keys)
    )
    return Loss(jnp.sum(jnp.array([weight * terms[name] for name, weight in weights.items()])), terms, dict(updates))


@dataclass(frozen=True)
class CoordinateEstimator:
    """Predicts an object coordinate for each cell of a crop, and fits a pose to them."""

    method: "Hybrid"
    budget_fraction: float = 1.0

    name = "pose"
    requires_frames = False

    def _create_view(self, patch: Patch, box: Array, roll: Array) -> View:
        return create_facing_view(patch.intrinsics, box, self.method.crop_size, self.method.crop_margin, roll)

    def _create_network_inputs(self, color: Array, depth: Array, view: View, radius: Array) -> HybridInputs:
        image, size, dtype = normalize_colors(color), self.method.crop_size, self.method.dtype
        if not self.method.use_depth:
            return HybridInputs(image.astype(dtype), None)
        # The reference is the lower tercile of the central depths, which lies on the object even if it is thin.
        valid, center = depth > 0, slice(size // 4, 3 * size // 4, size // 16)
        samples = jnp.sort(jnp.where(valid, depth, jnp.inf)[center, center].ravel())
        reference = samples[jnp.isfinite(samples).sum() // 3]
        reference = jnp.where(jnp.isfinite(reference), reference, depth.sum() / jnp.maximum(valid.sum(), 1))
        relative_depth = jnp.where(valid, (depth - reference) / radius, 0)
        bounded_depth = 3 * relative_depth / (1 + jnp.abs(relative_depth))
        image = jnp.concatenate([image, bounded_depth[..., None], valid[..., None]], axis=-1)
        xy = back_project(view.intrinsics, create_pixel_grid(size, size), reference / radius)[::4, ::4, :2]
        cloud = jnp.concatenate([xy, jnp.clip(relative_depth[::4, ::4, None], -1.5, 1.5)], axis=-1)
        # A grid has many equal distances. Quantized, they are exact, so neighbor selection is the same on any device.
        return HybridInputs(image.astype(dtype), jnp.round(64 * cloud) / 64)

    def initialize_variables(self, key: Array) -> Collections:
        size, use_depth = self.method.crop_size, self.method.use_depth
        image = jnp.zeros((1, size, size, 5 if use_depth else 3))
        cloud = jnp.zeros((1, size // 4, size // 4, 3)) if use_depth else None
        return dict(self.method.network.init(key, HybridInputs(image, cloud), jnp.zeros(1, int), Mode()))

    def _create_training_example(
        self, patch: Patch, model: ObjectArrays, key: Array, augmentation: Augmentation
    ) -> tuple[HybridInputs, TrainingTargets]:
        size, (box_key, color_key, depth_key) = self.method.crop_size, jax.random.split(key, 3)
        view = self._create_view(patch, *augmentation.augment_box(box_key, patch.box))
        color = augmentation.augment_colors(color_key, sample_color(patch, view, size))
        depth = augmentation.augment_depths(depth_key, sample_maps(patch, view, size).depth)
        grid, pose = view.subsample(STRIDE), view.to_view(Pose(patch.rotation, patch.translation))
        targets = TrainingTargets(*compute_target_coordinates(patch, grid, size // STRIDE), pose, grid.intrinsics)
        return self._create_network_inputs(color, depth, view, model.diameters / 2), targets

    def compute_loss(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> Loss:
        object_indices, models = inputs.objects.select_rows(inputs.patches.object_id)
        create_examples = jax.vmap(self._create_training_example, (0, 0, 0, None))
        network_inputs, targets = create_examples(inputs.patches, models, keys, context.augmentation)
        outputs, updates = self.method.network.apply(
            inputs.variables[self.name], network_inputs, object_indices, context.mode, mutable=["batch_stats"]
        )
        return compute_batch_loss(self.method, outputs, targets, models, keys, updates)

    def create_input_images(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> InputImages:
        _, models = inputs.objects.select_rows(inputs.patches.object_id)
        create_examples = jax.vmap(self._create_training_example, (0, 0, 0, None))
        return convert_to_images(*create_examples(inputs.patches, models, keys, context.augmentation), models)

    def _estimate_from_view(
        self, inputs: PipelineInputs, boxes: Array, roll: Array
    ) -> tuple[PoseEstimate, Evidence | None]:
        method = self.method

        def crop_patch(patch: Patch, model: ObjectArrays, box: Array) -> tuple[HybridInputs, Array, View]:
            view = self._create_view(patch, box, roll)
            color, depth = sample_color(patch, view, method.crop_size), sample_maps(patch, view, method.crop_size).depth
            return self._create_network_inputs(color, depth, view, model.diameters / 2), depth, view

        def fit_example(outputs: Correspondences, depth: Array, view: View, model: ObjectArrays) -> PoseEstimate:
            depths = depth[::STRIDE, ::STRIDE].ravel() if method.use_depth else None
            sensor_error = method.sensor_error if method.refine else None
            return fit_pose(outputs, depths, view.subsample(STRIDE), model, method.depth_weight, sensor_error)

        object_indices, models = inputs.objects.select_rows(inputs.patches.object_id)
        network_inputs, depths, views = jax.vmap(crop_patch)(inputs.patches, models, boxes)
        outputs: Any = method.network.apply(inputs.variables[self.name], network_inputs, object_indices, Mode())
        evidence = None
        if models.surfaces is not None:
            evidence = jax.vmap(self._create_evidence)(outputs, views, models.surfaces)
        return jax.vmap(fit_example)(outputs, depths, views, models), evidence

    def _create_evidence(self, outputs: Correspondences, view: View, surface: SurfaceModel) -> Evidence:
        radius, shape = surface.diameter / 2, (self.method.crop_size // STRIDE,) * 2
        foreground, errors = jax.nn.sigmoid(outputs.foreground), radius * jnp.exp(outputs.log_error)
        sigmas = (_ERROR_TO_SIGMA * errors + _MIN_SIGMA * radius).reshape(shape)
        coordinates = radius * outputs.coordinates.reshape(*shape, 3)
        evidence = create_coordinate_evidence(
            view.subsample(STRIDE), foreground.reshape(shape), coordinates, sigmas, surface
        )
        # Labeled images teach the network how the labels differ from the sensor's depth.
        sensor_variance = self.method.sensor_error**2 if self.method.use_depth else 0.0
        network_variance = jnp.square(jnp.sum(foreground * errors) / (foreground.sum() + 1e-9)) + 1e-12
        return evidence._replace(pose_weight=sensor_variance / (sensor_variance + network_variance))

    def estimate_poses(self, inputs: PipelineInputs) -> PoseHypotheses:
        patches, view_count = inputs.patches, self.method.looks
        if view_count == 1:
            estimates, evidence = self._estimate_from_view(inputs, patches.box, jnp.zeros(()))
            return estimates.to_hypotheses(evidence=evidence)
        _, models = inputs.objects.select_rows(patches.object_id)

        def recenter_box(estimate: PoseEstimate, patch: Patch, model: ObjectArrays) -> Array:
            return jnp.where(estimate.valid, project_bounding_box(estimate.pose, patch.intrinsics, model), patch.box)

        def process_view(boxes: Array, index_and_roll: tuple[Array, Array]) -> tuple[Array, Any]:
            index, roll = index_and_roll
            estimates, evidence = self._estimate_from_view(inputs, boxes, roll)
            return jnp.where(index == 0, jax.vmap(recenter_box)(estimates, patches, models), boxes), (
                estimates,
                evidence,
            )

        rolls = jnp.pad(jnp.linspace(-VIEW_ROLL, VIEW_ROLL, view_count - 1) * (view_count > 2), (1, 0))
        _, (estimates, evidence) = jax.lax.scan(process_view, jnp.asarray(patches.box), (jnp.arange(view_count), rolls))
        return jax.vmap(_merge_views, (1, 0))(estimates, models).to_hypotheses(
            evidence=jax.tree.map(lambda x: x[0], evidence)
        )


def _merge_views(estimates: PoseEstimate, model: ObjectArrays) -> PoseEstimate:
    """Return the weighted mean of the `estimates` [view] that agree with the best-scored one."""
    scores = jnp.where(estimates.valid, estimates.score, 0)
    best = jax.tree.map(lambda x: x[jnp.argmax(scores)], estimates)
    poses, distances = jax.vmap(find_nearest_symmetric_pose, (0, None, None))(estimates.pose, best.pose, model)
    agrees = distances < _AGREEMENT_THRESHOLD * model.diameters
    weights = jnp.where(agrees, scores**2, 0)
    weights /= jnp.maximum(sum_unrolled(weights), 1e-30)
    return best._replace(pose=average_poses(poses, weights, model.centers), score=matmul(scores, agrees) / len(scores))
