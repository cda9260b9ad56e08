"""Tests of `posejax label`. The pipeline needs no training: it locates square plates, and blue is its confidence."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy import ndimage

import posejax
from data_pipelines.layouts import open_dataset
from data_pipelines.sources import open_data_source
from posejax import Pose, methods
from posejax.api import labeling
from posejax.config.overrides import resolve_config
from posejax.geometry.cameras import back_project, compute_mask_box
from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.protocols import PoseEstimate
from posejax.types import Mesh, ObjectModel, PatchSpec, Region
from tests.commands import run_command

INTRINSICS, SHAPE = np.array([[200.0, 0, 79.5], [0, 200, 59.5], [0, 0, 1]]), (120, 160)
COMMAND = ["label", ".", "--rgb=rgb", "--depth=depth", "--camera=camera.json", "--out=out"]
SCENE = Path("out/train/000000")


@dataclass(frozen=True)
class PlateLocator:
    """A `Detector`, a `CoarseEstimator` and a `Verifier`."""

    def detect_regions(self, context, observation, object_ids):
        labels, count = ndimage.label(observation.rgb[..., 0] > 127)
        return [Region(1, compute_mask_box(labels == label + 1)) for label in range(count)]

    def estimate_poses(self, inputs):
        def locate_plate(patch):
            depth = patch.depth[16, 16] * patch.depth_unit
            translation = back_project(patch.intrinsics, patch.box[:2] + patch.box[2:] / 2, depth)
            return PoseEstimate(Pose(jnp.eye(3), translation), patch.rgb[16, 16, 2] / 255, depth > 0)

        return jax.vmap(locate_plate)(inputs.patches).to_hypotheses()

    def score_poses(self, inputs, hypotheses):
        return hypotheses.score


def create_estimator(size=0.1):
    box = trimesh.creation.box([size, size, 0.0002])
    mesh = Mesh(np.array(box.vertices), np.int32(box.faces), np.ones((8, 3)))
    locator = PlateLocator()
    pipeline = Pipeline(InputSpec(PatchSpec(32, 1.3), needs_depth=True), locator, (), locator, locator)
    return Estimator(pipeline, {}, {1: ObjectModel(1, "<plate>", mesh, mesh, size * 2**0.5)})


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(labeling, "load", lambda *_: create_estimator())
    monkeypatch.chdir(tmp_path)
    Path("camera.json").write_text(json.dumps({"K": INTRINSICS.tolist()}))


def write_frame(stem, *confidences, shape=SHAPE, directory="."):
    """Write plates of 20 pixels at 1 m. A nearer surface hides the left quarter of the first in the depth map."""
    rgb, depth = np.zeros((*shape, 3), np.uint8), np.full(shape, 1500, np.uint16)
    for index, confidence in enumerate(confidences):
        window = np.s_[30:50, 20 + 60 * index : 40 + 60 * index]
        rgb[window], depth[window] = (255, 0, round(255 * confidence)), 1000
    depth[:, :25] = 800
    for name, image in {"rgb": rgb, "depth": depth}.items():
        Path(directory, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(directory, name, f"{stem}.png"))
    return rgb, depth / 1000


def read_statuses():
    return {x["image"]: x["status"] for x in json.loads((SCENE / "scene_labeling.json").read_text())["images"]}


def list_frame_keys():
    return [frame.key for frame in open_dataset("out", "train").frames]


def test_label_writes_poses_and_visible_masks_that_check_accepts():
    rgb, depth = write_frame("color_7", 0.9, 0.8)
    run_command(*COMMAND)
    (frame,) = open_dataset("out", "train").frames
    expected_mask = np.zeros(SHAPE, bool)
    expected_mask[30:50, 25:40] = True
    np.testing.assert_array_equal(frame.instances[0].read_mask(), expected_mask)
    np.testing.assert_array_equal(frame.read_rgb(), rgb)
    np.testing.assert_allclose(frame.read_depth(), depth, rtol=1e-6)
    translations = [instance.pose.translation for instance in frame.instances]
    np.testing.assert_allclose(translations, [[-0.25, -0.1, 1], [0.05, -0.1, 1]], atol=1e-4)
    assert frame.image_id == 7 and [instance.visible_fraction for instance in frame.instances] == [0.75, 1]
    assert "model-labeled" in run_command("check", "--data=out", "--out=checked")
    page = Path("out/review.html").read_text()
    assert "&lt;plate&gt; 0.90" in page and "<plate>" not in page and "Model-labeled" in page
    assert Path("out", page.split('<img src="')[1].partition('"')[0]).exists()


def test_label_rejects_frames_with_uncertain_or_missing_instance():
    for stem, confidences in enumerate([(0.9, 0.9), (0.9, 0.2), (0.9, 0.01), ()]):
        write_frame(stem, *confidences)
    run_command(*COMMAND, "--objects=1,1")
    assert list(read_statuses().values()) == ["accepted", "rejected", "rejected", "rejected"]
    assert list_frame_keys() == [(0, 0)] and len(list(SCENE.glob("rgb/*"))) == 1
    assert "&lt;plate&gt;: 1, expected 2" in Path("out/review.html").read_text()
    run_command(*COMMAND)
    assert read_statuses() == {"0.png": "accepted", "1.png": "rejected", "2.png": "accepted", "3.png": "rejected"}


def test_training_data_has_model_labeled_records_and_no_full_frames():
    write_frame(0, 0.9)
    run_command(*COMMAND)
    config = resolve_config({"model.name": "hybrid_rgb", "model.segmenter_share": 0.3, "data.patch_size": 64})

    def open_training_data():
        return open_data_source("out").open_training_data(config, methods.build_model(config.model, 1), True)

    assert (data := open_training_data()).record_count == 1 and data.backgrounds.frames is None
    (SCENE / "scene_labeling.json").unlink()
    assert open_training_data().backgrounds.frames is not None


def test_label_lists_bad_frames_and_keeps_the_others():
    for stem in range(5):
        write_frame(stem, 0.9, shape=(122, 162) if stem == 3 else SHAPE)
    Path("rgb/1.png").write_bytes(b"truncated")
    Path("depth/2.png").unlink()
    output = run_command(*COMMAND, status=2)
    assert all(x in output for x in ("rgb/1.png: cannot", "depth/2.png does not", "3.png has shape (122, 162)"))
    assert list_frame_keys() == [(0, 0), (0, 4)] and list(read_statuses().values()).count("failed") == 3


def test_label_images_keeps_finished_frames_when_interrupted_and_resumes(monkeypatch):
    read_frame, stems, interrupted_stems = labeling.FrameSequence.read_frame, [], ["2"]

    def read_or_interrupt(sequence, image_path):
        if image_path.stem in interrupted_stems:
            raise KeyboardInterrupt
        stems.append(image_path.stem)
        return read_frame(sequence, image_path)

    monkeypatch.setattr(labeling.FrameSequence, "read_frame", read_or_interrupt)
    for stem in range(3):
        write_frame(stem, 0.9)
    arguments = {"rgb": "rgb", "depth": "depth", "camera": "camera.json", "output_directory": "out"}
    with pytest.raises(KeyboardInterrupt):
        posejax.label_images(".", **arguments)
    assert list_frame_keys() == [(0, 0), (0, 1)] and Path("out/review.html").exists()
    interrupted_stems.clear()
    assert len(posejax.label_images(".", **arguments)["images"]) == len(list_frame_keys()) == 3
    assert sorted(stems) == ["0", "1", "2"]


def test_second_command_keeps_labels_edits_and_removals(monkeypatch):
    for stem in range(2):
        write_frame(stem, 0.9)
    run_command(*COMMAND)
    labels = json.loads((SCENE / "scene_gt.json").read_text())
    labels["0"][0]["cam_t_m2c"][2] = 1002
    (SCENE / "scene_gt.json").write_text(json.dumps(labels))
    (SCENE / "rgb/000001.png").unlink()
    write_frame(0, 0.8, 0.8)  # Another image under a labeled one's name.
    write_frame(0, 0.9, directory="second")
    for options in ([], ["--rgb=second/rgb", "--depth=second/depth"], []):
        run_command(*COMMAND[:2], *(options or COMMAND[2:4]), *COMMAND[4:])
    assert list_frame_keys() == [(0, 0), (0, 2), (1, 0)] and read_statuses()["1.png"] == "removed"
    monkeypatch.setattr(labeling, "load", lambda *_: create_estimator(0.2))
    assert "is not the run's object 1" in run_command(*COMMAND, status=2)
    assert json.loads((SCENE / "scene_gt.json").read_text())["0"] == labels["0"]


def test_label_reads_regions_from_detections():
    write_frame(0, 0.2, 0.9)
    Path("boxes.json").write_text(json.dumps([{"image_id": 0, "category_id": 1, "bbox": [80, 30, 19, 19]}]))
    run_command(*COMMAND, "--detections=boxes.json")
    (instance,) = open_dataset("out", "train").frames[0].instances
    np.testing.assert_allclose(instance.pose.translation, [0.05, -0.1, 1], atol=1e-4)


def test_label_rejects_invalid_arguments_and_runs(monkeypatch):
    write_frame(0)
    assert "No image is accepted" in run_command(*COMMAND, status=2)
    assert "no object '9'" in run_command(*COMMAND, "--objects=9", status=2)
    assert "min_confidence" in run_command(*COMMAND, "--min-confidence=30", status=2)
    assert "not empty" in run_command(*COMMAND[:-1], "--out=rgb", status=2)
    estimator = create_estimator()
    estimator.pipeline = replace(estimator.pipeline, verifier=None)
    monkeypatch.setattr(labeling, "load", lambda *_: estimator)
    assert "model.search=true" in run_command(*COMMAND, status=2)
