"""A block of training steps as one loop on the devices, from sampling to the metrics."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from posejax.caching import cache_trace
from posejax.inputs.backgrounds import BackgroundBank
from posejax.inputs.patches import select_patches
from posejax.pipeline.objects import ObjectArrays
from posejax.pipeline.protocols import PipelineInputs, TrainingStage
from posejax.training.device_mapping import get_axis_name, map_devices
from posejax.training.flat_state import FlatLayout, FlatState
from posejax.training.step import StepInputs, TrainState, train_step
from posejax.types import AnyArray, Patch

# They shorten the compilation by a quarter, and do not slow the steps down. `XLA_FLAGS` takes precedence.
_CPU_COMPILER_OPTIONS = {"xla_backend_optimization_level": 1, "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}


class BlockBatches(NamedTuple):
    """The sources of a block's batches, as one device sees them. At most one of the three record fields is set."""

    render_slots: AnyArray  # [steps]: the row of `renders` for each step. Its length is the block's maximum.
    replicated_records: Patch | None = None  # [N]: all records
    partitioned_records: Patch | None = None  # [N / devices]: this device's range of all records
    local_records: Patch | None = None  # those of this device's streamed batches
    record_indices: AnyArray | None = None  # [steps, records per device]
    renders: Patch | None = None  # [slots, renders per device]
    positions: AnyArray | None = None  # [batch / devices]: into a step's records followed by its renders


HAS_DEVICE_AXIS = BlockBatches(False, False, True, True, True, True, True)  # type: ignore[arg-type]


def has_variable_loops(devices: Sequence[Any]) -> bool:
    """Return whether a loop's trip count may be an argument. An accelerator would wait for the host at each trip."""
    return devices[0].platform == "cpu"


def _fetch_partitioned_records(records: Patch, indices: Array, axis_name: str) -> Patch:
    """Return the records at global `indices`. Every device offers its row of that offset, and the owner's is kept."""
    owners, offsets = jnp.divmod(indices.astype(int), len(records.rgb))
    candidates = select_patches(records, jax.lax.all_gather(offsets, axis_name))
    return select_patches(jax.lax.all_to_all(candidates, axis_name, 0, 0), (owners, jnp.arange(len(indices))))


def assemble_batch(batches: BlockBatches, offset: AnyArray, axis_name: str | None) -> Patch:
    """Return this device's part of the batch of the step at `offset` in the block."""
    parts = []
    if batches.record_indices is not None:
        indices = batches.record_indices[offset]
        if batches.partitioned_records and axis_name:
            parts.append(_fetch_partitioned_records(batches.partitioned_records, indices, axis_name))
        else:
            parts.append(select_patches(batches.replicated_records or batches.local_records, indices))  # type: ignore[arg-type]
    if batches.renders:
        parts.append(select_patches(batches.renders, batches.render_slots[offset]))
    if len(parts) == 1:
        return parts[0]
    return select_patches(Patch(*map(jnp.concatenate, zip(*parts))), batches.positions)


def run_steps(
    stage: TrainingStage,
    config: ConfigDict,
    state: TrainState,
    batches: BlockBatches,
    first_inputs: StepInputs,
    step_count: AnyArray,
    objects: ObjectArrays,
    backgrounds: BackgroundBank | None = None,
    axis_name: str | None = None,
    is_variable: bool = False,
) -> tuple[TrainState, dict[str, Array]]:
    """Train `stage` for `step_count` steps. Each metric has one entry per step of the longest block.

    Unless `is_variable`, the loop is a `scan` of that length, in which the steps from `step_count` on change nothing.
    """
    collections, length = state.variables[stage.name], len(batches.render_slots)
    layout = FlatLayout(collections, config.optimiser, outputs_first=not is_variable)

    @jax.jit  # The shapes and the loop reuse one trace.
    def take_step(offset: Array, flat_state: FlatState) -> tuple[FlatState, dict[str, Array]]:
        step_inputs = first_inputs._replace(
            step=first_inputs.step + offset, stage_step=first_inputs.stage_step + offset
        )
        inputs = PipelineInputs(state.variables, assemble_batch(batches, offset, axis_name), objects)
        arguments = inputs, step_inputs, backgrounds, axis_name, offset < step_count
        return train_step(stage, config, layout, flat_state, *arguments)

    def add_step(offset: Array, carry: tuple[FlatState, Array]) -> tuple[FlatState, Array]:
        flat_state, metrics = take_step(jnp.int32(offset), carry[0])
        return flat_state, carry[1].at[offset].set(jnp.array([metrics[name] for name in names], carry[1].dtype))

    flat_state = layout.flatten_state(collections, state.optimizer[stage.name])
    names = list(take_step.eval_shape(jnp.int32(0), flat_state)[1])
    carry = flat_state, jnp.zeros((length, len(names)))
    flat_state, rows = jax.lax.fori_loop(0, step_count if is_variable else length, add_step, carry)
    variables = {**state.variables, stage.name: layout.restore_collections(flat_state.params, flat_state.statistics)}
    optimizer = {**state.optimizer, stage.name: layout.restore_optimizer_state(flat_state.optimizer)}
    return TrainState(variables, optimizer), dict(zip(names, rows.T))


def create_block_function(stage: TrainingStage, config: ConfigDict, devices: Sequence[Any]) -> Any:
    """Compile `run_steps` for `devices`. The result takes its arguments from `state` to `backgrounds`."""

    def run_flat_steps(*arguments: Any) -> tuple[list[Array], dict[str, Array]]:
        options: Any = {"axis_name": get_axis_name(devices), "is_variable": has_variable_loops(devices)}
        state, metrics = run_steps(stage, config, *arguments, **options)
        return jax.tree.leaves(state), metrics  # The optimizer's state types have no serialized form.

    function: Callable[..., Any] = run_flat_steps
    if list(devices) == jax.devices()[:1]:
        settings = config.augment.to_dict(), config.optimiser.to_dict(), config.batch_size, config.accumulate
        function = cache_trace(function, [run_steps, stage, settings, config.norm_batch_size])

    def train_block(state: TrainState, *arguments: Any) -> tuple[TrainState, dict[str, Array]]:
        leaves, metrics = function(state, *arguments)
        return jax.tree.unflatten(jax.tree.structure(state), leaves), metrics

    flags, is_cpu = os.environ.get("XLA_FLAGS", ""), devices[0].platform == "cpu"
    options = {name: value for name, value in _CPU_COMPILER_OPTIONS.items() if is_cpu and name not in flags}
    return map_devices(train_block, devices, (False, HAS_DEVICE_AXIS, *[False] * 4), False, config.parallel, options)
