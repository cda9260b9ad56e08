"""Conversion of depth maps as sensors and renderers deliver them."""

import numpy as np

from posejax.types import UserError

DEPTH_RANGE = (0.02, 200.0)  # of `compute_typical_depth`, in meters
_NO_HIT_VALUE = 1e9  # Blender writes 1e10 where a ray hits nothing.


def sanitize_depth(depth: np.ndarray) -> np.ndarray:
    """Return `depth` as float32, with 0 for the values that mark a missing measurement."""
    with np.errstate(over="ignore"):
        depth = depth.astype(np.float32, copy=False)
    if depth.size and depth.min() >= 0 and depth.max() < _NO_HIT_VALUE:
        return depth
    return np.where((depth > 0) & (depth < _NO_HIT_VALUE), depth, 0)


def compute_typical_depth(depth: np.ndarray) -> float | None:
    """Return the lower median of the distinct positive values of the sanitized `depth`, or None if it has none.

    A constant background, such as a renderer's far plane, therefore counts once.
    """
    for stride in (61, 1):  # A subsample suffices unless the measurements are sparse.
        if len(values := np.trim_zeros(np.unique(depth.ravel()[::stride]), "f")) > 8:
            break
    return float(values[(len(values) - 1) // 2]) if len(values) else None


def resample_depth(source: object, depth: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
    """Return `depth` at the resolution `image_shape`, by nearest neighbor. The aspect ratios must be equal."""
    height, width = shape = image_shape[:2]
    if depth.shape == shape:
        return depth
    # The tolerance is the rounding of the smaller image's size.
    if (
        depth.ndim != 2
        or not depth.size
        or abs(depth.shape[0] * width - depth.shape[1] * height) >= max(*shape, *depth.shape)
    ):
        raise UserError(
            f"{source}: the depth has shape {depth.shape}, expected {shape} as in the color image, or the same aspect "
            "ratio. It must be registered to the color image."
        )
    rows, columns = ((2 * np.arange(count) + 1) * size // (2 * count) for count, size in zip(shape, depth.shape))
    return depth.take(rows, axis=0).take(columns, axis=1)
