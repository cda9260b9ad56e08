"""The `DataSource` for a directory of images."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import filelock
import platformdirs

from data_pipelines.records.stores import MemoryStore, RecordStore
from data_pipelines.sources.base import SplitSource
from data_pipelines.sources.preparation import open_stream_store, require_tensorflow, write_prepared_data
from posejax import distributed
from posejax.evaluation.inference import ScoredPatch, extract_detected_patches
from posejax.inputs.patches import create_blank_patch
from posejax.paths import resolve_path
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.protocols import Detector
from posejax.training.memory import get_memory_limit
from posejax.types import Dataset, PatchSpec

logger = logging.getLogger(f"posejax.{__name__}")

_MAX_MEMORY_FRACTION = 0.25  # Records that would exceed this fraction of the memory limit are streamed.


class DirectorySource(SplitSource):
    """Full images, from which patches of any geometry can be extracted."""

    has_images = True

    @property
    def image_source(self) -> Self:
        return self

    def _attach_images(self, dataset: Dataset) -> Dataset:
        return dataset

    def has_depth(self, data_config: Any) -> bool:
        return any(frame.read_depth for dataset in self.read_training_splits(data_config) for frame in dataset.frames)

    def resolve_patch_spec(self, required: PatchSpec) -> PatchSpec:
        return required

    def open_records(self, datasets: Sequence[Dataset], data_config: Any) -> RecordStore:
        """Return the records in memory if they fit and `data.stream` is off. Otherwise prepare them in the cache."""
        size, margin = data_config.patch_size, data_config.patch_margin
        record_count = sum(len(frame.instances) for dataset in datasets for frame in dataset.frames)
        byte_count = record_count * sum(field.nbytes for field in create_blank_patch(size))
        fits_in_memory = byte_count <= _MAX_MEMORY_FRACTION * get_memory_limit()
        if not record_count or (fits_in_memory and not data_config.stream):
            return MemoryStore(datasets, size, margin)
        require_tensorflow()
        splits = [dataset.split for dataset in datasets]
        key = repr((str(resolve_path(self.root)), splits, list(datasets[0].objects), size, margin))
        directory = platformdirs.user_cache_path("posejax") / "prepared" / hashlib.sha256(key.encode()).hexdigest()[:16]
        logger.info(f"Streaming {record_count:,} records, of at most {byte_count / 1e9:.1f} GB, from {directory}.")
        directory.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(directory.with_suffix(".lock")):  # Hosts that share a disk wait for the first.
            write_prepared_data(datasets, directory, size, margin)
        return open_stream_store(directory, splits)

    def extract_patches(
        self, dataset: Dataset, estimator: Estimator, detector: Detector | None
    ) -> Iterator[ScoredPatch]:
        frames = dataset.frames[distributed.get_process_shard()]
        return extract_detected_patches(estimator, detector, frames, dataset.objects)


class SampledDirectorySource(DirectorySource):
    """A directory whose training splits hold about `frame_count` evenly spaced frames in all, in memory."""

    def __init__(self, root: Path, frame_count: int) -> None:
        super().__init__(root)
        self._frame_count = frame_count

    def read_training_splits(self, data_config: Any) -> list[Dataset]:
        datasets = super().read_training_splits(data_config)
        frame_lists = [[frame for frame in dataset.frames if frame.instances] for dataset in datasets]
        stride = -(-sum(map(len, frame_lists)) // self._frame_count)
        if stride <= 1:
            return datasets
        return [replace(dataset, frames=frames[::stride]) for dataset, frames in zip(datasets, frame_lists)]

    def open_records(self, datasets: Sequence[Dataset], data_config: Any) -> RecordStore:
        return MemoryStore(datasets, data_config.patch_size, data_config.patch_margin)
