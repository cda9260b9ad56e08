"""The object table as arrays for compiled code."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.caching import cache_arrays
from posejax.geometry.icp import compute_nearest_planes
from posejax.geometry.meshes import compute_bounds, sample_surface_points
from posejax.geometry.numerics import compute_norm
from posejax.geometry.symmetries import get_symmetry_transforms
from posejax.geometry.transforms import compose_poses, transform_points
from posejax.inputs.crops import pack_colors
from posejax.inputs.packed_meshes import PackedMeshes
from posejax.registration.surfaces import SurfaceModel
from posejax.types import AnyArray, Objects, Pose

MODEL_POINT_COUNT = 500
_COARSE_MESH_RESOLUTION = 48  # pixels across an object in a crop


class ObjectArrays(NamedTuple):
    """One row per object, in the order of the ids. An object's row is also its index in a network."""

    ids: AnyArray  # [K]
    centers: AnyArray  # [K, 3] of the bounding boxes
    half_sizes: AnyArray  # [K, 3]
    diameters: AnyArray  # [K]
    points: AnyArray  # [K, MODEL_POINT_COUNT, 3] on the surface
    symmetric: AnyArray  # [K] bool
    symmetries: AnyArray  # [K, S, 3, 4], padded by repetition
    planes: AnyArray  # [K, GRID_SIZE ** 3, 4]: see `compute_nearest_planes`
    vertices: AnyArray  # [K, V, 3] of simplified meshes, for rendering
    faces: AnyArray  # [K, F, 3]
    face_colors: AnyArray  # [K, F], packed by `pack_colors`
    surfaces: SurfaceModel | None = None  # [K], if the pipeline needs them

    def select_rows(self, object_ids: Array) -> tuple[Array, "ObjectArrays"]:
        """Return the index and the row of each of `object_ids` [B], which the host must have validated."""
        indices = jnp.argmax(object_ids[:, None] == self.ids, axis=1)
        return indices, jax.tree.map(lambda column: jnp.asarray(column)[indices], self)

    def color_points(self, points: Array) -> Array:
        """Map `points` [B, ..., 3] in the frames of these B rows to colors that span each bounding box."""
        return jax.vmap(lambda x, center, half_size: 0.5 + 0.5 * (x - center) / (half_size + 1e-6))(
            points, self.centers, self.half_sizes
        )


def pack_objects(objects: Objects, surfaces: SurfaceModel | None = None) -> ObjectArrays:
    """Convert the object table to arrays."""
    arrays = cache_arrays([pack_objects, sorted(objects.items())], lambda: _compute_object_arrays(objects))
    return ObjectArrays(**arrays, surfaces=surfaces)


def _compute_object_arrays(objects: Objects) -> dict[str, np.ndarray]:
    models = [objects[object_id] for object_id in sorted(objects)]
    bounds = np.stack([compute_bounds(model.mesh) for model in models])
    symmetries = [get_symmetry_transforms(model)[:, :3] for model in models]
    symmetry_count = max(map(len, symmetries))
    coarse_meshes = PackedMeshes.from_objects(objects, _COARSE_MESH_RESOLUTION)
    face_colors = np.array(
        [colors[faces].mean(axis=1) for colors, faces in zip(coarse_meshes.colors, coarse_meshes.faces)]
    )
    return {
        "ids": np.array(sorted(objects), np.int32),
        "centers": bounds.mean(axis=1).astype(np.float32),
        "half_sizes": (bounds[:, 1] - bounds[:, 0]).astype(np.float32) / 2,
        "diameters": np.array([model.diameter for model in models], np.float32),
        "points": np.array([sample_surface_points(model.mesh, MODEL_POINT_COUNT) for model in models], np.float32),
        "symmetric": np.array([model.symmetric for model in models]),
        "symmetries": np.array([np.resize(x, (symmetry_count, 3, 4)) for x in symmetries], np.float32),
        "planes": np.array([compute_nearest_planes(model.mesh) for model in models]),
        "vertices": coarse_meshes.vertices,
        "faces": coarse_meshes.faces,
        "face_colors": pack_colors(255 * face_colors),
    }


def find_nearest_symmetric_pose(pose: Pose, target_pose: Pose, model: ObjectArrays) -> tuple[Pose, Array]:
    """Return the symmetric equivalent of `pose` nearest to `target_pose`, and their mean point distance."""
    symmetries = Pose(model.symmetries[..., :3], model.symmetries[..., 3])
    symmetric_poses = jax.vmap(compose_poses, (None, 0))(pose, symmetries)
    model_points = model.points[:16]
    distances = compute_norm(
        jax.vmap(transform_points, (0, None))(symmetric_poses, model_points)
        - transform_points(target_pose, model_points)
    ).mean(axis=1)
    return jax.tree.map(lambda leaf: leaf[jnp.argmin(distances)], (symmetric_poses, distances))
