"""Diffuse colors and textures of the MTL material libraries that OBJ files reference."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_pipelines.io.mesh_formats.parts import normalize_colors
from posejax.files import read_bytes, translate_read_errors

_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_OPTION_PATTERN = re.compile(
    rf"-(o|s|t|mm)((?: {_NUMBER}){{1,3}}) |-(blendu|blendv|bm|boost|cc|clamp|colorspace|imfchan|texres|type) (\S+) "
)


@dataclass
class Material:
    """The statements `Kd` and `map_Kd` of a material in the library at `path`."""

    path: Path
    color: np.ndarray | None = None
    texture_name: str | None = None
    uv_scale: tuple[float, ...] = (1, 1)
    uv_offset: tuple[float, ...] = (0, 0)
    is_clamped: bool = False


def decode_statements(contents: bytes) -> str:
    """Return the OBJ or MTL file `contents` with one unindented statement per line, and single spaces."""
    text = b"\n".join(b" ".join(line.split()) for line in contents.splitlines())
    return text.replace(b"\\\n", b" ").decode("utf-8-sig", errors="replace")


def _parse_texture_statement(material: Material, arguments: str) -> None:
    while option := _OPTION_PATTERN.match(arguments):
        if option[1] == "s":
            material.uv_scale = (*map(float, option[2].split()), 1)[:2]
        elif option[1] == "o":
            material.uv_offset = (*map(float, option[2].split()), 0)[:2]
        elif option[3] == "clamp":
            material.is_clamped = option[4] == "on"
        arguments = arguments[option.end() :]
    material.texture_name = re.sub(r"(\.\w+) #.*", r"\1", arguments)


def read_materials(path: Path) -> dict[str, Material]:
    """Return the materials of the library at `path` by name."""
    materials, material = {}, Material(path)
    with translate_read_errors(path, "a material library"):
        for line in decode_statements(read_bytes(path)).split("\n"):
            keyword, _, arguments = line.partition(" ")
            if keyword.lower() == "newmtl":
                material = materials[arguments] = Material(path)
            elif keyword.lower() == "kd":
                channels = np.array(arguments.partition("#")[0].split()[:3], float)
                if len(channels) not in (1, 3):
                    raise ValueError(f"{line!r} has {len(channels)} values, expected 1 or 3")
                material.color = normalize_colors(np.resize(channels, 3))
            elif keyword.lower() == "map_kd" and arguments:
                _parse_texture_statement(material, arguments)
    return materials
