"""Geometry and materials of OBJ files."""

import logging
import re
from collections.abc import Callable
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops

from data_pipelines.io.mesh_formats import trimesh
from data_pipelines.io.mesh_formats.mtl import Material, decode_statements, read_materials
from data_pipelines.io.mesh_formats.parts import UNTEXTURED_COLOR, MeshPart, normalize_colors
from data_pipelines.io.mesh_formats.polygons import check_geometry, triangulate_concave_polygons
from data_pipelines.io.mesh_formats.textures import find_referenced_file, read_texture, unroll_texture
from posejax.types import UserError

logger = logging.getLogger(f"posejax.{__name__}")

_FACE_COUNT_PATTERN = re.compile(r"(?im)^# (?:faces|number of triangles): (\d+)$")  # MeshLab's and Open3D's headers
_PLACEHOLDER_MATERIAL_NAMES = ("none", "(null)", "default")


def _resolve_relative_indices(lines: list[str]) -> None:
    """Replace negative indices, which count back from their statement. trimesh counts from the end of the file."""
    counts = {"v": 0, "vt": 0, "vn": 0}
    for line_index, line in enumerate(lines):
        keyword, _, arguments = line.partition(" ")
        if keyword in counts:
            counts[keyword] += 1
        elif keyword in ("f", "l", "p") and "-" in arguments:
            corners = (zip(corner.split("/"), counts.values()) for corner in arguments.split())
            resolved = ("/".join(str(n + 1 + int(i)) if "-" in i else i for i, n in corner) for corner in corners)
            lines[line_index] = " ".join([keyword, *resolved])


def _parse_vertex_indices(statements: list[str]) -> np.ndarray:
    """Return the zero-based vertex indices of the face, line or point `statements`, concatenated."""
    return np.array(re.sub(r"/\S*", "", " ".join(line[2:] for line in statements)).split(), int) - 1


def _check_complete(path: Path, lines: list[str], is_terminated: bool, triangle_count: int, unused_count: int) -> None:
    """Raise `ValueError` if the file is truncated. OBJ has no end marker, so that is inferred from what is left."""
    declared_count = _FACE_COUNT_PATTERN.search("\n".join(lines[:30]))
    if declared_count and triangle_count < int(declared_count[1]):
        raise ValueError(f"the file is truncated after {triangle_count} of {declared_count[1]} faces")
    keyword, *corners = lines[-1].split() or [""]
    corner_formats = {re.sub(r"\d+", "0", corner) for corner in corners}
    if not is_terminated and keyword == "f" and (len(corners) < 3 or len(corner_formats) > 1):
        raise ValueError(f"the file is truncated within its last face, {lines[-1]!r}")
    if unused_count and triangle_count and not declared_count:
        if not is_terminated and keyword != "#":
            raise ValueError(
                f"the file is truncated: it ends within a line, and {unused_count} vertices have no face. "
                "If it is complete, append a line break"
            )
        logger.warning(f"{path}: {unused_count} vertices have no face, and are ignored. The file may be truncated.")


def _normalize_geometry(path: Path, lines: list[str], is_terminated: bool) -> None:
    """Validate the statements `lines`, and rewrite those that trimesh would misread."""
    _resolve_relative_indices(lines)
    vertices = np.array([row for line in lines if line[:2] == "v " and len(row := line.split()[1:4]) == 3], float)
    line_indices = [index for index, line in enumerate(lines) if line[:2] == "f "]
    polygons = [lines[index] for index in line_indices]
    vertex_indices = _parse_vertex_indices(polygons)
    corner_counts = np.array([len(polygon.split()) - 1 for polygon in polygons], int)
    other_indices = _parse_vertex_indices([line for line in lines if line[:2] in ("l ", "p ")])
    vertex_count = sum(line[:2] == "v " for line in lines)
    unused_count = np.setdiff1d(np.arange(vertex_count), np.append(vertex_indices, other_indices)).size
    _check_complete(path, lines, is_terminated, int(np.maximum(corner_counts - 2, 0).sum()), unused_count)
    if len(vertices) < vertex_count:
        raise ValueError("a vertex has fewer than 3 coordinates")
    check_geometry(vertices, vertex_indices)
    if concave_triangles := triangulate_concave_polygons(vertices[vertex_indices], corner_counts):
        corners = np.array([corner for polygon in polygons for corner in polygon.split()[1:]])
        for index, triangles in concave_triangles.items():
            lines[line_indices[index]] = "\n".join(" ".join(["f", *triangle]) for triangle in corners[triangles])


def _read_libraries(path: Path, statements: list[str]) -> dict[str, Material]:
    """Return the materials of the `mtllib` arguments `statements`. A space separates names only after `.mtl`."""
    names = [name for statement in statements for name in re.split(r"(?i)(?<=\.mtl) ", statement.partition(" #")[0])]
    libraries = [read_materials(find_referenced_file(name, path)) for name in dict.fromkeys(names)]
    return {name: material for library in libraries for name, material in library.items()}


def _apply_material(path: Path, part: MeshPart, material: Material, read_image: Callable[[Path], Any]) -> MeshPart:
    """Return `part` with the first that it has of a texture, vertex colors and a diffuse color."""
    if material.texture_name and part.uv is not None:
        image = read_image(find_referenced_file(material.texture_name, material.path, path))
        # Kd multiplies the texture. A gray Kd is the default of exporters that replace it by the texture.
        if material.color is not None and np.ptp(material.color):
            tint = Image.new("RGB", image.size, tuple(np.rint(255 * material.color).astype(int)))
            image = ImageChops.multiply(image, tint)
        uv = part.uv * material.uv_scale + material.uv_offset
        if material.is_clamped:
            image, uv = unroll_texture(image, uv, ("clamp", "clamp"))
        return part._replace(colors=None, uv=uv, image=image)
    if material.texture_name:
        logger.warning(f"{path} has faces without texture coordinates, so they do not use {material.texture_name}.")
    if part.colors is not None and (material.color is None or np.ptp(part.colors)):
        return part._replace(uv=None)
    return part._replace(colors=UNTEXTURED_COLOR if material.color is None and part.uv is not None else material.color)


def read_obj_parts(path: Path, contents: bytes) -> list[MeshPart]:
    """Return one part per material of the OBJ file `contents`, which was read from `path`."""
    text = decode_statements(contents)
    library_statements = re.findall(r"(?m)^mtllib (.+)", text)
    material_names = list(dict.fromkeys(re.findall(r"(?m)^usemtl (.+)", text)))
    lines = re.sub(r"(?m)^((?:v[tn]?|[flp]) [^#\n]*)#.*", r"\1", text).split("\n")
    _normalize_geometry(path, lines, contents.endswith((b"\n", b"\r")))
    # trimesh gets a library of bare names, with which it labels the parts.
    statements = [line for line in lines if line.startswith(("v ", "vt ", "vn ", "f ", "usemtl "))]
    resolver = {"names": "".join(f"newmtl {name}\n" for name in material_names)}
    loaded = trimesh.exchange.obj.load_obj(StringIO("\n".join(["mtllib names", *statements])), resolver)
    if "geometry" not in loaded:
        return [MeshPart(loaded["vertices"], np.zeros((0, 3), int))]

    parts, names = [], []
    for group in loaded["geometry"].values():
        colors = normalize_colors(group["vertex_colors"]) if "vertex_colors" in group else None
        faces, visual = trimesh.geometry.triangulate_quads(group["faces"]), group["visual"]
        parts.append(MeshPart(group["vertices"], faces, colors, visual and visual.uv))
        names.append(visual.material.name if visual and visual.material.name in material_names else "default")
    try:
        materials = _read_libraries(path, library_statements)
    except UserError as error:
        if any(part.uv is not None or (material_names and part.colors is None) for part in parts):
            raise
        logger.warning(str(error))
        materials = {}
    if not material_names and len(materials) == 1:
        names = [*materials]
    undefined_names = [name for name in names if name not in materials]
    if library_statements and any(name.lower() not in _PLACEHOLDER_MATERIAL_NAMES for name in undefined_names):
        logger.warning(f"{path} uses materials that {library_statements[0]} lacks: {', '.join(undefined_names)}.")
    read_image = cache(read_texture)
    return [
        _apply_material(path, part, materials.get(name, Material(path)), read_image) for part, name in zip(parts, names)
    ]
