"""Rendering of random tabletop scenes, on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.cameras import back_project, create_pixel_grid
from posejax.geometry.numerics import matmul
from posejax.geometry.rasterizer import render_mesh
from posejax.geometry.transforms import compose_poses, convert_rotation_vector_to_matrix, invert_pose, transform_points
from posejax.types import Pose


class Scene(NamedTuple):
    """A rendering of K meshes, with labels."""

    rgb: Array  # [H, W, 3] uint8
    depth: Array  # [H, W] in meters
    masks: Array  # [K, H, W] bool: visible pixels
    visible_fractions: Array  # [K], relative to the silhouette area within the image
    poses: Pose  # [K]


def _create_axis_rotation(axis: int, angle: Array) -> Array:
    return convert_rotation_vector_to_matrix(jnp.eye(3)[axis] * angle)


def _render_table(key: Array, world_to_camera: Pose, intrinsics: Array, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Return the depth and color of the plane z = 0 with a random sinusoidal texture.

    Depth is 0 above the horizon.
    """
    rays = back_project(intrinsics, create_pixel_grid(*shape))
    camera_to_world = invert_pose(world_to_camera)
    depth = -camera_to_world.translation[2] / jnp.minimum(matmul(rays, camera_to_world.rotation[2]), -1e-3)
    world_points = transform_points(camera_to_world, rays * depth[..., None])
    wave_parameters = jax.random.normal(key, (4, 6))
    color = sum(
        jnp.tanh(3 * jnp.sin(30 * (w[0] * world_points[..., :1] + w[1] * world_points[..., 1:2]) + 9 * w[2])) * w[3:]
        for w in wave_parameters
    )
    return jnp.where(depth < 5, depth, 0), jnp.clip(0.5 + 0.04 * color + 0.05 * jnp.sum(wave_parameters[0, :3]), 0, 1)


def render_scene(
    key: Array,
    meshes: Sequence[tuple[Array, Array, Array]],
    spacing: float,
    intrinsics: Array,
    shape: tuple[int, int],
) -> Scene:
    """Render `meshes` (vertices, faces, colors) from above, upright on a circle and `spacing` apart."""
    view_key, yaw_key, table_key, light_key, noise_key = jax.random.split(key, 5)
    azimuth, tilt, roll, distance, x, y, ambient = jax.random.uniform(view_key, (7,))
    roll_and_tilt = matmul(_create_axis_rotation(2, roll - 0.5), _create_axis_rotation(0, jnp.pi - 0.15 - tilt))
    rotation = matmul(roll_and_tilt, _create_axis_rotation(2, 2 * jnp.pi * azimuth))
    world_to_camera = Pose(rotation, spacing * jnp.array([x - 0.5, 0.6 * y - 0.1, 4 + 2 * distance]))
    light_direction = jax.random.normal(light_key, (3,)) + jnp.array([0, -1, -2])

    mesh_count, renderings, poses = len(meshes), [], []
    radius = spacing / 2 / jnp.sin(jnp.pi / mesh_count) if mesh_count > 1 else 0
    for i, (mesh, yaw) in enumerate(zip(meshes, jax.random.uniform(yaw_key, (mesh_count,), maxval=2 * jnp.pi))):
        direction = _create_axis_rotation(2, jnp.asarray(2 * jnp.pi * i / mesh_count))[0]
        position = radius * direction - jnp.array([0, 0, mesh[0][:, 2].min()])
        poses.append(compose_poses(world_to_camera, Pose(_create_axis_rotation(2, yaw), position)))
        renderings.append(render_mesh(*mesh, poses[-1], intrinsics, shape, light_direction, 0.35 + 0.4 * ambient))

    depth, color = _render_table(table_key, world_to_camera, intrinsics, shape)
    instance_map = jnp.full(shape, -1)
    for i, rendering in enumerate(renderings):
        is_nearest = rendering.mask & ((instance_map < 0) | (rendering.depth < depth))
        depth, instance_map = jnp.where(is_nearest, rendering.depth, depth), jnp.where(is_nearest, i, instance_map)
        color = jnp.where(is_nearest[..., None], rendering.color, color)
    masks = instance_map == jnp.arange(mesh_count)[:, None, None]
    silhouette_areas = jnp.array([jnp.maximum(rendering.mask.sum(), 1) for rendering in renderings])
    noise = jax.random.uniform(noise_key, shape, minval=-1)
    return Scene(
        rgb=jnp.clip(255 * color + 4 * noise[..., None], 0, 255).astype(jnp.uint8),
        depth=depth * (1 + 0.002 * noise),
        masks=masks,
        visible_fractions=masks.sum(axis=(1, 2)) / silhouette_areas,
        poses=jax.tree.map(lambda *leaves: jnp.stack(leaves), *poses),
    )
