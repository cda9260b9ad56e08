"""Grouped convolution as one batched matrix product, for CPUs.

A group has few channels, so the product is widened: it computes a block of adjacent output columns per kernel row.
"""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.platforms import materialize_array


def _get_block_width(group_channels: int) -> int:
    return 4 if group_channels < 8 else 2 if group_channels < 32 else 1


def _split_groups(x: Array, groups: int) -> Array:
    return x.reshape(*x.shape[:3], groups, -1).transpose(3, 0, 1, 2, 4)


def _extract_tiles(x: Array, kernel_size: int, stride: int, groups: int) -> Array:
    """Return the input tile of every output block in `x`: [groups, B * H * block_count, tile_width * C / groups]."""
    width, group_channels, padding = x.shape[2], x.shape[3] // groups, kernel_size // 2
    tile_stride = _get_block_width(group_channels) * stride
    tile_starts, tile_width = range(0, width, tile_stride), tile_stride - stride + kernel_size
    x = jnp.pad(_split_groups(x, groups), [(0, 0)] * 3 + [(padding, padding + -width % tile_stride), (0, 0)])
    x = x.reshape(groups, -1, x.shape[3] * group_channels)
    tiles = [x[..., i * group_channels : (i + tile_width) * group_channels] for i in tile_starts]
    return jnp.concatenate(tiles, axis=2).reshape(groups, -1, tile_width * group_channels)


def _build_band_matrix(kernel: Array, stride: int, groups: int) -> Array:
    """Return `kernel` at every offset in a block: [groups, tile_width, C / groups, k, block_width, D / groups]."""
    kernel_size, _, group_channels, _ = kernel.shape
    max_offset = (_get_block_width(group_channels) - 1) * stride
    kernel = kernel.reshape(kernel_size, kernel_size, group_channels, groups, -1).transpose(3, 1, 2, 0, 4)
    paddings = [[(0, 0), (i, max_offset - i), (0, 0), (0, 0), (0, 0)] for i in range(0, max_offset + 1, stride)]
    return jnp.stack([jnp.pad(kernel, padding) for padding in paddings], axis=4)


def _shift_rows(x: Array, row_offset: int) -> Array:
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(k, -k, 0) for k in (0, 0, row_offset, 0, 0)])


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_groups(x: Array, kernel: Array, stride: int, groups: int) -> Array:
    """Correlate `x` [B, H, W, C] with `kernel` [k, k, C / groups, D] for odd k, with symmetric zero padding."""
    (batch_size, height, width, _), (kernel_size, _, group_channels, output_channels) = x.shape, kernel.shape
    tiles = _extract_tiles(x, kernel_size, stride, groups)
    y = tiles @ materialize_array(_build_band_matrix(kernel, stride, groups)).reshape(groups, tiles.shape[2], -1)
    block_channels = _get_block_width(group_channels) * output_channels // groups
    row_outputs = jnp.unstack(y.reshape(groups, batch_size, height, -1, kernel_size, block_channels), axis=4)
    shifted_outputs = [_shift_rows(output, kernel_size // 2 - i) for i, output in enumerate(row_outputs)]
    y = materialize_array(reduce(jnp.add, shifted_outputs))
    y = y.reshape(groups, batch_size, height, -1, output_channels // groups)[:, :, ::stride, : -(-width // stride)]
    return materialize_array(y.transpose(1, 2, 3, 0, 4)).reshape(*y.shape[1:4], -1)


def _compute_gradients(
    stride: int, groups: int, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    """Return the input and kernel gradients for `cotangent`.

    The input gradient is another grouped convolution. Autodiff would use one scatter per tile.
    """
    (x, kernel), zero = residuals, jnp.zeros((), cotangent.dtype)
    kernel_size, _, group_channels, _ = kernel.shape
    cotangent = materialize_array(cotangent)
    row_padding, column_padding = ((0, (x.shape[axis] - 1) % stride, stride - 1) for axis in (1, 2))
    flipped_kernel = kernel[::-1, ::-1].reshape(kernel_size, kernel_size, group_channels, groups, -1).swapaxes(2, 4)
    flipped_kernel = flipped_kernel.reshape(kernel_size, kernel_size, -1, x.shape[3])
    dilated_cotangent = jax.lax.pad(cotangent, zero, [(0, 0, 0), row_padding, column_padding, (0, 0, 0)])
    input_gradient = convolve_groups(dilated_cotangent, flipped_kernel, 1, groups)

    block_width, no_padding = _get_block_width(group_channels), (0, 0, 0)
    padding = [no_padding, no_padding, row_padding, (0, -cotangent.shape[2] % block_width, 0), no_padding]
    y = jax.lax.pad(_split_groups(cotangent, groups), zero, padding)
    y = materialize_array(y).reshape(*y.shape[:3], y.shape[3] // block_width, -1)
    row_cotangents = jnp.concatenate([_shift_rows(y, i - kernel_size // 2) for i in range(kernel_size)], axis=4)
    tiles = _extract_tiles(x, kernel_size, stride, groups)
    band_gradient = tiles.mT @ row_cotangents.reshape(groups, -1, row_cotangents.shape[4])
    band_matrix, pullback = jax.vjp(partial(_build_band_matrix, stride=stride, groups=groups), kernel)
    return input_gradient, pullback(band_gradient.reshape(band_matrix.shape))[0]


convolve_groups.defvjp(
    lambda x, kernel, *static_args: (convolve_groups(x, kernel, *static_args), (x, kernel)), _compute_gradients
)
