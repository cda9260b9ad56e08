"""PyTorch-compatible pooling and bilinear resizing, and upsampling fused with the subsequent convolution."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.ops.convolutions import convolve_pointwise
from posejax.types import AnyArray


def build_pooling_matrix(length: int, bin_count: int) -> np.ndarray:
    """Return the matrix [bin_count, length] of adaptive average pooling along one axis. Bins may overlap."""
    bin_edges, indices = np.arange(bin_count + 1)[:, None] * length / bin_count, np.arange(length)
    is_in_bin = (np.floor(bin_edges[:-1]) <= indices) & (indices < np.ceil(bin_edges[1:]))
    return is_in_bin / is_in_bin.sum(axis=1, keepdims=True)


def build_resizing_matrix(length: int, output_length: int) -> np.ndarray:
    """Return the matrix [output_length, length] of bilinear resizing along one axis, with half-pixel centers."""
    source_coordinates = np.clip((np.arange(output_length) + 0.5) * length / output_length - 0.5, 0, length - 1)
    return np.maximum(0, 1 - np.abs(source_coordinates[:, None] - np.arange(length)))


def _compute_tap_weights(output_indices: AnyArray, source_indices: AnyArray, length: int) -> Array:
    """Return the weights [..., 3, S] of `source_indices` [..., S] for the three taps at `output_indices` [...].

    The axis of size `length` is upsampled by 2 with aligned corners, and then zero-padded.
    """
    tap_indices = jnp.asarray(output_indices)[..., None, None] + jnp.arange(-1, 2)[:, None]
    scaled_offsets = tap_indices * (length - 1) - source_indices[..., None, :] * (2 * length - 1)
    distances = jnp.abs(scaled_offsets) / (2 * length - 1)
    return jnp.maximum(0, 1 - distances) * ((tap_indices >= 0) & (tap_indices < 2 * length))


def _upsample_and_sum_taps(taps: Array, axis: int) -> Array:
    """Upsample the spatial `axis` of `taps` [B, H, W, 3, ...] by 2, and sum the three taps at their offsets."""
    length = taps.shape[axis]
    transposed = jnp.moveaxis(taps, 3, axis + 1)
    weights = _compute_tap_weights(np.arange(2 * length), np.arange(length), length)
    weights = weights.swapaxes(1, 2).reshape(2 * length, -1)
    rows = transposed.reshape(np.prod(transposed.shape[:axis]), 3 * length, -1)
    output = jnp.broadcast_to(weights.astype(taps.dtype), (len(rows), *weights.shape)) @ rows
    return output.reshape(*transposed.shape[:axis], 2 * length, *transposed.shape[axis + 2 :])


def upsample_and_convolve(x: Array, kernel: Array) -> Array:
    """Upsample `x` [B, H, W, C] by 2 with aligned corners, and correlate it with `kernel` [C, 3, 3, D].

    Upsampling is independent per channel, so the channels are mixed first, at a quarter of the cost.
    """
    taps = convolve_pointwise(x, kernel.reshape(len(kernel), -1)).reshape(*x.shape[:3], *kernel.shape[1:])
    return _upsample_and_sum_taps(_upsample_and_sum_taps(taps, 1), 2)


def upsample_and_convolve_at(x: Array, kernel: Array, pixel_indices: Array) -> Array:
    """Return `upsample_and_convolve` [B, N, D] at only the flat `pixel_indices` [B, N] of the upsampled map."""
    _, height, width, channel_count = x.shape
    rows, columns = jnp.divmod(pixel_indices, 2 * width)
    # Three adjacent upsampled pixels depend on no more than three adjacent source pixels.
    source_rows, source_columns = (index[..., None] // 2 + jnp.arange(-1, 2) for index in (rows, columns))
    row_weights = _compute_tap_weights(rows, source_rows, height).astype(x.dtype)
    column_weights = _compute_tap_weights(columns, source_columns, width).astype(x.dtype)
    row_starts = jnp.clip(source_rows, 0, height - 1)[..., None] * width
    indices = row_starts + jnp.clip(source_columns, 0, width - 1)[..., None, :]

    def gather_pixels(image: Array, flat_indices: Array) -> Array:
        return image.reshape(-1, channel_count).at[flat_indices].get(mode="promise_in_bounds")

    source_windows = jax.vmap(gather_pixels)(x, indices)
    weights = row_weights[..., :, None, :, None] * column_weights[..., None, :, None, :]
    weights = weights.reshape(*pixel_indices.shape, 9, 9)
    upsampled_windows = weights @ source_windows.reshape(*pixel_indices.shape, 9, channel_count)
    upsampled_windows = upsampled_windows.reshape(*pixel_indices.shape, -1)
    return convolve_pointwise(upsampled_windows, jnp.moveaxis(kernel, 0, 2).reshape(9 * channel_count, -1))


def upsample_2x(x: Array) -> Array:
    """Upsample `x` [B, H, W, C] by repeating every pixel 2 x 2 times."""
    batch_size, height, width, channel_count = x.shape
    repeated = jnp.broadcast_to(x[:, :, None, :, None], (batch_size, height, 2, width, 2, channel_count))
    return repeated.reshape(batch_size, 2 * height, 2 * width, channel_count)
