"""The base of DenseFusion and the RGB-D paper: poses regressed from a colored point cloud, then refined."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.cameras import back_project, create_pixel_grid
from posejax.geometry.transforms import compose_poses, invert_pose, transform_points
from posejax.inputs.augment import Augmentation
from posejax.inputs.crops import compute_tight_box, create_facing_view, sample_color, sample_maps
from posejax.inputs.point_sampling import sample_pixels
from posejax.layers.basic import Mode
from posejax.methods.base import check_field
from posejax.methods.point_losses import decode_poses
from posejax.methods.regression_components import RegressionEstimator, RegressionRefiner
from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.protocols import Collections, TrainingStage
from posejax.types import Patch, PatchSpec, Pose, UserError

_IMAGENET_MEAN, _IMAGENET_DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_CENTERED_UNIT = 0.05  # meters
_TRANSLATION_NOISE = 0.03  # DenseFusion's augmentation, in meters


class Sample(NamedTuple):
    """The networks' inputs for one region."""

    image: Array  # [H, W, 3], normalized
    pixels: Array  # [N] flat indices
    cloud: Array  # [N, 3] in meters
    camera_to_cloud: Pose
    valid: Array  # whether any masked pixel has depth


@dataclass(frozen=True)
class Regression:
    """A method whose subclass supplies the two networks.

    `network(image, pixels, cloud, object_index, mode, dropout_keys, best_only)` returns `PointHypotheses` and the
    color embeddings. `refiner(cloud, embeddings, object_index, mode)` returns a quaternion and a translation.
    """

    object_count: int
    crop_size: int = 64
    crop_margin: float = 1.2  # the crop's size divided by the mask's longer side
    snapped_crops: bool = False  # DenseFusion's unresized crops, which cannot be batched for training
    byte_colours: bool = False  # As in DenseFusion, values in [0, 255] are normalized as if they were in [0, 1].
    centred: bool = True  # The cloud is in a facing view, with zero mean. Otherwise it is in the camera frame.
    quaternions: bool = False  # as in DenseFusion. Unlike two axes, they are discontinuous in the rotation.
    points: int = 500
    dropout: bool = False
    confidence_weight: float = 0.01
    shape_weight: float = 0.0  # of ADD-S in the loss of an object without symmetries. ADD has the remaining weight.
    refiner_share: float = 0.25  # Its fraction of the training budget. With 0 there is no refiner.
    refiner_steps: int = 2
    refiner_noise: float = 5.0  # the typical perturbation of its training poses, in degrees and in millimeters
    dtype: str = "float32"

    prediction_settings = ("refiner_steps", "dtype")
    ambiguous_torch_settings: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        check_field(self, "crop_size", self.crop_size > 0 and self.crop_size % 8 == 0, "a positive multiple of 8")
        check_field(self, "crop_margin", self.crop_margin > 0, "positive")
        check_field(self, "points", self.points >= 64, "at least 64")
        check_field(self, "shape_weight", 0 <= self.shape_weight <= 1, "in [0, 1]")
        check_field(self, "refiner_share", 0 <= self.refiner_share < 1, "in [0, 1)")

    @property
    def network(self) -> nn.Module:
        raise NotImplementedError

    @property
    def refiner(self) -> nn.Module:
        raise NotImplementedError

    @property
    def unit(self) -> float:
        """The networks' unit of length, in meters."""
        return _CENTERED_UNIT if self.centred else 1.0

    @property
    def rotation_size(self) -> int:
        """The number of outputs that represent a rotation."""
        return 4 if self.quaternions else 6

    @property
    def stages(self) -> Sequence[TrainingStage]:
        estimator = RegressionEstimator(self)
        return [estimator, RegressionRefiner(self)] if self.refiner_share else [estimator]

    @property
    def pipeline(self) -> Pipeline:
        patch_spec = None if self.snapped_crops else PatchSpec(2 * self.crop_size, 1.6 * self.crop_margin)
        input_spec = InputSpec(patch_spec, needs_depth=True, needs_mask=True)
        refiners = (RegressionRefiner(self),) if self.refiner_share and self.refiner_steps else ()
        return Pipeline(input_spec, RegressionEstimator(self), refiners)

    def get_defaults(self, mesh_only: bool) -> Mapping[str, Any]:
        return {"steps": 20_000, "optimiser.learning_rate": 1e-3}

    def infer_torch_config(self, state_keys: Mapping[str, Collection[str]], benchmark: str) -> Mapping[str, Any]:
        refiner_share = self.refiner_share if RegressionRefiner.name in state_keys else 0.0
        return {"model.centred": False, "model.quaternions": True, "model.refiner_share": refiner_share}

    def sample(self, patch: Patch, key: Array | None = None, augmentation: Augmentation | None = None) -> Sample:
        """Crop `patch` and sample its point cloud. With `key` and `augmentation`, both are randomized."""
        keys: Any = None if key is None else jax.random.split(key, 5)
        if self.snapped_crops:
            if augmentation:
                raise UserError("Crops that are not resized cannot be batched. Train without model.snapped_crops.")
            rotation, intrinsics = jnp.eye(3), patch.intrinsics
            color, depth, mask = patch.rgb / 255, patch.depth * patch.depth_unit, patch.mask
        else:
            box = compute_tight_box(patch.mask)
            box, roll = augmentation.augment_box(keys[0], box) if augmentation else (box, 0.0)
            rotation, intrinsics = view = create_facing_view(
                patch.intrinsics, box, self.crop_size, self.crop_margin, roll
            )
            color = sample_color(patch, view, self.crop_size)
            depth, _, mask = sample_maps(patch, view, self.crop_size)
        jitter: Any = 0.5
        if augmentation:
            color, depth = augmentation.augment_colors(keys[1], color), augmentation.augment_depths(keys[2], depth)
            jitter = jax.random.uniform(keys[3], (self.points,))
        candidates = mask & (depth > 0)
        pixels = sample_pixels(candidates, self.points, jitter)
        cloud = back_project(intrinsics, create_pixel_grid(*depth.shape).reshape(-1, 2)[pixels], depth.ravel()[pixels])
        if self.centred:
            view_to_cloud = Pose(jnp.eye(3), -cloud.mean(axis=0))
        else:
            noise = jax.random.uniform(keys[4], (3,), minval=-1) if augmentation else jnp.zeros(3)
            view_to_cloud = Pose(rotation.T, _TRANSLATION_NOISE * noise)
        image = (color * (255 if self.byte_colours else 1) - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        camera_to_cloud = compose_poses(view_to_cloud, Pose(rotation, jnp.zeros(3)))
        cloud = transform_points(view_to_cloud, cloud)
        return Sample(image.astype(self.dtype), pixels, cloud, camera_to_cloud, candidates.any())

    def restore_colors(self, image: Array) -> Array:
        """Return the colors in [0, 1] of the `image` of a `Sample`."""
        return (image * _IMAGENET_DEVIATION + _IMAGENET_MEAN) / (255 if self.byte_colours else 1)

    def regress_pose(
        self, collections: Collections, samples: Sample, object_indices: Array
    ) -> tuple[Pose, Array, Array]:
        """Return the most confident pose in the cloud's frame, its confidence, and the color embeddings."""
        outputs: Any = self.network.apply(collections, *samples[:3], object_indices, Mode(), best_only=True)
        (rotations, anchors, offsets, logits), embeddings = outputs
        return decode_poses(rotations[:, 0], (anchors + offsets)[:, 0]), nn.sigmoid(logits[:, 0]), embeddings

    def refinements(self, predict_correction: Callable[[Array], Any], pose: Pose, cloud: Array) -> Iterator[Pose]:
        """Yield the pose after each step. The refiner reads `cloud` in the object frame, so it right-multiplies."""
        for _ in range(self.refiner_steps):
            pose = jax.lax.stop_gradient(pose)
            correction = predict_correction(jax.vmap(transform_points)(jax.vmap(invert_pose)(pose), cloud))
            pose = jax.vmap(compose_poses)(pose, decode_poses(*correction))
            yield pose
