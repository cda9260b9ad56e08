"""Lazily computed, cached pose errors for all pairs of a `Matching`."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import numpy as np

from posejax.evaluation import batched_errors
from posejax.evaluation.batched_errors import PosePairs
from posejax.evaluation.matching import Matching
from posejax.evaluation.vsd import MISALIGNMENT_TOLERANCES, compute_vsd
from posejax.inputs.frames import read_images, read_in_parallel
from posejax.types import Dataset, Frame, ObjectModel, Pose


class UnsupportedError(Exception):
    """The dataset lacks an input that a metric requires. The message names the input."""


class PairErrors:
    """A mapping from an error name to its values for P pairs: [P], or [P, 10] for VSD."""

    def __init__(self, dataset: Dataset, matching: Matching, quirks: Collection[str] = ()) -> None:
        self.matching, self._dataset, self._quirks = matching, dataset, quirks
        self._pair_indices_by_model = defaultdict(list)
        for pair_index, (result, _) in enumerate(matching.pairs):
            self._pair_indices_by_model[dataset.objects[result.object_id]].append(pair_index)
        rows = [(result.pose, instance.pose, frame.intrinsics) for result, (frame, instance) in matching.pairs]
        self._pairs_by_model = {
            model: PosePairs.from_rows(rows[index] for index in pair_indices)
            for model, pair_indices in self._pair_indices_by_model.items()
        }
        self._get_add_s = cache(self._compute_add_s)
        error_functions: dict[str, Callable[[], np.ndarray]] = {
            "add-s": lambda: self._map_models(lambda model, _: self._get_add_s(model)),
            "add(-s)": lambda: self._map_models(
                lambda model, pairs: (
                    self._get_add_s(model) if model.symmetric else batched_errors.compute_add(model, pairs)
                )
            ),
            "add(-s) in diameters": lambda: self["add(-s)"] / self._map_models(lambda model, _: model.diameter),
            "reprojection": lambda: self._map_models(
                lambda model, pairs: batched_errors.compute_reprojection_error(model, self._flip_eggbox(model, pairs))
            ),
            "degrees and cm": lambda: self._map_models(self._compute_degree_cm_error),
            "mssd in diameters": lambda: self._map_models(
                lambda model, pairs: batched_errors.compute_mssd(model, pairs) / model.diameter
            ),
            "mspd at width 640": self._compute_mspd,
            "vsd": self._compute_vsd,
        }
        self._error_functions = {name: cache(function) for name, function in error_functions.items()}

    def __getitem__(self, error_name: str) -> np.ndarray:
        return self._error_functions[error_name]()

    def _map_models(self, compute_errors: Callable[[ObjectModel, PosePairs], np.ndarray | float]) -> np.ndarray:
        """Call `compute_errors` once per model and return the values in pair order."""
        pair_errors = np.empty(len(self.matching.pairs))
        for model, pair_indices in self._pair_indices_by_model.items():
            pair_errors[pair_indices] = compute_errors(model, self._pairs_by_model[model])
        return pair_errors

    def _compute_add_s(self, model: ObjectModel) -> np.ndarray:
        pairs = self._pairs_by_model[model]
        return batched_errors.compute_add_s(model, pairs.swap_poses() if "reverse-search" in self._quirks else pairs)

    def _flip_eggbox(self, model: ObjectModel, pairs: PosePairs) -> PosePairs:
        if "eggbox-flip" not in self._quirks or model.name != "eggbox":
            return pairs
        signs = np.where(batched_errors.compute_rotation_error(pairs)[:, None, None] > 90, [-1, -1, 1], 1)
        return pairs._replace(estimate=Pose(pairs.estimate.rotation * signs, pairs.estimate.translation))

    def _compute_degree_cm_error(self, model: ObjectModel, pairs: PosePairs) -> np.ndarray:
        """Return max(rotation error in degrees, translation error in cm), so that one threshold tests both."""
        return np.maximum(
            batched_errors.compute_rotation_error(self._flip_eggbox(model, pairs)),
            100 * batched_errors.compute_translation_error(pairs),
        )

    def _compute_mspd(self) -> np.ndarray:
        if self._dataset.image_width is None:
            raise UnsupportedError("the image width is unknown: the data directory has neither images nor camera.json")
        return self._map_models(batched_errors.compute_mspd) * 640 / self._dataset.image_width

    def _compute_vsd(self) -> np.ndarray:
        if any(frame.read_depth is None for frame, _ in self.matching.targets):
            raise UnsupportedError("the data has no depth images")
        if any(not len(model.scoring_mesh.faces) for model in self._pair_indices_by_model):
            raise UnsupportedError("the models have no faces to render")
        pairs_by_frame = defaultdict(list)
        for pair_index, (result, (frame, instance)) in enumerate(self.matching.pairs):
            model = self._dataset.objects[result.object_id]
            pairs_by_frame[frame].append((pair_index, model, result.pose, instance.pose))

        def compute_frame_errors(frame: Frame) -> dict[int, np.ndarray]:
            assert frame.read_depth
            depth: Any = frame.read_depth()
            if frame.read_rgb and depth.shape[1] != self._dataset.image_width:
                _, depth = read_images(frame, with_depth=True)  # It is resampled to the color image.
            return {
                pair_index: compute_vsd(model, estimate, ground_truth, frame.intrinsics, depth, self._dataset.vsd_delta)
                for pair_index, model, estimate, ground_truth in pairs_by_frame[frame]
            }

        pair_errors = np.empty((len(self.matching.pairs), len(MISALIGNMENT_TOLERANCES)))
        for frame_errors in read_in_parallel(compute_frame_errors, list(pairs_by_frame), "VSD"):
            pair_errors[list(frame_errors)] = list(frame_errors.values())
        return pair_errors
