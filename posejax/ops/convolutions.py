"""Convolution with PyTorch's padding, using the fastest implementation per platform.

XLA's grouped convolutions are up to 100 times slower than necessary on a CPU, so they are reimplemented for it.
Accelerators use their native kernels.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product, starmap

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.platforms import is_sharded
from posejax.ops.dense_convolution import convolve_dense, convolve_native
from posejax.ops.grouped import convolve_groups
from posejax.ops.winograd import convolve_3x3, convolve_transposed_3x3


def convolve_pointwise(x: Array, kernel: Array) -> Array:
    """Multiply `x` [..., C] by `kernel` [C, D] as one 2D product, so the kernel gradient needs no transposed copy."""
    return (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], kernel.shape[-1])


def get_shifted_views(x: Array, window_size: int, stride: int = 1) -> list[Array]:
    """Return the view of `x` [B, H, W, C] for every tap of a square window of `window_size`, in row-major order."""
    batch_size, height, width, channel_count = x.shape
    padding = (window_size // 2, window_size // 2, 0)
    padded = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), padding, padding, (0, 0, 0)])
    return [
        jax.lax.slice(padded, (0, i, j, 0), (batch_size, i + height, j + width, channel_count), (1, stride, stride, 1))
        for i in range(window_size)
        for j in range(window_size)
    ]


def apply_max_pool(x: Array) -> Array:
    """Return the maximum of `x` [B, H, W, C] over 3x3 windows at stride 2."""
    for axis in (1, 2):  # Form pairs by reshaping: the gradient of a strided slice is much slower.
        leading_shape, pair_count, trailing_shape = x.shape[:axis], -(-x.shape[axis] // 2), x.shape[axis + 1 :]
        padding = [(0, x.shape[axis] % 2) if i == axis else (0, 0) for i in range(4)]
        pairs = jnp.pad(x, padding, constant_values=-jnp.inf).reshape(*leading_shape, pair_count, 2, *trailing_shape)
        even, odd = jnp.unstack(pairs, axis=axis + 1)
        shift_padding = [(i, -i, 0) for i in (0, axis % 2, axis // 2, 0)]
        previous_odd = jax.lax.pad(odd, jnp.asarray(-jnp.inf, x.dtype), shift_padding)
        x = jnp.maximum(jnp.maximum(previous_odd, even), odd)
    return x


def _accumulate_taps(x: Array, kernel: Array, stride: int) -> Array:
    taps = kernel.reshape(-1, kernel.shape[-1])
    first_term, *remaining_terms = (view * tap for view, tap in zip(get_shifted_views(x, len(kernel), stride), taps))
    return sum(remaining_terms, first_term)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_depthwise(x: Array, kernel: Array, stride: int) -> Array:
    return _accumulate_taps(x, kernel, stride)


def _compute_depthwise_gradients(stride: int, residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    zero = jnp.zeros((), x.dtype)
    interior_padding = [(0, (x.shape[axis] - 1) % stride, stride - 1) for axis in (1, 2)]
    dilated_cotangent = jax.lax.pad(cotangent, zero, [(0, 0, 0), *interior_padding, (0, 0, 0)])
    # One reduction for all taps reads `x` and `cotangent` once.
    products = tuple((view * cotangent).astype(jnp.float32) for view in get_shifted_views(x, len(kernel), stride))
    sums = jax.lax.reduce(products, (0.0,) * len(products), lambda a, b: tuple(map(jnp.add, a, b)), (0, 1, 2))
    input_gradient = _accumulate_taps(dilated_cotangent, kernel[::-1, ::-1], 1)
    return input_gradient, jnp.stack(sums).reshape(kernel.shape).astype(x.dtype)


_convolve_depthwise.defvjp(
    lambda x, kernel, stride: (_accumulate_taps(x, kernel, stride), (x, kernel)), _compute_depthwise_gradients
)


def _convolve_valid_regions(x: Array, kernel: Array, dilation: int) -> Array:
    """Apply a 3x3 `kernel` as one matrix product per tap, over only the pixels where the tap is within `x`."""
    _, height, width, _ = x.shape
    tap_outputs = []
    for i, j in product(range(3), repeat=2):
        row_offset, column_offset = (i - 1) * dilation, (j - 1) * dilation
        rows = slice(max(row_offset, 0), height + min(row_offset, 0))
        columns = slice(max(column_offset, 0), width + min(column_offset, 0))
        valid_region = x[:, rows, columns]
        padding = [(max(-offset, 0), max(offset, 0)) for offset in (0, row_offset, column_offset, 0)]
        tap_outputs.append(jnp.pad(convolve_pointwise(valid_region, kernel[i, j]), padding))
    return reduce(jnp.add, tap_outputs)


def _convolve_by_taps(x: Array, kernel: Array, stride: int) -> Array:
    """Apply `kernel` as one matrix product per tap. On few pixels, XLA's convolution mostly repacks the kernel."""
    views = jnp.stack(get_shifted_views(x, len(kernel), stride))
    products = views.reshape(len(views), -1, x.shape[-1]) @ kernel.reshape(len(views), *kernel.shape[2:])
    return reduce(jnp.add, jnp.unstack(products)).reshape(*views.shape[1:4], -1)


def _select_cpu_implementation(
    x: Array, kernel: Array, stride: int, dilation: int, groups: int
) -> Callable[..., Array] | None:
    """Return an implementation that is faster on a CPU than XLA's native convolution, or None if there is none."""
    if groups == x.shape[-1] == kernel.shape[-1] and dilation == 1:
        return lambda x, kernel: _convolve_depthwise(x, kernel, stride)
    if groups > 1:
        return (lambda x, kernel: convolve_groups(x, kernel, stride, groups)) if dilation == 1 else None
    pixel_count, min_channels = x[..., 0].size // stride**2, min(kernel.shape[2:])
    if len(kernel) == 3 and stride == 1 and min_channels >= 64:
        # The kernel transform is amortized only over many pixels, and the tiles cannot be sharded.
        is_amortized = pixel_count >= 256 * dilation and (x.shape[1] >= 14 or min_channels >= 256)
        is_amortized |= min_channels >= 256 and min(x.shape[1:3]) >= max(14, 3 * dilation)
        if is_amortized and not is_sharded(x):
            return partial(convolve_3x3, dilation=dilation)
        if min_channels >= 128 and 1 < dilation < min(x.shape[1:3]) <= 5 * dilation:  # The taps often read padding.
            return partial(_convolve_valid_regions, dilation=dilation)
    if dilation == 1 and min_channels >= 128 and pixel_count <= 256 and len(x) <= 4:
        return partial(_convolve_by_taps, stride=stride)
    return None


@partial(jax.jit, static_argnames=("stride", "dilation", "groups"))
def convolve(x: Array, kernel: Array, stride: int = 1, dilation: int = 1, groups: int = 1) -> Array:
    """Correlate `x` [B, H, W, C] with `kernel` [k, k, C / groups, D] for odd k, with symmetric zero padding."""
    native_implementation = partial(convolve_native, stride=stride, dilation=dilation, groups=groups)
    if cpu_implementation := _select_cpu_implementation(x, kernel, stride, dilation, groups):
        return jax.lax.platform_dependent(x, kernel, cpu=cpu_implementation, default=native_implementation)
    return convolve_dense(x, kernel, stride, dilation) if groups == 1 else native_implementation(x, kernel)


def _convolve_phases(x: Array, kernel: Array) -> Array:
    """Compute each of the four output phases of `convolve_transposed` from its own taps, so no zeros are multiplied."""
    batch_size, height, width, _ = x.shape
    phase_taps = ([(1, 0)], [(2, 0), (0, 1)])  # (tap index, input offset) pairs for even and for odd outputs.

    def apply_tap(row_tap: tuple[int, int], column_tap: tuple[int, int]) -> Array:
        y = convolve_pointwise(x, kernel[row_tap[0], column_tap[0]])
        return jax.lax.pad(y, jnp.zeros((), x.dtype), [(-i, i, 0) for i in (0, row_tap[1], column_tap[1], 0)])

    phases = [
        [reduce(jnp.add, starmap(apply_tap, product(row_taps, column_taps))) for column_taps in phase_taps]
        for row_taps in phase_taps
    ]
    y = jnp.stack([jnp.concatenate(row_phases, axis=-1) for row_phases in phases], axis=2)
    return y.reshape(batch_size, 2 * height, 2 * width, -1)


def convolve_transposed(x: Array, kernel: Array) -> Array:
    """Upsample `x` [B, H, W, C] by 2 with the transposed convolution `kernel` [3, 3, C, D].

    Along both axes, input i and tap a contribute to output 2i + a - 1.
    """
    if x[..., 0].size >= 2048 and min(kernel.shape[2:]) >= 192 and not is_sharded(x):
        return jax.lax.platform_dependent(x, kernel, cpu=convolve_transposed_3x3, default=_convolve_phases)
    return _convolve_phases(x, kernel)
