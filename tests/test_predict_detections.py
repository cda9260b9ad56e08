"""Tests of `predict --detections`, with the pipeline that returns the centroid of a red disk."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from tests.commands import run_command
from tests.test_distortion import LENSES
from tests.test_predict_files import (  # noqa: F401
    CENTER,
    OTHER_CENTER,
    command,
    estimator,
    read_poses,
    render_disks,
    write_frames,
)

pytestmark = pytest.mark.usefixtures("command")
ARGUMENTS = ["predict", ".", "--depth=depth", "--camera=camera.json", "--out=out", "--detections=boxes.json"]
DETECTION = {"image_id": 7, "category_id": 1, "bbox": [10, 10, 40, 40]}


def predict_detections(document, *options, rgb="rgb", status=0):
    Path("boxes.json").write_text(json.dumps(document))
    return run_command(*ARGUMENTS, f"--rgb={rgb}", *options, status=status)


def encode_region(mask, encoding):
    runs = coco_mask.encode(np.asfortranarray(mask))
    x, y, width, height = box = coco_mask.toBbox(runs).tolist()
    return {
        "box": {"bbox": box},
        "runs": {"segmentation": runs | {"counts": runs["counts"].decode()}},
        "polygon": {"segmentation": [[x, y, x + width, y, x + width, y + height, x, y + height]]},
    }[encoding]


@pytest.mark.parametrize("encoding", ["box", "runs", "polygon"])
@pytest.mark.parametrize("layout", ["bop", "coco", "coco_results"])
def test_predict_returns_pose_for_each_detection_of_distorted_image(tmp_path, layout, encoding):
    write_frames(tmp_path, ["color_07", "color_08"], [CENTER, OTHER_CENTER], LENSES["barrel"])
    labels = render_disks([CENTER, OTHER_CENTER], *LENSES["barrel"])[2]
    regions = [encode_region(labels == 2, encoding), encode_region(labels == 1, "box")]
    documents = {
        "bop": [x | {"scene_id": 3, "image_id": 7, "category_id": 1, "score": 0.5} for x in regions],
        "coco_results": [x | {"image_id": "color_07", "category_id": 1} for x in regions],
        "coco": {
            "images": [{"id": 8, "file_name": "images\\color_07.jpg"}],
            "categories": [{"id": 0, "name": "Disk"}, {"id": 1, "name": "person"}],
            "annotations": [x | {"image_id": 8, "category_id": 0} for x in regions],
        },
    }
    predict_detections(documents[layout])
    first, second = (image["poses"] for image in read_poses(tmp_path)["images"])
    np.testing.assert_allclose([pose["translation"] for pose in first], [OTHER_CENTER, CENTER], atol=1e-3)
    assert second == []


def test_predict_selects_scene_by_directory_and_objects_by_option(tmp_path):
    write_frames(tmp_path, ["7"])
    (tmp_path / "000002").mkdir()
    (tmp_path / "rgb").rename(tmp_path / "000002/rgb")
    detections = [DETECTION | {"scene_id": scene_id, "bbox": [scene_id, 10, 40, 40]} for scene_id in (1, 2)]
    predict_detections([*detections, detections[1] | {"category_id": 5}], "--objects=disk", rgb="000002/rgb")
    assert [pose["box"] for pose in read_poses(tmp_path)["images"][0]["poses"]] == [[2, 10, 40, 40]]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([DETECTION | {"category_id": 5}], "has object 5"),
        ([DETECTION | {"image_id": 9}], "none of the images"),
        ([DETECTION | {"scene_id": 1}, DETECTION | {"scene_id": 2}], "scene ids [1, 2]"),
        ([DETECTION | {"bbox": [0.1, 0.1, 0.2, 0.2]}], "fractions"),
        ([DETECTION | {"bbox": [1, 2, 3]}], "detection 1"),
        ([DETECTION | {"segmentation": {"size": [2, 2], "counts": [1, 3]}}], "mask of shape (2, 2)"),
        ([3], "detection 1"),
        ({"boxes": []}, "annotations"),
    ],
)
def test_predict_names_file_and_cause_of_invalid_detections(tmp_path, document, message):
    write_frames(tmp_path, ["7"])
    output = predict_detections(document, status=2)
    assert "boxes.json" in output and message in output and not (tmp_path / "out/poses.json").exists()


def test_predict_rejects_detections_with_boxes():
    Path("camera.json").touch()
    Path("depth").mkdir()
    assert "--box or --detections" in predict_detections([], "--box=1,1,9,9", rgb=".", status=2)
