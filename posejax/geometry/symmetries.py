"""Parsing and enumeration of an object's symmetry transforms."""

import re
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from posejax.geometry.meshes import compute_bounds, sample_surface_points
from posejax.types import ObjectModel, UserError

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation

CONTINUOUS_STEPS = 315  # As in BOP: no vertex moves more than 1% of the diameter between consecutive steps.
MAX_SYMMETRY_ORDER = 60
MAX_DEVIATION_FRACTION = 0.03  # Relative to the diameter.


def get_symmetry_transforms(model: ObjectModel) -> np.ndarray:
    """Return the [S, 4, 4] transforms under which `model` is invariant, in BOP's order with the identity first."""
    from scipy.spatial.transform import Rotation

    discrete_transforms = np.concatenate([np.eye(4)[None], model.discrete_symmetries])
    if not len(model.continuous_symmetries):
        return discrete_transforms
    angles = np.linspace(0, 2 * np.pi, CONTINUOUS_STEPS, endpoint=False)
    continuous_transforms = np.tile(np.eye(4), (len(model.continuous_symmetries), CONTINUOUS_STEPS, 1, 1))
    for transforms, (axis, offset) in zip(continuous_transforms, model.continuous_symmetries):
        transforms[:, :3, :3] = Rotation.from_rotvec(angles[:, None] * axis / np.linalg.norm(axis)).as_matrix()
        transforms[:, :3, 3] = offset - transforms[:, :3, :3] @ offset
    return (continuous_transforms.reshape(1, -1, 4, 4) @ discrete_transforms[:, None]).reshape(-1, 4, 4)


def build_symmetry_fields(
    rotations: Sequence["Rotation"], continuous_axes: Sequence[np.ndarray], center: np.ndarray
) -> dict[str, Any]:
    """Return the symmetry fields of an `ObjectModel` for `rotations` and `continuous_axes` through `center`."""
    discrete_transforms = np.tile(np.eye(4), (len(rotations), 1, 1))
    for matrix, rotation in zip(discrete_transforms, rotations):
        matrix[:3] = np.column_stack([rotation.as_matrix(), center - rotation.apply(center)])
    return {
        "discrete_symmetries": discrete_transforms,
        "continuous_symmetries": np.reshape([(axis, center) for axis in continuous_axes], (-1, 2, 3)),
    }


def generate_group(generators: Sequence["Rotation"]) -> list["Rotation"]:
    """Return all products of `generators`, excluding the identity."""
    from scipy.spatial.transform import Rotation

    group = [Rotation.identity()]
    for element in group:
        for composition in (element * generator for generator in generators):
            if not Rotation.concatenate(group).approx_equal(composition, atol=1e-4).any():
                group.append(composition)
        if len(group) > 2 * MAX_SYMMETRY_ORDER:
            raise UserError(
                f"The declared symmetries generate more than {2 * MAX_SYMMETRY_ORDER} rotations. "
                "Declare fewer symmetries."
            )
    return group[1:]


def parse_symmetries(model: ObjectModel, declarations: Sequence[str]) -> dict[str, Any]:
    """Return the symmetry fields of `model` from `declarations`: "z" (continuous) or "z:4" (order 4).

    A scanned mesh is rarely aligned exactly, so the nearest principal axes are also tested. Every axis is tested
    through the surface centroid and through the center of the bounding box.
    """
    from scipy.spatial import KDTree
    from scipy.spatial.transform import Rotation

    matches = [re.fullmatch(r"([xyz])(?::(\d+))?", declaration.strip().lower()) for declaration in declarations]
    symmetries = [("xyz".index(match[1]), int(match[2] or 0)) for match in matches if match]
    if len(symmetries) < len(matches) or any(order == 1 or order > MAX_SYMMETRY_ORDER for _, order in symmetries):
        raise UserError(
            f"A symmetry must be auto, an axis such as z, or z:N with N from 2 to {MAX_SYMMETRY_ORDER}, "
            f"got {declarations}."
        )
    points = sample_surface_points(model.mesh, 50_000)
    tree, principal_axes = KDTree(points), np.linalg.eigh(np.cov(points.T))[1].T
    bases = [np.eye(3)]
    for axis, _ in symmetries:
        nearest_axis = principal_axes[np.argmax(abs(principal_axes[:, axis]))]
        if abs(nearest_axis[axis]) > 0.9:
            alignment = Rotation.align_vectors(nearest_axis * np.sign(nearest_axis[axis]), np.eye(3)[axis])[0]
            bases.append(alignment.as_matrix().T)

    def compute_deviations(basis: np.ndarray, center: np.ndarray) -> list[float]:
        """Return the distance from the rotated to the original surface, per declaration, in `basis` about `center`."""
        deviations = []
        for axis, order in symmetries:
            angles = [2 * np.pi / order] if order else [0.7, 1.6, 3.1]
            rotations = Rotation.from_rotvec(np.outer(angles, basis[axis]))
            rotated_points = (points[:2000] - center) @ rotations.as_matrix().mT + center
            deviations.append(float(np.quantile(tree.query(rotated_points)[0], 0.998)))
        return deviations

    centers = points.mean(axis=0), compute_bounds(model.mesh).mean(axis=0)
    candidates: list[Any] = [(compute_deviations(*frame), *frame) for frame in product(bases, centers)]
    deviations, basis, center = min(candidates, key=lambda candidate: max(candidate[0]))
    if max(deviations) > MAX_DEVIATION_FRACTION * model.diameter:
        raise UserError(
            f"The symmetry {declarations[int(np.argmax(deviations))]} moves the surface of {model.name} by "
            f"{1000 * max(deviations):.3g} mm, or {max(deviations) / model.diameter:.1%} of its diameter. The limit is "
            f"{MAX_DEVIATION_FRACTION:.0%}. Check the axis, or remove the declaration."
        )
    generators = [Rotation.from_rotvec(2 * np.pi / order * basis[axis]) for axis, order in symmetries if order]
    continuous_axes = [basis[axis] for axis, order in symmetries if not order]
    return build_symmetry_fields(generate_group(generators), continuous_axes, center)
