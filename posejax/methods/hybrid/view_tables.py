"""What the descriptor search knows of an object's geometry: its visible points per view, and its likely rotations."""

from typing import NamedTuple

import numpy as np
import scipy

from posejax.geometry.depth_rendering import render_depth
from posejax.geometry.meshes import simplify_mesh
from posejax.inputs.synthetic import ROTATION_JITTER, Viewpoints
from posejax.registration.surfaces import SurfaceModel, create_view_rotations
from posejax.types import AnyArray, ObjectModel, Pose

_ROTATION_COUNT = 2048
_POINT_STRIDE, _CONTOUR_POINT_COUNT = 8, 48
_AREA_IMAGE_SIZE, _AREA_DISTANCE = 64, 100.0  # The distance is in diameters, so the projection is orthographic.


class ViewTable(NamedTuple):
    """Lengths are in meters, and positions are relative to the center of the object's bounding box."""

    rotations: AnyArray  # [R, 3, 3]: samples of the training renders' rotations, in a camera that faces the object
    view_directions: AnyArray  # [V, 3], from the center to the camera
    visible_points: AnyArray  # [V, S, 3], uniform over the silhouette
    keypoint_indices: AnyArray  # [V, S]: the keypoint nearest to each of `visible_points`
    contour_points: AnyArray  # [V, C, 3]
    areas: AnyArray  # [V] of the silhouettes


def _compute_silhouette_areas(model: ObjectModel, surface: SurfaceModel) -> np.ndarray:
    pixel_size, distance = 1.8 * model.diameter / _AREA_IMAGE_SIZE, _AREA_DISTANCE * model.diameter
    focal_length, principal_point = distance / pixel_size, _AREA_IMAGE_SIZE / 2
    intrinsics = np.array([[focal_length, 0, principal_point], [0, focal_length, principal_point], [0, 0, 1]])
    mesh, rotations = simplify_mesh(model.mesh, pixel_size), create_view_rotations(len(surface.view_directions))
    poses = (Pose(rotation, np.array([0, 0, distance]) - rotation @ surface.center) for rotation in rotations)
    depths = (render_depth(mesh, pose, intrinsics, (_AREA_IMAGE_SIZE,) * 2) for pose in poses)
    return (np.maximum([np.count_nonzero(depth) for depth in depths], 1) * pixel_size**2).astype(np.float32)


def build_view_table(model: ObjectModel, surface: SurfaceModel, viewpoints: Viewpoints) -> ViewTable:
    """Return the table of `model`, with rotations around those of its `viewpoints`."""
    rng, point_indices = np.random.default_rng(0), surface.visible_indices[:, _POINT_STRIDE // 2 :: _POINT_STRIDE]
    own_rotations = viewpoints.rotations[viewpoints.object_ids == model.id]
    if not len(own_rotations):  # A data set may have a mesh that appears in no training frame.
        own_rotations = scipy.spatial.transform.Rotation.random(_ROTATION_COUNT, rng=rng).as_matrix()
    rotations = np.resize(rng.permutation(own_rotations), (_ROTATION_COUNT, 3, 3))
    jitter = scipy.spatial.transform.Rotation.from_rotvec(
        rng.normal(0, ROTATION_JITTER, (_ROTATION_COUNT, 3))
    ).as_matrix()
    return ViewTable(
        (jitter @ rotations).astype(np.float32),
        surface.view_directions,
        surface.points[point_indices],
        surface.keypoint_indices[point_indices],
        surface.contour_points[:, :_CONTOUR_POINT_COUNT].astype(np.float32) * surface.diameter,
        _compute_silhouette_areas(model, surface),
    )
