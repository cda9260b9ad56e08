"""The views of a mesh that onboarding encodes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posejax.caching import jit_cached
from posejax.geometry.cameras import create_pixel_grid, project_points
from posejax.geometry.numerics import apply_matrix, matmul, normalize_vectors, sum_unrolled
from posejax.geometry.rasterizer import render_mesh
from posejax.geometry.transforms import transform_points
from posejax.inputs.crops import gather_pixels
from posejax.inputs.packed_meshes import PackedMeshes
from posejax.inputs.sensor import simulate_camera
from posejax.inputs.textures import sample_textures
from posejax.ops.noise import sample_normal, sample_uniform
from posejax.types import Pose

_MIN_DISTANCE, _MAX_DISTANCE = 3.0, 7.0  # in diameters


class Template(NamedTuple):
    """One rendered view, with the projections of the keypoints."""

    rgb: Array  # [S, S, 3] uint8
    mask: Array  # [S, S] bool
    pixels: Array  # [M, 2]
    weights: Array  # [M]: the cosine to the camera, or 0 if the keypoint is hidden


@jit_cached(Template, static=["size", "margin"])
def render_template(
    index: Array,
    rotation: Array,
    mesh: PackedMeshes,
    keypoints: Array,
    normals: Array,
    backgrounds: Array,
    size: int,
    margin: float,
) -> Template:
    """Render view `index` of one `mesh` at `rotation`, with a random distance, framing, lighting and background."""
    keys = jax.random.split(jax.random.key(index), 3)
    distance_sample, zoom_sample, ambient_sample, exposure_sample, saturation_sample = sample_uniform(keys[0], (5,))
    distance = mesh.diameters * (_MIN_DISTANCE + (_MAX_DISTANCE - _MIN_DISTANCE) * distance_sample)
    pose = Pose(rotation, distance * jnp.eye(3)[2] - matmul(rotation, mesh.centers))
    points = transform_points(pose, keypoints + mesh.centers)
    rays = project_points(jnp.eye(3), points)
    focal_length = size / (margin * (0.95 + 0.2 * zoom_sample) * jnp.ptp(rays, axis=0).max())
    center = (size - 1) / 2 + 0.06 * size * (sample_uniform(keys[0], (2,), 1) - 0.5)
    principal_point = center - focal_length * (rays.min(axis=0) + rays.max(axis=0)) / 2
    intrinsics = jnp.array([[focal_length, 0, principal_point[0]], [0, focal_length, principal_point[1]], [0, 0, 1]])
    light = 0.7 * sample_normal(keys[0], (3,), 2) - jnp.eye(3)[2]
    colors = jnp.where(mesh.is_uncolored, 0.4 + 0.6 * sample_uniform(keys[0], (3,), 3), mesh.colors)
    rendering = render_mesh(
        mesh.vertices,
        mesh.faces,
        colors,
        pose,
        intrinsics,
        (size, size),
        light,
        0.35 + 0.5 * ambient_sample,
        mesh.textures,
    )
    x, y = jnp.unstack(create_pixel_grid(size, size) / (2 * size), axis=-1)
    background = sample_textures(backgrounds, keys[1], x, y, jnp.zeros((size, size), int), 1.3)
    gray = sum_unrolled(background, axis=0) / 3
    background = gray + saturation_sample * (background - gray)
    color = jnp.where(rendering.mask, rendering.color.transpose(2, 0, 1) * (0.85 + 0.7 * exposure_sample), background)
    pixels = project_points(intrinsics, points)
    cosines = -sum_unrolled(apply_matrix(rotation, normals) * normalize_vectors(points))
    rendered_depths = gather_pixels(rendering.depth, *jnp.round(pixels).T)
    is_visible = (jnp.abs(rendered_depths - points[:, 2]) < 0.03 * mesh.diameters) & (cosines > 0)
    return Template(simulate_camera(keys[2], color), rendering.mask, pixels, cosines * is_visible)
