"""Bounding boxes and masks computed from a mesh and its pose."""

import numpy as np

from posejax.geometry.cameras import compute_bounding_box, project_on_host
from posejax.geometry.depth_rendering import render_depth
from posejax.inputs.frames import read_images
from posejax.types import Frame, Mesh, Pose

# In meters, as in BOP: a measured surface more than this distance in front of the mesh occludes it.
_OCCLUSION_TOLERANCE = 0.015


def compute_amodal_box(frame: Frame, pose: Pose, mesh: Mesh) -> np.ndarray:
    """Return the bounding box of `mesh` at `pose`, including occluded parts, as detectors are trained to predict."""
    return compute_bounding_box(project_on_host(frame.intrinsics, pose, mesh.vertices))


def render_visible_mask(frame: Frame, pose: Pose, mesh: Mesh) -> np.ndarray:
    """Return the silhouette of `mesh` at `pose`, excluding pixels that are occluded in the depth map of `frame`."""
    rgb, depth = read_images(frame, with_depth=frame.read_depth is not None)
    sensor_depth = np.zeros(rgb.shape[:2]) if depth is None else depth
    rendered_depth = render_depth(mesh, pose, frame.intrinsics, sensor_depth.shape)
    return (rendered_depth > 0) & ((sensor_depth == 0) | (rendered_depth <= sensor_depth + _OCCLUSION_TOLERANCE))
