"""Back-face culling, for the meshes and poses whose depth image it does not change."""

from functools import lru_cache

import numpy as np

from posejax.geometry.rasterizer import NEAR_PLANE
from posejax.types import Mesh, Pose

_GRAZING_COSINE = 1e-3  # Faces this close to edge-on are kept, since rounding can make them front faces.


def _label_components(edges: np.ndarray, vertex_count: int) -> np.ndarray:
    """Return the lowest vertex index in each vertex's connected component. `edges` [2, E] has both directions."""
    labels = np.arange(vertex_count)
    while not np.array_equal(*(edge_labels := labels[edges])):
        np.minimum.at(labels, *edge_labels)
        while not np.array_equal(labels, parents := labels[labels]):
            labels = parents
    return labels


@lru_cache(maxsize=64)
def _compute_outward_planes(mesh: Mesh) -> np.ndarray | None:
    """Return the planes [4, F] of the faces, or None unless all components are closed and wound in the same sense."""
    vertices, vertex_indices = np.unique(mesh.vertices.astype(float), axis=0, return_inverse=True)
    faces = vertex_indices[mesh.faces]
    edges = np.stack([faces.ravel(), np.roll(faces, 1, axis=1).ravel()])
    if not np.array_equal(*(np.sort(start * len(vertices) + end) for start, end in (edges, edges[::-1]))):
        return None
    a, b, c = vertices[faces.T]
    normals = np.cross(b - a, c - a)
    offsets = np.sum(normals * a, axis=1)
    volumes = np.bincount(_label_components(edges, len(vertices))[faces[:, 0]], offsets)
    if volumes.min() < 0 < volumes.max():
        return None
    planes = np.vstack([normals.T, -offsets]) / np.maximum(np.linalg.norm(normals, axis=1), 1e-30)
    return np.ascontiguousarray(np.sign(volumes.sum()) * planes, np.float32)


def find_back_faces(mesh: Mesh, pose: Pose) -> np.ndarray:
    """Return the mask [F] of the faces that point away from the camera, if `mesh` is a solid beyond the near plane.

    Otherwise a back face can be visible, and the mask is all False.
    """
    planes, (rotation, translation) = _compute_outward_planes(mesh), map(np.asarray, pose)
    is_beyond_near_plane = np.min(mesh.vertices @ rotation[2]) + translation[2] > 2 * NEAR_PLANE
    if planes is None or not is_beyond_near_plane or not abs(np.linalg.det(rotation)) > 0.5:
        return np.zeros(len(mesh.faces), bool)
    camera_center = np.linalg.solve(rotation, -translation)
    return np.append(camera_center, 1).astype(np.float32) @ planes < -_GRAZING_COSINE * np.linalg.norm(camera_center)
