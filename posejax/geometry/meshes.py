"""Host-side mesh measurement, sampling, simplification and padding."""

import numpy as np

from posejax.types import Mesh


def compute_diameter(vertices: np.ndarray) -> float:
    """Return the maximum distance between two of `vertices`.

    Clusters of neighboring vertices are compared by their bounding spheres first, which prunes nearly all pairs.
    """
    from scipy.spatial import KDTree
    from scipy.spatial.distance import cdist

    clusters = np.array_split(vertices[KDTree(vertices).indices], min(1 << (len(vertices) >> 8).bit_length(), 4096))
    centers = np.array([cluster.mean(axis=0) for cluster in clusters])
    radii = np.array([np.linalg.norm(cluster - center, axis=1).max() for cluster, center in zip(clusters, centers)])
    upper_bounds, diameter = np.triu(cdist(centers, centers) + radii + radii[:, None]), 0.0
    for i, j in zip(*np.unravel_index(np.argsort(-upper_bounds, axis=None), upper_bounds.shape)):
        if upper_bounds[i, j] <= diameter:
            break
        diameter = max(diameter, float(np.sqrt(cdist(clusters[i], clusters[j], "sqeuclidean").max())))
    return diameter


def compute_bounds(mesh: Mesh) -> np.ndarray:
    """Return the minimum and maximum corners of the bounding box of `mesh`, [2, 3]."""
    return np.stack([mesh.vertices.min(axis=0), mesh.vertices.max(axis=0)])


def _sample_faces(mesh: Mesh, point_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the vertex indices, barycentric weights and normals, each [point_count, 3], of a uniform sample."""
    rng = np.random.default_rng(0)
    triangles = mesh.vertices[mesh.faces].astype(np.float64)
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    areas = np.linalg.norm(normals, axis=1)
    face_indices = rng.choice(len(triangles), point_count, p=areas / areas.sum())
    weights = rng.dirichlet(np.ones(3), point_count)
    return mesh.faces[face_indices], weights, normals[face_indices] / areas[face_indices, None]


def sample_surface(mesh: Mesh, point_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a deterministic, uniform sample [point_count, 3] of the surface of `mesh`, and its normals.

    If `mesh` has no faces, the points are vertices and the normals are zero.
    """
    if not len(mesh.faces):
        order = np.random.default_rng(0).permutation(len(mesh.vertices))
        return mesh.vertices[np.resize(order, point_count)], np.zeros((point_count, 3))
    vertex_indices, weights, normals = _sample_faces(mesh, point_count)
    return np.einsum("nc,ncd->nd", weights, mesh.vertices[vertex_indices]), normals


def sample_surface_colors(mesh: Mesh, point_count: int) -> np.ndarray:
    """Return the colors [point_count, 3] at the points of `sample_surface`, from the texture if there is one."""
    vertex_indices, weights, _ = _sample_faces(mesh, point_count)
    if mesh.uv is None or mesh.texture is None:
        return np.einsum("nc,ncd->nd", weights, mesh.colors[vertex_indices])
    (u, v), (height, width) = np.einsum("nc,ncd->dn", weights, mesh.uv[vertex_indices]), mesh.texture.shape[:2]
    return mesh.texture[np.floor(-v * height).astype(int) % height, np.floor(u * width).astype(int) % width] / 255


def sample_surface_points(mesh: Mesh, point_count: int) -> np.ndarray:
    """Return the points [point_count, 3] of `sample_surface`, without normals."""
    return sample_surface(mesh, point_count)[0]


def _average_clusters(values: np.ndarray, cluster_indices: np.ndarray) -> np.ndarray:
    sums = np.stack([np.bincount(cluster_indices, column) for column in values.T], axis=1)
    return sums / np.bincount(cluster_indices)[:, None]


def simplify_mesh(mesh: Mesh, voxel_size: float) -> Mesh:
    """Return `mesh` with the vertices in every voxel of edge length `voxel_size` merged.

    Vertices with opposing normals are not merged, so both surfaces of a thin wall retain their colors.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    triangles = mesh.vertices[mesh.faces]
    normals = np.zeros(mesh.vertices.shape)
    face_normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    np.add.at(normals, mesh.faces, face_normals[:, None])
    voxel_keys = ((mesh.vertices - mesh.vertices.min(axis=0)) / voxel_size).astype(np.int64) @ [1, 1 << 20, 1 << 40]
    _, first_indices, voxel_indices = np.unique(voxel_keys, return_index=True, return_inverse=True)
    is_opposing = np.sum(normals * normals[first_indices][voxel_indices], axis=1) < 0
    _, cluster_indices = np.unique(2 * voxel_indices + is_opposing, return_inverse=True)
    if 1.5 * cluster_indices.max() > len(mesh.vertices):
        return mesh

    vertices = _average_clusters(mesh.vertices, cluster_indices)
    faces = mesh.faces[(cluster_indices[mesh.faces] != np.roll(cluster_indices[mesh.faces], 1, axis=1)).all(axis=1)]
    uv = None
    if mesh.uv is not None:  # The sides of a texture seam share a position, but keep their own coordinates.
        edges = np.stack([mesh.faces.ravel(), np.roll(mesh.faces, 1, axis=1).ravel()])
        edges = edges[:, cluster_indices[edges[0]] == cluster_indices[edges[1]]]
        graph = coo_array((np.ones(edges.shape[1]), edges), (len(mesh.vertices),) * 2)
        component_indices = connected_components(graph, directed=False)[1]
        vertices, cluster_indices = _average_clusters(vertices[cluster_indices], component_indices), component_indices
        uv = _average_clusters(mesh.uv, cluster_indices).astype(np.float32)
    faces = np.unique(np.sort(cluster_indices[faces], axis=1), axis=0).astype(np.int32)
    return Mesh(vertices, faces, _average_clusters(mesh.colors, cluster_indices).astype(np.float32), uv, mesh.texture)


def get_padded_length(length: int) -> int:
    """Round `length` up to a power of two, 512 at minimum, so that similar meshes reuse one compiled program."""
    return max(512, 1 << (length - 1).bit_length())


def pad_mesh(rows: np.ndarray) -> np.ndarray:
    """Zero-pad the vertex or face array `rows` to the length that `get_padded_length` returns."""
    return np.pad(rows, ((0, get_padded_length(len(rows)) - len(rows)), (0, 0)))
