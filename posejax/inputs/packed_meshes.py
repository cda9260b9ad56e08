"""Meshes as arrays of one shape, for rendering in compiled code."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from PIL import Image

from posejax.geometry.meshes import compute_bounds, get_padded_length, simplify_mesh
from posejax.geometry.rasterizer import Rendering, Texture, render_mesh
from posejax.types import AnyArray, Mesh, Objects, Pose

_TEXELS_PER_PIXEL = 4  # A texture image covers the whole surface, and has unused areas.


def _pack_textures(meshes: list[Mesh], vertex_count: int, size: int) -> Texture | None:
    if all(mesh.texture is None for mesh in meshes):
        return None
    uv, images = np.zeros((len(meshes), vertex_count, 2), np.float32), np.zeros((len(meshes), size, size, 3), np.uint8)
    for index, mesh in enumerate(meshes):
        if mesh.uv is not None and mesh.texture is not None:
            uv[index, : len(mesh.uv)] = mesh.uv
            images[index] = np.asarray(Image.fromarray(mesh.texture).resize((size, size), Image.Resampling.BOX))
    return Texture(uv, images, np.array([mesh.texture is not None for mesh in meshes]))


class PackedMeshes(NamedTuple):
    """Meshes sorted by object ID and padded to equal vertex and face counts."""

    object_ids: AnyArray  # [K]
    vertices: AnyArray  # [K, V, 3]
    faces: AnyArray  # [K, F, 3]
    colors: AnyArray  # [K, V, 3]
    is_uncolored: AnyArray  # [K]: true if the mesh has no colors; it is then rendered with random textures
    centers: AnyArray  # [K, 3]
    diameters: AnyArray  # [K]
    textures: Texture | None  # [K], or None if no mesh has one

    @classmethod
    def from_objects(cls, objects: Objects, diameter_pixels: float, min_count: int = 0) -> "PackedMeshes":
        """Pack the meshes of `objects`, simplified for rendering at a diameter of `diameter_pixels`.

        With `min_count`, the counts are rounded up to at least that, so that most meshes reuse one compiled program.
        """
        models = [objects[object_id] for object_id in sorted(objects)]
        meshes = [simplify_mesh(model.mesh, 1.4 * model.diameter / diameter_pixels) for model in models]
        vertex_count, face_count = (
            max(1, *(len(getattr(mesh, name)) for mesh in meshes)) for name in ("vertices", "faces")
        )
        if min_count:
            vertex_count = face_count = get_padded_length(max(vertex_count, face_count, min_count))
        return cls(
            np.array(sorted(objects), np.int32),
            np.array([np.resize(mesh.vertices, (vertex_count, 3)) for mesh in meshes], np.float32),
            np.array([np.pad(mesh.faces, ((0, face_count - len(mesh.faces)), (0, 0))) for mesh in meshes], np.int32),
            np.array([np.resize(mesh.colors, (vertex_count, 3)) for mesh in meshes], np.float32),
            np.array([not model.mesh.has_colors for model in models]),
            np.array([compute_bounds(model.mesh).mean(axis=0) for model in models], np.float32),
            np.array([model.diameter for model in models], np.float32),
            _pack_textures(meshes, vertex_count, round(_TEXELS_PER_PIXEL * diameter_pixels)),
        )

    def select_row(self, index: AnyArray) -> "PackedMeshes":
        """Return the mesh at `index`, without the leading axis."""
        return jax.tree.map(lambda column: column[index], self)

    def render_albedo(self, pose: Pose, intrinsics: Array, shape: tuple[int, ...]) -> Rendering:
        """Render one row without shading."""
        return render_mesh(
            self.vertices, self.faces, self.colors, pose, intrinsics, shape, ambient=1.0, texture=self.textures
        )
