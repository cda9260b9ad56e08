"""The compiled step of tracking: one object's pose is refined from a nearby one, and verified."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.caching import jit_cached
from posejax.geometry.platforms import materialize_array
from posejax.geometry.transforms import compose_poses
from posejax.pipeline.objects import find_nearest_symmetric_pose
from posejax.registration.confidence import compute_confidence, compute_covariance
from posejax.registration.matching import create_uniform_evidence, match_points
from posejax.registration.measurements import Measurements, lookup_pixels, measure_patch
from posejax.registration.refinement import refine_pose
from posejax.registration.rendering import RenderedPoints, find_nearest_view, render_surface
from posejax.registration.vectors import project_columns
from posejax.registration.verification import compute_cues
from posejax.types import AnyArray, Patch, PatchSpec, Pose

PATCH_SPEC = PatchSpec(128, 1.6)
_MATCH_COUNT, _POINT_COUNT = 32, 128
_GRID_STEPS = np.arange(-3, 4, dtype=np.float32)  # of the translation search, along each axis
_GRID_SPACING = 0.05  # in diameters
_PLANE_DISCOUNT = 0.7  # of the reward for a point on the background plane
_MOTION_WEIGHT = 0.005  # per squared grid step


class StepResult(NamedTuple):
    """A refined pose with its score."""

    pose: Pose  # as it was aligned with the mesh's colors, which need not share the object's symmetries
    continuous_pose: Pose  # its symmetric equivalent that is nearest to the reference rotation
    score: AnyArray
    covariance: AnyArray  # [6, 6], of `continuous_pose`
    occluded_fraction: AnyArray  # of the silhouette at the initial pose


def _search_translation(measurements: Measurements, rendered: RenderedPoints, diameter: Array) -> Array:
    """Return the translation on a grid that best aligns `rendered` with the depth.

    Gauss-Newton steps with a tolerance this wide would pull the object toward its support and its neighbors.
    """
    spacing, center = _GRID_SPACING * diameter, rendered.points.mean(axis=1)
    lateral_steps = np.stack(np.meshgrid(_GRID_STEPS, _GRID_STEPS, np.zeros(1, np.float32))).reshape(3, -1)
    rays = (rendered.points / rendered.points[2])[:, None] + (spacing / center[2] * lateral_steps)[..., None]
    rays = rays.reshape(3, -1)
    depths = lookup_pixels(measurements.depth, project_columns(measurements.intrinsics, rays))
    is_on_plane = jnp.abs(measurements.compute_plane_distances(depths * rays)) < measurements.tolerance
    depths, is_on_plane = (x.reshape(-1, _POINT_COUNT) for x in (depths, materialize_array(1.0 * is_on_plane)))
    residuals = depths - rendered.points[2] - spacing * _GRID_STEPS[:, None, None]  # [depth step, lateral step, point]
    errors = residuals / (0.7 * spacing + measurements.tolerance)
    rewards = jnp.maximum(1 - errors**2, 0) * (1 - _PLANE_DISCOUNT * is_on_plane)
    # An error above 1 means that the sensor sees through the surface.
    scores = jnp.mean((rewards - jnp.clip(errors - 1, 0, 1)) * (depths > 0), axis=-1)
    scores -= _MOTION_WEIGHT * (_GRID_STEPS[:, None] ** 2 + np.square(lateral_steps).sum(axis=0))
    depth_index, lateral_index = jnp.divmod(jnp.argmax(scores), lateral_steps.shape[1])
    depth_offset = jnp.asarray(_GRID_STEPS)[depth_index] * center / center[2]
    return spacing * (jnp.asarray(lateral_steps)[:, lateral_index] + depth_offset)


@jit_cached(StepResult, Pose)
def track_object(model: Any, patch: Patch, initial_pose: Pose, reference_rotation: Array) -> StepResult:
    """Refine `initial_pose` on `patch`. `model` is one object's row of `ObjectArrays`, with its surface model."""
    surface = model.surfaces

    def shift_origin(pose: Pose, offset: Array) -> Pose:
        return compose_poses(pose, Pose(jnp.eye(3), offset))

    measurements, initial_pose = measure_patch(patch, surface.diameter), shift_origin(initial_pose, surface.center)
    indices = surface.visible_indices[find_nearest_view(surface, initial_pose)]
    rendered = render_surface(surface, indices[:_POINT_COUNT].astype(jnp.int32), initial_pose, measurements.intrinsics)
    offset = _search_translation(measurements, rendered, surface.diameter)
    refinement = refine_pose(
        surface, measurements, Pose(initial_pose.rotation, initial_pose.translation + offset), jnp.array(False)
    )
    matches = match_points(measurements, create_uniform_evidence(), _MATCH_COUNT)
    score = compute_confidence(compute_cues(surface, measurements, matches, refinement.pose), jnp.ones(()))
    pose = shift_origin(refinement.pose, -surface.center)
    # The reference is moved to the new position, so that only the rotation decides.
    reference_pose = shift_origin(Pose(reference_rotation, refinement.pose.translation), -surface.center)
    continuous_pose, _ = find_nearest_symmetric_pose(pose, reference_pose, model)
    covariance = compute_covariance(surface, refinement._replace(pose=shift_origin(continuous_pose, surface.center)))

    depths = jnp.abs(lookup_pixels(measurements.depth, rendered.pixels))
    is_occluded = (depths > 0) & (depths < rendered.points[2] - 0.3 * surface.diameter)
    is_finite = jnp.isfinite(sum(leaf.sum() for leaf in jax.tree.leaves((score, continuous_pose, covariance))))
    return StepResult(pose, continuous_pose, jnp.where(is_finite, score, 0), covariance, is_occluded.mean())
