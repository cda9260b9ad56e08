"""Batches in reused memory. The page faults of a new allocation cost as much as decompressing the records into it."""

import mmap
import weakref
from collections import defaultdict

import numpy as np

from posejax.types import Patch


class BatchPool:
    """A thread-safe allocator for batches of `template_patch`. It reuses memory once no array refers to it."""

    def __init__(self, template_patch: Patch) -> None:
        self._template_patch = template_patch
        self._free_blocks_by_size: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def _allocate_column(self, field: np.ndarray, batch_size: int) -> np.ndarray:
        byte_count = max(batch_size * field.nbytes, 1)
        free_blocks = self._free_blocks_by_size[byte_count]
        try:
            block = free_blocks.pop()
        except IndexError:
            block = mmap.mmap(-1, byte_count, mmap.MAP_PRIVATE)  # Page-aligned, so TensorFlow does not copy it.
        column = np.ndarray((batch_size, *field.shape), field.dtype, block)
        weakref.finalize(column, free_blocks.append, block)  # Every view keeps `column` alive as its base.
        return column

    def allocate_batch(self, batch_size: int) -> Patch:
        """Return an uninitialized batch of `batch_size` records."""
        return Patch(*(self._allocate_column(np.asarray(field), batch_size) for field in self._template_patch))
