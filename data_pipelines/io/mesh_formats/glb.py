"""Geometry and base colors of binary glTF 2.0 files. The base color is factor x texture x COLOR_0, in linear RGB."""

import json
import struct
from collections.abc import Callable
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from data_pipelines.io.mesh_formats import trimesh
from data_pipelines.io.mesh_formats.parts import MeshPart, normalize_colors
from data_pipelines.io.mesh_formats.textures import WrapMode, convert_to_rgb, find_referenced_file, unroll_texture
from posejax.files import read_bytes

_HEADER = struct.Struct("<4sIII4s")  # magic, version, file size, size of the JSON chunk, chunk type
_WRAP_MODES: dict[int, WrapMode] = {33071: "clamp", 33648: "mirror"}
_COMPRESSION_EXTENSIONS = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"}


def _get_base_color(material: dict[str, Any]) -> tuple[list[float] | None, dict[str, Any]]:
    """Return the base color factor of `material` or None, and its texture reference, which may be empty."""
    if glossy := material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness"):
        factor, reference = glossy.get("diffuseFactor"), glossy.get("diffuseTexture", {})
    else:
        metallic = material.get("pbrMetallicRoughness", {})
        factor, reference = metallic.get("baseColorFactor"), metallic.get("baseColorTexture", {})
    if not reference and "emissiveTexture" in material and factor and not any(factor[:3]):  # An unlit scan.
        factor, reference = material.get("emissiveFactor"), material["emissiveTexture"]
    return factor, reference | reference.get("extensions", {}).get("KHR_texture_transform", {})


def _split_chunks(contents: bytes) -> tuple[dict[str, Any], bytes]:
    """Return the JSON document of the GLB file `contents`, and the chunks that follow it."""
    if len(contents) < _HEADER.size or contents[:8] != b"glTF\2\0\0\0":
        raise ValueError("the header of a binary glTF 2.0 file is missing or truncated")
    _, _, file_size, json_size, _ = _HEADER.unpack_from(contents)
    if len(contents) < file_size:
        raise ValueError(f"the file is truncated after {len(contents)} of {file_size} bytes")
    document = json.loads(contents[_HEADER.size : _HEADER.size + json_size])
    if extensions := _COMPRESSION_EXTENSIONS.intersection(document.get("extensionsRequired", ())):
        raise ValueError(f"{min(extensions)} is not supported. Export the mesh without compression")
    return document, contents[_HEADER.size + json_size : file_size]


def _load_primitives(path: Path, document: dict[str, Any], binary_chunks: bytes) -> list[Any]:
    """Return trimesh's geometries in the scene's frame. The name of each material is its index, or -1 for none.

    trimesh gets only the textures of the materials, because it rounds factors to 8 bits and ignores transforms.
    """
    references = [_get_base_color(material)[1] for material in document.get("materials", [])]
    materials: list[dict[str, Any]] = [
        {"name": str(index)} | ({"baseColorTexture": {"index": reference["index"]}} if reference else {})
        for index, reference in enumerate(references)
    ]
    sources = list(document.get("buffers", []))
    for primitive in (primitive for mesh in document.get("meshes", []) for primitive in mesh["primitives"]):
        attributes = primitive["attributes"]
        if "sparse" in document["accessors"][attributes["POSITION"]]:
            raise ValueError("sparse POSITION accessors are not supported. Export the mesh without them")
        if reference := [*references, {}][primitive.setdefault("material", len(materials))]:
            if (uv_name := f"TEXCOORD_{reference.get('texCoord', 0)}") not in attributes:
                raise ValueError(f"a primitive has no {uv_name}, which the texture of its material requires")
            attributes["TEXCOORD_0"] = attributes[uv_name]
            texture = document["textures"][reference["index"]]
            sources += [document["images"][texture["source"]]] if "source" in texture else []
    uris = {source["uri"] for source in sources if not source.get("uri", "data:").startswith("data:")}
    resolver = {uri: read_bytes(find_referenced_file(unquote(uri), path)) for uri in uris}
    json_chunk = json.dumps(document | {"materials": [*materials, {"name": "-1"}]}).encode()
    header = _HEADER.pack(b"glTF", 2, _HEADER.size + len(json_chunk) + len(binary_chunks), len(json_chunk), b"JSON")
    return trimesh.load_scene(BytesIO(header + json_chunk + binary_chunks), "glb", resolver, process=False).dump()


def _transform_uv(uv: np.ndarray, reference: dict[str, Any]) -> np.ndarray:
    """Apply the KHR_texture_transform in `reference`, whose v axis points down, to `uv`, whose v axis points up."""
    if not reference.keys() & {"rotation", "scale", "offset"}:
        return uv
    cos, sin = np.cos(reference.get("rotation", 0)), np.sin(reference.get("rotation", 0))
    scaled_uv = ([0, 1] + uv * [1, -1]) * reference.get("scale", 1)
    return [0, 1] + (scaled_uv @ [[cos, -sin], [sin, cos]] + reference.get("offset", 0)) * [1, -1]


def _build_part(document: dict[str, Any], primitive: Any, get_image: Callable[[int, tuple], Image.Image]) -> MeshPart:
    visual, part = primitive.visual, MeshPart(np.asarray(primitive.vertices), np.asarray(primitive.faces))
    material_index, stored_colors = int(visual.material.name), visual.vertex_attributes.get("color")
    if material_index < 0 and (stored_colors is None or stored_colors.dtype == np.uint8):
        # Scanning tools copy sRGB bytes to a COLOR_0 without a material. Linear colors need more than 8 bits.
        return part._replace(colors=None if stored_colors is None else normalize_colors(stored_colors[:, :3]))
    factor, reference = _get_base_color([*document.get("materials", []), {}][material_index])
    vertex_factors = 1 if stored_colors is None else trimesh.visual.color.to_float(stored_colors[:, :3])
    colors = np.array(factor or [1, 1, 1], float)[:3] * vertex_factors
    if colors.ndim == 2 and not np.ptp(colors, axis=0).any():
        colors = colors[0]
    if not reference:
        return part._replace(colors=normalize_colors(trimesh.visual.color.linear_to_srgb(colors)))
    image = get_image(material_index, tuple(colors) if colors.ndim == 1 else (1, 1, 1))
    uv, texture = _transform_uv(np.asarray(visual.uv), reference), document["textures"][reference["index"]]
    sampler = document["samplers"][texture["sampler"]] if "sampler" in texture else {}
    wrap_modes = [_WRAP_MODES.get(sampler.get(key, 0), "repeat") for key in ("wrapS", "wrapT")]
    if wrap_modes != ["repeat", "repeat"]:
        image, uv = unroll_texture(image, uv, wrap_modes)
    return part._replace(
        colors=None if colors.ndim == 1 else trimesh.visual.color.linear_to_srgb(colors), uv=uv, image=image
    )


def read_glb_parts(path: Path, contents: bytes) -> list[MeshPart]:
    """Return one part per triangle primitive of the GLB file `contents`, which was read from `path`."""
    document, binary_chunks = _split_chunks(contents)
    geometries = _load_primitives(path, document, binary_chunks)
    primitives = [geometry for geometry in geometries if isinstance(geometry, trimesh.Trimesh)]
    if not primitives:
        return [MeshPart(np.asarray(geometry.vertices), np.zeros((0, 3), int)) for geometry in geometries]
    materials = {int(primitive.visual.material.name): primitive.visual.material for primitive in primitives}

    @cache
    def get_image(material_index: int, factor: tuple[float, ...]) -> Image.Image:
        if (image := materials[material_index].baseColorTexture) is None:
            name = document["materials"][material_index].get("name", material_index)
            raise ValueError(f"the base color texture of material {name} is not a PNG, JPEG or WebP image")
        table = trimesh.visual.color.linear_to_srgb(
            trimesh.visual.color.srgb_to_linear(np.arange(256)[:, None] / 255) * factor
        )
        return convert_to_rgb(image).point(np.rint(255 * table.T.ravel()).astype(int).tolist())

    return [_build_part(document, primitive, get_image) for primitive in primitives]
