"""Data parallelism: one per-device function, compiled under `jit` with `shard_map`, or under `pmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from posejax import distributed

AXIS_NAME = "batch"


def get_axis_name(devices: Sequence[Any]) -> str | None:
    """Return the name of the device axis inside `map_devices`, or None for one device."""
    return AXIS_NAME if len(devices) > 1 else None


def map_devices(
    function: Callable[..., Any],
    devices: Sequence[Any],
    has_device_axis: tuple[Any, ...],
    output_has_device_axis: bool,
    parallel: str = "jit",
    compiler_options: dict[str, Any] | None = None,
    donate: bool = True,
) -> Any:
    """Compile `function` to run on each of `devices`. With `donate`, it may overwrite its first argument.

    `has_device_axis` is a prefix tree of the arguments. Those that it marks have one more leading axis than `function`
    sees, and are sharded along it. The others, and an output without that axis, are the same on all devices.
    """
    if parallel == "pmap" and len(devices) > 1:
        in_axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, has_device_axis)
        out_axes = 0 if output_has_device_axis else None
        return jax.pmap(function, AXIS_NAME, in_axes=in_axes, out_axes=out_axes, devices=devices)

    def remove_axis(is_mapped: bool, tree: Any) -> Any:
        return jax.tree.map(lambda x: x[0], tree) if is_mapped else tree

    def run_on_device(*arguments: Any) -> Any:
        output = function(*jax.tree.map(remove_axis, has_device_axis, arguments))
        return jax.tree.map(lambda x: x[None], output) if output_has_device_axis else output

    run_on_device.__name__ = function.__name__
    replicated, sharded = distributed.get_batch_shardings(devices)
    shardings = jax.tree.map(lambda x: sharded if x else replicated, (has_device_axis, output_has_device_axis))
    mapped_function = run_on_device
    if len(devices) > 1:
        in_specs, out_specs = jax.tree.map(lambda x: PartitionSpec(*x.spec), shardings)
        # Without the check, as under `pmap`, differentiation inserts no all-reduce for each parameter.
        mapped_function = jax.shard_map(
            run_on_device, mesh=sharded.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
    return jax.jit(
        mapped_function,
        in_shardings=shardings[0],
        out_shardings=shardings[1],
        donate_argnums=(0,) * donate,
        compiler_options=compiler_options,
    )


def get_local_device_slice() -> slice:
    """Return the range of this process's devices along the device axis."""
    count = jax.local_device_count()
    return slice(jax.process_index() * count, (jax.process_index() + 1) * count)


def shard_local_rows(arrays: Any) -> Any:
    """Return global arrays with a device axis, from host `arrays` with one row for each of this process's devices."""
    _, sharded = distributed.get_batch_shardings()
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharded, np.asarray(x)), arrays)


def replicate_arrays(arrays: Any) -> Any:
    """Return global arrays from host `arrays` that are equal in all processes."""
    replicated, _ = distributed.get_batch_shardings()
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(replicated, np.asarray(x)), arrays)
