"""The record store protocol and its in-memory implementation."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Protocol

import numpy as np

from data_pipelines.records.extraction import extract_split
from posejax.inputs.patches import create_blank_patch, select_patches
from posejax.types import Dataset, Patch


class RecordStore(Protocol):
    """Random access to the records of one or more splits, by index into the concatenated splits."""

    @property
    def indexes(self) -> Sequence[np.ndarray]:
        """Return one `INDEX_DTYPE` array per split."""

    def fetch_batches(self, index_batches: Iterable[np.ndarray]) -> Iterator[Patch]:
        """Yield one batch of records per array of record indices in `index_batches`."""


class MemoryStore:
    """A `RecordStore` in host memory, which does not import TensorFlow."""

    def __init__(self, datasets: Sequence[Dataset], patch_size: int, patch_margin: float) -> None:
        self.indexes, patch_iterators = zip(*(extract_split(dataset, patch_size, patch_margin) for dataset in datasets))
        record_count = sum(map(len, self.indexes))
        template_patch = create_blank_patch(patch_size)
        self._records = Patch(*(np.empty((record_count, *field.shape), field.dtype) for field in template_patch))
        for record_index, patch in enumerate(chain(*patch_iterators)):
            for column, field in zip(self._records, patch):
                column[record_index] = field

    def fetch_batches(self, index_batches: Iterable[np.ndarray]) -> Iterator[Patch]:
        return (select_patches(self._records, record_indices) for record_indices in index_batches)
