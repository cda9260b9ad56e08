"""The protocol between the training loop and its data."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from posejax.inputs.backgrounds import BackgroundBank
from posejax.inputs.synthetic import Viewpoints
from posejax.runs.training_records import RecordSummary
from posejax.types import Objects, Patch


class TrainingData(Protocol):
    """Records, and the inputs of the renderer."""

    @property
    def objects(self) -> Objects:
        """The objects to train on."""

    @property
    def record_count(self) -> int:
        """The number of training records. With 0, every example is rendered."""

    @property
    def validation_patches(self) -> Sequence[Patch]:
        """Records that appear in no batch."""

    @property
    def fingerprint(self) -> str:
        """A digest of the labels."""

    @property
    def viewpoints(self) -> Viewpoints:
        """The viewpoints that renders are sampled around."""

    @property
    def backgrounds(self) -> BackgroundBank:
        """The images for backgrounds and occluders."""

    def summarize_records(self) -> RecordSummary:
        """Return the summary that a run stores."""

    def sample_records(self, positions: np.ndarray) -> np.ndarray:
        """Return the index of the record at each of `positions` in the run's infinite, shuffled sequence."""

    def fetch_records(self, index_batches: Iterable[np.ndarray]) -> Iterator[Patch]:
        """Yield a batch of records for each array of indices in `index_batches`."""
