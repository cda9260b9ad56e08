"""Resolution of the unit of a depth file."""

from pathlib import Path

import numpy as np

from posejax.inputs.depth_maps import DEPTH_RANGE, compute_typical_depth, sanitize_depth
from posejax.types import UserError

_MAX_METERS_PER_COUNT, _MIN_COUNTS_PER_METER = 0.01, 100


def resolve_depth_unit(path: Path, values: np.ndarray, depth_scale: float | None, camera_scale: float | None) -> float:
    """Return the meters per count of the `values` of `path`, if exactly one convention gives plausible distances.

    `depth_scale` is in millimeters per count. `camera_scale`, which it overrides, is in millimeters per count (BOP),
    meters per count (RealSense) or counts per meter (Open3D). Without either, floats are meters or millimeters.
    """
    if depth_scale is not None:
        source, units = f"depth_scale = {depth_scale:g}", [depth_scale / 1000]
    elif camera_scale is None or camera_scale == 1:
        source, units = f"{values.dtype} values and no depth_scale", [0.001] + [1.0] * (values.dtype.kind == "f")
    else:
        source, units = f"the camera's depth_scale = {camera_scale:g}", [camera_scale / 1000]
        units += [camera_scale] * (camera_scale < _MAX_METERS_PER_COUNT)
        units += [1 / camera_scale] * (camera_scale >= _MIN_COUNTS_PER_METER)
    if (typical_value := compute_typical_depth(sanitize_depth(values))) is None:
        return units[0]
    plausible_units = [unit for unit in units if DEPTH_RANGE[0] <= typical_value * unit <= DEPTH_RANGE[1]]
    if len(plausible_units) != 1:
        distances = " or ".join(f"{typical_value * unit:.4g} m" for unit in units)
        raise UserError(
            f"{path}: the depth unit is {'ambiguous' if plausible_units else 'implausible'}. With {source}, the "
            f"typical value {typical_value:.6g} means {distances}. Give --depth-scale in millimeters per count, "
            "such as 1 for millimeters or 1000 for meters."
        )
    return plausible_units[0]
