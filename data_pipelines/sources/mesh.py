"""The `TrainingSource` for mesh files, whose examples are all rendered."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from data_pipelines.records.backgrounds import read_textures
from posejax.inputs.backgrounds import BackgroundBank
from posejax.inputs.viewpoints import sample_viewpoints
from posejax.methods.base import Model
from posejax.runs.training_records import RecordSummary
from posejax.types import Objects, Patch, PatchSpec


class MeshTrainingData:
    """`TrainingData` without records."""

    validation_patches: Sequence[Patch] = ()
    record_count = 0

    def __init__(self, objects: Objects, data_config: Any, up_axis: str = "", upright_share: float = 1.0) -> None:
        self.objects, self.viewpoints = objects, sample_viewpoints(objects, up_axis, upright_share)
        self.backgrounds = BackgroundBank(read_textures(data_config.backgrounds))
        digest = hashlib.sha256()
        for object_id, model in objects.items():
            symmetries = model.discrete_symmetries, model.continuous_symmetries
            for array in (object_id, model.mesh.vertices, model.mesh.colors, *symmetries):
                digest.update(np.round(array, 6).tobytes())
        self.fingerprint = digest.hexdigest()

    def summarize_records(self) -> RecordSummary:
        return RecordSummary.create_without_records(self.backgrounds.textures)

    def sample_records(self, positions: np.ndarray) -> np.ndarray:
        return np.zeros(0, int)

    def fetch_records(self, index_batches: Iterable[np.ndarray]) -> Iterator[Patch]:
        return iter(())


class MeshSource:
    """An object table without images."""

    mesh_only = True

    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    def has_depth(self, data_config: Any) -> bool:
        return True

    def has_faces(self, data_config: Any) -> bool:
        return True

    def resolve_patch_spec(self, required: PatchSpec) -> PatchSpec:
        return required

    def open_training_data(self, config: ConfigDict, model: Model, check_labels: bool) -> MeshTrainingData:
        return MeshTrainingData(self._objects, config.data, config.renders.up, config.renders.upright_share)
