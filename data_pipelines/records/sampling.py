"""Deterministic sampling of record indices, as a function of only the seed and the example index."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

_CYCLE_LENGTH = 1000  # The split proportions are exact over this number of examples.


@lru_cache(maxsize=16)
def _generate_permutation(seed: int, split_index: int, epoch: int, record_count: int) -> np.ndarray:
    return np.random.default_rng([seed, split_index, epoch]).permutation(record_count)


@dataclass(frozen=True)
class IndexSampler:
    """Interleave splits of `split_sizes` records in proportion to `weights`, reshuffled in each epoch."""

    seed: int
    split_sizes: tuple[int, ...]
    weights: tuple[float, ...]

    @cached_property
    def _cycle(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The number of slots of each split, and each slot's split and its rank within that split."""
        quotas = np.maximum(np.rint(_CYCLE_LENGTH * np.array(self.weights) / sum(self.weights)).astype(int), 1)
        slots = np.array(sorted(((k + 0.5) / n, i, k) for i, n in enumerate(quotas) for k in range(n)))
        return quotas, slots[:, 1].astype(int), slots[:, 2].astype(int)

    def sample_indices(self, positions: np.ndarray) -> np.ndarray:
        """Return the index into the concatenated splits of the example at each of `positions` in the run."""
        (quotas, slot_splits, slot_ranks), split_offsets = self._cycle, np.cumsum([0, *self.split_sizes])
        cycles, slot_indices = np.divmod(positions, len(slot_splits))
        split_indices = slot_splits[slot_indices]
        epochs, epoch_offsets = np.divmod(
            cycles * quotas[split_indices] + slot_ranks[slot_indices], np.array(self.split_sizes)[split_indices]
        )
        record_indices, keys = np.empty_like(epoch_offsets), epochs * len(quotas) + split_indices
        for key in np.unique(keys).tolist():
            (epoch, split_index), is_selected = divmod(key, len(quotas)), keys == key
            permutation = _generate_permutation(self.seed, split_index, epoch, self.split_sizes[split_index])
            record_indices[is_selected] = split_offsets[split_index] + permutation[epoch_offsets[is_selected]]
        return record_indices
