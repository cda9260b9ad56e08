"""The batches of a block of steps, which mix records with renders."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from posejax.training.block import BlockBatches
from posejax.training.data import TrainingData
from posejax.training.device_mapping import get_local_device_slice, shard_local_rows
from posejax.training.records import open_record_feed
from posejax.training.renders import RenderRing
from posejax.types import Patch

_VALIDATION_RENDER_COUNT = 96


def _enumerate_by_device(is_selected: np.ndarray) -> np.ndarray:
    """Number the true entries of `is_selected` [devices, N] consecutively, and return them padded, as [devices, M]."""
    counts = is_selected.sum(axis=1, keepdims=True)
    return np.minimum(np.cumsum(counts, axis=0) - counts + np.arange(counts.max()), counts.sum() - 1)


class BatchSampler:
    """The batches of `TrainingData`, with the fraction `renders.share` of each batch rendered."""

    def __init__(self, data: TrainingData, config: ConfigDict, block_length: int) -> None:
        """Streaming may lower `block_length`, the maximum number of steps in a block."""
        self._data, self._config = data, config
        # Renders are evenly interleaved, so that every device gets the same fraction of them.
        render_fraction = config.renders.share if data.record_count else 1.0
        cumulative_renders = np.floor(np.arange(config.batch_size + 1) * render_fraction + 0.5)
        is_render = np.diff(cumulative_renders).reshape(jax.device_count(), -1) > 0
        record_offsets, render_offsets = _enumerate_by_device(~is_render), _enumerate_by_device(is_render)
        self._records = open_record_feed(data, config, record_offsets, block_length) if record_offsets.size else None
        self.block_length = self._records.block_length if self._records else block_length
        self._ring = RenderRing(data, config, render_offsets, self.block_length) if render_offsets.size else None
        render_positions = record_offsets.shape[1] + is_render.cumsum(axis=1)
        positions = np.where(is_render, render_positions, (~is_render).cumsum(axis=1)) - 1
        self._positions = shard_local_rows(positions[get_local_device_slice()].astype(np.int32))

    @cached_property
    def validation_patches(self) -> Sequence[Patch]:
        """The data's validation records or, if it has no records, renders that appear in no batch."""
        if self._ring and not self._data.record_count and self._config.data.holdout:
            return self._ring.render_validation_patches(_VALIDATION_RENDER_COUNT)
        return self._data.validation_patches

    def prepare_block(self, first_step: int, step_count: int) -> tuple[BlockBatches, int]:
        """Return the batches of up to `step_count` steps from `first_step`, and their number.

        They are valid until the next call. With a `step_count` of 0, nothing is rendered.
        """
        fields: dict[str, Any]
        fields, max_count = self._records.get_fields(first_step) if self._records else ({}, self.block_length)
        step_count, slots = min(step_count, max_count), np.zeros(self.block_length)
        if self._ring:
            if step_count:
                self._ring.render_for_steps(first_step, step_count)
            slots, fields["renders"] = self._ring.get_slots(first_step + np.arange(len(slots))), self._ring.renders
        return BlockBatches(slots.astype(np.int16), positions=self._positions, **fields), step_count
