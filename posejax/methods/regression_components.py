"""The training stages and pipeline components of the `Regression` methods."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.transforms import compose_poses, convert_rotation_vector_to_matrix, invert_pose, transform_points
from posejax.layers.basic import Mode
from posejax.methods.base import InputImages
from posejax.methods.point_losses import confidence_loss, mean_distances
from posejax.pipeline.objects import ObjectArrays
from posejax.pipeline.protocols import Collections, Loss, PipelineInputs, PoseEstimate, PoseHypotheses, TrainingContext
from posejax.types import Patch, Pose, UserError

if TYPE_CHECKING:
    from posejax.methods.regression import Regression, Sample

_EMBEDDING_WIDTH = 32


def _get_loss_targets(samples: "Sample", patches: Patch, models: ObjectArrays) -> tuple[Array, Array, Array]:
    """Return the model points, their ground-truth positions in the cloud's frame, and the symmetry flags."""
    poses = jax.vmap(compose_poses)(samples.camera_to_cloud, Pose(patches.rotation, patches.translation))
    return models.points, jax.vmap(transform_points)(poses, models.points), models.symmetric


def _create_input_images(
    method: "Regression", inputs: PipelineInputs, keys: Array, context: TrainingContext
) -> InputImages:
    """Return the crops, and at the pixels of the sampled points, their depths and their labeled object coordinates."""
    patches, size = inputs.patches, method.crop_size
    _, models = inputs.objects.select_rows(patches.object_id)
    samples = jax.vmap(method.sample, (0, 0, None))(patches, keys, context.augmentation)
    poses = jax.vmap(compose_poses)(samples.camera_to_cloud, Pose(patches.rotation, patches.translation))
    colors = models.color_points(jax.vmap(transform_points)(jax.vmap(invert_pose)(poses), samples.cloud))
    depths = samples.cloud[..., 2:] - samples.cloud[..., 2:].mean(axis=1, keepdims=True)
    values = jnp.concatenate([colors, jnp.clip(0.6 - depths / models.diameters[:, None, None], 0.1, 1)], axis=-1)
    planes = jax.vmap(lambda pixels, x: jnp.zeros((size**2, 4)).at[pixels].set(x))(samples.pixels, values)
    planes = planes.reshape(-1, size, size, 4)
    return InputImages(method.restore_colors(samples.image), planes[..., :3], planes[..., 3] > 0, planes[..., 3])


def _to_camera_frame(camera_to_cloud: Pose, poses: Pose) -> Pose:
    return jax.vmap(compose_poses)(jax.vmap(invert_pose)(camera_to_cloud), poses)


@dataclass(frozen=True)
class RegressionEstimator:
    """The pose network, as a `TrainingStage` and a `CoarseEstimator`."""

    method: "Regression"

    name = "pose"
    requires_frames = False

    @property
    def budget_fraction(self) -> float:
        return 1 - self.method.refiner_share

    def initialize_variables(self, key: Array) -> Collections:
        size, count = self.method.crop_size, self.method.points
        arrays = jnp.zeros((1, size, size, 3)), jnp.zeros((1, count), int), jnp.zeros((1, count, 3)), jnp.zeros(1, int)
        return dict(self.method.network.init(jax.random.split(key)[0], *arrays, Mode()))

    def compute_loss(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> Loss:
        object_indices, models = inputs.objects.select_rows(inputs.patches.object_id)
        samples = jax.vmap(self.method.sample, (0, 0, None))(inputs.patches, keys, context.augmentation)
        dropout_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 6) if self.method.dropout else None
        (hypotheses, _), updates = self.method.network.apply(
            inputs.variables[self.name],
            *samples[:3],
            object_indices,
            context.mode,
            dropout_keys,
            mutable=["batch_stats"],
        )
        targets = _get_loss_targets(samples, inputs.patches, models)
        total, distance = confidence_loss(hypotheses, *targets, self.method.confidence_weight, self.method.shape_weight)
        return Loss(total, {"distance": distance}, dict(updates))

    def create_input_images(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> InputImages:
        return _create_input_images(self.method, inputs, keys, context)

    def estimate_poses(self, inputs: PipelineInputs) -> PoseHypotheses:
        object_indices, _ = inputs.objects.select_rows(inputs.patches.object_id)
        samples = jax.vmap(self.method.sample)(inputs.patches)
        poses, confidences, embeddings = self.method.regress_pose(inputs.variables[self.name], samples, object_indices)
        estimates = PoseEstimate(_to_camera_frame(samples.camera_to_cloud, poses), confidences, samples.valid)
        return estimates.to_hypotheses((samples.cloud, samples.camera_to_cloud, embeddings, object_indices))


@dataclass(frozen=True)
class RegressionRefiner:
    """The refinement network, as a `TrainingStage` and a `Refiner`. It reads `RegressionEstimator`'s features."""

    method: "Regression"

    name = "refiner"
    requires_frames = False

    @property
    def budget_fraction(self) -> float:
        return self.method.refiner_share

    def initialize_variables(self, key: Array) -> Collections:
        cloud, embeddings = (jnp.zeros((1, self.method.points, width)) for width in (3, _EMBEDDING_WIDTH))
        return dict(self.method.refiner.init(jax.random.split(key)[1], cloud, embeddings, jnp.zeros(1, int), Mode()))

    def _perturb_pose(self, pose: Pose, key: Array, center: Array) -> Pose:
        """Add noise about `center`, because the pose network is more accurate on its training frames than on others."""
        rotation_noise, translation_noise, (log_scale, *_) = jax.random.normal(jax.random.fold_in(key, 5), (3, 3))
        scale = self.method.refiner_noise * jnp.exp(0.8 * log_scale) / 3**0.5
        rotation = convert_rotation_vector_to_matrix(jnp.deg2rad(scale) * rotation_noise)
        noise = compose_poses(Pose(rotation, center + scale * translation_noise / 1000), Pose(jnp.eye(3), -center))
        return compose_poses(pose, noise)

    def compute_loss(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> Loss:
        method, updates = self.method, dict[str, Any]()
        if not method.refiner_steps:
            raise UserError("model.refiner_steps must be positive to train a refiner. For none, set refiner_share=0.")
        object_indices, models = inputs.objects.select_rows(inputs.patches.object_id)
        samples = jax.vmap(method.sample, (0, 0, None))(inputs.patches, keys, context.augmentation)
        poses, _, embeddings = method.regress_pose(inputs.variables[RegressionEstimator.name], samples, object_indices)

        def predict_correction(cloud: Array) -> Any:
            collections = inputs.variables[self.name] | updates
            correction, new_statistics = method.refiner.apply(
                collections, cloud, embeddings, object_indices, context.mode, mutable=["batch_stats"]
            )
            updates.update(new_statistics)
            return correction

        initial_poses = jax.vmap(self._perturb_pose)(poses, keys, models.centers)
        iterates = method.refinements(predict_correction, initial_poses, samples.cloud)
        poses = jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=1), *iterates)
        targets = _get_loss_targets(samples, inputs.patches, models)
        distances = mean_distances(poses, *targets, method.shape_weight).mean(axis=0)
        return Loss(distances.sum(), {"distance": distances[-1]}, updates)

    def create_input_images(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> InputImages:
        return _create_input_images(self.method, inputs, keys, context)

    def refine_poses(self, inputs: PipelineInputs, hypotheses: PoseHypotheses) -> PoseHypotheses:
        def refine_batch(poses: Pose, features: Any) -> Pose:
            cloud, camera_to_cloud, embeddings, object_indices = features

            def predict_correction(points: Array) -> Any:
                return self.method.refiner.apply(
                    inputs.variables[self.name], points, embeddings, object_indices, Mode()
                )

            *_, poses = self.method.refinements(
                predict_correction, jax.vmap(compose_poses)(camera_to_cloud, poses), cloud
            )
            return _to_camera_frame(camera_to_cloud, poses)

        return hypotheses.map_poses(refine_batch, hypotheses.features)
