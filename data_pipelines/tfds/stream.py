"""A tf.data stream with random access to records.

Records are fetched by index, so a host reads only its shard of a batch and a resumed run need not skip records.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from array_record.python.array_record_data_source import ArrayRecordDataSource

from data_pipelines.tfds.buffers import BatchPool
from data_pipelines.tfds.tensorflow_setup import tf
from posejax.inputs.patches import create_blank_patch
from posejax.types import Patch, UserError

_CHUNK_SIZE = 64  # in records. Batches are read in chunks, so that the prefetched memory does not grow with them.
_PREFETCH_CHUNK_COUNT = min(max(4, os.cpu_count() or 1), 16)


def _encode_field_header(name: str, byte_count: int) -> bytes:
    """Return the bytes that precede the value of the feature `name` in a serialized `tf.train.Example`."""
    feature = tf.train.Feature(bytes_list=tf.train.BytesList(value=[bytes(byte_count)]))
    return tf.train.Features(feature={name: feature}).SerializeToString()[:-byte_count]


def _split_batches(index_batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield one array per chunk of `index_batches`: the size of its batch, followed by its record indices."""
    for indices in index_batches:
        for start in range(0, max(len(indices), 1), _CHUNK_SIZE):
            yield np.array([len(indices), *indices[start : start + _CHUNK_SIZE]], np.int64)


def _create_dataset(arrays: Iterator[np.ndarray]) -> tf.data.Dataset:
    """Return a single-use dataset of `arrays`, which are nonempty int64 vectors.

    `Dataset.from_generator` would fix glibc's mmap threshold at 128 KiB for the whole process. Every buffer of a
    record's size would then be mapped and page-faulted anew, which doubles the time per record.
    """
    get_next_array, skip_autograph = (
        partial(next, arrays, np.zeros(0, np.int64)),
        tf.autograph.experimental.do_not_convert,
    )
    dataset = tf.data.Dataset.counter().map(skip_autograph(lambda _: tf.numpy_function(get_next_array, [], tf.int64)))
    return dataset.take_while(skip_autograph(lambda array: tf.size(array) > 0))


def _join_chunks(pool: BatchPool, chunks: Iterator[tuple[int, Patch]]) -> Iterator[Patch]:
    """Yield the batches that consist of `chunks`, each of which is paired with the size of its batch."""
    for batch_size, first_chunk in chunks:
        if batch_size <= _CHUNK_SIZE:
            yield first_chunk
            continue
        batch: Any = pool.allocate_batch(batch_size)
        for start in range(0, batch_size, _CHUNK_SIZE):
            for column, values in zip(batch, next(chunks)[1] if start else first_chunk):
                column[start : start + _CHUNK_SIZE] = values
        yield batch


class StreamStore:
    """A `RecordStore` backed by ArrayRecord shards."""

    def __init__(self, shard_paths: Sequence[Path], indexes: Sequence[np.ndarray], patch_size: int) -> None:
        self.indexes, self._template_patch = indexes, create_blank_patch(patch_size)
        self._field_encodings = [
            (_encode_field_header(name, field.nbytes), field.nbytes)
            for name, field in self._template_patch._asdict().items()
        ]
        self._corruption_error = UserError(
            f"{shard_paths[0].parent}: the record shards are damaged. Delete the prepared directory and rerun "
            "`posejax prepare`."
        )
        try:
            self._data_source = ArrayRecordDataSource(list(map(str, shard_paths)))
        except (RuntimeError, ValueError) as error:
            raise self._corruption_error from error
        if len(self._data_source) != sum(map(len, indexes)):
            raise self._corruption_error

    def _read_records(self, pool: BatchPool, record_indices: np.ndarray) -> Patch:
        """Copy each field straight from the serialized record. Parsing the protocol buffer would add two copies."""
        chunk: Any = pool.allocate_batch(len(record_indices))
        buffers, offsets = [column.ravel().view(np.uint8).data for column in chunk], [0] * len(chunk)
        for row, record_index in enumerate(record_indices.tolist()):
            record = self._data_source[record_index]
            for i, (header, size) in enumerate(self._field_encodings):
                if not record.endswith(header, 0, offsets[i]):  # The order of the fields is unspecified, but stable.
                    offsets[i] = record.index(header) + len(header)
                buffers[i][row * size : (row + 1) * size] = memoryview(record)[offsets[i] : offsets[i] + size]
        return chunk

    def fetch_batches(self, index_batches: Iterable[np.ndarray]) -> Iterator[Patch]:
        pool, dtypes = BatchPool(self._template_patch), [tf.as_dtype(field.dtype) for field in self._template_patch]

        @tf.autograph.experimental.do_not_convert  # The function has no tensor-dependent control flow.
        def load_chunk(request: tf.Tensor) -> tuple[tf.Tensor, Patch]:
            columns = tf.numpy_function(partial(self._read_records, pool), [request[1:]], dtypes, stateful=False)
            return request[0], Patch(*columns)

        # The parallel map already prefetches. A prefetch stage would log a starvation warning whenever a step compiles.
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        requests = _create_dataset(_split_batches(index_batches))
        chunks = requests.map(load_chunk, num_parallel_calls=_PREFETCH_CHUNK_COUNT, deterministic=True)
        try:
            yield from _join_chunks(pool, chunks.with_options(options).as_numpy_iterator())
        except tf.errors.OpError as error:
            raise self._corruption_error from error
