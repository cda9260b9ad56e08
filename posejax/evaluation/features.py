"""A grid of feature maps: one row per instance, with its crop and two maps per run."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from posejax.types import AnyArray

_TILE_SIZE, _HEADER_HEIGHT = 192, 32


def _draw_tile(values: np.ndarray) -> Image.Image:
    if values.ndim == 3:
        return Image.fromarray((255 * values).astype(np.uint8)).resize((_TILE_SIZE, _TILE_SIZE))
    gray = Image.fromarray((255 * (values - values.min()) / max(np.ptp(values), 1e-12)).astype(np.uint8))
    gray = gray.resize((_TILE_SIZE, _TILE_SIZE), Image.Resampling.NEAREST)
    return ImageOps.colorize(gray, "#440154", "#fde725", "#21918c")


def draw_feature_grid(maps_by_run: Mapping[str, list[AnyArray]]) -> Image.Image:
    """Draw the outputs of `compute_feature_maps`. Each map is scaled to its own range, and brighter is larger."""
    columns: dict[str, AnyArray] = {}
    for name, (crops, *maps) in maps_by_run.items():
        columns.setdefault("Crop", crops)
        columns |= {f"{name[-30:]}\nStage {stage}": values for stage, values in enumerate(maps, 1)}
    image = Image.new("RGB", (_TILE_SIZE * len(columns), _HEADER_HEIGHT + _TILE_SIZE * len(columns["Crop"])), "white")
    for column, (header, batch) in enumerate(columns.items()):
        ImageDraw.Draw(image).text((column * _TILE_SIZE + 4, 2), header, "black")
        for row, values in enumerate(np.asarray(batch, np.float32)):
            image.paste(_draw_tile(values), (column * _TILE_SIZE, _HEADER_HEIGHT + row * _TILE_SIZE))
    return image
