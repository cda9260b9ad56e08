"""The estimator: it extracts patches, and runs a pipeline in batches of a fixed size."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import batched

import jax
import numpy as np
from numpy.typing import ArrayLike

from posejax import distributed
from posejax.caching import jit_cached
from posejax.geometry.cameras import compute_mask_box
from posejax.geometry.depth_rendering import cast_to_float32
from posejax.geometry.distortion import create_distortion
from posejax.inputs import calibration
from posejax.inputs.calibrated_frames import CalibratedFrame, create_calibrated_frame
from posejax.inputs.frames import check_shape
from posejax.inputs.patches import extract_patch, is_valid_box, stack_patches
from posejax.object_names import ObjectNames, resolve_object_ids
from posejax.pipeline.competition import find_explained_image_pixels, resolve_conflicts
from posejax.pipeline.composition import Pipeline
from posejax.pipeline.initial_poses import (
    InitialPoses,
    PosedRegion,
    check_pose_distances,
    create_posed_region,
    restore_initial_pose,
    validate_poses,
)
from posejax.pipeline.objects import ObjectArrays, pack_objects
from posejax.pipeline.pose_refinement import create_refinement_pipeline
from posejax.pipeline.protocols import DetectionContext, Detector, Observation, PipelineInputs, PoseEstimate, Variables
from posejax.pipeline.regions import assign_object_ids, create_regions
from posejax.pipeline.size_monitor import SizeMonitor
from posejax.pipeline.support_plane import align_with_support_planes
from posejax.registration.surfaces import SurfaceModel, build_surface_models
from posejax.tracking.tracker import Tracker
from posejax.types import CONFIDENCE_THRESHOLD, Objects, Patch, Pose, Prediction, Region, UserError

BATCH_SIZE_PER_DEVICE = 16


@jit_cached(PoseEstimate, Pose, static=["pipeline"])
def predict_batch(pipeline: Pipeline, inputs: PipelineInputs) -> PoseEstimate:
    """Run `pipeline` compiled. Equal pipelines share a compilation."""
    return pipeline.estimate_poses(inputs)


class Estimator:
    """A pipeline with its variables and its object table, on this host's devices."""

    def __init__(
        self,
        pipeline: Pipeline,
        variables: Variables,
        objects: Objects,
        batch_size: int | None = None,
        surfaces: SurfaceModel | None = None,
    ) -> None:
        """`batch_size` is per device. `surfaces` are built on first use if the pipeline needs them."""
        self.pipeline, self.variables, self.objects = pipeline, jax.device_get(variables), objects
        self._devices, self._surfaces = jax.local_devices(), surfaces
        # A CPU registers one example at a time, so a batch would only add a compilation.
        is_sequential = pipeline.input_spec.needs_surfaces and self._devices[0].platform == "cpu"
        self.batch_size = (batch_size or (1 if is_sequential else BATCH_SIZE_PER_DEVICE)) * len(self._devices)
        self._constants_by_device_count: dict[int, tuple[Variables, ObjectArrays]] = {}
        self._size_monitor = SizeMonitor()

    @cached_property
    def object_arrays(self) -> ObjectArrays:
        """The packed object table."""
        if not self.pipeline.input_spec.needs_surfaces:
            return pack_objects(self.objects)
        return pack_objects(self.objects, self._surfaces or build_surface_models(self.objects))

    @cached_property
    def refinement_estimator(self) -> "Estimator":
        """The estimator whose regions are `PosedRegion`s. It raises `UserError` if the pipeline reads no depth."""
        pipeline = create_refinement_pipeline(self.pipeline)
        return Estimator(pipeline, self.variables, self.objects, surfaces=self._surfaces)

    def _get_device_constants(self, device_count: int) -> tuple[Variables, ObjectArrays]:
        """Return the variables and the object arrays, replicated over the first `device_count` devices."""
        if device_count not in self._constants_by_device_count:
            replicated, _ = distributed.get_batch_shardings(self._devices[:device_count])
            constants = jax.device_put((self.variables, self.object_arrays), replicated)
            self._constants_by_device_count[device_count] = constants
        return self._constants_by_device_count[device_count]

    def detect_regions(
        self, observation: Observation, detector: Detector | None = None, object_ids: Sequence[int] | None = None
    ) -> list[Region]:
        """Return the regions of `object_ids`, by default all, that `detector`, by default the pipeline's, finds."""
        if (detector := detector or self.pipeline.detector) is None:
            raise UserError("This run has no segmenter. Give boxes or masks, or train with --with-segmenter.")
        object_ids = sorted(self.objects if object_ids is None else set(object_ids))
        variables, objects = self._get_device_constants(1)
        find_pixels = partial(find_explained_image_pixels, objects)
        context = DetectionContext(variables, self.objects, partial(self._predict_regions, compete=False), find_pixels)
        regions = detector.detect_regions(context, observation, object_ids)
        return [region for region in regions if region.object_id in object_ids]

    def extract_patch(self, observation: Observation, region: Region) -> Patch | None:
        """Return the patch for `region`, or None if its box or mask is empty or outside the image.

        For an initial pose with such a box, it is a patch without depth, so that the pose is kept.
        """
        spec, rgb, mask = self.pipeline.input_spec, observation.rgb, None
        if spec.needs_mask and region.read_mask is None:
            raise UserError("This model needs a mask with each region: use true regions or detections with masks.")
        if region.read_mask and (spec.needs_mask or (spec.needs_surfaces and not region.is_mask_coarse)):
            mask = check_shape(f"Object {region.object_id}", "mask", region.read_mask(), rgb)
            if not is_valid_box(compute_mask_box(mask), rgb.shape):
                return None
        box, depth = region.box, observation.depth
        if not is_valid_box(box, rgb.shape):
            if not spec.needs_initial_pose:
                return None
            box, depth = np.array([0.0, 0, 1, 1]), None
        window = spec.create_window(box, mask, rgb.shape)
        patch = extract_patch(window, rgb, depth, mask, observation.intrinsics, box, region.object_id)
        if spec.needs_initial_pose:
            assert isinstance(region, PosedRegion)
            rotation, translation = cast_to_float32(region.pose)
            patch = patch._replace(rotation=rotation, translation=translation)
        if mask is not None and spec.needs_surfaces and not patch.mask.any():
            return None
        return patch._replace(scene_id=np.int32(observation.scene_id), image_id=np.int32(observation.image_id))

    def _dispatch_batch(self, patches: list[Patch], batch_size: int) -> PoseEstimate:
        """Start one batch, padded to `batch_size` so that every patch count shares a compilation."""
        devices = self._devices[:batch_size]
        variables, objects = self._get_device_constants(len(devices))
        batch = stack_patches(patches + patches[-1:] * (batch_size - len(patches)))
        if len(devices) > 1:
            batch = jax.device_put(batch, distributed.get_batch_shardings(devices)[1])
        return predict_batch(self.pipeline, PipelineInputs(variables, batch, objects))

    def estimate_poses(self, patches: Sequence[Patch], use_batches: bool = True) -> list[Prediction]:
        """Return the prediction for each of `patches` on its own.

        Without `use_batches`, patches run one at a time, which is faster for a few.
        """
        batch_size = self.batch_size if use_batches else 1
        indices_by_shape = defaultdict(list)
        for index, patch in enumerate(patches):
            indices_by_shape[patch.rgb.shape].append(index)
        batches = [batch for indices in indices_by_shape.values() for batch in batched(indices, batch_size)]
        estimates = jax.device_get([self._dispatch_batch([patches[i] for i in batch], batch_size) for batch in batches])
        predictions = [Prediction(int(patch.object_id), None, 0.0) for patch in patches]
        for batch, ((rotations, translations), scores, valid, covariances, size_ratios) in zip(batches, estimates):
            for row in np.flatnonzero(valid[: len(batch)]):
                index = batch[row]
                predictions[index] = predictions[index]._replace(
                    pose=Pose(rotations[row].astype(float), translations[row].astype(float)),
                    score=float(scores[row]),
                    covariance=None if covariances is None else covariances[row].astype(float),
                    size_ratio=None if size_ratios is None else float(size_ratios[row]),
                )
        return predictions

    def predict_patches(
        self, patches: Sequence[Patch], region_scores: Sequence[float], use_batches: bool = True
    ) -> list[Prediction]:
        """Return the prediction for each of `patches`, with its score multiplied by that in `region_scores`.

        In a pipeline with surfaces, the poses of patches with equal scene and image ids compete for their pixels,
        and a score is the verifier's alone. With a `support_axis`, they share a plane.
        """
        predictions = self.estimate_poses(patches, use_batches)
        if self.pipeline.input_spec.needs_surfaces:
            objects, estimate = self._get_device_constants(1)[1], partial(self.estimate_poses, use_batches=use_batches)
            predictions = resolve_conflicts(objects, patches, predictions, estimate)
            self._size_monitor.add_predictions(predictions)
            if self.pipeline.input_spec.needs_initial_pose:
                return list(map(restore_initial_pose, patches, predictions))
            return predictions
        if self.pipeline.support_axis:
            predictions = align_with_support_planes(patches, predictions, self.objects, self.pipeline.support_axis)
        return [p._replace(score=p.score * region_score) for p, region_score in zip(predictions, region_scores)]

    def predict(
        self,
        rgb: ArrayLike,
        intrinsics: ArrayLike,
        depth: ArrayLike | None = None,
        boxes: ArrayLike | None = None,
        masks: Sequence[ArrayLike] | None = None,
        objects: ObjectNames | None = None,
        *,
        initial_poses: InitialPoses | None = None,
        distortion: ArrayLike | None = None,
        distortion_model: str = "opencv",
        is_crop: bool = False,
    ) -> list[Prediction]:
        """Return a prediction for each region of an image. Without regions, return all confident ones, best first.

        Args:
          rgb: [H, W, 3] uint8.
          intrinsics: [3, 3], for this resolution.
          depth: in meters, registered to `rgb`, at any resolution with its aspect ratio. 0 or NaN means not measured.
          boxes: [N, 4]: x, y, width and height in pixels of `rgb`.
          masks: N images [H, W], instead of `boxes` or in addition to them.
          objects: the id or name of the object in each region, optional for a run with one object.
            Without regions: the objects to detect.
          initial_poses: N poses or matrices [4, 4] in meters to refine, instead of `boxes` and `masks`.
            One that cannot be improved is returned unchanged.
          distortion: the lens's coefficients, in OpenCV's order.
          distortion_model: "opencv" or "fisheye", or their names in ROS, Kalibr or RealSense.
          is_crop: accept a principal point that is the center of another resolution.
        """
        needs_depth, matrix = self.pipeline.input_spec.needs_depth, np.asarray(intrinsics, float)
        lens_distortion = create_distortion(distortion, distortion_model)
        frame = create_calibrated_frame(rgb, matrix, depth if needs_depth else None, lens_distortion)
        scale = None if is_crop else calibration.infer_resolution_scale(matrix, frame.source_shape)
        # Depth distinguishes a crop from a resized image: only in the crop does the object have its mesh's size.
        if scale is None or (needs_depth and calibration.is_measurable_scale(scale)):
            predictions = self.predict_frame(frame, boxes, masks, objects, initial_poses=initial_poses)
            if scale is None or not calibration.has_scaled_projections(predictions, self.objects, matrix, scale):
                return predictions
        message = calibration.format_resolution_mismatch(matrix, frame.source_shape)
        raise UserError(f"{message} If the image is a crop and they are correct, pass is_crop=True.")

    def predict_frame(
        self,
        frame: CalibratedFrame,
        boxes: ArrayLike | None = None,
        masks: Sequence[ArrayLike | None] | None = None,
        objects: ObjectNames | None = None,
        *,
        initial_poses: InitialPoses | None = None,
        min_score: float = CONFIDENCE_THRESHOLD,
    ) -> list[Prediction]:
        """Run `predict` on a calibrated frame. Given and returned boxes and masks are in the sensor's image.

        `min_score` applies only to the regions of the pipeline's detector.
        """
        if initial_poses is not None and (boxes is not None or masks is not None):
            raise UserError("Give `initial_poses`, or `boxes` and `masks`, not both.")
        estimator = self if initial_poses is None else self.refinement_estimator
        if self.pipeline.input_spec.needs_depth and frame.depth is None:
            raise UserError("This model needs `depth` in meters. For images without depth, train hybrid_rgb.")
        observation = Observation(lambda: (frame.rgb, frame.depth), frame.intrinsics)
        object_ids = None if objects is None else resolve_object_ids(self.objects, objects)
        if boxes is not None or masks is not None:
            regions, source_boxes = create_regions(frame, self.objects, boxes, masks, object_ids)
            return [p._replace(box=box) for p, box in zip(self._predict_regions(observation, regions), source_boxes)]
        if initial_poses is None:
            regions = self.detect_regions(observation, object_ids=object_ids)
        else:
            assert frame.depth is not None
            check_pose_distances(poses := validate_poses(initial_poses), frame.depth, "initial_poses", "meters")
            models = map(self.objects.__getitem__, assign_object_ids(self.objects, object_ids, len(poses)))
            regions = [create_posed_region(model, pose, frame.intrinsics) for model, pose in zip(models, poses)]
        predictions = [
            prediction._replace(box=frame.undistortion.distort_box(region.box)) if frame.undistortion else prediction
            for prediction, region in zip(estimator._predict_regions(observation, regions), regions)
        ]
        if initial_poses is not None:
            return predictions
        return sorted((p for p in predictions if p.score >= min_score), key=lambda prediction: -prediction.score)

    def _predict_regions(
        self, observation: Observation, regions: Sequence[Region], compete: bool = True
    ) -> list[Prediction]:
        patches = {region: patch for region in regions if (patch := self.extract_patch(observation, region))}
        scores, use_batches = [region.score for region in patches], len(patches) > self.batch_size // 2
        estimate = partial(self.predict_patches, region_scores=scores) if compete else self.estimate_poses
        predictions = dict(zip(patches, estimate(list(patches.values()), use_batches=use_batches)))
        return [
            predictions.get(region, Prediction(region.object_id, None, 0.0))._replace(box=region.box)
            for region in regions
        ]

    def create_tracker(
        self, objects: ObjectNames | None = None, *, detection_interval: int = 300, max_lost_frames: int = 300
    ) -> Tracker:
        """Return a tracker for the frames of one RGB-D camera. `Tracker` describes the arguments."""
        return Tracker(self, objects, detection_interval, max_lost_frames)
