"""Training records on the devices: resident if they fit, and otherwise streamed in windows of several steps."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any, Protocol

import jax
import numpy as np
from ml_collections import ConfigDict

from posejax import distributed
from posejax.inputs.patches import create_blank_patch
from posejax.training.data import TrainingData
from posejax.training.device_mapping import get_local_device_slice, replicate_arrays, shard_local_rows
from posejax.training.memory import get_device_memory_limit, get_memory_limit
from posejax.types import Patch

_MAX_MEMORY_FRACTION = 0.25  # of a device's memory and of the host's, for resident records
_MAX_WINDOW_BYTES = 128 << 20  # per host
_READ_BATCH_SIZE = 256


class RecordFeed(Protocol):
    """The record fields of `BlockBatches`."""

    @property
    def block_length(self) -> int:
        """The maximum number of steps in a block."""

    def get_fields(self, first_step: int) -> tuple[dict[str, Any], int]:
        """Return the fields for a block from `first_step`, and the number of steps that they cover."""


def _sample_indices(data: TrainingData, offsets: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the record indices [local devices, steps, M], given each device's `offsets` [devices, M] in a batch."""
    return data.sample_records(steps[:, None] * (offsets.max() + 1) + offsets[get_local_device_slice(), None])


class _ResidentRecords:
    """All records on every device or, if `is_partitioned`, an equal range of them on each."""

    def __init__(self, data: TrainingData, offsets: np.ndarray, block_length: int, is_partitioned: bool) -> None:
        self._data, self._offsets, self.block_length = data, offsets, block_length
        if is_partitioned:
            rows = np.arange(-(-data.record_count // len(offsets)) * len(offsets)).reshape(len(offsets), -1)
            records = self._read_records(rows[get_local_device_slice()] % data.record_count)
            self._fields = {"partitioned_records": shard_local_rows(records)}
        else:
            self._fields = {"replicated_records": replicate_arrays(self._read_records(np.arange(data.record_count)))}

    def _read_records(self, rows: np.ndarray) -> Patch:
        starts, columns = range(0, rows.size, _READ_BATCH_SIZE), list[np.ndarray]()
        batches = self._data.fetch_records(rows.ravel()[start : start + _READ_BATCH_SIZE] for start in starts)
        for start, batch in zip(starts, batches):
            columns = columns or [np.empty((rows.size, *field.shape[1:]), field.dtype) for field in batch]
            for column, field in zip(columns, batch):
                column[start : start + len(field)] = field
        return Patch(*(column.reshape(rows.shape + column.shape[1:]) for column in columns))

    def get_fields(self, first_step: int) -> tuple[dict[str, Any], int]:
        indices = _sample_indices(self._data, self._offsets, first_step + np.arange(self.block_length))
        indices = indices.astype(np.min_scalar_type(self._data.record_count))
        return self._fields | {"record_indices": shard_local_rows(indices)}, self.block_length


class _StreamedRecords:
    """The records of `block_length` steps. A thread reads and transfers the next window during the current one."""

    def __init__(self, data: TrainingData, offsets: np.ndarray, block_length: int) -> None:
        self._data, self._offsets, self.block_length = data, offsets, block_length
        self._executor, self._steps = ThreadPoolExecutor(1), range(0)
        self._window: Patch | None = None
        self._next_window: Future[Patch] | None = None

    def _iterate_windows(self, first_step: int) -> Iterator[Patch]:
        steps = (start + np.arange(self.block_length) for start in count(first_step, self.block_length))
        for batch in self._data.fetch_records(_sample_indices(self._data, self._offsets, x).ravel() for x in steps):
            yield shard_local_rows(Patch(*(x.reshape(jax.local_device_count(), -1, *x.shape[1:]) for x in batch)))

    def get_fields(self, first_step: int) -> tuple[dict[str, Any], int]:
        if first_step not in self._steps:
            if self._next_window is None or first_step != self._steps.stop:
                self._windows = self._iterate_windows(first_step)
                self._next_window = self._executor.submit(next, self._windows)
            self._window, self._steps = self._next_window.result(), range(first_step, first_step + self.block_length)
            self._next_window = self._executor.submit(next, self._windows)
        rows = np.arange(self.block_length * self._offsets.shape[1], dtype=np.int32).reshape(self.block_length, -1)
        indices = np.tile(np.roll(rows, self._steps.start - first_step, axis=0), (jax.local_device_count(), 1, 1))
        fields = {"local_records": self._window, "record_indices": shard_local_rows(indices)}
        return fields, self._steps.stop - first_step


def open_record_feed(data: TrainingData, config: ConfigDict, offsets: np.ndarray, block_length: int) -> RecordFeed:
    """Return the feed that moves the fewest bytes per step within the memory limits. All feeds give equal batches."""
    record_bytes = sum(field.nbytes for field in create_blank_patch(config.data.patch_size))
    limits = np.min(distributed.gather_values([get_device_memory_limit(), get_memory_limit()]), axis=0)
    fractions = data.record_count * record_bytes / (_MAX_MEMORY_FRACTION * limits)
    if not config.data.stream and (fractions / [jax.device_count(), jax.process_count()]).max() <= 1:
        return _ResidentRecords(data, offsets, block_length, is_partitioned=fractions.max() > 1)
    window_length = _MAX_WINDOW_BYTES // (record_bytes * offsets[get_local_device_slice()].size)
    return _StreamedRecords(data, offsets, int(np.clip(window_length, 1, block_length)))
