"""The image of `posejax preview`: a section per stage, with a strip of tiles per example."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from posejax.methods.base import InputImages
from posejax.training.preview import PreviewExamples
from posejax.types import AnyArray, Objects

_TILE_SIZE, _TEXT_HEIGHT, _GAP, _STRIPS_PER_ROW = 128, 18, 8, 4
_LABEL_OPACITY = 0.65


def _create_tile(values: AnyArray) -> Image.Image:
    pixels = np.rint(255 * np.clip(np.nan_to_num(np.asarray(values, np.float32)), 0, 1)).astype(np.uint8)
    return Image.fromarray(pixels).resize((_TILE_SIZE, _TILE_SIZE), Image.Resampling.NEAREST)


def _create_tiles(images: InputImages, row: int) -> Iterator[tuple[str, Image.Image]]:
    """Yield the name and the image of each tile of one example."""
    color, label_mask = _create_tile(images.color[row]), _create_tile(_LABEL_OPACITY * images.label_mask[row])
    yield "color", color
    yield "label", Image.composite(_create_tile(images.label[row]), color, label_mask)
    for name, values in (("depth", images.depth), ("rendered pose", images.rendering)):
        if values is not None:
            yield name, _create_tile(values[row])


def draw_preview_sheet(examples: PreviewExamples, objects: Objects) -> Image.Image:
    """Draw `examples`, each captioned with its object and its source."""
    captions = [
        f"{objects[object_id].name[:20]}, " + ("render" if scene_id < 0 else f"scene {scene_id}, image {image_id}")
        for object_id, scene_id, image_id in np.asarray(examples.ids).tolist()
    ]
    strips_by_stage = {
        name: [dict(_create_tiles(images, row)) for row in range(len(captions))]
        for name, images in examples.images.items()
    }
    strip_width = max(len(strips[0]) for strips in strips_by_stage.values()) * _TILE_SIZE + _GAP
    strip_height = _TILE_SIZE + _TEXT_HEIGHT
    section_height = _GAP + _TEXT_HEIGHT + -(-len(captions) // _STRIPS_PER_ROW) * strip_height
    size = _GAP + min(len(captions), _STRIPS_PER_ROW) * strip_width, len(strips_by_stage) * section_height
    sheet, font = Image.new("RGB", size, "white"), ImageFont.load_default(12)
    draw = ImageDraw.Draw(sheet)
    for section, (name, strips) in enumerate(strips_by_stage.items()):
        section_top = section * section_height + _GAP
        draw.text((_GAP, section_top), f"Stage {name}: {', '.join(strips[0])}", "black", font)
        for index, (caption, tiles) in enumerate(zip(captions, strips)):
            row, column = divmod(index, _STRIPS_PER_ROW)
            left, top = _GAP + column * strip_width, section_top + _TEXT_HEIGHT + row * strip_height
            for tile_index, tile in enumerate(tiles.values()):
                sheet.paste(tile, (left + tile_index * _TILE_SIZE, top))
            draw.text((left, top + _TILE_SIZE), caption, "black", font)
    return sheet
