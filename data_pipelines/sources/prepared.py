"""The `DataSource` for the output of `posejax prepare`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_pipelines.layouts.prepared import read_index, read_manifest
from data_pipelines.records.extraction import SkipReason
from data_pipelines.records.stores import RecordStore
from data_pipelines.sources.base import SplitSource
from data_pipelines.sources.preparation import open_stream_store
from data_pipelines.sources.protocols import DataSource
from posejax import distributed
from posejax.evaluation.inference import ScoredPatch
from posejax.inputs.patches import select_patches
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.protocols import Detector
from posejax.types import Dataset, PatchSpec, UserError

_READ_BATCH_SIZE = 64
_LABEL_FIELDS = ("surface", "rotation", "translation")


class PreparedSource(SplitSource):
    """Patches of one geometry in ground-truth regions. `origin` is the source that they were extracted from."""

    has_images = False

    def __init__(self, root: Path, origin: DataSource | None) -> None:
        super().__init__(root)
        self._origin = origin

    @property
    def image_source(self) -> DataSource:
        return self._origin or self

    def _attach_images(self, dataset: Dataset) -> Dataset:
        return self.image_source.read_split(dataset.split)

    def has_depth(self, data_config: Any) -> bool:
        indexes = (read_index(self.root, dataset.split) for dataset in self.read_training_splits(data_config))
        return any(SkipReason.NONE in index["fault"] for index in indexes)

    def resolve_patch_spec(self, required: PatchSpec) -> PatchSpec:
        manifest = read_manifest(self.root)
        if (size := manifest["patch_size"]) < required.size:
            raise UserError(
                f"{self.root} has patches of {size} pixels, and the model needs {required.size}. Prepare with "
                f"--patch-size {required.size}, or train at the lower resolution with --set data.patch_size={size}."
            )
        if (margin := manifest["patch_margin"]) < required.margin - 1e-3:
            raise UserError(
                f"{self.root} has patches with a margin of {margin}, and the model's crops need {required.margin:.4g}. "
                f"Prepare with --patch-margin {required.margin:.4g}, or accept truncated crops with "
                f"--set data.patch_margin={margin}."
            )
        return PatchSpec(size, margin)

    def open_records(self, datasets: Sequence[Dataset], data_config: Any) -> RecordStore:
        return open_stream_store(self.root, [dataset.split for dataset in datasets])

    def extract_patches(
        self, dataset: Dataset, estimator: Estimator, detector: Detector | None
    ) -> Iterator[ScoredPatch]:
        """Yield the stored patches of the targets. `detector` must be the ground truth, and is not called."""
        store = open_stream_store(self.root, [dataset.split])
        (index,) = store.indexes
        is_target = np.array([instance.is_target for frame in dataset.frames for instance in frame.instances], bool)
        rows = np.flatnonzero(np.isin(index["object_id"], list(dataset.objects)))[is_target]
        rows = rows[index["fault"][rows] != SkipReason.OUTSIDE_THE_IMAGE][distributed.get_process_shard()]
        for batch in store.fetch_batches(rows[i : i + _READ_BATCH_SIZE] for i in range(0, len(rows), _READ_BATCH_SIZE)):
            unlabeled = batch._replace(**{name: np.zeros_like(getattr(batch, name)) for name in _LABEL_FIELDS})
            yield from ((select_patches(unlabeled, row), 1.0) for row in range(len(batch.rgb)))
