"""Data augmentation of one training example, on the device."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.cameras import create_pixel_grid
from posejax.geometry.numerics import apply_matrix
from posejax.geometry.platforms import materialize_array
from posejax.geometry.transforms import convert_rotation_vector_to_matrix
from posejax.inputs import sensor
from posejax.inputs.crops import pack_colors
from posejax.inputs.textures import sample_textures
from posejax.ops.noise import sample_uniform
from posejax.types import Patch


def _sample_signed_uniform(key: Array, count: int) -> Array:
    return jax.random.uniform(key, (count,), minval=-1, maxval=1)


def _find_blank_background(patch: Patch) -> Array:
    """Return the black pixels around the objects of a synthetic image, or no pixel for an image with a background."""
    has_color, is_outside = pack_colors(patch.rgb) > 0, ~patch.mask & (patch.surface == 0)
    is_blank = is_outside & ~has_color
    # Rows and columns without any color may be the padding outside an image.
    is_inside = has_color.any(axis=0) & has_color.any(axis=1)[:, None]
    is_synthetic = jnp.sum(is_blank & is_inside & (patch.depth == 0)) > 0.2 * jnp.sum(is_outside & is_inside)
    return jnp.where(jnp.any(is_outside & has_color), is_synthetic & is_blank, ~patch.mask)


@dataclass(frozen=True)
class Augmentation:
    """The maximum magnitude or the probability of each augmentation. A value of 0 disables it."""

    zoom: float = 0.2  # fraction of the box size
    shift: float = 0.1  # fraction of the box size
    roll: float = 45.0  # degrees about the viewing ray
    colour: float = 0.3  # relative change of brightness, contrast and saturation
    hue: float = 0.03  # fraction of 360 degrees
    depth_noise: float = 0.002  # standard deviation in meters, at a depth of 1 m
    depth_holes: float = 0.1  # fraction of the pixels
    background: float = 0.0  # probability of background replacement. A blank background is always replaced.
    occlusion: float = 0.0  # probability of an elliptical occluder in front of the object
    occluder_size: float = 0.5  # occluder radius, as a fraction of the longer box dimension
    blur: float = 0.0  # in pixels; applies to the crop and to the edges of composited regions
    shading: float = 0.0  # relative spatial variation of brightness

    def augment_surroundings(self, key: Array, patch: Patch, textures: Array) -> Patch:
        """Randomly replace the background of `patch` and add an occluder, both sampled from `textures`."""
        # `sample_textures` uses streams 0 and 1 of `key`.
        background_sample, occlusion_sample, *occluder_samples = sample_uniform(key, (8,), 3)
        x_sample, y_sample, angle_sample, radius_sample, aspect_sample, distance_sample = occluder_samples
        center_offsets = create_pixel_grid(*patch.mask.shape) - patch.box[:2] - patch.box[2:] / 2
        x, y = jnp.moveaxis(center_offsets / patch.box[2:].max(), -1, 0)
        occluder_mask = jnp.zeros_like(patch.mask)
        background_mask = _find_blank_background(patch) | (~patch.mask & (background_sample < self.background))
        if self.occlusion:
            radius = 0.15 + (self.occluder_size - 0.15) * radius_sample
            offset_range = jnp.maximum(3 * radius - 0.5, 1)  # A large occluder may be centered outside the box.
            dx, dy = x + offset_range * (0.5 - x_sample), y + offset_range * (0.5 - y_sample)
            cos, sin = jnp.cos(jnp.pi * angle_sample), jnp.sin(jnp.pi * angle_sample)
            aspect_ratio = 1 + 3 * aspect_sample**3
            squared_distance = (cos * dx + sin * dy) ** 2 / aspect_ratio + (cos * dy - sin * dx) ** 2 * aspect_ratio
            occluder_mask = (squared_distance < radius**2) & (occlusion_sample < self.occlusion)
            occluder_mask &= jnp.sum(patch.mask & ~occluder_mask) > 0.3 * patch.mask.sum()
            # The occluder is up to 2 * `object_size` nearer to the camera than the object.
            min_depth = jnp.min(jnp.where(patch.surface > 0, patch.surface, 65535))
            object_size = min_depth * patch.box[2:].max() / patch.intrinsics[0, 0]
            depth_offset = object_size * (2 * distance_sample**2 + (aspect_sample - 0.5) * dx)
            occluder_depth = jnp.maximum(min_depth - depth_offset, 0).astype(jnp.uint16)
            patch = patch._replace(
                depth=jnp.where(occluder_mask, occluder_depth, patch.depth), mask=patch.mask & ~occluder_mask
            )
        texture_planes = sample_textures(textures, key, x / 2, y / 2, occluder_mask.astype(int), 1.5 * occluder_mask)
        texture = jnp.moveaxis(materialize_array(texture_planes), 0, -1)
        alpha = materialize_array((occluder_mask | background_mask).astype(float))
        if self.blur:  # A hard edge would leak the ground-truth silhouette.
            alpha = sensor.blur_image(alpha, self.blur * (0.5 + 0.5 * sample_uniform(key, (), 2)))
        blended = patch.rgb + alpha[..., None] * (255 * texture - patch.rgb)
        return patch._replace(rgb=(blended + 1e-3).astype(jnp.uint8))

    def augment_box(self, key: Array, box: Array) -> tuple[Array, Array]:
        """Return `box` with simulated detector error, and a random roll angle in radians."""
        samples = _sample_signed_uniform(key, 4)
        center = box[:2] + box[2:] * (0.5 + self.shift * samples[:2])
        size = box[2:] * (1 + self.zoom * samples[2])
        return jnp.concatenate([center - size / 2, size]), jnp.deg2rad(self.roll) * samples[3]

    def _apply_camera_effects(self, key: Array, planes: Array) -> Array:
        """Apply defocus blur, nonuniform tinted illumination and sensor noise to the color `planes` [3, S, S]."""
        defocus, gamma, noise_level, *tint = 2 * sample_uniform(key, (6,), 1) - 1
        illumination = sensor.generate_smooth_noise(key, planes.shape[1], 5, 2) + 0.25 * jnp.array(tint)[:, None, None]
        planes = sensor.blur_image(planes, 0.1 + self.blur * jnp.abs(defocus))
        planes = (planes + 1.5 * self.shading * gamma * planes * (1 - planes)) * (1 + self.shading * illumination)
        noise = 0.1 * self.shading * noise_level * (sample_uniform(key, planes.shape, 3) - 0.5)
        return materialize_array(planes + noise)

    def augment_colors(self, key: Array, color: Array) -> Array:
        """Apply color jitter to `color` [S, S, 3] in [0, 1].

        Brightness, contrast, saturation and hue changes are linear, so they combine into one matrix.
        """
        if self.blur or self.shading:
            planes = materialize_array(jnp.moveaxis(color, -1, 0))
            color = jnp.moveaxis(self._apply_camera_effects(key, planes), 0, -1)
        samples = _sample_signed_uniform(key, 4)
        brightness, contrast, saturation = 1 + self.colour * samples[:3]
        hue_rotation = convert_rotation_vector_to_matrix(jnp.full(3, 2 * jnp.pi * self.hue * samples[3] / 3**0.5))
        color_matrix = contrast * (saturation * hue_rotation + (1 - saturation) / 3)
        return jnp.clip(brightness * (apply_matrix(color_matrix, color) + (1 - contrast) * color.mean()), 0, 1)

    def augment_depths(self, key: Array, depth: Array) -> Array:
        """Apply multiplicative noise to `depth` [H, W] in meters, and set random blocks of 4 x 4 pixels to 0."""
        noise_key, hole_key, level_key = jax.random.split(key, 3)
        height, width = depth.shape
        noise_level, hole_level = jax.random.uniform(level_key, (2,))
        noise = jax.random.uniform(noise_key, depth.shape, minval=-(3**0.5), maxval=3**0.5)
        block_mask = jax.random.uniform(hole_key, (-(-height // 4), -(-width // 4))) < self.depth_holes * hole_level
        hole_mask = block_mask.repeat(4, axis=0).repeat(4, axis=1)[:height, :width]
        return jnp.where(hole_mask, 0, depth * (1 + self.depth_noise * noise_level * noise))
