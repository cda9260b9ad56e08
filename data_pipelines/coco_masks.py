"""Decoding of COCO's `segmentation` field: run lengths or polygons."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from posejax.files import translate_read_errors
from posejax.types import MAX_PIXEL_COUNT, Frame


def _decode_runs(segmentation: Mapping[str, Any]) -> np.ndarray:
    """Decode a run-length mask. pycocotools does not check that the runs are complete and cover the image."""
    (height, width), counts = segmentation["size"], segmentation["counts"]
    if min(height, width) < 1 or height * width > MAX_PIXEL_COUNT:
        raise ValueError(f"the size must be positive and at most {MAX_PIXEL_COUNT:,} pixels, got {width} x {height}")
    if not isinstance(counts, str):
        if sum(counts) != height * width or any(count < 0 or count % 1 for count in counts):
            raise ValueError(f"the runs cover {sum(counts)} pixels of a {width} x {height} image, or are not counts")
        return coco_mask.decode(coco_mask.frPyObjects(segmentation, height, width)) > 0
    if re.fullmatch(r"[0-o]*[0-O]", counts):
        mask = coco_mask.decode(segmentation)
        if coco_mask.encode(mask)["counts"].decode() == counts:
            return mask > 0
    raise ValueError(f"the runs do not cover a {width} x {height} image")


def _rasterize_polygons(polygons: Sequence[Any], height: int, width: int) -> np.ndarray:
    """Return the union of `polygons`, each [x1, y1, x2, y2, ...]. One with under 3 vertices has no area."""
    vertex_arrays = [np.array(polygon, float).reshape(-1, 2) for polygon in polygons]
    if not all(np.all(abs(vertices) <= 4 * max(height, width)) for vertices in vertex_arrays):
        raise ValueError(f"a polygon has a vertex that is not finite or is far outside the {width} x {height} image")
    if not (coordinates := [vertices.ravel().tolist() for vertices in vertex_arrays if len(vertices) >= 3]):
        return np.zeros((height, width), bool)
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(coordinates, height, width))) > 0


def decode_mask(segmentation: Any, frame: Frame | None, location: str) -> np.ndarray:
    """Return `segmentation` as [H, W] bool. Polygons take their size from `frame`. Errors name `location`."""
    with translate_read_errors(location, "a segmentation with size and counts, or with polygons", OverflowError):
        if not isinstance(segmentation, list):
            return _decode_runs(segmentation)
        if frame is None or frame.read_rgb is None:
            raise ValueError("polygons need the size of the color image, which is missing")
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return _rasterize_polygons(polygons, *frame.read_rgb().shape[:2])
