"""Training renders, which are generated on the devices into a ring buffer and reused from it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from posejax import distributed
from posejax.caching import cache_trace
from posejax.geometry.platforms import map_examples
from posejax.inputs.packed_meshes import PackedMeshes
from posejax.inputs.patches import create_blank_patch, select_patches
from posejax.inputs.synthetic import Viewpoints, render_record
from posejax.training.block import has_variable_loops
from posejax.training.data import TrainingData
from posejax.training.device_mapping import get_local_device_slice, map_devices, replicate_arrays, shard_local_rows
from posejax.types import Patch, UserError

_REUSED_RENDER_COUNT = 512  # the approximate number of renders that are kept for reuse
_SEED_OFFSET = 1 << 31  # Config seeds are smaller, so a render shares no key with an augmentation.

Scene = tuple[PackedMeshes, Viewpoints, Any]


def render_records(
    seed: Any,
    indices: Any,
    scene: Scene,
    size: int,
    margin: float,
    neighbor_count: int = 0,
    appearance_noise: float = 0.0,
) -> Patch:
    """Return the renders at `indices` [N] of an infinite sequence. Each depends only on `seed` and its index."""

    def render_example(index: Array) -> Patch:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), index), 6)
        return render_record(keys, *scene, size, margin, neighbor_count, appearance_noise)

    return map_examples(render_example, indices)


def _fill_slots(
    settings: tuple[int, float, int, float],
    is_variable: bool,
    ring: Patch,
    offsets: Array,
    seed: Array,
    slots: Array,
    first_indices: Array,
    count: Array,
    scene: Scene,
) -> Patch:
    """Write the renders `first_indices[i] + offsets` into `ring[slots[i]]` for the first `count` values of i."""

    def fill_slot(i: Array, ring: Patch) -> Patch:
        renders = render_records(seed, first_indices[i] + offsets, scene, *settings)
        return jax.tree.map(lambda column, row: column.at[slots[i]].set(row), ring, renders)

    return jax.lax.fori_loop(0, count if is_variable else len(slots), fill_slot, ring)


def _create_fill_function(config: ConfigDict, devices: Sequence[Any]) -> Any:
    settings = config.data.patch_size, config.data.patch_margin, config.renders.neighbors, config.renders.appearance
    fill_slots: Any = partial(_fill_slots, settings, has_variable_loops(devices))
    if len(devices) == 1:
        fill_slots = cache_trace(fill_slots, [_fill_slots, settings], Patch)

    def render_batches(*arguments: Any) -> Patch:
        return fill_slots(*arguments)

    return map_devices(render_batches, devices, (True, True, *[False] * 5), True)


class RenderRing:
    """Each render batch appears in `renders.reuse` steps, several steps apart, and stays on its devices."""

    def __init__(self, data: TrainingData, config: ConfigDict, offsets: np.ndarray, block_length: int) -> None:
        """`offsets` [devices, M] are the indices of each device's renders within a batch."""
        for model in data.objects.values():
            if not len(model.mesh.faces):
                raise UserError(f"{model.name} has no faces, so it cannot be rendered. Set renders.share=0.")
        meshes = PackedMeshes.from_objects(data.objects, config.data.patch_size / config.data.patch_margin)
        self._scene = replicate_arrays((meshes, data.viewpoints, data.backgrounds.textures))
        self._seed, self._batch_size = np.uint32(config.seed + _SEED_OFFSET), int(offsets.max()) + 1
        self._reuse_count, self._fill_length = config.renders.reuse, -(-block_length // config.renders.reuse)
        self._lag = max(_REUSED_RENDER_COUNT // (self._batch_size * self._reuse_count), 1)  # in render batches
        # An accelerator always fills `_fill_length` slots, so it may be that far ahead of a block's last batch.
        self._slot_count = self._lag * (self._reuse_count - 1) + 2 * self._fill_length + 1
        self._offsets = shard_local_rows(offsets[get_local_device_slice()].astype(np.uint32))
        self._fill, self._filled = _create_fill_function(config, jax.devices()), range(0)
        shape, blank = (len(offsets), self._slot_count, offsets.shape[1]), create_blank_patch(config.data.patch_size)
        self.renders = jax.jit(
            lambda: Patch(*(jnp.zeros((*shape, *field.shape), field.dtype) for field in blank)),
            out_shardings=distributed.get_batch_shardings()[1],
        )()

    def _select_batches(self, steps: np.ndarray) -> np.ndarray:
        latest_indices, reuse_indices = np.divmod(steps, self._reuse_count)
        return (latest_indices - self._lag * reuse_indices) % (latest_indices + 1)

    def get_slots(self, steps: np.ndarray) -> np.ndarray:
        """Return the slot of `renders` that each of `steps` reads."""
        return self._select_batches(steps) % self._slot_count

    def _render_batches(self, first_batch: int, first_index: int, count: int) -> int:
        """Start rendering up to `count` consecutive batches, and return how many."""
        batches = np.arange(self._fill_length)
        count = min(count, len(batches)) if has_variable_loops(jax.devices()) else len(batches)
        slots, indices = (first_batch + batches) % self._slot_count, first_index + batches * self._batch_size
        arguments = self._seed, slots.astype(np.int32), indices.astype(np.uint32), np.int32(count), self._scene
        self.renders = self._fill(self.renders, self._offsets, *arguments)
        return count

    def render_for_steps(self, first_step: int, step_count: int) -> None:
        """Start rendering the batches that these steps read and `renders` lacks. They depend only on the seed."""
        start = max(first_step // self._reuse_count - self._lag * (self._reuse_count - 1), 0)
        stop = (first_step + step_count - 1) // self._reuse_count + 1
        next_batch = self._filled.stop if self._filled.start <= start <= self._filled.stop else start
        while next_batch < stop:
            next_batch += self._render_batches(next_batch, next_batch * self._batch_size, stop - next_batch)
        self._filled = range(start, next_batch)

    def render_validation_patches(self, count: int) -> list[Patch]:
        """Return this process's part of about `count` renders from the end of the index range, on the host."""
        self._filled, patches = range(0), list[Patch]()
        first_index, remaining_count = 2**32 - count - self._batch_size, -(-count // self._batch_size)
        while remaining_count > 0:
            batch_count = min(self._render_batches(0, first_index, remaining_count), remaining_count)
            for shards in zip(*(field.addressable_shards for field in self.renders)):
                rows = Patch(*(np.array(np.asarray(shard.data)[0, :batch_count]) for shard in shards))
                patches += [select_patches(rows, index) for index in np.ndindex(rows.object_id.shape)]
            first_index, remaining_count = first_index + batch_count * self._batch_size, remaining_count - batch_count
        return patches
