"""XLA's dense convolution, with gradients that are fast inside a loop on a CPU.

XLA's CPU backend converts a convolution to its library's layout only outside loops. The usual gradients have other
layouts, so inside a loop they run 30 times slower.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.platforms import materialize_array


def convolve_native(x: Array, kernel: Array, stride: int, dilation: int, groups: int = 1) -> Array:
    """Correlate `x` [B, H, W, C] with `kernel` [k, k, C / groups, D] for odd k, with symmetric zero padding."""
    padding = dilation * (len(kernel) // 2)
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        rhs_dilation=(dilation, dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def _compute_cpu_gradients(
    stride: int, dilation: int, x: Array, kernel: Array, cotangent: Array
) -> tuple[Array, Array]:
    (batch_size, height, width, channel_count), zero = x.shape, jnp.zeros((), x.dtype)
    interior_padding = [(0, (size - 1) % stride, stride - 1) for size in (height, width)]
    dilated_cotangent = jax.lax.pad(cotangent, zero, [(0, 0, 0), *interior_padding, (0, 0, 0)])
    input_gradient = convolve_native(dilated_cotangent, materialize_array(kernel[::-1, ::-1].mT), 1, dilation)
    padding, offsets = (dilation * (len(kernel) // 2),) * 2, range(0, dilation * len(kernel), dilation)
    padded, strides = materialize_array(jnp.pad(x, [(0, 0), padding, padding, (0, 0)])), (1, stride, stride, 1)
    views = [
        jax.lax.slice(padded, (0, i, j, 0), (batch_size, i + height, j + width, channel_count), strides)
        for i in offsets
        for j in offsets
    ]
    columns = jnp.stack(views, axis=3).reshape(-1, len(views) * channel_count)
    return input_gradient, (columns.T @ cotangent.reshape(len(columns), -1)).reshape(kernel.shape)


def _compute_gradients(
    stride: int, dilation: int, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, ...]:
    def compute_native_gradients(x: Array, kernel: Array, cotangent: Array) -> tuple[Array, ...]:
        return jax.vjp(partial(convolve_native, stride=stride, dilation=dilation), x, kernel)[1](cotangent)

    cpu_gradients = partial(_compute_cpu_gradients, stride, dilation)
    return jax.lax.platform_dependent(*residuals, cotangent, cpu=cpu_gradients, default=compute_native_gradients)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_dense(x: Array, kernel: Array, stride: int, dilation: int) -> Array:
    """Return `convolve_native` with one group."""
    return convolve_native(x, kernel, stride, dilation)


convolve_dense.defvjp(lambda x, kernel, *sizes: (convolve_native(x, kernel, *sizes), (x, kernel)), _compute_gradients)
