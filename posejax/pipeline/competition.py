"""Competition between the poses in one image, so that no two explain the same measured surface."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.caching import jit_cached
from posejax.geometry.cameras import back_project, compute_window_intrinsics, create_pixel_grid
from posejax.geometry.depth_rendering import cast_to_float32
from posejax.geometry.transforms import transform_points
from posejax.pipeline.objects import ObjectArrays
from posejax.pipeline.protocols import Observation
from posejax.registration.measurements import compute_tolerance
from posejax.registration.search import find_nearest_points
from posejax.registration.vectors import dot_columns, gather_columns
from posejax.types import CONFIDENCE_THRESHOLD, AnyArray, Patch, Pose, Prediction

_MAX_OVERLAP = 0.35  # the fraction of a pose's pixels that better poses may explain
# A pose below this score is estimated again if better poses explain over this fraction of its box.
_RETRY_SCORE, _RETRY_BOX_FRACTION = 0.9, 0.15
_MAX_RETRY_COUNT = 2
_IMAGE_SHAPE = (720, 960)


@jit_cached()
def _compute_explained_mask(objects: Any, object_id: AnyArray, pose: Pose, depth: Array, intrinsics: Array) -> Array:
    surface = jax.tree.map(lambda column: column[jnp.argmax(objects.ids == object_id)], objects.surfaces)
    points = back_project(intrinsics, create_pixel_grid(*depth.shape), depth).reshape(-1, 3).T
    centered_pose = Pose(pose.rotation, transform_points(pose, surface.center))
    _, offsets, indices = find_nearest_points(surface, centered_pose, points)
    tolerance = 1.5 * compute_tolerance(surface.diameter, centered_pose.translation[2])
    is_near = jnp.abs(dot_columns(offsets, gather_columns(surface.normals, indices))) < tolerance
    is_near &= dot_columns(offsets, offsets) < jnp.square(tolerance + 0.015 * surface.diameter)
    return is_near.reshape(depth.shape) & (depth > 0)


def find_explained_pixels(
    objects: ObjectArrays, prediction: Prediction, depth: AnyArray, intrinsics: np.ndarray
) -> np.ndarray:
    """Return the pixels of `depth` whose points lie on the surface of the object at the predicted pose."""
    arrays = cast_to_float32((prediction.pose, depth, intrinsics))
    return np.asarray(_compute_explained_mask(objects, np.int32(prediction.object_id), *arrays))


def find_explained_image_pixels(objects: ObjectArrays, observation: Observation, prediction: Prediction) -> np.ndarray:
    """Apply `find_explained_pixels` to a whole image at a fixed resolution, so that no size needs a compilation."""
    assert observation.depth is not None
    steps = np.divide(observation.depth.shape, _IMAGE_SHAPE)
    grid = np.ix_(*(((np.arange(size) + 0.5) * step).astype(int) for size, step in zip(_IMAGE_SHAPE, steps)))
    intrinsics = compute_window_intrinsics(observation.intrinsics, (steps[::-1] - 1) / 2, steps[::-1])
    mask = find_explained_pixels(objects, prediction, observation.depth[grid], intrinsics)
    return mask[
        np.ix_(*(((np.arange(size) + 0.5) / step).astype(int) for size, step in zip(observation.depth.shape, steps)))
    ]


class _Image:
    """The patches of one image, and the poses that have been accepted for them."""

    def __init__(self, objects: ObjectArrays) -> None:
        self._objects, self._winners = objects, list[tuple[Prediction, np.ndarray, float]]()
        self._ids, self._centers, self._diameters = jax.device_get((objects.ids, objects.centers, objects.diameters))

    def _get_sphere(self, prediction: Prediction) -> tuple[np.ndarray, float]:
        assert prediction.pose is not None
        index = np.searchsorted(self._ids, prediction.object_id)
        return prediction.pose.rotation @ self._centers[index] + prediction.pose.translation, 0.6 * self._diameters[
            index
        ]

    def _find_pixels(self, prediction: Prediction, patch: Patch) -> np.ndarray:
        return find_explained_pixels(self._objects, prediction, patch.depth * patch.depth_unit, patch.intrinsics)

    def accept_pose(self, prediction: Prediction) -> None:
        if prediction.score >= CONFIDENCE_THRESHOLD:
            self._winners.append((prediction, *self._get_sphere(prediction)))

    def find_claimed_pixels(self, patch: Patch) -> np.ndarray:
        """Return the pixels of `patch` that accepted poses explain. Those far from its box may be omitted."""
        claimed = np.zeros(patch.depth.shape, bool)
        for winner, center, radius in self._winners:
            x, y, z = patch.intrinsics @ center
            offsets = np.abs([x, y] - z * (patch.box[:2] + patch.box[2:] / 2)) - z * patch.box[2:] / 2
            if offsets.max() < radius * patch.intrinsics[0, 0]:
                claimed |= self._find_pixels(winner, patch)
        return claimed

    def compute_overlap(self, prediction: Prediction, patch: Patch, claimed: np.ndarray) -> float:
        """Return the fraction of the pixels that `prediction` explains which are `claimed`."""
        if not claimed.any():
            return 0.0
        pixels = self._find_pixels(prediction, patch)
        return float(claimed[pixels].mean()) if pixels.any() else 0.0


def _compute_box_fraction(box: np.ndarray, pixels: np.ndarray) -> float:
    (left, top), (right, bottom) = np.maximum([box[:2], box[:2] + box[2:] + 1], 0).astype(int)
    return np.count_nonzero(pixels[top:bottom, left:right]) / max((right - left) * (bottom - top), 1)


def resolve_conflicts(
    objects: ObjectArrays,
    patches: Sequence[Patch],
    predictions: Sequence[Prediction],
    estimate_poses: Callable[[list[Patch]], list[Prediction]],
) -> list[Prediction]:
    """Return `predictions` after the confident poses of each image have claimed their pixels, best first.

    A pose that conflicts with a better one, or that a better one occludes, is estimated again without the claimed
    pixels. If that gives no pose without a conflict, the region has none.
    """
    images: dict[tuple[int, int], _Image] = defaultdict(lambda: _Image(objects))
    results, pending = list(predictions), [index for index, prediction in enumerate(predictions) if prediction.pose]
    for retry_count in range(_MAX_RETRY_COUNT + 1):
        retries = []
        for index in sorted(pending, key=lambda index: -results[index].score):
            patch, prediction = patches[index], results[index]
            image = images[int(patch.scene_id), int(patch.image_id)]
            claimed = image.find_claimed_pixels(patch)
            if image.compute_overlap(prediction, patch, claimed) > _MAX_OVERLAP:
                results[index] = Prediction(prediction.object_id, None, 0.0)
            elif (
                retry_count
                or prediction.score > _RETRY_SCORE
                or _compute_box_fraction(patch.box, claimed) < _RETRY_BOX_FRACTION
            ):
                image.accept_pose(prediction)
                continue
            retries.append(index)
        if retry_count == _MAX_RETRY_COUNT:
            break
        masked_patches = {}
        for index in retries:
            patch = patches[index]
            claimed = images[int(patch.scene_id), int(patch.image_id)].find_claimed_pixels(patch)
            if (mask := (patch.mask | ~patch.mask.any()) & ~claimed).any():
                masked_patches[index] = patch._replace(mask=mask)
        for index, prediction in zip(masked_patches, estimate_poses(list(masked_patches.values()))):
            results[index] = max(prediction, results[index], key=lambda candidate: candidate.score)
        pending = [index for index in retries if results[index].pose]
    return results
