"""The format-independent contents of a mesh file, and their conversion to one `Mesh`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from data_pipelines.io.mesh_formats import trimesh
from data_pipelines.io.mesh_formats.textures import sample_texture, unroll_texture
from posejax.types import Mesh

# Runs fingerprint the vertex colors, so these levels of uncolored surfaces must not change.
DEFAULT_GRAY_LEVEL = 0.7
UNTEXTURED_COLOR = np.full(3, 100 / 255)  # for texture coordinates without a material
_UNCOLORED_PART_COLOR = np.full(3, 102 / 255)  # for a part without colors, in a mesh that has some

_MAX_SUBDIVIDED_FACE_COUNT = 300_000
_MAX_TEXTURE_SIZE = 1024


class MeshPart(NamedTuple):
    """Triangles with one material. If both `colors` and `image` are set, they are multiplied in linear RGB."""

    vertices: np.ndarray  # [V, 3] in the file's unit
    faces: np.ndarray  # [F, 3]
    colors: np.ndarray | None = None  # sRGB in [0, 1]: [V, 3], or [3] for the color of a material
    uv: np.ndarray | None = None  # [V, 2]; required with `image`
    image: Image.Image | None = None  # RGB


def normalize_colors(values: np.ndarray) -> np.ndarray:
    """Return `values` [..., 3] in [0, 1], at 8-bit precision. Any type may hold the range 0 to 255."""
    if values.dtype.kind == "f":
        values = values / 255 if values.max(initial=0) > 2 else values
    else:
        values = values.astype(np.uint8 if values.max(initial=0) < 256 else np.uint16)
    return (values if values.dtype == np.uint8 else trimesh.visual.color.to_rgba(values))[..., :3] / 255


def _needs_subdivision(vertices: np.ndarray, faces: np.ndarray, edge_length: float) -> bool:
    """Return whether the mesh is coarser than `edge_length`, and within the face limit once subdivided."""
    if 4 * len(faces) > _MAX_SUBDIVIDED_FACE_COUNT:
        return False
    triangles = vertices[faces]
    max_edge_lengths = np.linalg.norm(triangles - np.roll(triangles, 1, axis=1), axis=2).max(axis=1)
    areas = trimesh.triangles.area(triangles)
    return bool(max_edge_lengths @ areas > 1.5 * edge_length * areas.sum())


def _pack_atlas(parts: Sequence[MeshPart], colors: Sequence[np.ndarray]) -> tuple[Image.Image | None, np.ndarray]:
    """Return one image for all `parts`, or None if they have none, and the coordinates [V, 2] of their vertices."""
    uvs = [np.full((len(part.vertices), 2), 0.5) if part.image is None else np.array(part.uv, float) for part in parts]
    if all(part.image is parts[0].image for part in parts):
        return parts[0].image, np.vstack(uvs)
    materials, to_rgba = trimesh.visual.material, trimesh.visual.color.to_rgba
    images = [part.image or materials.color_image(to_rgba(color[0])) for part, color in zip(parts, colors)]
    for index, part in enumerate(parts):
        if np.ptp(np.floor(0.98 * uvs[index][part.faces] + 0.01), axis=1).any():  # An atlas cannot repeat a texture.
            images[index], uvs[index] = unroll_texture(images[index], uvs[index])
    material, uv = materials.pack([materials.SimpleMaterial(image=image) for image in images], uvs)
    return material.image.convert("RGB"), uv


def _build_texture(
    image: Image.Image, uv: np.ndarray, colors: np.ndarray, is_textured: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `uv` and `texture` fields of a `Mesh`.

    The `colors` of untextured vertices get a palette beside `image`, with cells large enough to survive downscaling.
    """
    texture = np.asarray(ImageOps.contain(image, (min(max(image.size), _MAX_TEXTURE_SIZE),) * 2))
    if not is_textured.all():
        palette, color_indices = np.unique(colors[~is_textured], axis=0, return_inverse=True)
        size, palette_width = _MAX_TEXTURE_SIZE, _MAX_TEXTURE_SIZE // 16
        palette_column = np.rint(255 * palette).astype(np.uint8)[np.arange(size) * len(palette) // size, None]
        texture = np.asarray(image.resize((size - palette_width, size)))
        texture = np.hstack([texture, palette_column.repeat(palette_width, axis=1)])
        uv = uv * [1 - palette_width / size, 1]
        uv[~is_textured, 0] = 1 - palette_width / size / 2
        uv[~is_textured, 1] = 1 - (color_indices + 0.5) / len(palette)
    return uv.astype(np.float32), texture


def merge_parts(parts: Sequence[MeshPart], meters_per_unit: float, edge_length: float | None = None) -> Mesh:
    """Return `parts` as one mesh in meters.

    Textures are also sampled as vertex colors. For those, faces are first subdivided until their edges are about
    `edge_length` meters long. A mesh that has both textures and vertex colors keeps only these samples.
    """
    vertices, offsets = np.vstack([part.vertices for part in parts]), np.cumsum([0, *(len(x.vertices) for x in parts)])
    faces = np.vstack([part.faces.reshape(-1, 3) + offset for part, offset in zip(parts, offsets)])
    has_colors = any(part.image or part.colors is not None for part in parts)
    default_color = _UNCOLORED_PART_COLOR if has_colors else DEFAULT_GRAY_LEVEL
    part_colors = [
        np.broadcast_to(
            (1 if part.image else default_color) if part.colors is None else part.colors, part.vertices.shape
        )
        for part in parts
    ]
    image, uv = _pack_atlas(parts, part_colors)
    is_textured = np.repeat([part.image is not None for part in parts], [len(part.vertices) for part in parts])
    attributes = np.column_stack([vertices, uv, np.vstack(part_colors), is_textured])
    color_ranks = {part.colors.ndim for part in parts if part.colors is not None}  # 1: per material, 2: per vertex
    has_materials = any(part.uv is not None for part in parts) or (len(parts) > 1 and 1 in color_ranks)
    while edge_length and has_materials and _needs_subdivision(attributes[:, :3], faces, edge_length / meters_per_unit):
        attributes, faces = trimesh.remesh.subdivide(attributes, faces)
    vertices, uv, colors, is_textured = attributes[:, :3], attributes[:, 3:5], attributes[:, 5:8], attributes[:, 8] > 0
    texture_fields: tuple[np.ndarray, ...] = ()
    if image is not None:
        to_linear = trimesh.visual.color.srgb_to_linear
        linear_colors = to_linear(sample_texture(image, uv[is_textured])) * to_linear(colors[is_textured])
        colors[is_textured] = normalize_colors(trimesh.visual.color.linear_to_srgb(linear_colors))
        if 2 not in color_ranks:
            texture_fields = _build_texture(image, uv, colors, is_textured)
    return Mesh(vertices * meters_per_unit, faces.astype(np.int32), colors.astype(np.float32), *texture_fields)
