"""Simulation of camera and depth sensor artifacts on noise-free renderings."""

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import matmul
from posejax.geometry.platforms import materialize_array
from posejax.inputs.crops import gather_pixels
from posejax.ops.noise import sample_uniform


def generate_smooth_noise(key: Array, size: int, grid_size: int, stream: int) -> Array:
    """Return noise [size, size] in [-1, 1], bilinearly upsampled from `grid_size` x `grid_size` random values."""
    return jax.image.resize(2 * sample_uniform(key, (grid_size, grid_size), stream) - 1, (size, size), "bilinear")


def blur_image(image: Array, sigma: Array | float) -> Array:
    """Apply a Gaussian blur with a standard deviation of `sigma` pixels to `image` [..., S, S]."""
    indices = jnp.arange(image.shape[-1])
    kernel = jnp.exp(-0.5 * jnp.square((indices[:, None] - indices) / sigma))
    kernel = jnp.where(kernel > 1e-4, kernel, 0)
    kernel /= kernel.sum(axis=0)
    return matmul(matmul(image, kernel).mT, kernel).mT


def simulate_camera(key: Array, color: Array, blur_intensities: bool = False) -> Array:
    """Convert `color` [3, S, S] in [0, 1] to uint8 [S, S, 3], with defocus blur, chroma blur and sensor noise.

    With `blur_intensities`, the defocus precedes the gamma encoding as in a real camera, so bright regions expand.
    The image is then sharpened, which leaves halos at edges.
    """
    defocus, chroma_blur, noise_level, gamma = sample_uniform(key, (4,))
    if blur_intensities:
        color = jnp.sqrt(blur_image(jnp.square(jnp.maximum(color, 0)), 0.4 + 0.6 * defocus**2))
        luma = (color[0] + color[1] + color[2]) / 3
        color += 1.2 * sample_uniform(key, (), 2) * (luma - blur_image(luma, 1.2))
        # The later blur of the luma is then negligible.
        defocus, chroma_blur = jnp.asarray(-0.5), chroma_blur**2 - 0.2
    planes = jnp.clip(color, 0, 1)
    gray = (planes[0] + planes[1] + planes[2]) / 3
    luma = blur_image(gray + (gamma - 0.5) * gray * (1 - gray), 0.45 + 0.6 * defocus)
    planes = luma + blur_image(planes - gray, 0.6 + 1.2 * chroma_blur)
    planes += 0.06 * noise_level * (sample_uniform(key, planes.shape, 1) - 0.5)
    return jnp.moveaxis(materialize_array(jnp.clip(255 * planes + 0.5, 0, 255).astype(jnp.uint8)), 0, -1)


def simulate_depth_sensor(key: Array, depth: Array, view_cosines: Array, scale: Array) -> Array:
    """Simulate a structured-light measurement of `depth` [S, S], given the `view_cosines` of the surface normals.

    Contours are displaced, detail smaller than about `scale` / 100 is smoothed, the quantization step grows with the
    square of the distance, and pixels at grazing angles and depth edges are set to 0.
    """
    size = len(depth)
    x_offset, y_offset, warp_level, *levels = sample_uniform(key, (8,))
    blur_level, noise_level, quantization_level, grazing_dropout, edge_dropout = levels
    sharp_depth, blurred_depth = depth, blur_image(depth, 0.5 + blur_level)
    edge_strength = jnp.abs(blurred_depth - sharp_depth) / scale
    depth = jnp.where(edge_strength < 0.02, blurred_depth, sharp_depth)
    noise = generate_smooth_noise(key, size, size // 5, 1)
    is_missing = (view_cosines < 0.35 * grazing_dropout * (1 + noise)) | (
        (edge_strength > 0.02) & (generate_smooth_noise(key, size, size // 12, 2) > 1 - 1.6 * edge_dropout)
    )
    noise_amplitude = jnp.minimum(0.003 * depth**2, 0.025 * scale)
    depth += noise_amplitude * noise_level * (noise + generate_smooth_noise(key, size, size // 16, 3))
    max_quantization_step = jnp.minimum(0.0035 * depth[size // 2, size // 2] ** 2, 0.025 * scale)
    quantization_step = max_quantization_step * quantization_level + 1e-4 * scale
    x, y = jnp.arange(size), jnp.arange(size)[:, None]
    x, y = (
        jnp.round(
            coordinate + 3 * (offset - 0.5) + 2 * warp_level * generate_smooth_noise(key, size, size // 4, stream)
        )
        for coordinate, offset, stream in ((x, x_offset, 4), (y, y_offset, 5))
    )
    quantized_depth = jnp.round(depth / quantization_step) * quantization_step
    return gather_pixels(materialize_array(jnp.where(is_missing, 0, quantized_depth)), x, y)
