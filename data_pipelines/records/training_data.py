"""`TrainingData` from a record store: the split into training and validation records, and the batch order."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from data_pipelines.records.backgrounds import read_textures
from data_pipelines.records.extraction import SkipReason, format_skip_reasons
from data_pipelines.records.sampling import IndexSampler
from data_pipelines.records.segmentation_frames import read_segmentation_frames
from data_pipelines.records.stores import RecordStore
from posejax.geometry.meshes import compute_bounds
from posejax.inputs.backgrounds import BackgroundBank
from posejax.inputs.patches import select_patches
from posejax.inputs.synthetic import Viewpoints
from posejax.runs.training_records import RecordSummary, compute_label_keys, compute_signatures
from posejax.types import Dataset, Patch, Pose, UserError

logger = logging.getLogger(f"posejax.{__name__}")

_MAX_VALIDATION_RECORDS = 256
_MAX_VIEWPOINTS = 50_000
_MAX_SIGNATURE_COUNT = 4096
_FRAME_KEY = ["scene_id", "image_id"]


def _select_valid_records(dataset: Dataset, index: np.ndarray, needs_depth: bool) -> np.ndarray:
    """Return the rows of `index` that can be trained on, and log why the others of the selected objects cannot."""
    is_selected = np.isin(index["object_id"], list(dataset.objects))
    is_valid = index["fault"] <= (SkipReason.NONE if needs_depth else SkipReason.WITHOUT_MEASURED_DEPTH)
    reasons = format_skip_reasons(index[is_selected & ~is_valid])
    if not (is_selected & is_valid).any():
        lacks_depth = SkipReason.WITHOUT_MEASURED_DEPTH in index["fault"][is_selected]
        raise UserError(
            f"{dataset.root}, split {dataset.split}, has no instance to learn from: {reasons or 'it is empty'}."
            + (" Without depth, use --model hybrid_rgb." if lacks_depth else "")
        )
    if reasons:
        logger.warning(f"Skipped in {dataset.split}: {reasons}.")
    return np.flatnonzero(is_selected & is_valid)


def _select_validation_records(index: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask over `index` that selects all records of a fixed random `fraction` of its frames."""
    frames, frame_indices = np.unique(index[_FRAME_KEY], return_inverse=True)
    frame_count = min(int(fraction * len(frames)), _MAX_VALIDATION_RECORDS * len(frames) // len(index))
    return np.isin(frame_indices, np.random.default_rng(0).permutation(len(frames))[:frame_count])


class RecordTrainingData:
    """The same batches from any `RecordStore`. `data_config` is the `data` section of the config."""

    def __init__(
        self, datasets: Sequence[Dataset], store: RecordStore, data_config: Any, seed: int, needs_depth: bool
    ) -> None:
        offsets, index = np.cumsum([0, *map(len, store.indexes)]), np.concatenate(store.indexes)
        split_rows = [
            offset + _select_valid_records(dataset, split_index, needs_depth)
            for offset, dataset, split_index in zip(offsets, datasets, store.indexes)
        ]
        # Validation frames come from the first split, which is the real one if synthetic splits follow.
        is_validation = _select_validation_records(index[split_rows[0]], data_config.holdout)
        validation_rows, split_rows[0] = split_rows[0][is_validation], split_rows[0][~is_validation]

        self._store, self._training_rows = store, np.concatenate(split_rows)
        self._index, split_sizes = index[self._training_rows], tuple(map(len, split_rows))
        self._sampler = IndexSampler(seed, split_sizes, tuple(data_config.weights) or split_sizes)
        all_objects = {object_id: model for dataset in datasets for object_id, model in dataset.objects.items()}
        self.objects = {object_id: all_objects[object_id] for object_id in np.unique(self._index["object_id"]).tolist()}
        self.record_count = len(self._index)
        labels = (self._index[name].astype(np.float32).tobytes() for name in ("object_id", "rotation", "translation"))
        self.fingerprint = hashlib.sha256(b"".join(labels)).hexdigest()
        self.backgrounds = BackgroundBank(read_textures(data_config.backgrounds))

        validation_rows = validation_rows[np.isin(index["object_id"][validation_rows], list(self.objects))]
        batches = store.fetch_batches([validation_rows] if len(validation_rows) else [])
        self.validation_patches = [select_patches(batch, row) for batch in batches for row in range(len(batch.rgb))]
        self._validation_frames = set(index[_FRAME_KEY][validation_rows].tolist())

    @cached_property
    def viewpoints(self) -> Viewpoints:
        """The records' poses in a camera that faces each object."""
        index = self._index[:: len(self._index) // _MAX_VIEWPOINTS + 1]
        centers = {object_id: compute_bounds(model.mesh).mean(axis=0) for object_id, model in self.objects.items()}
        positions = np.matvec(index["rotation"], [centers[object_id] for object_id in index["object_id"]])
        positions += index["translation"]
        (x, y, z), distances = positions.T, np.linalg.norm(positions, axis=1)
        facing_rotations = Rotation.from_quat(np.column_stack([y, -x, 0 * z, distances + z])).as_matrix()
        rotations = facing_rotations @ index["rotation"]
        return Viewpoints(index["object_id"], rotations.astype(np.float32), distances.astype(np.float32))

    def add_full_frames(self, datasets: Sequence[Dataset]) -> None:
        """Add the frames of the training splits `datasets` to `backgrounds`, without the validation frames."""
        first_frames, *other_frames = (dataset.frames for dataset in datasets)
        frames = [frame for frame in first_frames if (frame.scene_id, frame.image_id) not in self._validation_frames]
        segmentation_frames = read_segmentation_frames([*frames, *chain(*other_frames)], self.objects)
        self.backgrounds = self.backgrounds._replace(frames=segmentation_frames)

    def summarize_records(self) -> RecordSummary:
        index = self._index
        rows = np.arange(0, len(index), len(index) // _MAX_SIGNATURE_COUNT + 1)
        batches = self.fetch_records(np.array_split(rows, len(rows) // 64 + 1))
        return RecordSummary.create_without_records(self.backgrounds.textures)._replace(
            label_keys=compute_label_keys(zip(index["object_id"], map(Pose, index["rotation"], index["translation"]))),
            intrinsics=index["intrinsics"].astype(np.float32),
            sampled_rows=rows,
            signatures=np.concatenate(list(map(compute_signatures, batches))),
        )

    def sample_records(self, positions: np.ndarray) -> np.ndarray:
        return self._sampler.sample_indices(positions)

    def fetch_records(self, index_batches: Iterable[np.ndarray]) -> Iterator[Patch]:
        return self._store.fetch_batches(self._training_rows[indices] for indices in index_batches)
