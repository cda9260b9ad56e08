"""Synthetic training records: a mesh rendered on a table among other objects, with simulated sensor artifacts."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from posejax.geometry.cameras import project_points
from posejax.geometry.numerics import apply_matrix, matmul, normalize_vectors
from posejax.geometry.platforms import materialize_array
from posejax.geometry.transforms import convert_rotation_vector_to_matrix, transform_points
from posejax.inputs import appearance, distractors, sensor
from posejax.inputs.neighbors import render_neighbors
from posejax.inputs.packed_meshes import PackedMeshes
from posejax.inputs.textures import sample_textures
from posejax.ops.noise import sample_normal, sample_uniform
from posejax.types import AnyArray, Patch, Pose

ROTATION_JITTER = 0.2  # standard deviation in radians about each axis, relative to a reference viewpoint
_MIN_VISIBLE_FRACTION = 0.4  # The distractors are removed if a smaller fraction of the object is visible.
_MAX_DEPTH_RATIO = 3.0  # maximum depth divided by the object distance


class Viewpoints(NamedTuple):
    """Reference viewpoints around which the rendered poses are sampled."""

    object_ids: AnyArray  # [M]
    rotations: AnyArray  # [M, 3, 3], in a camera that faces the object
    distances: AnyArray  # [M] in meters


def compute_normals(depth: Array, pixel_angle: Array) -> tuple[Array, ...]:
    """Return the unit normal components of `depth`, whose pixels subtend `pixel_angle` radians.

    Each slope uses the forward or backward difference, whichever is smaller in magnitude.
    """
    slopes = []
    for axis in (1, 0):
        forward, backward = jnp.roll(depth, -1, axis) - depth, depth - jnp.roll(depth, 1, axis)
        slopes.append(jnp.where(jnp.abs(forward) < jnp.abs(backward), forward, backward) / (pixel_angle * depth))
    norm = jnp.sqrt(slopes[0] ** 2 + slopes[1] ** 2 + 1)
    return tuple(map(materialize_array, (slopes[0] / norm, slopes[1] / norm, -1 / norm)))


def _apply_lighting(
    key: Array, albedo: Array, depth: Array, normals: tuple[Array, ...], diameter: Array, max_occlusion: float
) -> Array:
    """Shade `albedo` with two directional lights, one specular, plus nonuniform ambient light and ambient occlusion."""
    ambient, fill_intensity, glossiness, shininess, occlusion_strength, exposure = sample_uniform(key, (6,), 1)
    directions = normalize_vectors(sample_normal(key, (2, 3), 2) + jnp.array([0, -0.3, -1.2]))
    directions = materialize_array(jnp.vstack([directions, normalize_vectors(directions[0] - jnp.eye(3)[2])]))
    key_diffuse, fill_diffuse, specular = (
        jnp.maximum(sum(n * d for n, d in zip(normals, direction)), 0) for direction in directions
    )
    size, ambient = len(depth), 0.3 + 0.6 * ambient
    clipped_depth = jnp.minimum(depth, depth[size // 2, size // 2] + diameter)
    occlusion = jnp.clip(6 * (clipped_depth - sensor.blur_image(clipped_depth, size / 32)) / diameter, 0, 1)
    diffuse = 1.2 * key_diffuse + 0.6 * fill_intensity * fill_diffuse
    illumination = (ambient + (1 - ambient) * diffuse) * (1 - max_occlusion * occlusion_strength * occlusion)
    illumination *= (0.35 + 0.95 * exposure) * (1 + 0.25 * sensor.generate_smooth_noise(key, size, 5, 3))
    highlight = 0.4 * glossiness**2 * specular**8 * (1 + shininess * (specular**32 - 1))
    return materialize_array(
        albedo * materialize_array(illumination) * (0.88 + 0.24 * sample_uniform(key, (3, 1, 1), 4))
        + materialize_array(highlight)
    )


def _sample_table_normal(key: Array, rotation: Array) -> Array:
    """Return a random table normal that faces the camera. With probability 0.5, it is an object axis of `rotation`."""
    axes = jnp.concatenate([rotation.T, -rotation.T])
    aligned_normal = axes[jnp.argmax((axes[:, 2] < -0.15) * sample_uniform(key, (6,), 5))]
    random_normal = normalize_vectors(sample_normal(key, (3,), 6).at[2].set(-1))
    return jnp.where(sample_uniform(key, (), 7) < 0.5, aligned_normal, random_normal)


def render_record(
    keys: Array,
    meshes: PackedMeshes,
    viewpoints: Viewpoints,
    textures: Array,
    size: int,
    margin: float,
    neighbor_count: int = 0,
    appearance_noise: float = 0.0,
) -> Patch:
    """Render a labeled patch of `size` pixels that spans `margin` times the object's box, using 6 random `keys`.

    Up to `neighbor_count` other instances of `meshes` touch the object. `appearance_noise` in [0, 1] scales the
    effects of `appearance`.
    """
    viewpoint_sample, distance_sample, height_sample, *color_samples = sample_uniform(keys[0], (7,))
    saturation_sample, blend_sample, vertex_sample, color_match_sample = color_samples
    viewpoint = Viewpoints(*(column[(viewpoint_sample * len(column)).astype(int)] for column in viewpoints))
    mesh = meshes.select_row(jnp.argmax(meshes.object_ids == viewpoint.object_ids))
    jitter = convert_rotation_vector_to_matrix(ROTATION_JITTER * sample_normal(keys[0], (3,), 1))
    rotation = matmul(jitter, viewpoint.rotations)
    diameter = mesh.diameters
    distance = jnp.maximum(viewpoint.distances * (0.8 + 0.4 * distance_sample), diameter)
    pose = Pose(rotation, materialize_array(distance * jnp.eye(3)[2] - matmul(rotation, mesh.centers)))
    points = materialize_array(transform_points(pose, mesh.vertices))
    projected_points = project_points(jnp.eye(3), points)
    min_corner, max_corner = projected_points.min(axis=0), projected_points.max(axis=0)
    focal_length = size / margin / jnp.max(max_corner - min_corner)
    principal_point = (size - 1) / 2 - focal_length * (min_corner + max_corner) / 2
    intrinsics = jnp.array([[focal_length, 0, principal_point[0]], [0, focal_length, principal_point[1]], [0, 0, 1]])
    ray_x = (jnp.arange(size) - principal_point[0]) / focal_length
    ray_y = (jnp.arange(size)[:, None] - principal_point[1]) / focal_length
    rays = ray_x, ray_y

    border = max(int(size * (1 - 1 / margin) / 2) - 1, 0)  # The border contains no object pixels.
    inner_camera = intrinsics.at[:2, 2].subtract(border), (size - 2 * border,) * 2
    rendering = mesh.render_albedo(pose, *inner_camera)
    surface = jnp.pad(rendering.depth, border)
    object_color = materialize_array(
        jnp.pad(materialize_array(rendering.color).transpose(2, 0, 1), [(0, 0), *[(border, border)] * 2])
    )

    table_normal = _sample_table_normal(keys[0], rotation)
    table_offset = apply_matrix(table_normal[None], points).min() - diameter * jnp.maximum(4 * height_sample - 3, 0)
    if neighbor_count:
        neighbors = render_neighbors(keys[1], meshes, neighbor_count, points, surface, table_normal, intrinsics)
        table_offset = neighbors.table_offset
    ray_dot_normal = table_normal[0] * ray_x + table_normal[1] * ray_y + table_normal[2]
    table_depth = jnp.minimum(table_offset / jnp.minimum(ray_dot_normal, -1e-3), _MAX_DEPTH_RATIO * distance)
    table_depth = jnp.where(table_offset < 0, table_depth, _MAX_DEPTH_RATIO * distance)
    base_point = distance * jnp.eye(3)[2] + (table_offset - distance * table_normal[2]) * table_normal
    distractor_depth, distractor_index = distractors.ray_cast_distractors(
        keys[1], rays, base_point, table_normal, diameter
    )
    silhouette = surface > 0
    visible_area = jnp.sum(silhouette & (surface < distractor_depth))
    distractor_depth = jnp.where(visible_area < _MIN_VISIBLE_FRACTION * silhouette.sum(), jnp.inf, distractor_depth)
    if neighbor_count:
        is_neighbor = neighbors.depth < jnp.minimum(distractor_depth, jnp.where(silhouette, surface, table_depth))
        distractor_depth = jnp.where(is_neighbor, neighbors.depth, distractor_depth)
    mask = silhouette & (surface < distractor_depth)
    depth = materialize_array(jnp.where(mask, surface, jnp.minimum(distractor_depth, table_depth)))

    # Layer 0 is the table, layer 1 the object, and the rest are distractors. Each blends a texture and a solid color.
    layer_map = materialize_array(
        jnp.where(mask, 1, jnp.where(distractor_depth < table_depth, 2 + distractor_index, 0))
    )
    has_mesh_color = mask & ~mesh.is_uncolored
    if neighbor_count:
        layer_map = materialize_array(jnp.where(is_neighbor, 1, layer_map))
        object_color = materialize_array(jnp.where(is_neighbor, neighbors.color, object_color))
        has_mesh_color |= is_neighbor & neighbors.has_color
    u, v = (ray * depth / (2 * diameter) for ray in rays)
    texture_color = sample_textures(
        textures, keys[2], u, v + (depth - distance) / (4 * diameter), layer_map, 0.4 + 1.1 * (layer_map > 0)
    )
    gray = (object_color[0] + object_color[1] + object_color[2]) / 3
    saturated_color = gray + (0.7 + 0.6 * saturation_sample) * (object_color - gray)
    object_color = saturated_color + 0.15 * blend_sample**2 * (texture_color - object_color)
    # The first distractor may use a vertex color of the object, so that color alone does not identify the object.
    vertex_color = mesh.colors[(vertex_sample * len(mesh.colors)).astype(int)][:, None, None]
    scene_color = jnp.where((layer_map == 2) & (color_match_sample < 0.6), vertex_color, texture_color)
    if appearance_noise:
        object_color = appearance.vary_albedo(keys[3], object_color, appearance_noise)
    albedo = materialize_array(jnp.where(has_mesh_color, object_color, scene_color))

    normals = compute_normals(depth, 1 / focal_length)
    color = _apply_lighting(keys[3], albedo, depth, normals, diameter, 0.6 - 0.25 * appearance_noise)
    if appearance_noise:
        color = appearance.add_indirect_effects(keys[3], color, mask, depth, normals, diameter, appearance_noise)
    sensor_depth = sensor.simulate_depth_sensor(keys[4], depth, -normals[2], diameter)
    depth_unit = _MAX_DEPTH_RATIO * distance / 65535
    in_range = sensor_depth < 0.97 * _MAX_DEPTH_RATIO * distance
    return Patch(
        rgb=sensor.simulate_camera(keys[5], color, appearance_noise > 0),
        depth=jnp.where(in_range, sensor_depth / depth_unit + 0.5, 0).astype(jnp.uint16),
        surface=(surface / depth_unit + 0.5).astype(jnp.uint16),
        depth_unit=depth_unit,
        mask=mask,
        intrinsics=intrinsics,
        box=jnp.concatenate([principal_point + focal_length * min_corner, focal_length * (max_corner - min_corner)]),
        rotation=pose.rotation,
        translation=pose.translation,
        object_id=viewpoint.object_ids,
        scene_id=jnp.int32(-1),
        image_id=jnp.int32(-1),
    )
