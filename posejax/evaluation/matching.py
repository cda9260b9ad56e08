"""Greedy matching of estimates to targets, as in the BOP toolkit."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from posejax.types import Frame, Instance, Result


class Target(NamedTuple):
    """A ground-truth instance that is evaluated."""

    frame: Frame
    instance: Instance


class Matching:
    """All candidate pairs of an estimate and a target with the same image and object.

    If an image has N targets of an object, only the N highest-scoring estimates are candidates, unless
    `keep_all_estimates` is set.
    """

    def __init__(self, targets: Sequence[Target], results: Sequence[Result], keep_all_estimates: bool = False) -> None:
        self.targets = targets
        self.pairs: list[tuple[Result, Target]] = []
        self.result_indices: list[int] = []  # for each pair, into `results`
        target_indices_by_key, result_indices_by_key = defaultdict(list), defaultdict(list)
        for target_index, (frame, instance) in enumerate(targets):
            target_indices_by_key[frame.scene_id, frame.image_id, instance.object_id].append(target_index)
        for result_index in sorted(range(len(results)), key=lambda index: -results[index].score):
            result_indices_by_key[results[result_index][:3]].append(result_index)
        # Images with the same estimate count and target count form one group, whose matching is vectorized.
        groups = defaultdict(list)
        for key, target_indices in target_indices_by_key.items():
            if result_indices := result_indices_by_key[key][: None if keep_all_estimates else len(target_indices)]:
                groups[len(result_indices), len(target_indices)].append([len(self.pairs), *target_indices])
                self.pairs.extend((results[i], targets[j]) for i in result_indices for j in target_indices)
                self.result_indices.extend(i for i in result_indices for _ in target_indices)
        self._groups = {shape: np.array(rows) for shape, rows in groups.items()}

    def match_targets(self, pair_errors: np.ndarray, threshold: float = np.inf) -> np.ndarray:
        """Return the index of the matched pair per target, or -1 for an unmatched target.

        In descending order of score, an estimate is assigned to the unmatched target with the lowest value in
        `pair_errors`, if that value is strictly less than `threshold`.
        """
        matched_pair_indices = np.full(len(self.targets), -1)
        for (estimate_count, target_count), rows in self._groups.items():
            row_indices, target_indices = np.arange(len(rows)), rows[:, 1:]
            for rank in range(estimate_count):
                pair_indices = rows[:, :1] + rank * target_count + np.arange(target_count)
                candidate_errors = np.where(matched_pair_indices[target_indices] < 0, pair_errors[pair_indices], np.inf)
                min_indices = row_indices, candidate_errors.argmin(axis=1)
                is_match = candidate_errors[min_indices] < threshold
                matched_pair_indices[target_indices[min_indices][is_match]] = pair_indices[min_indices][is_match]
        return matched_pair_indices

    def compute_target_errors(self, pair_errors: np.ndarray) -> np.ndarray:
        """Return the error per target after matching `pair_errors` without a threshold, or infinity if unmatched."""
        return np.append(pair_errors, np.inf)[self.match_targets(pair_errors)]
