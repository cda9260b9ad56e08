"""Geometry and facet colors of STL files."""

import re
from io import BytesIO

import numpy as np

from data_pipelines.io.mesh_formats import trimesh
from data_pipelines.io.mesh_formats.parts import MeshPart

_HEADER_SIZE, _FACET_SIZE = 84, 50


def _decode_colors(header: bytes, attributes: np.ndarray) -> np.ndarray | None:
    """Return vertex colors from the 15-bit facet colors in `attributes` [F], or None if they are one shade of gray.

    Materialise Magics has a default color in `header`, red in the low bits, and clears bit 15 of a colored facet.
    VisCAM and SolidView have blue in the low bits, and set bit 15.
    """
    colors, has_high_bit = (attributes[:, None] >> [0, 5, 10] & 31) / 31, attributes[:, None] >= 1 << 15
    if default_color := re.search(rb"(?s)COLOR=(...)", header):
        colors = np.where(has_high_bit | ~attributes.any(), np.frombuffer(default_color[1], np.uint8) / 255, colors)
    else:
        colors = np.where(has_high_bit, colors[:, ::-1], 0.7)
    return colors.repeat(3, axis=0) if np.ptp(colors) else None


def read_stl_parts(contents: bytes) -> list[MeshPart]:
    """Return the solids in the binary or ASCII STL file `contents`."""
    facet_count = int.from_bytes(contents[_HEADER_SIZE - 4 : _HEADER_SIZE], "little")
    binary_size = _HEADER_SIZE + _FACET_SIZE * facet_count
    if facet_count and len(contents) >= binary_size:  # Text in place of the count gives a size above 7 GB.
        if len(contents) >= binary_size + _FACET_SIZE:
            raise ValueError(f"the file has more than the {facet_count} facets that its header declares")
        solid = trimesh.exchange.stl.load_stl_binary(BytesIO(contents[:binary_size]))
        colors = _decode_colors(contents[: _HEADER_SIZE - 4], solid["face_attributes"]["stl"])
        return [MeshPart(solid["vertices"].astype(float), solid["faces"], colors)]
    if b"\0" in contents[:_HEADER_SIZE]:
        raise ValueError(f"the file is truncated or empty: it has {len(contents)} bytes for {facet_count} facets")
    if not re.search(rb"(?i)endsolid[^\r\n]*[\s\0\x1a]*\Z", contents[-4096:]):
        raise ValueError("the file is truncated: its last line is not endsolid")
    text = re.sub(rb"(?im)^\s*((?:end)?solid).*", rb"\1", b"\n".join(contents.splitlines()))  # Names may be keywords.
    loaded = trimesh.exchange.stl.load_stl_ascii(BytesIO(text.decode(errors="replace").encode()))
    return [MeshPart(solid["vertices"], solid["faces"]) for solid in loaded.get("geometry", {"": loaded}).values()]
