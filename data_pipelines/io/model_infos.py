"""Parsing of an object's entry in BOP's `models_info.json`, and its validation against the mesh."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from posejax.files import translate_read_errors
from posejax.geometry.meshes import compute_diameter, sample_surface_points
from posejax.types import ObjectModel, UserError

METERS_PER_MILLIMETER = 1e-3
DIAMETER_TOLERANCE = 0.05  # relative; covers decimation, and the difference between a CAD model and its scan
_MAX_MEAN_DEVIATION = 0.03  # of the surface under a symmetry, relative to the diameter
_SOURCES_KEY = "source paths"  # of a merged entry: the file of each field


def merge_model_info(merged_info: Mapping[str, Any], model_info: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return `merged_info` updated by `model_info`, an entry for the same object in the file at `path`."""
    sources = merged_info.get(_SOURCES_KEY, {})
    diameters = [info.get("diameter", 0) for info in (merged_info, model_info)]
    if all(diameters) and not math.isclose(*map(float, diameters), rel_tol=DIAMETER_TOLERANCE):
        raise UserError(
            f"An object has the diameter {diameters[0]} in {sources['diameter']}, but {diameters[1]} in {path}. "
            "Set both to the largest distance between two vertices, in millimeters."
        )
    return {**merged_info, **model_info, _SOURCES_KEY: sources | dict.fromkeys(model_info, path)}


def _parse_diameter(model: ObjectModel, value: Any) -> float:
    diameter = float(value or model.diameter / METERS_PER_MILLIMETER) * METERS_PER_MILLIMETER
    if not (
        np.isclose(diameter, model.diameter, rtol=DIAMETER_TOLERANCE)
        or np.isclose(diameter, compute_diameter(model.mesh.vertices), rtol=DIAMETER_TOLERANCE)
    ):
        raise ValueError(
            f"it is {value}, but the largest distance between two vertices of {model.file} is "
            f"{model.diameter / METERS_PER_MILLIMETER:.5g}. Both are in millimeters. Correct it, or scale the mesh."
        )
    return diameter


def _check_symmetries(model: ObjectModel, rotations: np.ndarray, translations: np.ndarray, labels: list[str]) -> None:
    """Raise `ValueError` if one of the transforms moves the surface of `model` too far from itself.

    BOP accepts a Hausdorff distance of 15 mm or 10% of the diameter. The mean is also limited, for small objects.
    """
    points = sample_surface_points(model.mesh, 20_000)
    tree, max_deviation = KDTree(points), max(15 * METERS_PER_MILLIMETER, 0.1 * model.diameter)
    for rotation, translation, label in zip(rotations, translations, labels):
        distances = tree.query(points[:500] @ rotation.T + translation)[0]
        if np.quantile(distances, 0.98) > max_deviation or distances.mean() > _MAX_MEAN_DEVIATION * model.diameter:
            raise ValueError(
                f"{label} is no symmetry of {model.file}: it moves the surface by {1000 * distances.mean():.3g} mm on "
                f"average, and by up to {1000 * distances.max():.3g} mm. Correct it, or remove it."
            )


def _parse_discrete_symmetries(model: ObjectModel, value: Any) -> np.ndarray:
    transforms = np.array(value or [], float).reshape(-1, 4, 4)
    labels = [str(transform.ravel().tolist()) for transform in transforms]
    for transform, label in zip(transforms, labels):
        rotation = transform[:3, :3]
        is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02) and np.linalg.det(rotation) > 0
        if not (is_rotation and np.isfinite(transform).all() and np.allclose(transform[3], [0, 0, 0, 1], atol=1e-3)):
            raise ValueError(f"{label} is not a rotation and a translation, as a 4 x 4 matrix in row-major order.")
    transforms[:, :3, 3] *= METERS_PER_MILLIMETER
    if len(transforms):
        _check_symmetries(model, transforms[:, :3, :3], transforms[:, :3, 3], labels)
    return transforms


def _parse_continuous_symmetries(model: ObjectModel, value: Any) -> np.ndarray:
    axes = np.array([(symmetry["axis"], symmetry["offset"]) for symmetry in value or []], float)
    axes = axes.reshape(len(axes), 2, 3) * [[1], [METERS_PER_MILLIMETER]]
    for (axis, offset), symmetry in zip(axes, value or []):
        if not (np.isfinite([axis, offset]).all() and axis.any()):
            raise ValueError(f"{symmetry} must have a finite, nonzero axis and a finite offset.")
        rotations = Rotation.from_rotvec(np.outer([0.7, 1.6, 3.1], axis / np.linalg.norm(axis))).as_matrix()
        _check_symmetries(model, rotations, offset - rotations @ offset, [str(symmetry)] * len(rotations))
    return axes


def apply_model_info(model: ObjectModel, model_info: Mapping[str, Any], info_path: Path) -> ObjectModel:
    """Return `model`, which has its mesh's diameter, with the name, diameter and symmetries of `model_info`."""

    def parse_field(name: str, parse: Callable[[ObjectModel, Any], Any]) -> Any:
        with translate_read_errors(info_path, "diameters and symmetries by object id"):
            path, value = model_info.get(_SOURCES_KEY, {}).get(name, info_path), model_info.get(name)
        with translate_read_errors(path, f"the {name} of object {model.id}"):
            return parse(model, value)

    diameter = parse_field("diameter", _parse_diameter)
    discrete_symmetries = parse_field("symmetries_discrete", _parse_discrete_symmetries)
    continuous_symmetries = parse_field("symmetries_continuous", _parse_continuous_symmetries)
    return replace(
        model,
        name=str(model_info.get("name") or "").strip() or model.name,
        diameter=diameter,
        symmetric=bool(len(discrete_symmetries) or len(continuous_symmetries)),
        discrete_symmetries=discrete_symmetries,
        continuous_symmetries=continuous_symmetries,
    )
