"""OpenCV's lens distortion models, on the host. Coordinates are normalized: x / z and y / z."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from posejax.types import UserError

# By the model names of OpenCV, ROS, Kalibr, RealSense, COLMAP and ORB-SLAM, in lowercase without separators.
_IS_FISHEYE_BY_NAME_PATTERN = {
    r"(opencv|pinhole)?(fisheye|equi(distant)?\d?)|kannalabrandt\d?|kb4": True,
    r"(full)?opencv|plumbbob|(pinhole)?radtan\d?|radialtangential|rational(polynomial|6kt)?|thinprism|pinhole|none"
    r"|(inverse|modified)?brown(conrady)?": False,
}
_COEFFICIENT_COUNTS = (1, 2, 4, 5, 8, 12, 14)
_MAX_ANGLE_DEGREES, _NEWTON_STEP_COUNT = 85, 20


def is_fisheye_model(name: str) -> bool | None:
    """Return whether the distortion model `name` is the fisheye model, or None if it is not supported."""
    key = re.sub(r"^.*distortion|[^a-z0-9]", "", name.lower())
    return next((value for pattern, value in _IS_FISHEYE_BY_NAME_PATTERN.items() if re.fullmatch(pattern, key)), None)


@dataclass(frozen=True)
class Distortion:
    """The distortion of a lens."""

    coefficients: tuple[float, ...]  # k1, k2, p1, p2, k3 to k6, s1 to s4, tau_x, tau_y. For a fisheye, k1 to k4.
    is_fisheye: bool = False

    def distort_points(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates at which the lens images the pinhole coordinates `x` and `y`."""
        r2 = x * x + y * y
        scale = self._compute_radial_scale(r2)
        if self.is_fisheye:
            return x * scale, y * scale
        _, _, p1, p2, _, _, _, _, s1, s2, s3, s4, tau_x, tau_y = self.coefficients
        x, y = (
            x * scale + 2 * p1 * x * y + p2 * (r2 + 2 * x * x) + r2 * (s1 + s2 * r2),
            y * scale + 2 * p2 * x * y + p1 * (r2 + 2 * y * y) + r2 * (s3 + s4 * r2),
        )
        if not (tau_x or tau_y):
            return x, y
        (cos_x, cos_y), (sin_x, sin_y) = np.cos([tau_x, tau_y]).tolist(), np.sin([tau_x, tau_y]).tolist()
        z = sin_y * x - cos_y * sin_x * y + cos_y * cos_x
        return cos_x * x / z, (cos_y * y - sin_x * sin_y * x) / z

    def undistort_points(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Invert `distort_points` by Newton's method. A point without a preimage is mapped to `max_radius`."""
        u, v, step = x, y, 1e-6
        for _ in range(_NEWTON_STEP_COUNT):
            u, v = self._clip_radius(u, v)
            values = np.array(self.distort_points(u + [[0], [step], [0]], v + [[0], [0], [step]]))  # noqa: RUF005
            x_error, y_error = x - values[0, 0], y - values[1, 0]
            if (np.hypot(x_error, y_error) < 1e-9).all():
                break
            (a, b), (c, d) = (values[:, 1:] - values[:, :1]) / step
            determinant = np.maximum(a * d - b * c, 1e-9)
            u, v = u + (d * x_error - b * y_error) / determinant, v + (a * y_error - c * x_error) / determinant
        return self._clip_radius(u, v)

    @cached_property
    def max_radius(self) -> float:
        """The pinhole radius up to which the model is invertible. Beyond it, a polynomial maps back into the image."""
        radii = np.tan(np.deg2rad(np.arange(0, _MAX_ANGLE_DEGREES, 0.25)))
        is_decreasing = np.diff(radii * self._compute_radial_scale(radii**2)) <= 0
        # A fitted rational model can have a pole next to a zero, which affects only a few samples.
        indices = np.flatnonzero(np.convolve(is_decreasing, np.ones(8), "valid") == 8)
        return float(radii[max(indices[0] - 1, 1) if len(indices) else -1])

    def _clip_radius(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale = self.max_radius / np.maximum(np.hypot(x, y), self.max_radius)
        return x * scale, y * scale

    def _compute_radial_scale(self, r2: np.ndarray) -> np.ndarray:
        if self.is_fisheye:
            k1, k2, k3, k4 = self.coefficients
            angle = np.arctan(radius := np.maximum(np.sqrt(r2), 1e-8))
            a2 = angle * angle
            return angle / radius * (1 + a2 * (k1 + a2 * (k2 + a2 * (k3 + a2 * k4))))
        k1, k2, _, _, k3, k4, k5, k6 = self.coefficients[:8]
        denominator = 1 + r2 * (k4 + r2 * (k5 + r2 * k6))
        return (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / np.where(denominator == 0, 1e-12, denominator)


def create_distortion(coefficients: ArrayLike | None, model: str = "opencv") -> Distortion | None:
    """Validate `coefficients` in OpenCV's order for the distortion `model`. Return None for a pinhole."""
    values = np.array([] if coefficients is None else coefficients, float).ravel().tolist()
    if (is_fisheye := is_fisheye_model(model)) is None:
        raise UserError(
            f"The distortion model {model!r} is not supported. Expected opencv (plumb_bob, radtan, "
            "rational_polynomial) or fisheye (equidistant). Calibrate with one of them, or undistort the images."
        )
    if not np.isfinite(values).all():
        raise UserError(f"The distortion coefficients must be finite, got {values}.")
    if is_fisheye:
        if len(values) < 4 or any(values[4:]):
            raise UserError(f"The fisheye model has 4 distortion coefficients (k1 to k4), got {values}.")
        return Distortion(tuple(values[:4]), is_fisheye=True)
    if not any(values):
        return None
    if len(values) not in _COEFFICIENT_COUNTS:
        raise UserError(
            f"Expected 4, 5, 8, 12 or 14 distortion coefficients in OpenCV's order (k1, k2, p1, p2, ...), got {values}."
        )
    return Distortion((*values, *[0.0] * (14 - len(values))))
