"""The logic that the `DataSource` classes share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.labeling.marker import exclude_model_labels, mark_model_labels
from data_pipelines.layouts import TRAINING_SPLITS, open_dataset
from data_pipelines.records.stores import RecordStore
from data_pipelines.records.training_data import RecordTrainingData
from data_pipelines.validation.diagnosis import validate_labels
from data_pipelines.validation.leakage import check_split_leakage
from posejax.inputs.viewpoints import sample_viewpoints
from posejax.methods.base import Model
from posejax.object_names import ObjectNames
from posejax.types import Dataset, UserError

logger = logging.getLogger(f"posejax.{__name__}")


class SplitSource(ABC):
    """A directory in a known layout."""

    mesh_only = False

    def __init__(self, root: Path) -> None:
        self.root = root
        self._training_splits: dict[tuple[Any, ...], list[Dataset]] = {}

    @abstractmethod
    def open_records(self, datasets: Sequence[Dataset], data_config: Any) -> RecordStore:
        """Return the records of `datasets`, which are splits of this source."""

    @abstractmethod
    def _attach_images(self, dataset: Dataset) -> Dataset:
        """Return the split of `dataset` with its full images, if they are available."""

    def read_split(self, split: str | Sequence[str], objects: ObjectNames = "", all_instances: bool = False) -> Dataset:
        return mark_model_labels(open_dataset(self.root, split, objects, all_instances))

    def read_training_splits(self, data_config: Any) -> list[Dataset]:
        """Return the splits in `data_config`, or the default training split, checked for test set leakage."""
        if (key := (data_config.splits, data_config.objects)) not in self._training_splits:
            splits: list[str | Sequence[str]] = [*map(str, data_config.splits)] or [TRAINING_SPLITS]
            datasets = [self.read_split(split, data_config.objects) for split in splits]
            check_split_leakage(self.root, datasets)
            self._training_splits[key] = datasets
        return self._training_splits[key]

    def has_faces(self, data_config: Any) -> bool:
        return all(len(model.mesh.faces) for model in self.read_training_splits(data_config)[0].objects.values())

    def open_training_data(self, config: ConfigDict, model: Model, check_labels: bool) -> RecordTrainingData:
        datasets, needs_depth = self.read_training_splits(config.data), model.pipeline.input_spec.needs_depth
        if [dataset.split for dataset in datasets] == ["all"]:
            message = f"{self.root} has no training split, so training and `posejax eval` would read the same frames."
            if check_labels and not config.data.splits:  # `check_labels` is false for a run that resumes.
                raise UserError(
                    f"{message} List disjoint frame numbers in train.txt and test.txt in each object's directory. "
                    "To train on every frame and evaluate on other data, give --set data.splits=all."
                )
            logger.warning(f"{message} Evaluate this run on other data.")
        if check_labels:
            validate_labels(datasets, needs_depth)
        store = self.open_records(datasets, config.data)
        data = RecordTrainingData(datasets, store, config.data, config.seed, needs_depth)
        if config.renders.all_views:
            data.viewpoints = sample_viewpoints(data.objects, config.renders.up, config.renders.upright_share)
        if any(stage.requires_frames for stage in model.stages):
            data.add_full_frames([exclude_model_labels(self._attach_images(dataset)) for dataset in datasets])
        return data
