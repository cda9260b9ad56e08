"""Reading and writing of mesh files."""

from codecs import BOM_UTF8
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from data_pipelines.io.mesh_formats import trimesh
from data_pipelines.io.mesh_formats.glb import read_glb_parts
from data_pipelines.io.mesh_formats.obj import read_obj_parts
from data_pipelines.io.mesh_formats.parts import DEFAULT_GRAY_LEVEL, MeshPart, merge_parts
from data_pipelines.io.mesh_formats.ply import PlyFile
from data_pipelines.io.mesh_formats.polygons import check_geometry
from data_pipelines.io.mesh_formats.stl import read_stl_parts
from posejax.files import read_bytes, translate_read_errors
from posejax.types import Mesh

_PART_READERS: dict[str, Callable[[Path, bytes], list[MeshPart]]] = {
    ".obj": read_obj_parts,
    ".stl": lambda _, contents: read_stl_parts(contents),
    ".glb": read_glb_parts,
}
MESH_SUFFIXES = (".ply", *_PART_READERS)


def create_point_cloud(vertices: np.ndarray) -> Mesh:
    """Return a mesh with `vertices` and no faces."""
    return Mesh(vertices, np.zeros((0, 3), np.int32), np.full(vertices.shape, DEFAULT_GRAY_LEVEL, np.float32))


class MeshFile:
    """A parsed mesh file whose unit is `meters_per_unit`, from which the scoring and the rendering mesh are built."""

    def __init__(self, path: Path, meters_per_unit: float) -> None:
        self._path, self._meters_per_unit = path, meters_per_unit
        with translate_read_errors(path, "a mesh", AssertionError, OverflowError):
            contents = read_bytes(path).removeprefix(BOM_UTF8)
            if path.suffix.lower() == ".ply":
                ply_file = PlyFile(path, contents)
                self._geometry, self._get_parts = [ply_file.geometry], cache(ply_file.read_parts)
            else:
                parts = _PART_READERS[path.suffix.lower()](path, contents)
                self._geometry, self._get_parts = [MeshPart(*part[:2]) for part in parts], cache(lambda: parts)
            if not self._geometry:
                raise ValueError("the file contains no vertices")
            for part in self._geometry:
                check_geometry(part.vertices, part.faces)

    @cached_property
    def scoring_mesh(self) -> Mesh:
        """The uncolored geometry in meters. Merging or splitting vertices would change errors averaged over them."""
        if not any(len(part.faces) for part in self._geometry):
            return create_point_cloud(np.vstack([part.vertices for part in self._geometry]) * self._meters_per_unit)
        return merge_parts(self._geometry, self._meters_per_unit)

    def build_colored_mesh(self, edge_length: float | None = None) -> Mesh:
        """Return the mesh in meters with its colors and texture. `edge_length` is that of `merge_parts`."""
        if not len(self.scoring_mesh.faces):
            return self.scoring_mesh
        with translate_read_errors(self._path, "a mesh"):
            return merge_parts(self._get_parts(), self._meters_per_unit, edge_length)


def read_mesh(path: Path, meters_per_unit: float, edge_length: float | None = None) -> Mesh:
    """Read the mesh at `path` in meters, with its colors and texture."""
    return MeshFile(path, meters_per_unit).build_colored_mesh(edge_length)


def write_mesh(path: Path, mesh: Mesh, meters_per_unit: float) -> None:
    """Write `mesh` and its vertex colors to `path`, dividing its coordinates by `meters_per_unit`."""
    colors = np.rint(mesh.colors * 255).astype(np.uint8)
    geometry = trimesh.Trimesh(mesh.vertices / meters_per_unit, mesh.faces, vertex_colors=colors, process=False)
    with path.open("wb") as file:
        geometry.export(file, path.suffix[1:].lower())
