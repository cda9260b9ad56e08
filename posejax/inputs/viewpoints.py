"""The viewpoints of renders that do not follow a data set's."""

import numpy as np
from scipy.spatial.transform import Rotation

from posejax.geometry.transforms import parse_axis
from posejax.inputs.synthetic import Viewpoints
from posejax.types import Objects

_VIEWPOINTS_PER_OBJECT = 4096
_MIN_DISTANCE, _MAX_DISTANCE = 2.5, 10.0  # in diameters
_MAX_ROLL = np.deg2rad(30)  # of a camera that views an upright object


def _sample_rotations(rng: np.random.Generator, count: int, up_axis: str) -> Rotation:
    if not up_axis:
        return Rotation.from_quat(rng.normal(size=(count, 4)))
    rolls, elevations = rng.uniform(-_MAX_ROLL, _MAX_ROLL, count), np.arcsin(rng.random(count))
    angles = np.stack([rng.uniform(0, 2 * np.pi, count), np.pi / 2 + elevations, rolls], axis=1)
    return Rotation.from_euler("zxz", angles) * Rotation.align_vectors([0, 0, 1], parse_axis(up_axis))[0]


def sample_viewpoints(objects: Objects, up_axis: str = "", upright_share: float = 1.0) -> Viewpoints:
    """Return viewpoints that are uniform over all rotations.

    With an `up_axis` such as "-y", the fraction `upright_share` of them are from above instead.
    """
    rng, object_ids = np.random.default_rng(0), np.repeat(list(objects), _VIEWPOINTS_PER_OBJECT)
    diameters = np.repeat([model.diameter for model in objects.values()], _VIEWPOINTS_PER_OBJECT)
    distances = diameters * np.exp(rng.uniform(np.log(_MIN_DISTANCE), np.log(_MAX_DISTANCE), len(object_ids)))
    rotations = _sample_rotations(rng, len(object_ids), up_axis).as_matrix()
    if up_axis and upright_share < 1:
        is_upright = rng.random((len(object_ids), 1, 1)) < upright_share
        rotations = np.where(is_upright, rotations, _sample_rotations(rng, len(object_ids), "").as_matrix())
    return Viewpoints(object_ids.astype("i4"), rotations.astype("f4"), distances.astype("f4"))
