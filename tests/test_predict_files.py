"""Tests of `predict` on sensor input. The pipeline needs no training: it returns the centroid of a red disk."""

import json
import shutil
from dataclasses import dataclass, replace

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posejax
from posejax import Pose, UserError
from posejax.api import prediction
from posejax.geometry.cameras import back_project, compute_mask_box, create_pixel_grid
from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.protocols import PoseEstimate
from posejax.types import Mesh, ObjectModel, PatchSpec, Region
from tests.commands import run_command
from tests.test_distortion import INTRINSICS, LENSES, SHAPE, project_with_opencv

ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)
OUTLINE = 0.05 * np.column_stack([np.cos(ANGLES), np.sin(ANGLES), 0.01 * np.cos(2 * ANGLES)])
CENTER, OTHER_CENTER = np.array([-0.38, -0.26, 0.9]), np.array([0.1, 0.1, 0.8])


@dataclass(frozen=True)
class DiskLocator:
    """A `CoarseEstimator` and a `Detector`."""

    def estimate_poses(self, inputs):
        def compute_centroid(patch):
            points = back_project(patch.intrinsics, create_pixel_grid(64, 64), patch.depth * patch.depth_unit)
            return jnp.mean(points, axis=(0, 1), where=(patch.rgb[..., :1] > 127) & (points[..., 2:] < 1.2))

        translations = jax.vmap(compute_centroid)(inputs.patches)
        poses, scores = Pose(jnp.tile(jnp.eye(3), (len(translations), 1, 1)), translations), jnp.ones(len(translations))
        return PoseEstimate(poses, scores, scores > 0).to_hypotheses()

    def detect_regions(self, context, observation, object_ids):
        return [Region(1, compute_mask_box(observation.rgb[..., 0] > 127))]


@pytest.fixture(scope="module")
def estimator():
    mesh = Mesh(OUTLINE, np.zeros((0, 3), np.int32), np.ones_like(OUTLINE))
    pipeline = Pipeline(InputSpec(PatchSpec(64, 1.3), needs_depth=True), DiskLocator(), detector=DiskLocator())
    return Estimator(pipeline, {}, {1: ObjectModel(1, "disk", mesh, mesh, 0.1)})


def render_disks(centers, model="opencv", coefficients=(0, 0, 0, 0)):
    """Return the color image, the depth in meters and the label image of disks, projected by OpenCV."""
    labels = np.zeros((8 * SHAPE[0], 8 * SHAPE[1]), np.uint8)
    for label, center in enumerate(centers, 1):
        pixels = project_with_opencv(OUTLINE + center, INTRINSICS, model, coefficients)
        cv2.fillPoly(labels, [np.int32(np.rint(8 * pixels))], label)
    labels = labels[::8, ::8]
    return np.uint8((labels > 0)[..., None] * [255, 0, 0]), np.float32([1.5, *np.array(centers)[:, 2]])[labels], labels


def write_frames(directory, stems, centers=(CENTER,), lens=("opencv", [0, 0, 0, 0])):
    rgb, depth, labels = render_disks(centers, *lens)
    for name, image in {"rgb": rgb[..., ::-1], "depth": np.uint16(np.rint(1000 * depth)), "labels": labels}.items():
        (directory / name).mkdir(exist_ok=True)
        for stem in stems:
            cv2.imwrite(str(directory / name / f"{stem}.png"), image)
    camera = {"K": INTRINSICS.tolist(), "distortion_model": lens[0], "D": lens[1]}
    (directory / "camera.json").write_text(json.dumps(camera))


@pytest.fixture
def command(tmp_path, estimator, monkeypatch):
    """Return the arguments that predict the frames in `tmp_path` with `estimator`."""
    monkeypatch.setattr(prediction, "load", lambda *_: estimator)
    monkeypatch.chdir(tmp_path)
    return ["predict", ".", "--rgb=rgb", "--depth=depth", "--camera=camera.json", "--out=out"]


def read_poses(directory):
    return json.loads((directory / "out/poses.json").read_text())


def list_overlays(directory):
    return sorted(path.name for path in (directory / "out/overlays").iterdir())


@pytest.mark.parametrize("region_type", ["boxes", "masks", "detector"])
@pytest.mark.parametrize("lens", ["barrel", "tangential", "thin_prism", "fisheye"])
def test_predict_returns_camera_frame_pose_and_distorted_box(estimator, lens, region_type):
    model, coefficients = LENSES[lens]
    rgb, depth, mask = render_disks([CENTER], model, coefficients)
    box = compute_mask_box(mask)
    regions = {"boxes": {"boxes": [box]}, "masks": {"masks": [mask]}, "detector": {}}[region_type]
    (actual,) = estimator.predict(rgb, INTRINSICS, depth, **regions, distortion=coefficients, distortion_model=model)
    np.testing.assert_allclose(actual.pose.translation, CENTER, atol=1e-3)
    np.testing.assert_allclose(actual.box, box, atol=0 if regions else 2)
    (uncorrected,) = estimator.predict(rgb, INTRINSICS, depth, **regions)
    assert np.linalg.norm(uncorrected.pose.translation - CENTER) > 0.02


@pytest.mark.parametrize("scale", [0.5, 0.8, 1.25, 2])
def test_predict_rejects_intrinsics_of_another_resolution(estimator, scale):
    rgb, depth, _ = render_disks([CENTER])
    intrinsics = INTRINSICS * [[scale], [scale], [1]]
    with pytest.raises(UserError, match="resolution"):
        estimator.predict(rgb, intrinsics, depth)
    assert estimator.predict(rgb, intrinsics, depth, is_crop=True)
    rgb_pipeline = replace(estimator.pipeline, input_spec=InputSpec(PatchSpec(64, 1.3)))
    with pytest.raises(UserError, match="resolution"):
        Estimator(rgb_pipeline, {}, estimator.objects).predict(rgb, intrinsics)


def test_predict_accepts_crops(estimator):
    (rgb, depth, _), rng = render_disks([CENTER]), np.random.default_rng(0)
    windows = [(0, 0, 160, 120), (0, 0, 256, 192), *rng.integers([0, 0, 70, 60], [25, 18, 320, 240], (40, 4))]
    for left, top, right, bottom in windows:
        window, intrinsics = np.s_[top:bottom, left:right], INTRINSICS - [[0, 0, left], [0, 0, top], [0, 0, 0]]
        (actual,) = estimator.predict(rgb[window], intrinsics, depth[window])
        np.testing.assert_allclose(actual.pose.translation, CENTER, atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_predict_accepts_float16_depth_of_another_resolution(estimator):
    rgb, depth, _ = render_disks([CENTER])
    (actual,) = estimator.predict(rgb, INTRINSICS, np.float16(depth.repeat(2, axis=0).repeat(2, axis=1)))
    np.testing.assert_allclose(actual.pose.translation, CENTER, atol=1e-3)


def test_predict_rejects_lower_skew_millimeters_and_label_image(estimator):
    rgb, depth, labels = render_disks([CENTER, OTHER_CENTER])
    with pytest.raises(UserError, match=r"\[100.0, 284.0"):
        estimator.predict(rgb, INTRINSICS + np.diag([100, 0], -1), depth)
    with pytest.raises(UserError, match="divide by 1000"):
        estimator.predict(rgb, INTRINSICS, 1000 * depth)
    with pytest.raises(UserError, match=r"labels \[1, 2\]"):
        estimator.predict(rgb, INTRINSICS, depth, masks=[labels])


@pytest.mark.parametrize("objects", ["", "Disk", "disk, DISK"])
def test_predict_command_returns_pose_for_each_label_of_distorted_image(command, tmp_path, objects):
    write_frames(tmp_path, ["0"], [CENTER, OTHER_CENTER], LENSES["fisheye"])
    run_command(*command, "--mask=labels", f"--objects={objects}")
    translations = [pose["translation"] for pose in read_poses(tmp_path)["images"][0]["poses"]]
    np.testing.assert_allclose(translations, [CENTER, OTHER_CENTER], atol=1e-3)


def test_predict_command_keeps_other_frames_and_lists_failures(command, tmp_path):
    write_frames(tmp_path, ["1", "2", "3", "10", "11"])
    (tmp_path / "rgb/1.png").write_bytes((tmp_path / "rgb/1.png").read_bytes()[:200])
    (tmp_path / "depth/11.png").unlink()
    output, document = run_command(*command, status=2), read_poses(tmp_path)
    assert [entry["image"] for entry in document["images"]] == ["2.png", "3.png", "10.png"]
    assert [failure["image"] for failure in document["failures"]] == ["1.png", "11.png"]
    assert all(failure["error"] in output for failure in document["failures"]) and "depth/11.png" in output
    assert list_overlays(tmp_path) == ["10.jpg", "2.jpg", "3.jpg"]
    shutil.rmtree(tmp_path / "depth")
    (tmp_path / "depth").mkdir()
    assert "rgb/1.png cannot be read" in run_command(*command, status=2)
    assert read_poses(tmp_path) == document


def test_predict_files_writes_finished_frames_when_interrupted(command, tmp_path, monkeypatch):
    write_frames(tmp_path, "012")
    read_frame = prediction.FrameSequence.read_frame

    def read_or_interrupt(sequence, image_path, with_depth):
        if image_path.stem == "2":
            raise KeyboardInterrupt
        return read_frame(sequence, image_path, with_depth)

    monkeypatch.setattr(prediction.FrameSequence, "read_frame", read_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        posejax.predict_files(".", rgb="rgb", depth="depth", camera="camera.json", output_directory="out")
    document = read_poses(tmp_path)
    assert [entry["image"] for entry in document["images"] + document["failures"]] == ["0.png", "1.png", "2.png"]
    assert len(document["images"]) == 2 and "Interrupted" in document["failures"][0]["error"]


def test_predict_command_deletes_only_its_own_stale_overlays(command, tmp_path):
    write_frames(tmp_path, "012")
    run_command(*command)
    overlay_directory = tmp_path / "out/overlays"
    shutil.copy(overlay_directory / "1.jpg", overlay_directory / "copy.jpg")
    cv2.imwrite(str(overlay_directory / "2.jpg"), np.zeros((4, 4), np.uint8))
    run_command(*command[:2], "--rgb=rgb/0.png", *command[3:])
    assert list_overlays(tmp_path) == ["0.jpg", "2.jpg", "copy.jpg"]


def test_predict_command_deletes_stale_overlays_of_earlier_release(command, tmp_path):
    write_frames(tmp_path, "0")
    run_command(*command)
    document = {"units": "metres", "frame": "object to OpenCV camera", "images": [{"image": "5.png", "poses": []}]}
    (tmp_path / "out/poses.json").write_text(json.dumps(document))
    for name in ("5.jpg", "6.jpg"):
        cv2.imwrite(str(tmp_path / "out/overlays" / name), np.zeros((4, 4), np.uint8))
    run_command(*command)
    assert list_overlays(tmp_path) == ["0.jpg", "6.jpg"]
