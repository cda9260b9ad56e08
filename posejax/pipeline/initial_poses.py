"""The initial poses that a caller gives: their validation, their regions, and their restoration on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from posejax.geometry.cameras import compute_bounding_box, project_with_depths
from posejax.inputs.depth_maps import DEPTH_RANGE
from posejax.registration.confidence import MIN_PLAUSIBLE_CONFIDENCE
from posejax.types import ObjectModel, Patch, Pose, Prediction, Region, UserError

InitialPoses = Pose | Sequence[Pose | ArrayLike] | np.ndarray
"""Poses or matrices [4, 4] in meters: one, a sequence, or a `Pose` with a leading axis."""

_ORTHONORMALITY_TOLERANCE = 0.03
_MAX_DEPTH_FACTOR = 5  # A distance this far outside the range of the measured depths is in another unit.


@dataclass(frozen=True, eq=False)
class PosedRegion(Region):
    """A region with the pose to refine."""

    pose: Pose = field(kw_only=True)


def validate_pose(pose: Pose | ArrayLike, source: str) -> Pose:
    """Return `pose` with the nearest orthonormal rotation. Raise `UserError` that names `source` if it is not rigid."""
    try:
        rotation, translation = (
            np.array(x, float) for x in (pose if isinstance(pose, Pose) else Pose.from_matrix(pose))
        )
        rotation, translation = rotation.reshape(3, 3), translation.reshape(3)
    except (ValueError, TypeError, UserError) as error:
        raise UserError(f"{source}: expected a rotation [3, 3] and a translation [3]: {error}") from error
    if not np.isfinite(translation).all():
        raise UserError(f"{source}: the translation {translation.tolist()} is not finite.")
    if not abs(rotation @ rotation.T - np.eye(3)).max() < _ORTHONORMALITY_TOLERANCE or np.linalg.det(rotation) < 0:
        raise UserError(f"{source}: {rotation.round(4).tolist()} is not orthonormal with a determinant of 1.")
    left, _, right = np.linalg.svd(rotation)
    return Pose(left @ right, translation)


def validate_poses(poses: InitialPoses) -> list[Pose]:
    """Return the argument `initial_poses` as a list of rigid poses."""
    if isinstance(poses, Pose):
        poses = list(map(Pose, *poses)) if np.ndim(poses.rotation) == 3 else [poses]
    elif isinstance(poses, np.ndarray) and poses.ndim == 2:
        poses = [poses]
    return [validate_pose(pose, f"initial_poses[{index}]") for index, pose in enumerate(poses)]


def check_pose_distances(poses: Sequence[Pose], depth: np.ndarray, source: str, unit_name: str) -> None:
    """Raise `UserError` that names `source` if `poses` are in OpenGL's axes, or in another unit than `depth`."""
    if not (translations := [pose.translation for pose in poses if pose.translation.any()]):
        return
    if max(z for _, _, z in translations) < 0:
        raise UserError(
            f"{source}: every pose is behind the camera, as in OpenGL's axes. Expected object-to-camera poses with "
            "x right, y down and z forward."
        )
    distance, depths = np.median(np.linalg.norm(translations, axis=1)), depth[depth > 0]
    near, far = np.quantile(depths[:: len(depths) // 10000 + 1], [0.01, 0.99]) if len(depths) else DEPTH_RANGE
    if not near / _MAX_DEPTH_FACTOR < distance < far * (_MAX_DEPTH_FACTOR if len(depths) else 1):
        raise UserError(
            f"{source}: the poses are about {distance:.4g} m from the camera, and the depths are {near:.3g} to "
            f"{far:.3g} m. Give the translations in {unit_name}, and check the depth scale."
        )


def create_posed_region(model: ObjectModel, pose: Pose, intrinsics: np.ndarray, score: float = 1.0) -> PosedRegion:
    """Return the region of the amodal box of `model` at `pose`. It is empty if a vertex is behind the camera."""
    pixels, depths = project_with_depths(intrinsics, pose, model.mesh.vertices)
    return PosedRegion(model.id, compute_bounding_box(pixels) if depths.min() > 0 else np.zeros(4), score, pose=pose)


def restore_initial_pose(patch: Patch, prediction: Prediction) -> Prediction:
    """Return `prediction` or, if it is implausible or has no pose, the pose of `patch` with a score of 0."""
    if prediction.score >= MIN_PLAUSIBLE_CONFIDENCE:
        return prediction
    return Prediction(prediction.object_id, Pose(patch.rotation.astype(float), patch.translation.astype(float)), 0.0)
