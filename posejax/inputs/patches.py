"""Extraction of patches from frames. This is the only image processing on the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from posejax.geometry.cameras import compute_window_intrinsics
from posejax.types import AnyArray, Patch

MAX_DEPTH_COUNT = np.iinfo(np.uint16).max
# A patch keeps depths up to this multiple of its box's nearest surface, and always those up to `_MIN_DEPTH_LIMIT`.
_MAX_DEPTH_RATIO, _MIN_DEPTH_LIMIT = 16, 10.0


class Window(NamedTuple):
    """A rectangle in integer image coordinates, with `step` image pixels per patch pixel."""

    x: int
    y: int
    width: int
    height: int
    step: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        """Return the height and width of the patch."""
        return round(self.height / self.step), round(self.width / self.step)

    @property
    def corner(self) -> np.ndarray:
        """Return the image coordinates of the top-left patch pixel's center."""
        return np.array([self.x, self.y]) + (self.step - 1) / 2


def create_square_window(box: np.ndarray, size: int, margin: float) -> Window:
    """Return a square window of at least `margin` times the size of `box`, for a patch of `size` pixels.

    The image is never upsampled, so the pixels of small objects are copied exactly.
    """
    window_size = max(size, math.ceil(margin * max(box[2:])))
    x, y = np.round(box[:2] + box[2:] / 2 - (window_size - 1) / 2).astype(int)
    return Window(int(x), int(y), window_size, window_size, window_size / size)


def create_snapped_window(box: np.ndarray, image_shape: tuple[int, ...]) -> Window:
    """Return DenseFusion's window: `box` with dimensions rounded up to multiples of 40, moved inside the image."""
    image_size = np.array([image_shape[1], image_shape[0]])
    min_corner, max_corner = (
        np.maximum(box[:2], 0).astype(int),
        np.minimum(box[:2] + box[2:], image_size - 1).astype(int),
    )
    window_size = 40 * np.maximum(1, -((min_corner - max_corner) // 40))
    corner = np.maximum(np.minimum((min_corner + max_corner) // 2 - window_size // 2, image_size - window_size), 0)
    return Window(*corner.tolist(), *window_size.tolist())


def is_valid_box(box: np.ndarray, image_shape: tuple[int, ...]) -> bool:
    """Return whether `box` is finite, covers at least 2 x 2 image pixels, and is at most 4 times the image size."""
    if not np.isfinite(box).all() or max(box[2:]) > 4 * max(image_shape[:2]):
        return False
    clipped_size = np.minimum(box[:2] + box[2:], [image_shape[1] - 1, image_shape[0] - 1]) - np.maximum(box[:2], 0)
    return bool((clipped_size >= 1).all())


def sample_nearest(image: np.ndarray, window: Window) -> np.ndarray:
    """Sample `window` from `image`, a depth map or mask, without interpolation. Out-of-bounds pixels are 0."""
    rows, columns = (
        start + ((np.arange(count) + 0.5) * window.step).astype(int)
        for start, count in zip((window.y, window.x), window.shape)
    )
    in_bounds = ((rows >= 0) & (rows < image.shape[0]))[:, None] & (columns >= 0) & (columns < image.shape[1])
    samples = image.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")
    return np.where(in_bounds, samples, samples.dtype.type(0))


def _sample_color(rgb: np.ndarray, window: Window) -> np.ndarray:
    x, y = max(window.x, 0), max(window.y, 0)
    clipped_image = Image.fromarray(rgb[y : window.y + window.height, x : window.x + window.width])
    left, top = window.x - x, window.y - y
    padded_image = clipped_image.crop((left, top, left + window.width, top + window.height))
    return np.asarray(padded_image.resize(window.shape[::-1], Image.Resampling.BILINEAR))


def _compute_depth_limit(depth: AnyArray, box: AnyArray) -> AnyArray:
    """Return the largest depth that a patch stores, from the second percentile of the positive `depth` in `box`."""
    xp = depth.__array_namespace__()
    in_rows, in_columns = (
        abs(xp.arange(count) - box[i] - box[i + 2] / 2) <= box[i + 2] / 2 + 0.5 for i, count in zip((1, 0), depth.shape)
    )
    is_valid = (depth > 0) & in_rows[:, None] & in_columns
    near_depth = xp.sort(xp.where(is_valid, depth, xp.inf).ravel())[is_valid.sum() // 50]
    return _MAX_DEPTH_RATIO * xp.clip(near_depth, _MIN_DEPTH_LIMIT / _MAX_DEPTH_RATIO, 1e30)


def attach_depths(patch: Patch, depth: AnyArray, surface: AnyArray) -> Patch:
    """Store `depth` and `surface` (NumPy or JAX, in meters) in `patch` as uint16 multiples of a common unit.

    Invalid values of `depth` become 0. So do those far behind the object, which would make the unit too coarse.
    """
    xp = depth.__array_namespace__()
    depth = xp.where(xp.isfinite(depth) & (depth > 0), depth, 0).astype(xp.promote_types(depth.dtype, xp.float32))
    if xp is not np or depth.max() > _MIN_DEPTH_LIMIT:
        depth = xp.where(depth <= _compute_depth_limit(depth, patch.box), depth, 0)
    depth_unit = xp.float32(xp.maximum(xp.maximum(depth.max(), surface.max()), 1e-3) / MAX_DEPTH_COUNT)
    depth, surface = (xp.rint(depth_map / depth_unit).astype(np.uint16) for depth_map in (depth, surface))
    return patch._replace(depth=depth, surface=surface, depth_unit=depth_unit)


def extract_patch(
    window: Window,
    rgb: np.ndarray,
    depth: np.ndarray | None,
    mask: np.ndarray | None,
    intrinsics: np.ndarray,
    box: np.ndarray,
    object_id: int,
) -> Patch:
    """Extract `window` from `rgb`, `depth` and `mask` as an unlabeled patch."""
    zeros = np.zeros(window.shape, np.float32)
    patch = Patch(
        rgb=_sample_color(rgb, window),
        depth=None,
        surface=None,
        depth_unit=None,
        mask=zeros.astype(bool) if mask is None else sample_nearest(mask, window),
        intrinsics=compute_window_intrinsics(intrinsics, window.corner, window.step).astype(np.float32),
        box=(np.concatenate([box[:2] - window.corner, box[2:]]) / window.step).astype(np.float32),
        rotation=np.zeros((3, 3), np.float32),
        translation=np.zeros(3, np.float32),
        object_id=np.int32(object_id),
        scene_id=np.int32(0),
        image_id=np.int32(0),
    )
    patch_depth = zeros if depth is None else sample_nearest(np.asarray(depth), window)
    return attach_depths(patch, patch_depth, zeros)


def stack_patches(patches: Sequence[Patch]) -> Patch:
    """Stack `patches` of equal shape into a batch."""
    return Patch(*map(np.stack, zip(*patches)))


def select_patches(batch: Patch, indices: AnyArray) -> Patch:
    """Return the patches of `batch` at `indices`."""
    return Patch(*(field[indices] for field in batch))


def create_blank_patch(patch_size: int) -> Patch:
    """Return a placeholder patch with the shapes and dtypes of a record of `patch_size` pixels."""
    box = np.array([0.0, 0, 1, 1])
    return extract_patch(
        create_square_window(box, patch_size, 1), np.zeros((2, 2, 3), np.uint8), None, None, np.eye(3), box, 0
    )
