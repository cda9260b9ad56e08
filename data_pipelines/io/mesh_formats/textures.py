"""Lookup, decoding and sampling of the texture images that a mesh file references."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path, PureWindowsPath
from typing import Literal

import numpy as np
from PIL import Image

from data_pipelines.io.mesh_formats import trimesh
from posejax.files import read_bytes, translate_read_errors
from posejax.types import UserError

WrapMode = Literal["repeat", "clamp", "mirror"]
_MAX_UNROLLED_SIZE = 2048


def _find_descendant(directory: Path, names: Sequence[str]) -> Path | None:
    """Return the file at the path components `names` below `directory`, preferring the exact letter case."""
    if not names:
        return None if directory.is_dir() else directory
    if names[0] == ".." or not directory.is_dir():
        return None
    if (directory / names[0]).exists():
        return _find_descendant(directory / names[0], names[1:])
    matches = [entry for entry in directory.iterdir() if entry.name.casefold() == names[0].casefold()]
    return _find_descendant(matches[0], names[1:]) if matches else None


def find_referenced_file(name: str, *source_paths: Path) -> Path:
    """Return the file that the first of `source_paths` references as `name`, in or below their directories.

    Exporters write paths of their own machine, so backslashes, letter case and leading directories may differ.
    """
    reference = PureWindowsPath(name.strip().strip('"'))
    names = reference.parts[bool(reference.anchor) :]
    for start in range(len(names)):
        for source_path in source_paths:
            if path := _find_descendant(source_path.parent, names[start:]):
                return path
    raise UserError(
        f"{source_paths[0]} references {name}, which is not in {source_paths[0].parent}. "
        "Copy that file there, or remove the reference to use the mesh without its colors."
    )


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` decoded as 8-bit RGB."""
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grayscale instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def read_texture(path: Path) -> Image.Image:
    """Return the RGB image at `path`."""
    with translate_read_errors(path, "a texture image", Image.DecompressionBombError, SyntaxError):
        return convert_to_rgb(Image.open(BytesIO(read_bytes(path))))


def sample_texture(image: Image.Image, uv: np.ndarray) -> np.ndarray:
    """Return the colors [N, 3] in [0, 1] of the repeating `image` at `uv` [N, 2]."""
    is_outside = (uv < 0) | (uv > 1)
    # `uv_to_color` drifts by one texel per repetition. That is corrected where it exceeds 1% of the image.
    uv = np.where(is_outside & (abs(np.floor(uv)) > 0.01 * np.array(image.size)), uv % 1, uv)
    return trimesh.visual.color.uv_to_color(uv, image)[:, :3] / 255


def unroll_texture(
    image: Image.Image, uv: np.ndarray, wrap_modes: Sequence[WrapMode] = ("repeat", "repeat")
) -> tuple[Image.Image, np.ndarray]:
    """Return an equivalent image and coordinates within [0, 1], given the `wrap_modes` of `image` along u and v."""
    if np.all(abs(uv - 0.5) < 0.51):
        return image, uv
    first_tiles = np.floor(uv.min(axis=0))
    tile_counts, texel_indices = np.maximum(np.ceil(uv.max(axis=0)) - first_tiles, 1), []
    for size, first_tile, tile_count, mode in zip(image.size, first_tiles, tile_counts, wrap_modes):
        texel_count = int(min(size * tile_count, _MAX_UNROLLED_SIZE))
        x = first_tile + tile_count * (np.arange(texel_count) + 0.5) / texel_count
        wrapped = {"repeat": x % 1, "clamp": x, "mirror": 1 - abs(x % 2 - 1)}[mode]
        texel_indices.append(np.clip(wrapped * size, 0, size - 1).astype(int))
    columns, rows_from_bottom = texel_indices
    texels = np.asarray(image)[np.ix_(image.height - 1 - rows_from_bottom[::-1], columns)]
    return Image.fromarray(texels), (uv - first_tiles) / tile_counts
