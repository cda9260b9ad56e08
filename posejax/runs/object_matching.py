"""Whether two object tables hold the same object in the same coordinate frame."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from posejax.geometry.meshes import compute_bounds, sample_surface_points
from posejax.types import ObjectModel, Objects

_MAX_SURFACE_DISTANCE, _MAX_CENTER_DISTANCE, _MAX_DIAMETER_DIFFERENCE = 0.02, 0.008, 0.05  # in diameters


class ModelComparison(NamedTuple):
    """The distances between two meshes, in meters."""

    surface_distance: float
    center_distance: float
    is_same: bool


def compare_models(trained: ObjectModel, model: ObjectModel) -> ModelComparison:
    """Measure how far the surface and the center of `model` are from those of `trained`."""
    distances, _ = KDTree(sample_surface_points(trained.mesh, 20000)).query(sample_surface_points(model.mesh, 500))
    center_distance = float(np.linalg.norm((compute_bounds(trained.mesh) - compute_bounds(model.mesh)).mean(axis=0)))
    is_same = distances.mean() <= _MAX_SURFACE_DISTANCE * model.diameter
    is_same &= center_distance <= _MAX_CENTER_DISTANCE * model.diameter
    return ModelComparison(float(distances.mean()), center_distance, bool(is_same))


def find_same_object(model: ObjectModel, objects: Objects) -> int | None:
    """Return the id in `objects` of a mesh equal to `model`'s, preferring an equal name and then an equal id."""
    for other in sorted(objects.values(), key=lambda x: (x.name != model.name, x.id != model.id)):
        is_similar_size = abs(other.diameter - model.diameter) <= _MAX_DIAMETER_DIFFERENCE * model.diameter
        if is_similar_size and compare_models(other, model).is_same:
            return other.id
    return None
