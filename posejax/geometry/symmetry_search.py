"""Detection of the rotational symmetries of a surface."""

from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from posejax.geometry.meshes import sample_surface, sample_surface_points
from posejax.geometry.symmetries import (
    MAX_DEVIATION_FRACTION,
    MAX_SYMMETRY_ORDER,
    build_symmetry_fields,
    generate_group,
)
from posejax.types import Mesh

_SAMPLE_COUNT = 50_000
_GENERIC_ANGLES = np.array([0.6, 1.1, 2.3])  # No order up to `MAX_SYMMETRY_ORDER` has all of them.
# Deviations relative to the radius about the axis. A regular polygon with 24 sides is within 1% of a circle.
_EXACT_DEVIATION, _CAD_TOLERANCE, _SCAN_TOLERANCE = 0.001, 0.01, 0.05
# By order of the main axis: its angle to the nearest twofold axis in the tetrahedral, octahedral and icosahedral group.
_POLYHEDRAL_TILTS = {3: np.arctan(2**0.5), 4: np.pi / 4, 5: np.arctan(2) / 2}


class _Surface:
    """A sample of a mesh about its exact centroid, which measures how far a rotation moves it from the mesh."""

    def __init__(self, mesh: Mesh, diameter: float) -> None:
        triangles = mesh.vertices[mesh.faces].astype(float)
        areas = np.linalg.norm(np.cross(*(triangles[:, 1:] - triangles[:, :1]).swapaxes(0, 1)), axis=1) / 2
        self.center = np.average(triangles.mean(axis=1), axis=0, weights=areas)
        # The midpoints of a triangle's edges integrate second moments exactly.
        midpoints = ((triangles + np.roll(triangles, 1, axis=1)) / 2).reshape(-1, 3)
        self.variances, eigenvectors = np.linalg.eigh(np.cov(midpoints.T, aweights=areas.repeat(3)))
        self.principal_axes, self.max_deviation = eigenvectors.T, MAX_DEVIATION_FRACTION * diameter
        points, self._normals = sample_surface(mesh, _SAMPLE_COUNT)
        self._tree, self._spacing = KDTree(points - self.center), np.sqrt(areas.sum() / _SAMPLE_COUNT)

    def compute_radius(self, axis: np.ndarray) -> float:
        return float(np.linalg.norm(np.cross(self._tree.data[:2000], axis), axis=1).max())

    def _compute_distances(self, rotation_vectors: np.ndarray, point_count: int, neighbor_count: int) -> np.ndarray:
        """Return distances [R, point_count] to the surface, from the tangent planes of the nearest samples."""
        points = self._tree.data[:point_count] @ Rotation.from_rotvec(rotation_vectors).as_matrix().mT
        max_distance = 1.5 * self.max_deviation
        distances, indices = self._tree.query(points, range(1, neighbor_count + 1), distance_upper_bound=max_distance)
        indices %= _SAMPLE_COUNT  # That of a missing neighbor, whose distance is infinite.
        plane_distances = abs(np.vecdot(points[:, :, None] - self._tree.data[indices], self._normals[indices]))
        return np.maximum(plane_distances, distances - 2.5 * self._spacing).min(axis=2).clip(max=max_distance)

    def compute_deviation(self, axis: np.ndarray, angles: np.ndarray, limit: float = np.inf) -> float:
        """Return the distance that 99% of the surface stays within at all `angles`, or inf if it is above `limit`."""
        rotation_vectors, limit = np.outer(angles, axis), min(limit, self.max_deviation)
        if np.mean(self._compute_distances(rotation_vectors, 50, 4) > limit, axis=1).max() > 0.1:
            return np.inf
        deviation = np.quantile(self._compute_distances(rotation_vectors, 1000, 6), 0.99, axis=1).max()
        return float(deviation) if deviation <= limit else np.inf

    def compute_costs(self, axes: np.ndarray, angle: float, point_count: int) -> np.ndarray:
        """Return the mean distance to the surface after a rotation by `angle` about each of `axes` [A, 3]."""
        return self._compute_distances(angle * axes, point_count, 1).mean(axis=1)


def _build_cone(axis: np.ndarray, tilt: Any, azimuths: np.ndarray) -> np.ndarray:
    """Return unit vectors [A, 3] at the angle `tilt` from `axis`."""
    first, second = np.linalg.svd(axis[None])[2][1:]
    radial_axes = np.outer(np.cos(azimuths), first) + np.outer(np.sin(azimuths), second)
    return np.cos(tilt) * axis + np.sin(tilt) * radial_axes


def _search_axis(surface: _Surface, angle: float) -> np.ndarray:
    """Return the axis, of all directions, about which a rotation by `angle` fits best."""
    indices = np.arange(800)  # A Fibonacci lattice on a hemisphere, with a spacing of 5 degrees.
    axes = _build_cone(np.eye(3)[2], np.arccos((indices[:, None] + 0.5) / len(indices)), 2.4 * indices)
    axis = axes[surface.compute_costs(axes, angle, 40).argmin()]
    for step in np.geomspace(0.05, 1e-4, 16):
        axes = np.vstack([axis, _build_cone(axis, step, np.arange(6) * np.pi / 3)])
        axis = axes[surface.compute_costs(axes, angle, 200).argmin()]
    return axis


def _search_twofold_axis(surface: _Surface, main_axis: np.ndarray, order: int, tilt: float) -> np.ndarray:
    """Return the best twofold axis at the angle `tilt` from `main_axis`, which has `order`, or 0 if continuous."""
    azimuths, step = np.linspace(0, 2 * np.pi / (order or 1), 60, endpoint=False, retstep=True)
    for _ in range(5):
        azimuth = azimuths[surface.compute_costs(_build_cone(main_axis, tilt, azimuths), np.pi, 300).argmin()]
        azimuths, step = np.linspace(azimuth - step, azimuth + step, 9, retstep=True)
    return _build_cone(main_axis, tilt, azimuths)[4]


def _compute_order_deviations(surface: _Surface, axis: np.ndarray) -> dict[int, float]:
    """Return the deviation of each order of `axis` that may be valid. Order 0 is continuous."""
    deviations, limit = {0: surface.compute_deviation(axis, _GENERIC_ANGLES)}, surface.max_deviation
    if deviations[0] < _CAD_TOLERANCE * surface.compute_radius(axis):
        return deviations | {2: surface.compute_deviation(axis, np.array([np.pi]))}
    for order in range(2, MAX_SYMMETRY_ORDER + 1):
        if all(np.isfinite(deviations[divisor]) for divisor in range(2, order) if order % divisor == 0):
            multiples = np.unique(np.maximum([1, order // 4, order // 2], 1))
            deviations[order] = surface.compute_deviation(axis, 2 * np.pi / order * multiples, limit)
            limit = min(limit, max(3 * deviations[order], _SCAN_TOLERANCE * surface.compute_radius(axis)))
        else:
            deviations[order] = np.inf
    # On a noisy round surface, some high order fits slightly better than generic angles by chance.
    high_order_deviation = min(deviation for order, deviation in deviations.items() if order > 12)
    if min(deviations[0], surface.max_deviation) < 1.5 * high_order_deviation:
        deviations[0] = min(deviations[0], high_order_deviation)
    return deviations


def _find_rotation_group(surface: _Surface) -> tuple[list[Rotation], list[np.ndarray]]:
    """Return the discrete rotations and the continuous axes of `surface`."""
    # A symmetry axis is a principal axis. Those of equal variances are undetermined, and need a search.
    variances, axes = surface.variances, list(surface.principal_axes)
    if is_isotropic := variances[0] > 0.9 * variances[2]:
        axes += [_search_axis(surface, 2 * np.pi / order) for order in (2, 3, 4, 5)]
    elif variances[0] > 0.8 * variances[1] or variances[1] > 0.8 * variances[2]:
        distinct_axis = axes[2 if variances[0] / variances[1] > variances[1] / variances[2] else 0]
        axes.append(_search_twofold_axis(surface, distinct_axis, 2, np.pi / 2))
    deviations = [_compute_order_deviations(surface, axis) for axis in axes]
    min_deviation, best_axis_index = min((min(by_order.values()), index) for index, by_order in enumerate(deviations))
    is_exact = min_deviation < _EXACT_DEVIATION * surface.compute_radius(axes[best_axis_index])

    def get_tolerance(axis: np.ndarray) -> float:
        """Return a tolerance that separates a prism from a cylinder in a CAD model, and exceeds a scan's noise."""
        tolerance = (_CAD_TOLERANCE if is_exact else _SCAN_TOLERANCE) * surface.compute_radius(axis)
        return min(max(tolerance, 3 * min_deviation), surface.max_deviation)

    candidates = [
        (order or np.inf, -deviation, order, index)
        for index, tolerance in enumerate(map(get_tolerance, axes))
        for order, deviation in deviations[index].items()
        if deviation <= tolerance
    ]
    if not candidates:
        return [], []
    *_, order, index = max(candidates)
    generators = [Rotation.from_rotvec(2 * np.pi / order * axes[index])] if order else []
    for tilt in [_POLYHEDRAL_TILTS[order], np.pi / 2] if is_isotropic and order in _POLYHEDRAL_TILTS else [np.pi / 2]:
        twofold_axis = _search_twofold_axis(surface, axes[index], order, tilt)
        if np.isfinite(surface.compute_deviation(twofold_axis, np.array([np.pi]), get_tolerance(twofold_axis))):
            generators.append(Rotation.from_rotvec(np.pi * twofold_axis))
            break
    return generate_group(generators), [] if order else [axes[index]]


def find_symmetries(mesh: Mesh, diameter: float) -> dict[str, Any]:
    """Return the symmetry fields of an `ObjectModel`, detected from the geometry of `mesh` only.

    The result is a cyclic, dihedral or polyhedral group, or a continuous axis with an optional reversal.
    """
    surface = _Surface(mesh, diameter)
    fields = build_symmetry_fields(*_find_rotation_group(surface), surface.center)
    # Runs fingerprint the transforms, so a group that both searches find keeps those of the octahedral search.
    octahedral_fields = find_octahedral_symmetries(mesh, diameter)
    return octahedral_fields if all(len(fields[name]) == len(octahedral_fields[name]) for name in fields) else fields


def find_octahedral_symmetries(mesh: Mesh, diameter: float) -> dict[str, Any]:
    """Return the symmetry fields of an `ObjectModel`, detected from the geometry of a mesh or point cloud.

    The candidates are the octahedral group and continuous rotations, about the principal and the coordinate axes.
    A candidate is accepted if it maps 98% of the surface to within 3% of `diameter` of the surface.
    """
    points = sample_surface_points(mesh, 50_000)
    center = points.mean(axis=0)
    tree, query_points = KDTree(points - center), (points - center)[:500]

    def is_symmetry(rotation: Rotation) -> bool:
        distances = tree.query(rotation.apply(query_points), distance_upper_bound=0.03 * diameter)[0]
        return np.mean(np.isfinite(distances)) >= 0.98

    def is_continuous_axis(axis: np.ndarray) -> bool:
        return all(is_symmetry(Rotation.from_rotvec(angle * axis)) for angle in (0.6, 1.1, 2.3))

    candidates = []
    for axes in (np.eye(3), np.linalg.eigh(np.cov(points.T))[1].T):
        continuous_axes = [axis for axis in axes if is_continuous_axis(axis)][:1]
        octahedral_group = Rotation.from_rotvec(Rotation.create_group("O").as_rotvec() @ axes)
        rotations = [rotation for rotation in octahedral_group if rotation.magnitude() > 0.1 and is_symmetry(rotation)]
        if continuous_axes:  # Given a continuous axis, all but one rotation that reverses the axis are redundant.
            axis = continuous_axes[0]
            rotations = [rotation for rotation in rotations if rotation.apply(axis) @ axis < -0.9][:1]
        candidates.append((continuous_axes, rotations))
    continuous_axes, rotations = max(candidates, key=lambda candidate: list(map(len, candidate)))
    return build_symmetry_fields(rotations, continuous_axes, center)
