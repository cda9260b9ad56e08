"""Geometry, colors and textures of PLY files."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from data_pipelines.io.mesh_formats.parts import UNTEXTURED_COLOR, MeshPart, normalize_colors
from data_pipelines.io.mesh_formats.ply_elements import Element, parse_ply
from data_pipelines.io.mesh_formats.polygons import check_geometry, triangulate_polygons
from data_pipelines.io.mesh_formats.textures import find_referenced_file, read_texture

logger = logging.getLogger(f"posejax.{__name__}")

_COLOR_NAMES = [[f"{prefix}{name}" for name in ("red", "green", "blue")] for prefix in ("", "diffuse_", "ambient_")]
_UV_NAMES = [("texture_u", "texture_v"), ("u", "v"), ("s", "t"), ("texture_s", "texture_t")]
_EMPTY_ELEMENT = Element({}, {})


def _stack_columns(element: Element, candidates: Iterable[Sequence[str]]) -> np.ndarray | None:
    """Return the first group of properties in `candidates` that `element` has, or None."""
    names = next((names for names in candidates if all(name in element.values for name in names)), None)
    return None if names is None else np.column_stack([element.values[name] for name in names])


def _split_vertices(vertices: np.ndarray, faces: np.ndarray, corner_values: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return vertices, faces and values per vertex, duplicating each vertex whose `corner_values` [F, 3, C] differ."""
    values = np.zeros((len(vertices), corner_values.shape[-1]))
    values[faces] = corner_values
    if np.array_equal(values[faces], corner_values):
        return vertices, faces, values
    corners = np.column_stack([faces.ravel(), corner_values.reshape(faces.size, -1)])
    corners, corner_indices = np.unique(corners, axis=0, return_inverse=True)
    return vertices[corners[:, 0].astype(int)], corner_indices.reshape(-1, 3), corners[:, 1:]


class PlyFile:
    """A parsed PLY file. `geometry` has its vertices as stored, and `read_parts` splits them at color seams."""

    def __init__(self, path: Path, contents: bytes) -> None:
        self._path, (self._elements, self._texture_names) = path, parse_ply(contents)
        self._vertex, self._face = (self._elements.get(name, _EMPTY_ELEMENT) for name in ("vertex", "face"))
        vertices = _stack_columns(self._vertex, ["xyz"])
        if vertices is None:
            raise ValueError("the file has no vertex element with the properties x, y and z")
        index_name = min(self._face.list_lengths, key=lambda name: not name.startswith("vertex_ind"), default="")
        vertex_indices = self._face.values.get(index_name, np.zeros(0)).astype(int)
        self._corner_counts = self._face.list_lengths.get(index_name, np.zeros(0, int))
        check_geometry(vertices, vertex_indices)
        self._corner_indices = triangulate_polygons(vertices[vertex_indices], self._corner_counts)
        self._polygon_indices = np.searchsorted(np.cumsum(self._corner_counts), self._corner_indices[:, 0], "right")
        self.geometry = MeshPart(vertices.astype(float), vertex_indices[self._corner_indices])

    def _get_colors(self, element: Element) -> np.ndarray | None:
        colors = _stack_columns(element, [*_COLOR_NAMES, "rgb"])
        if colors is None and "material_index" in element.values and "material" in self._elements:
            colors = _stack_columns(self._elements["material"], _COLOR_NAMES)
            colors = None if colors is None else colors[element.values["material_index"]]
        return None if colors is None else normalize_colors(colors)

    def _get_corner_uv(self) -> np.ndarray | None:
        """Return the texture coordinates [F, 3, 2], or None. Those of a face with an empty list are zero."""
        if len(self._face.values.get("texcoord", ())):
            has_uv = np.repeat(self._face.list_lengths["texcoord"] > 0, self._corner_counts)
            uv = np.zeros((len(has_uv), 2))
            uv[has_uv] = self._face.values["texcoord"].reshape(-1, 2)
            return uv[self._corner_indices]
        vertex_uv = _stack_columns(self._vertex, _UV_NAMES)
        return None if vertex_uv is None else vertex_uv[self.geometry.faces]

    def _read_textured_parts(self, corner_uv: np.ndarray) -> list[MeshPart]:
        """Return one part per value of MeshLab's face property `texnumber`, which is negative for no texture."""
        texture_indices = self._face.values.get("texnumber", 0 * self._corner_counts)[self._polygon_indices]
        parts = []
        for index in np.unique(texture_indices):
            if index >= len(self._texture_names):
                raise ValueError(f"a face has texnumber {index}, but no such TextureFile comment is in the header")
            image = read_texture(find_referenced_file(self._texture_names[index], self._path)) if index >= 0 else None
            face_mask, (vertices, faces, *_) = texture_indices == index, self.geometry
            if not face_mask.all():
                vertex_indices, faces = np.unique(faces[face_mask], return_inverse=True)
                vertices = vertices[vertex_indices]
            vertices, faces, uv = _split_vertices(vertices, faces, np.nan_to_num(corner_uv[face_mask]))
            parts.append(MeshPart(vertices, faces, None, uv, image))
        return parts

    def read_parts(self) -> list[MeshPart]:
        """Return the surface with the first that the file has of a texture, vertex colors and face colors."""
        corner_uv = self._get_corner_uv()
        if corner_uv is not None and self._texture_names:
            return self._read_textured_parts(corner_uv)
        vertex_colors, face_colors = self._get_colors(self._vertex), self._get_colors(self._face)
        # Exporters write a constant for the kind of color that is not in use.
        if face_colors is not None and (vertex_colors is None or np.ptp(vertex_colors) == 0 < np.ptp(face_colors)):
            corner_colors = face_colors[self._polygon_indices, None].repeat(3, axis=1)
            vertices, faces, colors = _split_vertices(self.geometry.vertices, self.geometry.faces, corner_colors)
            return [MeshPart(vertices, faces, colors)]
        if vertex_colors is None and self._texture_names:
            logger.warning(f"{self._path} has no texture coordinates, so {self._texture_names[0]} is not used.")
        if vertex_colors is None and corner_uv is not None:
            return [self.geometry._replace(colors=UNTEXTURED_COLOR, uv=np.zeros((len(self.geometry.vertices), 2)))]
        return [self.geometry._replace(colors=vertex_colors)]
