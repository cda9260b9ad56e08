"""Platform-specific implementations that return the same values on every platform.

Selection occurs during lowering, so an export or a cross-compilation contains its target's implementation.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_MAX_UNROLLED_COUNT = 16  # The compilation time grows with each unrolled iteration.


def is_sharded(arrays: Any) -> bool:
    """Return whether XLA partitions the computation on `arrays` over multiple devices. False inside `pmap`."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
    return any(mesh.size > math.prod(mesh.shape[axis] for axis in mesh.manual_axes) for mesh in meshes)


def map_examples(function: Callable[[Any], Any], examples: Any) -> Any:
    """Apply `function` over the first axis of `examples`.

    A CPU iterates sequentially, because one example fits in its cache. Other platforms use `vmap`.
    """
    if is_sharded(examples):  # A loop cannot be partitioned.
        return jax.vmap(function)(examples)
    function = jax.jit(function)  # Both branches reuse one trace.
    return jax.lax.platform_dependent(examples, cpu=partial(jax.lax.map, function), default=jax.vmap(function))


def iterate_function[T](function: Callable[[T], T], state: T, iteration_count: int) -> T:
    """Apply `function` to `state` repeatedly. An accelerator unrolls a short loop, whose counter costs a kernel."""
    function = jax.jit(function)  # Both branches reuse one trace.
    run_loop = partial(jax.lax.fori_loop, 0, iteration_count, lambda _, x: function(x))
    is_short = isinstance(iteration_count, int) and iteration_count <= _MAX_UNROLLED_COUNT  # It may be traced.
    return jax.lax.platform_dependent(state, cpu=run_loop, default=partial(run_loop, unroll=is_short))


def _apply_identity_scatter(x: Array) -> Array:
    return x.at[(jnp.zeros(2, int),) * x.ndim].max(x[(0,) * x.ndim])


@jax.jit
def materialize_array(x: Array) -> Array:
    """Return `x`, computed in a separate pass: arithmetic fused with a gather is neither reused nor vectorized.

    XLA ignores an optimization barrier when it fuses for a CPU, but never fuses a scatter. Accelerators need neither.
    """
    return jax.lax.platform_dependent(x, cpu=_apply_identity_scatter, default=lambda x: x)
