"""Distractor boxes and ellipsoids around a rendered object. They are ray-cast analytically, without meshes."""

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import normalize_vectors
from posejax.geometry.transforms import convert_wxyz_to_matrix
from posejax.ops.noise import sample_normal, sample_uniform

DISTRACTOR_COUNT = 6


def _intersect_rays(rays: tuple[Array, Array], center: Array, wxyz: Array, half_sizes: Array, is_box: Array) -> Array:
    """Return the depth at which `rays` (x, y, 1) enter one distractor, or infinity if they do not intersect it."""
    camera_to_unit = convert_wxyz_to_matrix(wxyz) / half_sizes[:, None]
    origin = -jnp.sum(camera_to_unit * center, axis=1)
    direction = [row[0] * rays[0] + row[1] * rays[1] + row[2] for row in camera_to_unit]
    a, b = sum(d * d for d in direction), sum(d * o for d, o in zip(direction, origin))
    discriminant = b * b - a * (jnp.sum(origin**2) - 1.4)
    ellipsoid_depth = jnp.where(discriminant > 0, (-b - jnp.sqrt(jnp.abs(discriminant))) / a, jnp.inf)
    (x0, x1), (y0, y1), (z0, z1) = (((-jnp.sign(d) - o) / d, (jnp.sign(d) - o) / d) for d, o in zip(direction, origin))
    entry_depth, exit_depth = jnp.maximum(jnp.maximum(x0, y0), z0), jnp.minimum(jnp.minimum(x1, y1), z1)
    depth = jnp.where(is_box, jnp.where(entry_depth < exit_depth, entry_depth, jnp.inf), ellipsoid_depth)
    return jnp.where(depth > 0, depth, jnp.inf)


def ray_cast_distractors(
    key: Array, rays: tuple[Array, Array], base_point: Array, table_normal: Array, diameter: Array
) -> tuple[Array, Array]:
    """Return the depth and the index of the nearest distractor along each of `rays`.

    The distractors are positioned around `base_point` on the table, and scaled by the object's `diameter`.
    """
    distance_samples, height_samples, shape_samples = sample_uniform(key, (3, DISTRACTOR_COUNT, 1))
    half_sizes = diameter * (0.03 + 0.4 * sample_uniform(key, (DISTRACTOR_COUNT, 3), 1) ** 1.5)
    directions = normalize_vectors(jnp.cross(sample_normal(key, (DISTRACTOR_COUNT, 3), 2), table_normal))
    radii = half_sizes.max(axis=1, keepdims=True)
    distances = radii + diameter * (0.3 + 0.9 * distance_samples)
    centers = base_point + directions * distances + table_normal * radii * 1.5 * height_samples
    quaternions = normalize_vectors(sample_normal(key, (DISTRACTOR_COUNT, 4), 3))
    is_box = shape_samples[:, 0] < 0.5
    depths = jax.vmap(_intersect_rays, (None, 0, 0, 0, 0))(rays, centers, quaternions, half_sizes, is_box)
    min_depth, nearest_index = depths[0], jnp.zeros(depths.shape[1:], int)
    for i in range(1, DISTRACTOR_COUNT):
        min_depth, nearest_index = jnp.minimum(min_depth, depths[i]), jnp.where(depths[i] < min_depth, i, nearest_index)
    return min_depth, nearest_index
