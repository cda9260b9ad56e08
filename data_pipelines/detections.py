"""`Detector`s that read regions from labels and files."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data_pipelines.coco_masks import decode_mask
from data_pipelines.silhouettes import compute_amodal_box
from posejax.evaluation.consistency import check_ids
from posejax.files import read_json, translate_read_errors
from posejax.geometry.cameras import compute_mask_box
from posejax.parsing import parse_integer, parse_number
from posejax.pipeline.protocols import DetectionContext, Observation
from posejax.types import Dataset, Frame, Region, UserError

_MIN_BOXES_FOR_CORNER_TEST = 3


class DatasetDetector:
    """Looks up an observation's frame in a dataset."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._frames = {frame.key: frame for frame in dataset.frames}

    def get_regions(self, frame: Frame) -> list[Region]:
        raise NotImplementedError

    def detect_regions(
        self, context: DetectionContext, observation: Observation, object_ids: Sequence[int]
    ) -> list[Region]:
        return self.get_regions(self._frames[observation.scene_id, observation.image_id])


class GroundTruthDetector(DatasetDetector):
    """The labeled box and mask of each target."""

    def get_regions(self, frame: Frame) -> list[Region]:
        regions = []
        for target in (instance for instance in frame.instances if instance.is_target):
            box = compute_amodal_box(frame, target.pose, self._dataset.objects[target.object_id].mesh)
            regions.append(Region(target.object_id, box, 1.0, target.read_mask))
        return regions


class StoredDetector(DatasetDetector):
    """The detections that a benchmark distributes."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        if not any(frame.read_stored_regions for frame in dataset.frames):
            raise UserError(
                f"{dataset.root}, split {dataset.split}, has no stored predictions. Expected segnet_results/, "
                "results_PoseCNN_RSS2018/ or files named *-box_fasterrcnn.txt. Otherwise give --detections."
            )

    def get_regions(self, frame: Frame) -> list[Region]:
        return select_top_regions(frame, frame.read_stored_regions() if frame.read_stored_regions else [])


class FileDetector(DatasetDetector):
    """The detections in a BOP JSON file."""

    def __init__(self, dataset: Dataset, path: Path) -> None:
        super().__init__(dataset)
        if not isinstance(entries := read_json(path), list):
            raise UserError(f"{path} is not a JSON list. Expected scene_id, image_id, category_id, score and bbox.")
        self._regions = defaultdict(list)
        for number, entry in enumerate(entries, 1):
            location = f"{path}, detection {number},"
            with translate_read_errors(location, "scene_id, image_id, category_id, score and bbox"):
                key = parse_integer(entry["scene_id"], "scene_id"), parse_integer(entry["image_id"], "image_id")
                self._regions[key].append(parse_region(entry, self._frames.get(key), location))
        keys = [(*key, region.object_id) for key, regions in self._regions.items() for region in regions]
        check_ids(path, keys, dataset, "category_id")
        boxes = [region.box for key in self._frames for region in self._regions.get(key, ())]
        check_box_format(path, np.reshape(boxes, (-1, 4)), dataset.image_width)

    def get_regions(self, frame: Frame) -> list[Region]:
        return select_top_regions(frame, self._regions.get(frame.key, []))


def parse_region(entry: Mapping[str, Any], frame: Frame | None, location: str) -> Region:
    """Return the region of the detection `entry`. Without a `bbox`, its box is that of its mask."""
    segmentation = entry.get("segmentation")
    read_mask = partial(decode_mask, segmentation, frame, location) if segmentation else None
    if read_mask and not entry.get("bbox"):
        box = compute_mask_box(read_mask()) if frame else np.zeros(4)
    elif isinstance(entry["bbox"], list) and len(values := np.ravel(np.array(entry["bbox"], object))) == 4:
        box = np.array([parse_number(value, "a value of bbox") for value in values])
    else:
        raise ValueError(f"bbox is {entry['bbox']!r:.80}, expected [x, y, width, height]")
    return Region(
        parse_integer(entry["category_id"], "category_id"), box, parse_number(entry["score"], "score"), read_mask
    )


def check_box_format(path: Path, boxes: np.ndarray, image_width: int | None) -> None:
    """Raise `UserError` if `boxes` [N, 4] are normalized to the image size, or are pairs of corners."""
    if not len(boxes := boxes[(boxes[:, 2:] > 0).all(axis=1)]):
        return
    has_corner_order = len(boxes) >= _MIN_BOXES_FOR_CORNER_TEST and (boxes[:, 2:] > boxes[:, :2]).all()
    if boxes.max() < 1.5:
        cause = "are fractions of the image size"
    elif image_width and has_corner_order and np.mean(boxes[:, 0] + boxes[:, 2] > 1.1 * image_width) > 0.25:
        cause = "extend beyond the image, and appear to be corners x1, y1, x2, y2"
    else:
        return
    raise UserError(f"{path}: the boxes, such as {boxes[0].tolist()}, {cause}. Write x, y, width and height in pixels.")


def select_top_regions(frame: Frame, regions: Sequence[Region]) -> list[Region]:
    """Return the best-scored `regions` of each object: as many as `frame` has targets of it."""
    ranked = sorted(regions, key=lambda region: -region.score)
    return [
        region
        for object_id, count in frame.count_targets().items()
        for region in [candidate for candidate in ranked if candidate.object_id == object_id][:count]
    ]
