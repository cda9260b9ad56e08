"""An object's surface model: sampled points, a nearest-point grid, and prerendered visibility and contours.

As in the sparse viewpoint model of Stoiber et al. (2022), rendering a pose is a lookup of the nearest view and a
projection of its samples. Its cost is independent of the mesh, and it needs no loop of dynamic length.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy

from posejax.caching import cache_arrays
from posejax.geometry.depth_rendering import render_depth
from posejax.geometry.meshes import compute_bounds, sample_surface, sample_surface_colors, simplify_mesh
from posejax.types import AnyArray, Mesh, ObjectModel, Objects, Pose, UserError

KEYPOINT_COUNT = 1024
COLOR_BLUR_SIGMAS = (0.005, 0.018)  # in diameters: of the mean around a point, and of the coarse level
_POINT_COUNT = 8192
_COLOR_SAMPLES_PER_POINT = 16
_GRID_SIZE, _GRID_MARGIN = 48, 0.12  # The margin is in diameters.
_VIEW_COUNT, _VIEW_SIZE, _VIEW_DISTANCE = 512, 112, 4.0  # The distance is in diameters.
_VISIBLE_POINT_COUNT, _CONTOUR_POINT_COUNT = 768, 128


class SurfaceModel(NamedTuple):
    """Lengths are in meters, and positions are relative to `center`. Any prefix of a sample is itself uniform."""

    center: AnyArray  # [3]: of the bounding box, in the object frame
    diameter: AnyArray
    has_colors: AnyArray  # bool
    points: AnyArray  # [P, 3], without hidden faces. The first KEYPOINT_COUNT are the keypoints.
    normals: AnyArray  # [P, 3], outward
    colors: AnyArray  # [P, 3]: the mean around each point
    intensities: AnyArray  # [level, P]: gray values, blurred by COLOR_BLUR_SIGMAS
    keypoint_indices: AnyArray  # [P]: the keypoint nearest to each point
    grid_half_sizes: AnyArray  # [3]
    grid_point_indices: AnyArray  # [G, G, G]: the point nearest to each cell
    view_directions: AnyArray  # [V, 3], from the center to the camera
    visible_indices: AnyArray  # [V, S]: points that are uniform over the silhouette
    contour_points: AnyArray  # [V, C, 3] float16, in diameters
    contour_normals: AnyArray  # [V, C, 3] float16: outward, and perpendicular to the view direction


def create_view_rotations(count: int, rolls: AnyArray = 0.0) -> np.ndarray:
    """Return object-to-camera rotations [count, 3, 3] whose optical axes form a Fibonacci lattice on the sphere."""
    heights, azimuths = 1 - (2 * np.arange(count) + 1) / count, np.pi * (3 - np.sqrt(5)) * np.arange(count)
    z_axes = np.stack([*np.sqrt(1 - heights**2) * [np.cos(azimuths), np.sin(azimuths)], heights], axis=1)
    east = np.stack([-np.sin(azimuths), np.cos(azimuths), np.zeros(count)], axis=1)
    x_axes = (np.cos(rolls) * east.T + np.sin(rolls) * np.cross(z_axes, east).T).T
    return np.stack([x_axes, np.cross(z_axes, x_axes), z_axes], axis=1)


def _select_uniform_subset(points: np.ndarray, count: int) -> np.ndarray:
    """Return `count` indices into `points` by farthest point sampling, so that every prefix is evenly spread."""
    indices, squared_distances, coordinates = np.zeros(count, int), np.full(len(points), np.inf), points.T.copy()
    for i in range(1, count):
        offsets = coordinates - coordinates[:, indices[i - 1], None]
        indices[i] = np.minimum(
            squared_distances, np.einsum("dn,dn->n", offsets, offsets), out=squared_distances
        ).argmax()
    return indices


def _sample_contour(depth: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return subpixel positions [C, 2], depths [C] and outward normals [C, 2] on the silhouette of `depth`."""
    mask = depth > 0
    rows, columns = np.nonzero(mask & ~scipy.ndimage.binary_erosion(mask) if mask.any() else np.ones_like(mask))
    order = np.argsort(np.arctan2(rows - rows.mean(), columns - columns.mean()))
    selection = order[
        ((np.arange(_CONTOUR_POINT_COUNT) * (np.sqrt(5) - 1) / 2 + rng.random()) % 1 * len(rows)).astype(int)
    ]
    rows, columns = rows[selection], columns[selection]
    normals = -np.stack(
        [
            scipy.ndimage.gaussian_filter(mask.astype(np.float32), 1.3, derivative)[rows, columns]
            for derivative in ((0, 1), (1, 0))
        ],
        axis=1,
    )
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9
    pixels = np.column_stack([columns, rows]) + normals * np.abs(normals).max(axis=1, keepdims=True) / 2
    return pixels, depth[rows, columns], normals


def _compute_signed_cosines(
    points: np.ndarray, normals: np.ndarray, depths: np.ndarray, rotations: np.ndarray, intrinsics: np.ndarray
) -> np.ndarray:
    """Return the cosine [V, P] between each normal and the direction to the camera, or 0 if the point is hidden."""
    x, y, z = (
        (rotations.reshape(-1, 3).astype(np.float32) @ points.T.astype(np.float32))
        .reshape(len(rotations), 3, -1)
        .swapaxes(0, 1)
    )
    z = z + np.float32(_VIEW_DISTANCE)
    focal_length, principal_point = map(float, intrinsics[0, ::2])
    columns, rows = (
        np.clip(focal_length * w / z + (principal_point + 0.5), 0, _VIEW_SIZE - 1).astype(np.int32) for w in (x, y)
    )
    rendered_depths = np.take_along_axis(depths.reshape(len(depths), -1), rows * _VIEW_SIZE + columns, axis=1)
    cosines = (-rotations[:, 2] @ normals.T - np.sum(normals * points, axis=1) / _VIEW_DISTANCE).astype(np.float32)
    return cosines * (np.abs(z - rendered_depths) * np.maximum(np.abs(cosines), 0.3) < 0.012)


def _compute_intensities(oriented_points: np.ndarray, colors: np.ndarray) -> np.ndarray:
    distances, indices = scipy.spatial.KDTree(oriented_points).query(oriented_points, 32)
    gray, weights = colors.mean(axis=1), np.exp(-0.5 * np.square(distances / COLOR_BLUR_SIGMAS[1]))
    return np.array([gray, np.average(gray[indices], axis=1, weights=weights)], np.float32)


@lru_cache(maxsize=64)
def build_surface_model(model: ObjectModel) -> SurfaceModel:
    """Render the mesh of `model` from all sides, and return its surface model."""
    center, diameter, rng = compute_bounds(model.mesh).mean(axis=0), model.diameter, np.random.default_rng(0)
    mesh = Mesh((model.mesh.vertices - center) / diameter, model.mesh.faces, model.mesh.colors)
    radius, rotations = np.linalg.norm(mesh.vertices, axis=1).max(), create_view_rotations(_VIEW_COUNT)
    focal_length, principal_point = (
        (_VIEW_SIZE / 2 - 3) * np.sqrt(_VIEW_DISTANCE**2 - radius**2) / radius,
        (_VIEW_SIZE - 1) / 2,
    )
    intrinsics = np.array([[focal_length, 0, principal_point], [0, focal_length, principal_point], [0, 0, 1]])
    coarse_mesh, translation = simplify_mesh(mesh, 1 / _VIEW_SIZE), np.array([0, 0, _VIEW_DISTANCE])
    depths = np.stack(
        [
            render_depth(coarse_mesh, Pose(rotation, translation), intrinsics, (_VIEW_SIZE,) * 2)
            for rotation in rotations
        ]
    )

    # Visibility removes internal faces, and orients the normals whatever the winding of the faces.
    dense_points, dense_normals = sample_surface(mesh, _COLOR_SAMPLES_PER_POINT * _POINT_COUNT)
    candidates = slice(4 * _POINT_COUNT)
    cosines = _compute_signed_cosines(
        dense_points[candidates], dense_normals[candidates], depths[::8], rotations[::8], intrinsics
    )
    indices = np.resize(np.flatnonzero(cosines.any(axis=0)), _POINT_COUNT)
    keypoints = _select_uniform_subset(dense_points[indices], KEYPOINT_COUNT)
    indices = np.concatenate([indices[keypoints], np.delete(indices, keypoints)])[:_POINT_COUNT]
    points, normals = (
        dense_points[indices],
        dense_normals[indices] * np.where(cosines.sum(axis=0)[indices, None] < 0, -1, 1),
    )
    # The offset along the normal keeps the two sides of a thin wall apart.
    sides = np.sign(np.sum(dense_normals[indices] * normals, axis=1, keepdims=True))
    neighbor_indices = scipy.spatial.KDTree(np.hstack([dense_points, 0.01 * dense_normals])).query(
        np.hstack([points, 0.01 * dense_normals[indices]]), 16
    )[1]
    colors = sample_surface_colors(model.mesh, len(dense_points))[neighbor_indices].mean(axis=1)
    normals = sides * dense_normals[neighbor_indices].mean(axis=1) + 0.1 * normals
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)

    cosines = _compute_signed_cosines(points, normals, depths, rotations, intrinsics)
    weights = np.maximum(cosines, -0.01 * cosines) + 1e-9  # Back faces matter only where a sheet has no front faces.
    quantiles = (np.arange(_VISIBLE_POINT_COUNT) + 0.5) / _VISIBLE_POINT_COUNT
    visible_indices = [np.searchsorted(row, quantiles * row[-1]) for row in weights.cumsum(axis=1, dtype=float)]
    pixels, contour_depths, contour_normals = map(np.stack, zip(*(_sample_contour(depth, rng) for depth in depths)))
    rays = np.pad((pixels - principal_point) / focal_length, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    contour_points = (
        rays * np.where(contour_depths > 0, contour_depths, _VIEW_DISTANCE)[..., None] - translation
    ) @ rotations

    grid_half_sizes = mesh.vertices.max(axis=0) + _GRID_MARGIN
    cells = (np.indices((_GRID_SIZE,) * 3).transpose(1, 2, 3, 0) + 0.5) * 2 / _GRID_SIZE - 1
    oriented_points = np.hstack([points, 0.03 * normals])
    return SurfaceModel(
        intensities=_compute_intensities(oriented_points, colors),
        center=center.astype(np.float32),
        diameter=np.float32(diameter),
        has_colors=np.bool(model.mesh.has_colors),
        points=(points * diameter).astype(np.float32),
        normals=normals.astype(np.float32),
        colors=colors.astype(np.float32),
        keypoint_indices=scipy.spatial.KDTree(oriented_points[:KEYPOINT_COUNT])
        .query(oriented_points)[1]
        .astype(np.int16),
        grid_half_sizes=(grid_half_sizes * diameter).astype(np.float32),
        grid_point_indices=scipy.spatial.KDTree(points, compact_nodes=True)
        .query(cells * grid_half_sizes, eps=0.05, workers=-1)[1]
        .astype(np.int16),
        view_directions=-rotations[:, 2].astype(np.float32),
        visible_indices=np.array(visible_indices, np.int16),
        contour_points=contour_points.astype(np.float16),
        contour_normals=(contour_normals @ rotations[:, :2]).astype(np.float16),
    )


def check_faces(objects: Objects) -> None:
    """Raise `UserError` unless all `objects` have faces, which a surface model requires."""
    for model in objects.values():
        if not len(model.mesh.faces):
            raise UserError(f"{model.name} has no faces, so poses cannot be verified. Set model.search=false.")


def build_surface_models(objects: Objects) -> SurfaceModel:
    """Return the surface models of `objects`, stacked in the order of their ids."""
    check_faces(objects)
    rows = [
        cache_arrays([build_surface_models, model], lambda model=model: build_surface_model(model)._asdict())  # type: ignore[misc]
        for _, model in sorted(objects.items())
    ]
    return SurfaceModel(**{name: np.stack([row[name] for row in rows]) for name in SurfaceModel._fields})
