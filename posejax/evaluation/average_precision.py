"""The average precision of BOP's 6D detection task."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from posejax.evaluation.matching import Matching, Target
from posejax.evaluation.pair_errors import PairErrors
from posejax.evaluation.protocols import Metric
from posejax.evaluation.targets import MAX_ESTIMATES_PER_IMAGE
from posejax.types import Dataset, ImageKey, Result

_RECALL_LEVELS = np.linspace(0, 1, 101)  # as in COCO


def compute_average_precision(is_true_positive: np.ndarray, target_count: int) -> float:
    """Return the 101-point interpolated average precision of estimates in descending order of score."""
    true_positive_counts = np.cumsum(is_true_positive)
    precisions = np.append(true_positive_counts / np.arange(1, len(is_true_positive) + 1), 0)
    max_precisions = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(max_precisions[np.searchsorted(true_positive_counts / target_count, _RECALL_LEVELS)].mean())


def select_top_results(results: Sequence[Result]) -> list[Result]:
    """Return the `MAX_ESTIMATES_PER_IMAGE` highest-scoring `results` of each image, in descending order of score."""
    result_counts, selected = Counter[ImageKey](), []
    for result in sorted(results, key=lambda result: -result.score):
        result_counts[result[:2]] += 1
        if result_counts[result[:2]] <= MAX_ESTIMATES_PER_IMAGE:
            selected.append(result)
    return selected


class DetectionScorer:
    """Matches `results` to all instances in the images of `dataset`, which comes from `select_detection_task`."""

    def __init__(self, dataset: Dataset, results: Sequence[Result]) -> None:
        frames = {frame.key: frame for frame in dataset.frames if frame.target_counts}
        ranked_results = [result for result in select_top_results(results) if result[:2] in frames]
        instances = [Target(frame, instance) for frame in frames.values() for instance in frame.instances]
        self.target_counts = Counter(instance.object_id for _, instance in instances if instance.is_target)
        self._errors = PairErrors(dataset, Matching(instances, ranked_results, keep_all_estimates=True))
        self._object_ids = np.array([result.object_id for result in ranked_results], int)
        self._is_target = np.array([instance.is_target for _, instance in instances], bool)

    def compute_object_scores(self, metric: Metric) -> dict[int, float]:
        """Return the mean over the thresholds of `metric` of the average precision, for each object with a target."""
        matching, scores = self._errors.matching, dict.fromkeys(sorted(self.target_counts), 0.0)
        result_indices = np.array(matching.result_indices, int)
        for threshold in metric.thresholds:
            pair_indices = matching.match_targets(self._errors[metric.error_name], threshold)
            is_matched = pair_indices >= 0
            is_true_positive, is_ignored = np.zeros((2, len(self._object_ids)), bool)
            is_true_positive[result_indices[pair_indices[is_matched & self._is_target]]] = True
            is_ignored[result_indices[pair_indices[is_matched & ~self._is_target]]] = True
            for object_id, target_count in self.target_counts.items():
                outcomes = is_true_positive[(self._object_ids == object_id) & ~is_ignored]
                scores[object_id] += compute_average_precision(outcomes, target_count)
        return {object_id: total / len(metric.thresholds) for object_id, total in scores.items()}
