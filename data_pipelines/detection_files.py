"""Reading of BOP or COCO detections for image files."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from data_pipelines.detections import check_box_format, parse_region
from data_pipelines.image_entries import ImageEntry, group_by_image, resolve_categories
from posejax.files import read_json, translate_read_errors
from posejax.inputs.calibrated_frames import CalibratedFrame
from posejax.parsing import parse_integer
from posejax.pipeline.estimator import Estimator
from posejax.types import Frame, Objects, Prediction, UserError

_EXPECTED_FIELDS = "image_id, category_id, and bbox or segmentation"


def _read_entries(path: Path, objects: Objects) -> list[ImageEntry]:
    """Return the entries of `path`, whose values are a detection's fields and its location for error messages."""
    with translate_read_errors(path, "a JSON list of detections, or COCO's annotations and images"):
        document = read_json(path)
        document = document if isinstance(document, dict) else {"annotations": document}
        rows = list(document["annotations"])
        file_names = {image["id"]: str(image["file_name"]) for image in document.get("images", [])}
        object_ids = resolve_categories({x["id"]: x["name"] for x in document.get("categories", [])}, objects)
    entries = []
    for number, row in enumerate(rows, 1):
        with translate_read_errors(location := f"{path}, detection {number},", _EXPECTED_FIELDS):
            image = row.get("file_name") or file_names.get(row["image_id"], row["image_id"])
            if not isinstance(image, str) or image.isdecimal():
                image = parse_integer(image, "image_id")
            scene_id = parse_integer(row["scene_id"], "scene_id") if "scene_id" in row else None
            category_id = parse_region(fields := row | {"score": 1}, None, location).object_id
            entries.append(ImageEntry(scene_id, image, object_ids.get(category_id, category_id), (fields, location)))
    return entries


class ImageDetections:
    """The detections in the file `path` for `image_paths`. See `group_by_image` for `selection`."""

    def __init__(self, path: Path, image_paths: Sequence[Path], objects: Objects, selection: Collection[int]) -> None:
        self._path = path
        self._entries = group_by_image(path, _read_entries(path, objects), image_paths, objects, selection)
        values = (entry.value for entries in self._entries.values() for entry in entries)
        self._boxes = np.reshape([parse_region(fields, None, location).box for fields, location in values], (-1, 4))

    def predict_image(self, estimator: Estimator, image_path: Path, frame: CalibratedFrame) -> list[Prediction]:
        """Return a prediction for each detection of `image_path`, in file order."""
        entries, shape, boxes, masks = self._entries[image_path], frame.source_shape, [], []
        check_box_format(self._path, self._boxes, shape[1])
        sensor_frame = Frame(0, 0, frame.intrinsics, (), lambda: np.empty(shape, bool), None)  # Only its size is read.
        for fields, location in (entry.value for entry in entries):
            region = parse_region(fields, sensor_frame, location)
            if (mask := region.read_mask() if region.read_mask else None) is not None and mask.shape != shape:
                raise UserError(f"{location} has a mask of shape {mask.shape}, expected {shape} as in {image_path}.")
            boxes.append(region.box)
            masks.append(mask)
        return estimator.predict_frame(frame, boxes, masks, [entry.object_id for entry in entries])
