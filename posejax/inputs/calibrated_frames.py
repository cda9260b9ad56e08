"""Validation of a sensor's arrays, and their conversion to a pinhole image with registered depth in meters."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from posejax.geometry.distortion import Distortion
from posejax.inputs.calibration import check_intrinsics
from posejax.inputs.depth_maps import DEPTH_RANGE, compute_typical_depth, resample_depth, sanitize_depth
from posejax.inputs.undistortion import Undistortion, get_undistortion
from posejax.types import MAX_PIXEL_COUNT, UserError


class CalibratedFrame(NamedTuple):
    """The images of a pinhole camera, whose coordinate frame is the real camera's."""

    rgb: np.ndarray  # [H, W, 3] uint8
    depth: np.ndarray | None  # [H, W] float32 meters, 0 where not measured
    intrinsics: np.ndarray  # [3, 3]
    source_shape: tuple[int, ...]  # the height and width of the sensor's image
    undistortion: Undistortion | None  # from the sensor's image, or None if that is `rgb`


def _validate_depth(depth: np.ndarray) -> np.ndarray:
    if depth.dtype.kind != "f":
        raise UserError("This model needs `depth` as floats in meters. For millimeters, divide by 1000.")
    depth = sanitize_depth(depth[..., 0] if depth.shape[2:] == (1,) else depth)
    if (typical_depth := compute_typical_depth(depth)) and not DEPTH_RANGE[0] <= typical_depth <= DEPTH_RANGE[1]:
        raise UserError(
            f"`depth` has values of about {typical_depth:.4g}, expected {DEPTH_RANGE[0]:g} to {DEPTH_RANGE[1]:g} "
            "meters. For millimeters, divide by 1000."
        )
    return depth


def create_calibrated_frame(
    rgb: ArrayLike, intrinsics: ArrayLike, depth: ArrayLike | None = None, distortion: Distortion | None = None
) -> CalibratedFrame:
    """Validate the arrays, resample `depth` (in meters) to the resolution of `rgb`, and remove `distortion`."""
    image, matrix = np.asarray(rgb), np.asarray(intrinsics, float)
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise UserError(f"`rgb` is {image.dtype} {image.shape}. Expected uint8 [H, W, 3] in RGB order.")
    if not 0 < image.size <= 3 * MAX_PIXEL_COUNT:
        raise UserError(f"`rgb` has {image.size // 3:,} pixels. The limit is {MAX_PIXEL_COUNT:,}.")
    check_intrinsics(matrix, image.shape)
    depth_map = None if depth is None else resample_depth("predict", _validate_depth(np.asarray(depth)), image.shape)
    if (undistortion := get_undistortion(matrix, distortion, image.shape)) is None:
        return CalibratedFrame(image, depth_map, matrix, image.shape[:2], None)
    depth_map = None if depth_map is None else undistortion.undistort_map(depth_map)
    pinhole_image = undistortion.undistort_rgb(image)
    return CalibratedFrame(pinhole_image, depth_map, undistortion.intrinsics, image.shape[:2], undistortion)
