"""What training and evaluation require of data."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from ml_collections import ConfigDict

from posejax.evaluation.inference import ScoredPatch
from posejax.methods.base import Model
from posejax.object_names import ObjectNames
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.protocols import Detector
from posejax.training.data import TrainingData
from posejax.types import Dataset, PatchSpec


class TrainingSource(Protocol):
    """Anything that a model can be trained on. `data_config` is the `data` section of the config."""

    @property
    def mesh_only(self) -> bool:
        """Whether every example must be rendered."""

    def has_depth(self, data_config: Any) -> bool:
        """Return whether the training examples have depth."""

    def has_faces(self, data_config: Any) -> bool:
        """Return whether every object has a mesh, not only a point cloud."""

    def resolve_patch_spec(self, required: PatchSpec) -> PatchSpec:
        """Return the geometry of the patches that it delivers, or raise `UserError` if they are below `required`."""

    def open_training_data(self, config: ConfigDict, model: Model, check_labels: bool) -> TrainingData:
        """Read what the stages of `model` need. With `check_labels`, compare the labels with the images first."""


class DataSource(TrainingSource, Protocol):
    """A directory of labeled splits."""

    @property
    def root(self) -> Path:
        """The directory."""

    @property
    def has_images(self) -> bool:
        """Whether its frames have full images. Otherwise it has only patches in ground-truth regions."""

    @property
    def image_source(self) -> "DataSource":
        """The source with the same labels and full images if one is available, and otherwise itself."""

    def read_split(self, split: str | Sequence[str], objects: ObjectNames = "", all_instances: bool = False) -> Dataset:
        """Read a split as `open_dataset` does."""

    def extract_patches(
        self, dataset: Dataset, estimator: Estimator, detector: Detector | None
    ) -> Iterator[ScoredPatch]:
        """Yield this process's shard of the unlabeled patches in the regions of `detector`."""
