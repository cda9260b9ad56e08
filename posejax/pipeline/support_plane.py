"""A prior for objects that stand upright on one plane: it corrects their distances, which color alone measures poorly.

Each pose gives three residuals: two for its tilt from the plane's normal, and one for the height of its base. The
plane is their robust least-squares fit, and each pose is then conditioned on it through its covariance.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import scipy

from posejax.geometry.meshes import compute_bounds
from posejax.geometry.transforms import parse_axis
from posejax.types import AnyArray, ObjectModel, Objects, Patch, Pose, Prediction

_MIN_INLIER_COUNT = 2
_START_COUNT, _ITERATION_COUNT = 8, 8
_COVARIANCE_SCALE = 10.0  # A network that is trained on renders underestimates its errors on photographs.
_TILT_STD, _HEIGHT_STD = 0.01, 0.005  # of an object that rests on the plane, in radians and in diameters
_CAUCHY_SCALE, _MAX_DISTANCE = 1.5, 5.0  # Mahalanobis distances


class _Measurement(NamedTuple):
    """One pose, about the center of the object's bounding box."""

    center: np.ndarray  # [3] in the camera frame
    up: np.ndarray  # [3]
    covariance: np.ndarray  # [6, 6] of `center` and a rotation vector
    half_height: AnyArray
    diameter: AnyArray


def _create_measurement(prediction: Prediction, model: ObjectModel, axis: np.ndarray) -> _Measurement:
    assert prediction.pose is not None and prediction.covariance is not None
    (rotation, translation), bounds = prediction.pose, np.array(compute_bounds(model.mesh))
    offset, jacobian = rotation @ bounds.mean(axis=0), np.eye(6)
    jacobian[:3, 3:] = np.cross(np.eye(3), offset).T
    covariance = _COVARIANCE_SCALE * jacobian @ prediction.covariance @ jacobian.T
    return _Measurement(translation + offset, rotation @ axis, covariance, np.ptp(bounds @ axis) / 2, model.diameter)


class _Residuals:
    """The residuals [N, 3] of stacked `measurements` for the plane `normal` . x = `offset`, with their derivatives."""

    def __init__(self, measurements: _Measurement, normal: np.ndarray, offset: float) -> None:
        centers, ups, covariances, half_heights, diameters = measurements
        self.normal, self.offset, count = normal, offset, len(centers)
        self.tangents = np.linalg.svd(normal[None])[2][1:]
        # The chord is as long as the tilt for small angles, and does not vanish for an inverted object.
        tilts = ups @ self.tangents.T * np.sqrt(2 / np.maximum(1 + ups @ normal, 1e-12))[:, None]
        self.values = np.column_stack([tilts, centers @ normal - half_heights - offset])
        self.pose_jacobian = scipy.linalg.block_diag(np.cross(normal, self.tangents), normal)[:, [3, 4, 5, 0, 1, 2]]
        self.plane_jacobians = np.tile(-np.eye(3), (count, 1, 1))
        self.plane_jacobians[:, 2, :2] = centers @ self.tangents.T
        noise = np.column_stack([np.full((count, 2), _TILT_STD), _HEIGHT_STD * diameters])[:, None] ** 2 * np.eye(3)
        self.precisions = np.linalg.inv(self.pose_jacobian @ covariances @ self.pose_jacobian.T + noise)
        self.squared_distances = np.einsum("ni,nij,nj->n", self.values, self.precisions, self.values)

    def take_step(self, measurements: _Measurement) -> "_Residuals":
        """Return the residuals after one reweighted Gauss-Newton step of the plane."""
        weights = (self.squared_distances < _MAX_DISTANCE**2) / (1 + self.squared_distances / _CAUCHY_SCALE**2) + 1e-9
        weighted = weights[:, None, None] * self.plane_jacobians.mT @ self.precisions
        step = -np.linalg.solve((weighted @ self.plane_jacobians).sum(axis=0), np.matvec(weighted, self.values).sum(0))
        normal = self.normal + step[:2] @ self.tangents
        return _Residuals(measurements, normal / (norm := np.linalg.norm(normal)), (self.offset + step[2]) / norm)

    def compute_cost(self) -> float:
        return np.log1p(np.minimum(self.squared_distances, _MAX_DISTANCE**2) / _CAUCHY_SCALE**2).sum()


def _fit_plane(measurements: _Measurement) -> _Residuals:
    """Start from the own plane of each of the first poses, and return the best fit."""
    fits = []
    for center, up, _, half_height, _ in islice(zip(*measurements), _START_COUNT):
        residuals = _Residuals(measurements, up, center @ up - half_height)
        for _ in range(_ITERATION_COUNT):
            residuals = residuals.take_step(measurements)
        fits.append(residuals)
    return min(fits, key=_Residuals.compute_cost)


def _align_image_poses(predictions: Sequence[Prediction], objects: Objects, axis: np.ndarray) -> list[Prediction]:
    rows = [_create_measurement(prediction, objects[prediction.object_id], axis) for prediction in predictions]
    residuals, results = _fit_plane(_Measurement(*map(np.array, zip(*rows)))), list(predictions)
    inlier_indices = np.flatnonzero(residuals.squared_distances < _MAX_DISTANCE**2)
    for index in inlier_indices if len(inlier_indices) >= _MIN_INLIER_COUNT else ():
        (center, _, covariance, *_), pose = rows[index], results[index].pose
        assert pose is not None
        step = -covariance @ residuals.pose_jacobian.T @ residuals.precisions[index] @ residuals.values[index]
        rotation = scipy.spatial.transform.Rotation.from_rotvec(step[3:]).as_matrix()
        translation = center + step[:3] + rotation @ (pose.translation - center)
        results[index] = results[index]._replace(pose=Pose(rotation @ pose.rotation, translation))
    return results


def align_with_support_planes(
    patches: Sequence[Patch], predictions: Sequence[Prediction], objects: Objects, up_axis: str
) -> list[Prediction]:
    """Return `predictions` with the poses of each image moved onto their common plane.

    A pose that disagrees with the plane, or that is alone on it, is unchanged.
    """
    results, indices_by_image = list(predictions), defaultdict(list)
    for index, (patch, prediction) in enumerate(zip(patches, predictions)):
        if prediction.covariance is not None:
            indices_by_image[int(patch.scene_id), int(patch.image_id)].append(index)
    for indices in indices_by_image.values():
        indices.sort(key=lambda index: -results[index].score)
        image_predictions = _align_image_poses([results[index] for index in indices], objects, parse_axis(up_axis))
        for index, result in zip(indices, image_predictions):
            results[index] = result
    return results
