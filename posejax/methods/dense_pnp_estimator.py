"""The training stage and coarse estimator of the `DensePnP` methods."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posejax import pnp
from posejax.geometry.cameras import create_pixel_grid, project_points
from posejax.geometry.numerics import compute_norm
from posejax.geometry.transforms import transform_points
from posejax.inputs.augment import Augmentation
from posejax.inputs.crops import (
    View,
    compute_target_coordinates,
    create_facing_view,
    create_upright_views,
    sample_color,
)
from posejax.layers.basic import Mode
from posejax.layers.coordinate_head import CoordinateMaps
from posejax.layers.ebb import compute_sobel_gradients
from posejax.methods.base import InputImages
from posejax.ops.convolutions import apply_max_pool
from posejax.ops.noise import sample_uniform
from posejax.pipeline.objects import ObjectArrays
from posejax.pipeline.protocols import Collections, Loss, PipelineInputs, PoseEstimate, PoseHypotheses, TrainingContext
from posejax.pnp.cost import Problem, build_normal_equations, unpack_pose
from posejax.pnp.initializers import initialize_pose
from posejax.pnp.levenberg_marquardt import compute_pose_covariance, take_gauss_newton_step
from posejax.types import Patch, Pose

if TYPE_CHECKING:
    from posejax.methods.dense_pnp import DensePnP

_STRIDE = 4  # of the output grid
_CLAMP_MARGIN = 30 / 64  # In training, projections are clamped this fraction of the grid's size outside it.


class Crop(NamedTuple):
    """The network's input for one region, and the camera of its output grid."""

    image: Array  # [S, S, 3] BGR in [0, 1]
    grid: View
    cell_size: Array  # in patch pixels


def _split_keys(keys: Array) -> Array:
    """Return the keys [3, B] for the crops, the dropout and the pose loss."""
    return jax.vmap(partial(jax.random.split, num=3), out_axes=1)(keys)


def _get_coordinate_scale(model: ObjectArrays) -> Array:
    """Return the unit of each coordinate in meters. The lower bound is for planar objects."""
    return jnp.maximum(model.half_sizes, 0.02 * model.diameters)


@dataclass(frozen=True)
class DensePnPEstimator:
    """Predicts weighted 2D-3D correspondences, and solves PnP on them."""

    method: "DensePnP"

    name = "pose"
    budget_fraction = 1.0
    requires_frames = False

    @property
    def grid_size(self) -> int:
        return self.method.crop_size // _STRIDE

    def initialize_variables(self, key: Array) -> Collections:
        size = self.method.crop_size
        return dict(self.method.network.init(key, jnp.zeros((1, size, size, 3)), Mode()))

    def crop_patch(self, patch: Patch, key: Array | None = None, augmentation: Augmentation | None = None) -> Crop:
        """Crop `patch`. With `key` and `augmentation`, the crop is randomized."""
        size, margin = self.method.crop_size, self.method.crop_margin
        keys: Any = None if key is None else jax.random.split(key)
        box, roll = augmentation.augment_box(keys[0], patch.box) if augmentation else (patch.box, 0.0)
        if self.method.facing:
            view = create_facing_view(patch.intrinsics, box, size, margin, roll)
            grid = view.subsample(_STRIDE)
        else:
            view, grid = create_upright_views(patch.intrinsics, box, size, margin, _STRIDE)
        color = sample_color(patch, view, size)
        color = augmentation.augment_colors(keys[1], color) if augmentation else color
        return Crop(color[..., ::-1].astype(self.method.dtype), grid, patch.intrinsics[0, 0] / grid.intrinsics[0, 0])

    def _get_correspondences(
        self, maps: CoordinateMaps, crop: Crop, model: ObjectArrays, cell_indices: Any
    ) -> tuple[Array, Array, Array]:
        """Return the object points in meters, the grid pixels and the weights at the flat `cell_indices`."""
        arrays = maps.coordinates, maps.logits, create_pixel_grid(self.grid_size, self.grid_size)
        coordinates, logits, pixels = (array.reshape(self.grid_size**2, -1)[cell_indices] for array in arrays)
        if self.method.softmax:
            weights = pnp.softmax_weights(logits, maps.scale)
        else:
            weights = pnp.mean_weights(logits, maps.scale) * crop.cell_size
        return coordinates * _get_coordinate_scale(model) + model.centers, pixels, weights

    def _compute_example_losses(
        self, maps: CoordinateMaps, crop: Crop, patch: Patch, model: ObjectArrays, key: Array
    ) -> dict[str, Array]:
        method, size = self.method, self.grid_size
        targets, mask = compute_target_coordinates(patch, crop.grid, size)
        errors = maps.coordinates.reshape(-1, 3) - (targets - model.centers) / _get_coordinate_scale(model)
        cell_indices = jnp.argsort(sample_uniform(key, (size**2,)))[: method.points] if method.points < size**2 else ...
        points, pixels, weights = self._get_correspondences(maps, crop, model, cell_indices)
        target_pose = crop.grid.to_view(Pose(patch.rotation, patch.translation))
        pose_loss = pnp.pose_loss(
            jax.random.fold_in(key, 0),
            *(points, pixels, crop.grid.intrinsics, weights, target_pose),
            bounds=jnp.array([[-_CLAMP_MARGIN * size], [(1 + _CLAMP_MARGIN) * size - 1]]),
            samples=method.samples,
        )
        terms = {"coordinates": jnp.mean(jnp.abs(errors) * mask[:, None]), "monte_carlo": pose_loss.monte_carlo}
        return terms | ({"derivative": pose_loss.translation + pose_loss.rotation} if method.derivative_weight else {})

    def compute_loss(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> Loss:
        method, patches = self.method, inputs.patches
        _, models = inputs.objects.select_rows(patches.object_id)
        crop_keys, dropout_keys, pose_keys = _split_keys(keys)
        crops = jax.vmap(self.crop_patch, (0, 0, None))(patches, crop_keys, context.augmentation)
        arguments = crops.image, context.mode, dropout_keys if method.dropout else None
        (maps, normalizer), updates = method.network.apply(
            inputs.variables[self.name], *arguments, mutable="batch_stats"
        )
        terms = jax.tree.map(jnp.mean, jax.vmap(self._compute_example_losses)(maps, crops, patches, models, pose_keys))
        total = method.coordinate_weight * terms["coordinates"] + method.derivative_weight * terms.get("derivative", 0)
        return Loss(total + method.monte_carlo_weight * terms["monte_carlo"] / normalizer, terms, dict(updates))

    def create_input_images(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> InputImages:
        patches, shape = inputs.patches, (len(keys), self.grid_size, self.grid_size)
        _, models = inputs.objects.select_rows(patches.object_id)
        crops = jax.vmap(self.crop_patch, (0, 0, None))(patches, _split_keys(keys)[0], context.augmentation)
        targets, mask = jax.vmap(compute_target_coordinates, (0, 0, None))(patches, crops.grid, self.grid_size)
        return InputImages(crops.image[..., ::-1], models.color_points(targets).reshape(*shape, 3), mask.reshape(shape))

    def solve_pose(self, maps: CoordinateMaps, crop: Crop, model: ObjectArrays) -> PoseEstimate:
        """Initialize one example's pose globally, and take three Gauss-Newton steps."""
        points, pixels, weights = self._get_correspondences(maps, crop, model, ...)
        if threshold := self.method.edge_threshold:
            gradients = compute_sobel_gradients(crop.image[None].astype(jnp.float32).mean(axis=-1), "edge")
            weights *= apply_max_pool(apply_max_pool(jnp.hypot(*gradients)[..., None])).reshape(-1, 1) > 8 * threshold
        problem = Problem(points.T, pixels.T, weights.T, crop.grid.intrinsics, pnp.adaptive_delta(pixels, weights))
        packed_pose = jax.lax.fori_loop(
            0, 3, lambda _, pose: take_gauss_newton_step(problem, pose, False), initialize_pose(problem)
        )
        pose, point_weights = unpack_pose(packed_pose), weights.mean(axis=1)
        camera_points = transform_points(pose, points)
        residuals = compute_norm(project_points(crop.grid.intrinsics, camera_points) - pixels) / (self.grid_size / 32)
        weight_behind_camera = jnp.sum(point_weights * (camera_points[:, 2] <= problem.z_min))
        valid = (jnp.sum(point_weights > 0) >= 4) & (weight_behind_camera < 0.01 * point_weights.sum())
        # The weights were trained on `points` cells, and their sum does not depend on the cell count.
        covariance = compute_pose_covariance(build_normal_equations(problem, packed_pose)[0])
        covariance *= min(self.method.points / len(points), 1)
        score = jnp.sum(point_weights / (1 + residuals**2)) / point_weights.sum()
        return PoseEstimate(crop.grid.to_camera(pose), score, valid, crop.grid.covariance_to_camera(covariance))

    def estimate_poses(self, inputs: PipelineInputs) -> PoseHypotheses:
        _, models = inputs.objects.select_rows(inputs.patches.object_id)
        crops = jax.vmap(self.crop_patch)(inputs.patches)
        outputs: Any = self.method.network.apply(inputs.variables[self.name], crops.image, Mode())
        return jax.vmap(self.solve_pose)(outputs[0], crops, models).to_hypotheses()

    def compute_feature_maps(self, inputs: PipelineInputs) -> list[Array]:
        image = jax.vmap(self.crop_patch)(inputs.patches).image
        _, collections = self.method.network.apply(inputs.variables[self.name], image, Mode(), mutable="intermediates")
        activations = collections["intermediates"]["backbone"]
        return [image[..., ::-1], *(activations[f"stage{index}"][0].mean(axis=-1) for index in (1, 2))]
