"""Winograd convolutions (Lavin and Gray, 2016). XLA implements them on accelerators, but not on a CPU.

F(4x4, 3x3) needs 36 multiplications per tile instead of 144. At stride 2, F(4, 2) on the outer taps needs 81.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.platforms import materialize_array

# The polynomials are evaluated at these points and at infinity. Using 0.5 reduces the float32 rounding error.
_INTERPOLATION_POINTS = np.array([0, 1, -1, 0.5, -2])
_MAX_CHUNK_TILE_COUNT = 256
_CHANNEL_BLOCK_SIZE = 64
_MAX_BLOCKED_TILE_COUNT = 32  # With more tiles, accumulating their products over the blocks costs more than it saves.


class _Algorithm(NamedTuple):
    """A convolution of one tile along one axis: output_matrix.T @ (input_matrix @ window * kernel_matrix @ kernel)."""

    input_matrix: np.ndarray
    kernel_matrix: np.ndarray
    output_matrix: np.ndarray
    tile_stride: int  # in input pixels
    padding: int  # before the first window
    adjoint: str  # The algorithm that gives the input gradient, with the kernel flipped and transposed.


def _build_matrices(tap_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the input, kernel and output matrices of F(4, `tap_count`)."""
    points = _INTERPOLATION_POINTS[: tap_count + 2, None]
    input_basis, kernel_matrix, output_matrix = (
        np.vstack([points ** np.arange(size), np.eye(size)[-1]]) for size in (tap_count + 3, tap_count, 4)
    )
    return np.linalg.inv(input_basis).T, kernel_matrix, output_matrix


def _build_algorithms() -> dict[str, _Algorithm]:
    """At stride 2, five products apply F(4, 2) to the outer taps, and four apply the center tap directly."""
    (input_matrix, kernel_matrix, output_matrix), even, odd = _build_matrices(2), np.eye(9)[::2], np.eye(9)[1::2]
    kernel_matrix = np.vstack([kernel_matrix @ np.eye(3)[::2], np.eye(3)[[1] * 4]])
    strided = np.vstack([input_matrix @ even, odd]), kernel_matrix, np.vstack([output_matrix, np.eye(4)])
    transposed = (
        np.vstack([input_matrix, np.eye(4, 5)]),
        kernel_matrix,
        np.vstack([output_matrix @ odd, even[:4]])[:, :8],
    )
    return {
        "unit_stride": _Algorithm(*_build_matrices(3), tile_stride=4, padding=1, adjoint="unit_stride"),
        "strided": _Algorithm(*strided, tile_stride=8, padding=1, adjoint="transposed"),
        "transposed": _Algorithm(*transposed, tile_stride=4, padding=0, adjoint="strided"),
    }


_ALGORITHMS = _build_algorithms()


def _combine_arrays(matrix: np.ndarray, arrays: Sequence[Array], axis: int) -> Array:
    """Multiply `matrix` by the list `arrays` in one pass of multiply-adds. The result rows form a new `axis`."""
    columns = matrix.T.astype(arrays[0].dtype).reshape(len(arrays), -1, *[1] * (arrays[0].ndim - axis))
    return materialize_array(
        reduce(jnp.add, (column * jnp.expand_dims(array, axis) for column, array in zip(columns, arrays)))
    )


def _count_tiles(x: Array, tile_stride: int) -> tuple[int, int]:
    return -(-x.shape[1] // tile_stride), -(-x.shape[2] // tile_stride)


def _transform_tiles(matrix: np.ndarray, x: Array, stride: int, padding: int) -> Array:
    """Apply `matrix` [R, window_size] along both axes of windows of `x` [B, H, W, C]. Return [R * R, tile_count, C]."""
    (batch_size, height, width, channel_count), window_size = x.shape, matrix.shape[1]
    (rows, columns), halo = _count_tiles(x, stride), int(window_size > stride)
    row_padding = (padding, stride * (rows + halo) - padding - height)
    column_padding = (padding, stride * (columns + halo) - padding - width)
    x = jnp.pad(x, [(0, 0), row_padding, column_padding, (0, 0)])
    x = materialize_array(x.reshape(batch_size, rows + halo, stride, columns + halo, stride, channel_count))
    positions = [divmod(i, stride) for i in range(window_size)]
    x = _combine_arrays(matrix, [x[:, tile : tile + rows, i] for tile, i in positions], 0)
    x = _combine_arrays(matrix, [x[:, :, :, tile : tile + columns, i] for tile, i in positions], 1)
    return x.reshape(len(matrix) ** 2, -1, channel_count)


def _split_batch(x: Array, tile_stride: int) -> Array:
    """Split the batch `x` into equal chunks of examples whose tiles fit in the cache."""
    max_size = max(1, _MAX_CHUNK_TILE_COUNT // math.prod(_count_tiles(x, tile_stride)))
    return x.reshape(-1, max(size for size in range(1, max_size + 1) if len(x) % size == 0), *x.shape[1:])


def _transform_kernel(matrix: np.ndarray, kernel: Array) -> Array:
    """Apply `matrix` [R, K] along both spatial axes of `kernel` [K, K, C, D], and return [R * R, C, D]."""
    taps = kernel.reshape(len(kernel) ** 2, -1)
    return (jnp.asarray(np.kron(matrix, matrix), kernel.dtype) @ taps).reshape(-1, *kernel.shape[2:])


def _multiply_in_blocks(matrix: np.ndarray, tiles: Array, kernel: Array) -> Array:
    """Multiply `tiles` by the transform of `kernel`, in blocks of input channels whose transform fits in the cache."""

    def accumulate_block(products: Array, start: Array) -> tuple[Array, None]:
        get_block = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=_CHANNEL_BLOCK_SIZE, axis=2)
        return products + get_block(tiles) @ _transform_kernel(matrix, get_block(kernel)), None

    initial_products = jnp.zeros((*tiles.shape[:2], kernel.shape[3]), tiles.dtype)
    return jax.lax.scan(accumulate_block, initial_products, jnp.arange(0, tiles.shape[2], _CHANNEL_BLOCK_SIZE))[0]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _correlate_tiles(algorithm_name: str, x: Array, kernel: Array) -> Array:
    input_matrix, kernel_matrix, output_matrix, stride, padding, _ = _ALGORITHMS[algorithm_name]
    (rows, columns), (product_count, tile_size) = _count_tiles(x, stride), output_matrix.shape
    height, width = (size * tile_size // stride for size in x.shape[1:3])
    use_blocks = len(x) * rows * columns <= _MAX_BLOCKED_TILE_COUNT and x.shape[3] >= 256
    use_blocks &= x.shape[3] % _CHANNEL_BLOCK_SIZE == 0
    transformed_kernel = _transform_kernel(kernel_matrix, kernel)

    def correlate_chunk(chunk: Array) -> Array:
        tiles = _transform_tiles(input_matrix, chunk, stride, padding)
        products = _multiply_in_blocks(kernel_matrix, tiles, kernel) if use_blocks else tiles @ transformed_kernel
        products = products.reshape(product_count, product_count, len(chunk), rows, columns, -1)
        y = _combine_arrays(output_matrix.T, jnp.unstack(products, axis=1), 4)
        y = _combine_arrays(output_matrix.T, list(y), 2)
        return y.reshape(len(chunk), tile_size * rows, tile_size * columns, -1)[:, :height, :width]

    return jax.lax.map(correlate_chunk, _split_batch(x, stride)).reshape(len(x), height, width, -1)


def _compute_gradients(algorithm_name: str, residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    input_matrix, kernel_matrix, output_matrix, stride, padding, adjoint = _ALGORITHMS[algorithm_name]
    (x, kernel), (product_count, tile_size) = residuals, output_matrix.shape

    def accumulate_gradient(sums: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        input_tiles = _transform_tiles(input_matrix, chunk[0], stride, padding)
        return sums + input_tiles.mT @ _transform_tiles(output_matrix, chunk[1], tile_size, 0), None

    initial_sums = jnp.zeros((product_count**2, *kernel.shape[2:]), x.dtype)
    chunks = _split_batch(x, stride), _split_batch(cotangent, tile_size)
    sums = jax.lax.scan(accumulate_gradient, initial_sums, chunks)[0].reshape(product_count, -1, *kernel.shape[2:])
    kernel_gradient = _transform_kernel(kernel_matrix.T, sums).reshape(kernel.shape)
    return _correlate_tiles(adjoint, cotangent, kernel[::-1, ::-1].mT), kernel_gradient


_correlate_tiles.defvjp(lambda name, x, kernel: (_correlate_tiles(name, x, kernel), (x, kernel)), _compute_gradients)


def convolve_transposed_3x3(x: Array, kernel: Array) -> Array:
    """Upsample `x` [B, H, W, C] by 2 with the transposed convolution `kernel` [3, 3, C, D]."""
    return _correlate_tiles("transposed", x, kernel[::-1, ::-1])


def convolve_3x3(x: Array, kernel: Array, dilation: int) -> Array:
    """Correlate `x` [B, H, W, C] with `kernel` [3, 3, C, D] at stride 1, preserving the spatial size.

    `dilation` is implemented by splitting `x` into its polyphase components.
    """
    (batch_size, height, width, channel_count), d = x.shape, dilation
    x = jnp.pad(x, [(0, 0), (0, -height % d), (0, -width % d), (0, 0)])
    phases = x.reshape(batch_size, x.shape[1] // d, d, x.shape[2] // d, d, channel_count).transpose(0, 2, 4, 1, 3, 5)
    y = _correlate_tiles("unit_stride", phases.reshape(-1, *phases.shape[3:]), kernel).reshape(*phases.shape[:-1], -1)
    return y.transpose(0, 3, 1, 4, 2, 5).reshape(*x.shape[:3], -1)[:, :height, :width]
