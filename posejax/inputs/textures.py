"""Generation and sampling of textures for backgrounds, tables and distractors."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from posejax.caching import cache_arrays
from posejax.geometry.platforms import materialize_array
from posejax.inputs.crops import pack_colors
from posejax.ops.noise import sample_uniform

TEXTURE_SIZE = 256
_LAYER_COUNT = 8


def _generate_dead_leaves(rng: np.random.Generator) -> Image.Image:
    """Return a dead leaves image: overlapping shapes with power-law sizes, as in natural images (Lee et al., 2001)."""
    shape_count = int(np.exp(rng.uniform(2, 6.5)))
    grays = rng.random((shape_count, 1))
    saturations = rng.random((shape_count, 1)) ** rng.uniform(0.5, 4)
    colors = (255 * (grays + saturations * (rng.random((shape_count, 3)) - grays))).astype(int)
    image = Image.new("RGB", (TEXTURE_SIZE, TEXTURE_SIZE), tuple(colors[0]))
    draw = ImageDraw.Draw(image)
    radii = np.sort(3 / rng.uniform(0.025, 1, shape_count) ** rng.uniform(0.7, 1.1))[::-1]
    shape_parameters = rng.random((shape_count, 4)) * TEXTURE_SIZE
    for color, radius, (x, y, shape_sample, angle) in zip(map(tuple, colors.tolist()), radii, shape_parameters):
        if shape_sample < 0.3 * TEXTURE_SIZE:
            draw.circle((x, y), radius, color)
        elif shape_sample < 0.8 * TEXTURE_SIZE:
            draw.regular_polygon((x, y, radius), 3 + int(shape_sample) % 3, angle, color)
        else:
            endpoints = x, y, x + 5 * radius * np.cos(angle), y + 5 * radius * np.sin(angle)
            draw.line(endpoints, color, 1 + int(radius / 3))
    color_gradient = Image.fromarray(rng.integers(256, size=(5, 5, 3), dtype=np.uint8)).resize(image.size)
    return Image.blend(image, color_gradient, rng.random() ** 4).filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 1.5)))


def _draw_textures() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {"textures": pack_colors(np.array([_generate_dead_leaves(rng) for _ in range(96)]))}


def generate_textures(source_images: Iterable[np.ndarray] = ()) -> np.ndarray:
    """Return packed colors [T, TEXTURE_SIZE, TEXTURE_SIZE] of center crops of `source_images`.

    If `source_images` is empty, return procedural textures.
    """
    images = [ImageOps.fit(Image.fromarray(rgb), (TEXTURE_SIZE, TEXTURE_SIZE)) for rgb in source_images]
    if images:
        return pack_colors(np.array(images))
    return cache_arrays([_draw_textures, Image.__version__], _draw_textures)["textures"]


def sample_textures(
    textures: Array, key: Array, x: Array, y: Array, layer_map: Array, max_color_weight: Array | float
) -> Array:
    """Return colors [3, H, W] from `textures` at `x` and `y`, in units of approximately one texture width.

    `layer_map` assigns each pixel to one of 8 layers. Each layer blends a random texture with a solid color, whose
    weight is random and at most `max_color_weight`.
    """
    left, top, angle_sample, zoom_sample = sample_uniform(key, (4,))
    scaled_cos, scaled_sin = (
        TEXTURE_SIZE * 2 ** (1.5 * zoom_sample - 1) * function(2 * jnp.pi * angle_sample)
        for function in (jnp.cos, jnp.sin)
    )
    texture_sample, weight_sample, *solid_color = (
        materialize_array(values[layer_map]) for values in sample_uniform(key, (5, _LAYER_COUNT), 1)
    )

    def mirror_coordinate(coordinate: Array) -> Array:
        coordinate = jnp.floor(coordinate).astype(int) & 2 * TEXTURE_SIZE - 1
        return jnp.minimum(coordinate, 2 * TEXTURE_SIZE - 1 - coordinate)

    row = mirror_coordinate(TEXTURE_SIZE * top + scaled_sin * x + scaled_cos * y)
    column = mirror_coordinate(TEXTURE_SIZE * left + scaled_cos * x - scaled_sin * y)
    texture_index = (texture_sample * len(textures)).astype(int)
    flat_index = materialize_array((texture_index * TEXTURE_SIZE + row) * TEXTURE_SIZE + column)
    packed_colors = jnp.ravel(textures).at[flat_index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    texture_color = (materialize_array(packed_colors) >> jnp.array([0, 8, 16])[:, None, None] & 255) / 255
    color_weight = jnp.minimum(max_color_weight * weight_sample, 1)
    return materialize_array(texture_color + color_weight * (materialize_array(jnp.stack(solid_color)) - texture_color))
