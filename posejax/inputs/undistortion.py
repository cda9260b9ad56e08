"""Resampling of a distorted camera's images, masks and boxes for a pinhole camera with the same frame."""

from functools import lru_cache

import numpy as np

from posejax.geometry.distortion import Distortion
from posejax.types import UserError

_MAX_PADDING = 0.5  # on each side of the pinhole image, as a fraction of the distorted image's size
_MIN_DISPLACEMENT = 0.05  # in pixels. Resampling would cost more accuracy than a smaller distortion does.
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(32) / 32)


def _normalize_pixels(intrinsics: np.ndarray, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (fx, skew, cx), (_, fy, cy), _ = intrinsics.tolist()
    y = (v - cy) / fy
    return (u - cx - skew * y) / fx, y


def _project_to_pixels(intrinsics: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (fx, skew, cx), (_, fy, cy), _ = intrinsics.tolist()
    return fx * x + skew * y + cx, fy * y + cy


class Undistortion:
    """The pixel maps of one camera. The pinhole image keeps the focal lengths, and is sized to cover the whole view."""

    def __init__(self, intrinsics: np.ndarray, distortion: Distortion, image_shape: tuple[int, int]) -> None:
        self._distortion, self._distorted_intrinsics, (height, width) = distortion, intrinsics, image_shape
        pixels, image_size = _sample_pixels(image_shape), np.array([width, height])
        points = distortion.undistort_points(*_normalize_pixels(intrinsics, *pixels))
        pinhole_pixels = np.array(_project_to_pixels(intrinsics, *points))
        # The padding is centered on the pinhole position of the image center, which matters for an off-axis crop.
        center, max_extent = pinhole_pixels[:, pixels.shape[1] // 2], (0.5 + _MAX_PADDING) * image_size
        min_corner = np.floor(np.maximum(pinhole_pixels.min(axis=1), center - max_extent))
        max_corner = np.ceil(np.minimum(pinhole_pixels.max(axis=1), center + max_extent))
        self.intrinsics = intrinsics - np.pad(min_corner[:, None], ((0, 1), (2, 0)))
        columns, rows = (np.arange(count, dtype=np.float32) for count in max_corner - min_corner + 1)
        x, y = _normalize_pixels(self.intrinsics, columns, rows[:, None])
        u, v = _project_to_pixels(intrinsics, *distortion.distort_points(x, y))
        self._is_valid = (abs(u - (width - 1) / 2) < width / 2) & (abs(v - (height - 1) / 2) < height / 2)
        self._is_valid &= x * x + y * y <= distortion.max_radius**2
        if len(np.unique(np.rint(v[self._is_valid][::7]))) < height / 4:
            raise UserError(
                f"The distortion coefficients {list(distortion.coefficients)} are not invertible over most of the "
                "image. Check their order and the distortion model."
            )
        u, v = (np.where(self._is_valid, x, 0).clip(0, size - 1) for x, size in ((u, width), (v, height)))
        left, top = np.minimum(u.astype(np.intp), width - 2), np.minimum(v.astype(np.intp), height - 2)
        self._corner_indices = top * width + left
        self._x_weights, self._y_weights = np.float32(u - left), np.float32(v - top)
        self._nearest_indices = self._corner_indices + (self._x_weights > 0.5) + width * (self._y_weights > 0.5)

    def undistort_rgb(self, rgb: np.ndarray) -> np.ndarray:
        """Resample the uint8 image `rgb` bilinearly. Pixels outside it are black."""
        width, channels = rgb.shape[1], []
        for channel in rgb.reshape(-1, 3).T.astype(np.float32, order="C"):
            a, b, c, d = (channel[offset:].take(self._corner_indices) for offset in (0, 1, width, width + 1))
            top, bottom = a + (b - a) * self._x_weights, c + (d - c) * self._x_weights
            channels.append((top + (bottom - top) * self._y_weights + 0.5).astype(np.uint8) * self._is_valid)
        return np.stack(channels, axis=-1)

    def undistort_map(self, image: np.ndarray) -> np.ndarray:
        """Resample `image`, a depth map or mask, without interpolation. Pixels outside it are 0."""
        return np.where(self._is_valid, image.take(self._nearest_indices), image.dtype.type(0))

    def undistort_box(self, box: np.ndarray) -> np.ndarray:
        """Convert `box` (x, y, width, height) from the distorted image to the pinhole image."""
        points = _normalize_pixels(self._distorted_intrinsics, *_sample_ellipse(box))
        return _enclose_pixels(*_project_to_pixels(self.intrinsics, *self._distortion.undistort_points(*points)))

    def distort_box(self, box: np.ndarray) -> np.ndarray:
        """Convert `box` (x, y, width, height) from the pinhole image to the distorted image."""
        points = self._distortion.distort_points(*_normalize_pixels(self.intrinsics, *_sample_ellipse(box)))
        return _enclose_pixels(*_project_to_pixels(self._distorted_intrinsics, *points))


def _sample_pixels(image_shape: tuple[int, int]) -> np.ndarray:
    """Return a grid of pixels [2, N] that includes the image's border, and its center at index N // 2."""
    return np.reshape(np.meshgrid(*(np.linspace(0, size - 1, 17) for size in image_shape[::-1])), (2, -1))


def _sample_ellipse(box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return points on the ellipse inscribed in `box`. Its corners would overestimate a sheared object's box."""
    return box[0] + box[2] * (1 + _UNIT_CIRCLE.real) / 2, box[1] + box[3] * (1 + _UNIT_CIRCLE.imag) / 2


def _enclose_pixels(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.array([u.min(), v.min(), np.ptp(u), np.ptp(v)])


@lru_cache(maxsize=4)
def _create_undistortion(matrix: bytes, distortion: Distortion, image_shape: tuple[int, int]) -> Undistortion | None:
    intrinsics, pixels = np.frombuffer(matrix).reshape(3, 3), _sample_pixels(image_shape)
    distorted = _project_to_pixels(intrinsics, *distortion.distort_points(*_normalize_pixels(intrinsics, *pixels)))
    if abs(distorted - pixels).max() < _MIN_DISPLACEMENT or min(image_shape) < 2:
        return None
    return Undistortion(intrinsics, distortion, image_shape)


def get_undistortion(
    intrinsics: np.ndarray, distortion: Distortion | None, image_shape: tuple[int, ...]
) -> Undistortion | None:
    """Return the cached maps for a camera, or None if its distortion is negligible."""
    if distortion is None:
        return None
    return _create_undistortion(np.asarray(intrinsics, float).tobytes(), distortion, image_shape[:2])
