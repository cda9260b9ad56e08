"""Linear layers and batch norm with PyTorch's conventions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer

from posejax.ops.convolutions import convolve, convolve_pointwise
from posejax.ops.normalization import compute_moments, scale_rows

PYTORCH_DEFAULT_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


@dataclass(frozen=True)
class Mode:
    """The execution mode of a network."""

    train: bool = False
    axis_name: str | None = None  # of the devices that the batch is sharded over
    group_size: int = 0  # Batch norm's statistics are per this many consecutive examples, or per batch if it is 0.

    def average_over_devices(self, x: Any) -> Any:
        """Average the per-device means in the tree `x` over all devices."""
        return jax.lax.pmean(x, self.axis_name) if self.axis_name else x

    def split_groups(self, x: Array) -> Array:
        """Reshape `x` [B, ..., C] to [G, N, C], where each of the G parts lies within one group."""
        return x.reshape(len(x) // math.gcd(self.group_size, len(x)), -1, x.shape[-1])

    def merge_moments(self, means: Array, variances: Array, local_size: int) -> tuple[Array, Array]:
        """Return the moments [G, 1, C] of each part's group, from those of `split_groups` of `local_size` examples."""
        if not self.axis_name or (self.group_size and local_size % self.group_size == 0):
            return means, variances
        part_count = self.group_size * len(means) // local_size or jax.lax.axis_size(self.axis_name)  # per group
        moments = jax.lax.all_gather(jnp.concatenate([means, variances], axis=1), self.axis_name, tiled=True)
        part_means, part_variances = jnp.unstack(moments.reshape(-1, part_count, *moments.shape[1:]), axis=2)
        group_means = part_means.mean(axis=1, keepdims=True)
        group_variances = jnp.mean(part_variances + jnp.square(part_means - group_means), axis=1, keepdims=True)
        indices = (jax.lax.axis_index(self.axis_name) * len(means) + jnp.arange(len(means))) // part_count
        return group_means[indices], group_variances[indices]


class Dense(nn.Module):
    """A pointwise linear layer, equivalent to a 1x1 convolution."""

    features: int
    use_bias: bool = True
    kernel_init: Initializer = PYTORCH_DEFAULT_INIT
    initial_bias: float = 0.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        y = convolve_pointwise(x, kernel.astype(x.dtype))
        if self.use_bias:
            y += self.param("bias", nn.initializers.constant(self.initial_bias), (self.features,)).astype(x.dtype)
        return y


class JoinedDense(nn.Module):
    """A linear layer on the concatenation of `inputs`, computed per input so that none is broadcast or resized first.

    It returns one term per input, with the bias added to the last. The broadcast sum of the terms is the output.
    """

    features: int

    @nn.compact
    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        widths = [x.shape[-1] for x in inputs]
        terms = []
        for i, (x, width) in enumerate(zip(inputs, widths)):
            kernel_init = nn.initializers.variance_scaling(width / sum(widths) / 3, "fan_in", "uniform")
            kernel = self.param(f"kernel:{i}", kernel_init, (width, self.features))
            terms.append(convolve_pointwise(x, kernel.astype(x.dtype)))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return [*terms[:-1], terms[-1] + bias.astype(terms[-1].dtype)]


class Conv(nn.Module):
    """A convolution without bias. Its padding is symmetric, whereas "SAME" padding is asymmetric at stride 2."""

    features: int
    kernel_size: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    kernel_init: Initializer = PYTORCH_DEFAULT_INIT

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel_shape = (self.kernel_size, self.kernel_size, x.shape[-1] // self.groups, self.features)
        kernel = self.param("kernel", self.kernel_init, kernel_shape).astype(x.dtype)
        return convolve(x, kernel, self.stride, self.dilation, self.groups)


class Norm(nn.Module):
    """Batch norm over all axes but the last. As in PyTorch, the running variance is unbiased."""

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, variance, rows = running_mean.value, running_variance.value, x
        if mode.train:
            rows = mode.split_groups(x).astype(jnp.float32)
            mean, variance = mode.merge_moments(*compute_moments(rows, mean), len(x))
            group_size = mode.group_size or len(x) * (jax.lax.axis_size(mode.axis_name) if mode.axis_name else 1)
            row_count = group_size * math.prod(x.shape[1:-1])
            unbiased_variance = row_count / max(row_count - 1, 1) * variance.mean(axis=(0, 1))
            running_mean.value = 0.9 * running_mean.value + 0.1 * mean.mean(axis=(0, 1))
            running_variance.value = 0.9 * running_variance.value + 0.1 * unbiased_variance
        gain = scale * jax.lax.rsqrt(variance + 1e-5)
        offset = bias - mean * gain
        y = scale_rows(rows, gain, offset) if mode.train else rows * gain + offset
        return y.reshape(x.shape).astype(x.dtype)


def apply_dense_norm(x: Array, features: int, mode: Mode, name: str, norm_name: str | None = None) -> Array:
    """Apply a `Dense` layer `name` and a batch norm `norm_name` to `x`, as submodules of the calling module."""
    x = Dense(features, use_bias=False, name=name)(x)
    return Norm(name=norm_name or f"{name}_norm")(x, mode)


def apply_layer_norm(x: Array, name: str) -> Array:
    """Apply layer norm with PyTorch's epsilon to the last axis of `x`, as submodule `name` of the calling module."""
    return nn.LayerNorm(1e-5, x.dtype, use_fast_variance=False, name=name)(x)


class ObjectHead(nn.Module):
    """An output layer with per-object weights that maps [B, ..., C] to float32 [B, ..., output_size].

    Only the weights selected by `object_index` are evaluated.
    """

    object_count: int
    output_size: int
    kernel_init: Initializer = PYTORCH_DEFAULT_INIT
    initial_bias: tuple[float, ...] = (0.0,)

    @nn.compact
    def __call__(self, x: Array, object_index: Array) -> Array:
        batch_size, channel_count = len(x), x.shape[-1]
        kernel = self.param("kernel", self.kernel_init, (channel_count, self.object_count * self.output_size))
        bias = self.param("bias", lambda _: jnp.resize(jnp.array(self.initial_bias, float), kernel.shape[1:]))
        kernel = jnp.reshape(kernel, (channel_count, self.object_count, self.output_size)).swapaxes(0, 1)[object_index]
        bias = jnp.reshape(bias, (self.object_count, 1, self.output_size))[object_index]
        rows = x.reshape(batch_size, -1, channel_count).astype(jnp.float32)
        # The outputs are coordinates and poses, so use the same matmul precision as `posejax.geometry`.
        y = jnp.matmul(rows, kernel, precision=jax.lax.Precision.HIGHEST) + bias
        return y.reshape(*x.shape[:-1], self.output_size)
