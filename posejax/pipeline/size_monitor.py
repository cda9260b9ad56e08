"""Detection of a wrong depth scale or focal length, from the measured sizes of many objects."""

import logging
from collections import deque
from collections.abc import Iterable

import numpy as np

from posejax.registration.confidence import MIN_PLAUSIBLE_CONFIDENCE, SIZE_RATIO_RANGE
from posejax.types import Prediction

logger = logging.getLogger(__name__)

_MIN_POSE_COUNT, _MAX_POSE_COUNT = 5, 100
_MIN_FRACTION = 0.6  # It warns if this fraction of the ratios is outside SIZE_RATIO_RANGE on one side.


class SizeMonitor:
    """Warns once if most of the recent poses have a `size_ratio` far from 1."""

    def __init__(self) -> None:
        self._ratios: deque[float] = deque(maxlen=_MAX_POSE_COUNT)
        self._has_warned = False

    def add_predictions(self, predictions: Iterable[Prediction]) -> None:
        """Record the size ratios of the plausible `predictions`."""
        self._ratios.extend([x.size_ratio for x in predictions if x.size_ratio and x.score > MIN_PLAUSIBLE_CONFIDENCE])
        if self._has_warned or len(self._ratios) < _MIN_POSE_COUNT:
            return
        ratios, (min_ratio, max_ratio) = np.array(self._ratios), SIZE_RATIO_RANGE
        if max(np.mean(ratios > max_ratio), np.mean(ratios < min_ratio)) >= _MIN_FRACTION:
            self._has_warned = True
            logger.warning(
                f"Depth and apparent size disagree: the objects measure about {np.median(ratios):.0%} of "
                "the size of their meshes. The likely cause is the depth scale or the intrinsics."
            )
