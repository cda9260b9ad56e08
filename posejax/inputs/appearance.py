"""Random effects that a mesh's colors and direct lighting lack: other materials, reflections and cast shadows."""

import jax.numpy as jnp
from jax import Array

from posejax.geometry.platforms import materialize_array
from posejax.inputs import sensor
from posejax.ops.noise import sample_normal, sample_uniform

_FIRST_STREAM = 8  # The lighting uses the earlier streams of the same key.


def vary_albedo(key: Array, albedo: Array, strength: float) -> Array:
    """Return the mesh's `albedo` [3, S, S] with a random gamma, tint and stains, as scans differ from photographs."""
    gamma_sample, stain_level, *tint = sample_uniform(key, (5,), _FIRST_STREAM)
    stains = sensor.generate_smooth_noise(key, albedo.shape[-1], 14, _FIRST_STREAM + 1)
    gains = 1 + strength * (0.5 * stain_level * stains + 0.24 * (jnp.array(tint)[:, None, None] - 0.5))
    return materialize_array(gains * jnp.maximum(albedo, 1e-3) ** jnp.exp(strength * (0.25 - 0.75 * gamma_sample)))


def _apply_auto_exposure(color: Array, mask: Array, strength: float) -> Array:
    """Move the mean of `color` toward that of a typical photograph, without saturating the object in `mask`."""
    object_mean = jnp.sum(color * mask) / (3 * mask.sum() + 1)
    return color * jnp.minimum(0.42 / (color.mean() + 1e-3), 0.7 / (object_mean + 1e-3)) ** strength


def add_indirect_effects(
    key: Array, color: Array, mask: Array, depth: Array, normals: tuple[Array, ...], diameter: Array, strength: float
) -> Array:
    """Return the lit `color` [3, S, S] with dark cavities and reflections inside `mask`, and its shadow outside.

    The exposure is then adjusted.
    """
    size, coverage = len(mask), mask.astype(float)
    cavity_level, gloss_level, shadow_level, softness, *shadow_offset = sample_uniform(key, (6,), _FIRST_STREAM + 2)
    # The background counts as far behind. Otherwise the rim would be dark, and a network would overestimate sizes.
    far_depth = jnp.max(coverage * depth) + 0.5 * diameter
    mean_depth = sensor.blur_image(jnp.where(mask, depth, far_depth), size / 24)
    cavities = jnp.clip(10 * (depth - mean_depth) / diameter, 0, 1)

    # An environment map of two waves over the normals.
    waves = 2.5 * sample_normal(key, (2, 3), _FIRST_STREAM + 3)
    first_wave, second_wave = (jnp.sin(wave[0] * normals[0] + wave[1] * normals[1] + wave[2]) for wave in waves)
    shading = (1 - 0.9 * strength * cavity_level * cavities) * (1 + 0.3 * strength * first_wave)
    reflection = 0.4 * strength * gloss_level**2 * jnp.maximum(first_wave * second_wave, 0) ** 3

    shifts = (size / 4 * (jnp.array(shadow_offset) - jnp.array([0.35, 0.5]))).astype(int)
    shadow = sensor.blur_image(jnp.roll(coverage, shifts, (0, 1)), size / 128 * (1 + 4 * softness))
    gains = jnp.where(mask, shading, 1 - 0.8 * strength * shadow_level * shadow)
    color = materialize_array(color * materialize_array(gains) + materialize_array(coverage * reflection))
    return _apply_auto_exposure(color, mask, 0.7 * strength)
