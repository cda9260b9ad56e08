"""Checks that intrinsics belong to an image's resolution."""

import math
from collections.abc import Sequence

import numpy as np

from posejax.geometry.cameras import compute_bounding_box, is_valid_intrinsics, project_on_host
from posejax.types import CONFIDENCE_THRESHOLD, Objects, Prediction, UserError

_WIDTHS_BY_HEIGHT = {
    120: [160], 180: [320], 192: [256], 240: [320, 424], 270: [480], 360: [480, 640], 400: [640],
    480: [640, 752, 848], 540: [960], 576: [1024], 600: [800], 720: [960, 1280], 768: [1024], 800: [1280],
    960: [1280], 1024: [1280], 1080: [1440, 1920], 1200: [1600, 1920], 1242: [2208], 1440: [1920, 2560],
    1536: [2048], 1944: [2592], 2048: [2448], 2160: [3840], 3024: [4032], 3072: [4096],
}  # fmt: skip
_SENSOR_SIZES = np.array([(width, height) for height, widths in _WIDTHS_BY_HEIGHT.items() for width in widths])
_SIZE_TOLERANCE, _MIN_SIZE_DIFFERENCE = 0.04, 0.1  # as logarithms of ratios
# Up to this difference, a verifier's `size_ratio` is reliable, and it does not depend on the box being tight.
_MAX_VERIFIED_DIFFERENCE = 0.3
_FOCAL_LENGTH_RANGE = (0.1, 1e4)  # as multiples of the image's longer side


def check_intrinsics(intrinsics: np.ndarray, image_shape: tuple[int, ...]) -> None:
    """Raise `UserError` unless `intrinsics` is a pinhole matrix with focal lengths in pixels."""
    if not is_valid_intrinsics(intrinsics):
        raise UserError(
            "The intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with similar positive fx and fy, "
            f"got {intrinsics.tolist()}."
        )
    if not _FOCAL_LENGTH_RANGE[0] <= intrinsics[0, 0] / max(image_shape[:2]) <= _FOCAL_LENGTH_RANGE[1]:
        raise UserError(
            f"fx = {intrinsics[0, 0]:g} is implausible for an image of {image_shape[1]} x {image_shape[0]}. "
            "Give fx, fy, cx and cy in pixels, not in millimeters or as fractions of the image size."
        )


def _is_sensor_size(size: np.ndarray, tolerance: float) -> bool:
    return bool((abs(np.log(_SENSOR_SIZES / np.sort(size)[::-1])).max(axis=1) <= tolerance).any())


def infer_resolution_scale(intrinsics: np.ndarray, image_shape: tuple[int, ...]) -> float | None:
    """Return the scale of the other resolution that the principal point is the center of, or None if there is none.

    A crop also moves the principal point, so two of three conditions must hold: the image has a common sensor size,
    the other resolution is one, and both have the same aspect ratio.
    """
    image_size, calibrated_size = np.array(image_shape[1::-1]), np.maximum(2 * intrinsics[:2, 2] + 1, 1e-3)
    log_scales = np.log(calibrated_size / image_size)
    conditions = (
        _is_sensor_size(image_size, 0),
        _is_sensor_size(calibrated_size, _SIZE_TOLERANCE),
        bool(np.ptp(log_scales) <= _SIZE_TOLERANCE),
    )
    if abs(log_scales).max() < _MIN_SIZE_DIFFERENCE + _SIZE_TOLERANCE or sum(conditions) < 2:
        return None
    return math.exp(min(log_scales, key=abs))  # Sensor modes with other aspect ratios are cropped along one axis.


def is_measurable_scale(scale: float) -> bool:
    """Return whether focal lengths that are wrong by the factor `scale` change an object's size measurably."""
    return abs(math.log(scale)) >= _MIN_SIZE_DIFFERENCE


def has_scaled_projections(
    predictions: Sequence[Prediction], objects: Objects, intrinsics: np.ndarray, scale: float
) -> bool:
    """Return whether confident poses project to about `scale` times the size of their boxes."""
    is_verifiable = abs(math.log(scale)) < _MAX_VERIFIED_DIFFERENCE
    ratios = [
        compute_bounding_box(project_on_host(intrinsics, pose, objects[object_id].mesh.vertices))[2:].sum()
        / box[2:].sum()
        for object_id, pose, score, _, box, size_ratio in predictions
        if pose and box is not None and score >= CONFIDENCE_THRESHOLD and not (size_ratio and is_verifiable)
    ]
    return bool(ratios) and math.log(np.median(ratios)) / math.log(scale) > 0.5


def format_resolution_mismatch(intrinsics: np.ndarray, image_shape: tuple[int, ...]) -> str:
    """Return the message for a principal point that does not match `image_shape`."""
    (cx, cy), (height, width) = intrinsics[:2, 2], image_shape[:2]
    is_at_edge = max(abs(cx / width - 0.5), abs(cy / height - 0.5)) > 0.4
    location = "at or beyond the edge" if is_at_edge else "off the center"
    return (
        f"The principal point (cx = {cx:g}, cy = {cy:g}) is {location} of the {width} x {height} image, so the "
        f"intrinsics appear to be for a resolution of about {2 * cx:.0f} x {2 * cy:.0f}. "
        "Scale fx, fy, cx and cy to the image size."
    )
