"""Validation and triangulation of the polygons of a mesh file."""

import numpy as np

from data_pipelines.io.mesh_formats import trimesh


def check_geometry(vertices: np.ndarray, vertex_indices: np.ndarray) -> None:
    """Raise `ValueError` unless `vertices` are finite and `vertex_indices` are within their range."""
    if not len(vertices) or not np.isfinite(vertices).all():
        raise ValueError("the vertex array is empty or contains non-finite values")
    if np.any((vertex_indices < 0) | (vertex_indices >= len(vertices))):
        raise ValueError(f"a face has a vertex index outside [0, {len(vertices)})")


def _clip_ears(points: np.ndarray, normal: np.ndarray) -> list[list[int]]:
    """Return index triples that triangulate the simple polygon `points` [N, 3], which winds about `normal`."""
    remaining, triangles = list(range(len(points))), []
    while len(remaining) > 3:
        for position in range(len(remaining)):
            ear = [remaining[position - 2], remaining[position - 1], remaining[position]]
            corners = points[ear]
            offsets = points[remaining, None] - corners
            inward_normals = np.cross(normal, np.roll(corners, -1, axis=0) - corners)
            is_covered = ((offsets * inward_normals).sum(axis=2) >= 0).all(axis=1) & offsets.any(axis=2).all(axis=1)
            if (corners[2] - corners[0]) @ inward_normals[0] > 0 and not is_covered.any():
                break
        triangles.append(ear)  # A self-intersecting polygon may have no ear, and loses an arbitrary corner.
        remaining.remove(ear[1])
    return [*triangles, remaining]


def triangulate_concave_polygons(points: np.ndarray, corner_counts: np.ndarray) -> dict[int, np.ndarray]:
    """Return corner indices [T, 3] by polygon index, for the polygons whose triangle fan would leave their outline.

    `points` [C, 3] are the corners of consecutive polygons with `corner_counts` corners.
    """
    starts, triangles = np.cumsum(corner_counts) - corner_counts, {}
    for corner_count in np.unique(corner_counts[corner_counts > 3]):
        polygon_indices = np.flatnonzero(corner_counts == corner_count)
        polygons = points[starts[polygon_indices, None] + np.arange(corner_count)].astype(float)
        spokes = polygons[:, 1:] - polygons[:, :1]
        fan_normals = np.cross(spokes[:, :-1], spokes[:, 1:])
        normals = fan_normals.sum(axis=1)
        is_folded = np.matvec(fan_normals, normals).min(axis=1) < -1e-4 * np.vecdot(normals, normals)
        for index, polygon, normal in zip(polygon_indices[is_folded], polygons[is_folded], normals[is_folded]):
            triangles[int(index)] = starts[index] + np.array(_clip_ears(polygon, normal))
    return triangles


def triangulate_polygons(points: np.ndarray, corner_counts: np.ndarray) -> np.ndarray:
    """Return the corner indices [T, 3] of triangles, for the arguments of `triangulate_concave_polygons`."""
    if np.all(corner_counts == 3):
        return np.arange(len(points)).reshape(-1, 3)
    concave_triangles = triangulate_concave_polygons(points, corner_counts)
    polygons = np.split(np.arange(len(points)), np.cumsum(corner_counts)[:-1])
    convex_polygons = [polygon for index, polygon in enumerate(polygons) if index not in concave_triangles]
    return np.vstack([trimesh.geometry.triangulate_quads(convex_polygons).reshape(-1, 3), *concave_triangles.values()])
