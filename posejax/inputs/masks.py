"""Distinction between a label image and the mask of one instance."""

import numpy as np

_MIN_INTERIOR_FRACTION, _MIN_LABELED_FRACTION = 0.5, 0.9


def find_instance_labels(values: np.ndarray) -> list[int]:
    """Return the sorted positive labels of `values` [H, W] if it is a label image with several, or else [].

    A label covers an area, whereas the intermediate values of an antialiased or soft mask form thin contours.
    """
    if values.dtype == bool or not (foreground := values[values > 0]).size or foreground.min() == foreground.max():
        return []
    labels, pixel_counts = np.unique(foreground, return_counts=True)
    inner = values[:-1, :-1]
    interior = inner[(inner > 0) & (inner == values[1:, :-1]) & (inner == values[:-1, 1:])]
    interior_counts = np.bincount(np.searchsorted(labels, interior), minlength=len(labels))
    is_label = (interior_counts >= _MIN_INTERIOR_FRACTION * pixel_counts) & (labels % 1 == 0)
    if is_label.sum() < 2 or pixel_counts[is_label].sum() < _MIN_LABELED_FRACTION * foreground.size:
        return []
    return list(map(int, labels[is_label]))
