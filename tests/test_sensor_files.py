"""Tests of reading images, depth maps, masks and sequences of them, and of storing depth in patches."""

import json

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from data_pipelines.demo_objects import create_demo_objects
from data_pipelines.io import images
from data_pipelines.io.sequences import FrameSequence
from data_pipelines.records.extraction import extract_records
from data_pipelines.silhouettes import render_visible_mask
from posejax import UserError
from posejax.inputs.calibrated_frames import create_calibrated_frame
from posejax.inputs.frames import read_images
from posejax.inputs.patches import Window, attach_depths, extract_patch
from posejax.types import Frame, Instance, Pose

RGB = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
MILLIMETERS = np.random.default_rng(1).integers(600, 1400, (48, 64), np.uint16)
METERS = np.float32(MILLIMETERS / 1000)
INTRINSICS = np.array([[60.0, 0, 32], [0, 60, 24], [0, 0, 1]])


def save_array(path, values):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        assert cv2.imwrite(str(path), values)


def open_sequence(directory, camera_fields=None, **options):
    (directory / "camera.json").write_text(json.dumps({"K": INTRINSICS.tolist()} | (camera_fields or {})))
    return FrameSequence(directory / "rgb", directory / "camera.json", **options)


def read_sequence_depth(directory, name, values, camera_fields=None, depth_scale=None):
    save_array(directory / "rgb/0.png", RGB)
    save_array(directory / "depth" / name, values)
    sequence = open_sequence(directory, camera_fields, depth=directory / "depth", depth_scale=depth_scale)
    return sequence.read_frame(sequence.image_paths[0]).depth


@pytest.mark.parametrize(
    ("name", "values", "camera_fields"),
    [
        ("0.png", MILLIMETERS, {}),
        ("0.png", MILLIMETERS * 10, {"depth_scale": 0.1}),
        ("0.png", MILLIMETERS, {"depth_scale": 0.0010000000474974513}),
        ("0.png", MILLIMETERS * 4, {"depth_units": 0.00025}),
        ("0.png", MILLIMETERS, {"depth_scale": 1000.0}),
        ("0.png", MILLIMETERS * 5, {"DepthMapFactor": 5000}),
        ("0.png", MILLIMETERS * 10, {"depth": {"scale": 0.0001}}),
        ("0.pgm", MILLIMETERS, {}),
        ("0.tiff", METERS, {}),
        ("0.tiff", METERS, {"depth_scale": 1}),
        ("0.tiff", METERS, {"depth_scale": 1000}),
        ("0.tiff", np.float32(MILLIMETERS), {}),
        ("0.pfm", METERS, {}),
        ("0.npy", METERS, {}),
        ("0.npy", np.float64(METERS)[..., None], {}),
        ("0.npy", np.dstack([METERS] * 3), {}),
        ("0.npy", np.asfortranarray(MILLIMETERS.astype(">i4")), {}),
        ("depth_000.png", MILLIMETERS, {}),
    ],
)
def test_read_frame_converts_depth_to_meters(tmp_path, name, values, camera_fields):
    depth = read_sequence_depth(tmp_path, name, values, camera_fields)
    assert depth.dtype == np.float32
    np.testing.assert_allclose(depth, METERS, rtol=1e-6)


@pytest.mark.parametrize("background", [np.nan, np.inf, -1, 1e10, 1000])
def test_read_frame_infers_meters_despite_renderer_background(tmp_path, background):
    values = np.pad(METERS[20:30, 20:30], ((20, 18), (20, 34)), constant_values=background)
    depth = read_sequence_depth(tmp_path, "0.npy", values)
    np.testing.assert_array_equal(depth[20:30, 20:30], METERS[20:30, 20:30])
    assert depth[0, 0] == (1000 if background == 1000 else 0)


@pytest.mark.parametrize(
    ("name", "values", "options", "message"),
    [
        ("0.npy", METERS * 100, {}, "unit is ambiguous.*--depth-scale"),
        ("0.npy", METERS, {"camera_fields": {"depth_scale": 0.1}}, "implausible.*depth_scale = 0.1"),
        ("0.png", MILLIMETERS, {"depth_scale": 0.001}, "implausible.*depth_scale = 0.001"),
        ("0.png", MILLIMETERS, {"depth_scale": np.nan}, "depth_scale must be positive and finite, got nan"),
        ("0.png", MILLIMETERS, {"depth_scale": np.inf}, "depth_scale must be positive and finite, got inf"),
        ("0.png", np.dstack([MILLIMETERS] * 3), {}, "has 3 channels"),
        ("0.png", RGB[..., 0], {}, "8-bit"),
        ("0.png", MILLIMETERS[:36], {}, "aspect ratio"),
        ("0.npy", np.array([[None]]), {}, "0.npy cannot be read"),
    ],
)
def test_read_frame_rejects_ambiguous_or_invalid_depth(tmp_path, name, values, options, message):
    with pytest.raises(UserError, match=message):
        read_sequence_depth(tmp_path, name, values, **options)


def test_read_frame_lists_supported_formats_for_exr(tmp_path):
    (tmp_path / "depth").mkdir()
    (tmp_path / "depth/0.exr").write_bytes(b"v/1\x01\x02\0\0\0channels\0chlist\0")
    with pytest.raises(UserError, match=r"0.exr.*PNG.*TIFF.*\.npy"):
        read_sequence_depth(tmp_path, "1.png", MILLIMETERS)


def test_read_depth_preserves_counts_of_pgm_with_smaller_maximum(tmp_path):
    (tmp_path / "0.pgm").write_bytes(b"P5 64 48 10000\n" + MILLIMETERS.astype(">u2").tobytes())
    np.testing.assert_allclose(images.read_depth(tmp_path / "0.pgm", 0.001), METERS, rtol=1e-6)


@pytest.mark.parametrize("size", [(16, 12), (25, 19), (192, 144)])
def test_depth_of_another_resolution_is_resampled_as_by_pillow(tmp_path, size):
    depth = cv2.resize(METERS, size)
    expected = np.asarray(Image.fromarray(depth).resize((64, 48), Image.Resampling.NEAREST))
    np.testing.assert_array_equal(read_sequence_depth(tmp_path, "0.npy", depth), expected)
    np.testing.assert_array_equal(create_calibrated_frame(RGB, INTRINSICS, depth).depth, expected)
    frame = Frame(0, 0, INTRINSICS, (), lambda: RGB, lambda: depth)
    np.testing.assert_array_equal(read_images(frame, with_depth=True)[1], expected)
    pose, mesh = Pose(np.eye(3), np.array([0, 0, 0.4])), create_demo_objects()[1].mesh
    assert render_visible_mask(frame, pose, mesh).shape == (48, 64)


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".jpg"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
def test_readers_apply_exif_orientation(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    rgb = cv2.GaussianBlur(RGB, (0, 0), 2)
    options = {"quality": 100, "subsampling": 0} if suffix == ".jpg" else {}
    Image.fromarray(rgb).save(path := tmp_path / f"0{suffix}", exif=exif, **options)
    rotate = {2: np.fliplr, 3: lambda x: np.rot90(x, 2), 6: lambda x: np.rot90(x, -1), 8: np.rot90}[orientation]
    np.testing.assert_allclose(images.read_rgb(path), rotate(rgb).astype(int), atol=4)
    assert images.read_width(path) == rotate(rgb).shape[1]
    Image.fromarray(MILLIMETERS).save(tmp_path / "depth.png", exif=exif)
    np.testing.assert_array_equal(images.read_depth(tmp_path / "depth.png", 1), rotate(MILLIMETERS))


@pytest.mark.parametrize(
    ("name", "scale"), [("12.png", np.uint16(16)), ("16.pgm", np.uint16(256)), ("f.tiff", 1 / 255)]
)
def test_read_rgb_scales_high_precision_gray(tmp_path, name, scale):
    save_array(tmp_path / name, np.float32(RGB[..., 0] * scale) if scale < 1 else RGB[..., 0] * scale)
    np.testing.assert_allclose(images.read_rgb(tmp_path / name)[..., 1], RGB[..., 0].astype(int), atol=1)


def test_frame_sequence_lists_every_image_in_numeric_order(tmp_path):
    names = ["1.25.png", "1.5.jpg", "2.bmp", "3.webp", "10.JPG", "a9.ppm", "a10.tif"]
    for name in names:
        save_array(tmp_path / "rgb" / name, RGB)
    (tmp_path / "rgb/timestamps.txt").touch()
    (tmp_path / "rgb/b.heic").touch()
    sequence = open_sequence(tmp_path)
    assert [path.name for path in sequence.image_paths] == [*names, "b.heic"]
    with pytest.raises(UserError, match=r"b.heic.*PNG, JPEG"):
        sequence.read_frame(sequence.image_paths[-1])


def test_read_masks_matches_bop_instance_files(tmp_path):
    for name in ("rgb/000001.png", "rgb/000002.png"):
        save_array(tmp_path / name, RGB)
    for row, stem in enumerate(("000001_000000", "000001_000001", "000002_000000")):
        save_array(tmp_path / f"masks/{stem}.png", np.uint8(np.indices((48, 64))[0] == row) * 255)
    sequence = open_sequence(tmp_path, masks=[tmp_path / "masks"])
    groups = [sequence.read_masks(path, (48, 64))[0] for path in sequence.image_paths]
    assert [[mask[:, 0].argmax() for mask in group] for group in groups] == [[0, 1], [2]]


@pytest.mark.parametrize("name", ["gray.png", "16.png", "color.png", "palette.png", "labels.npy"])
def test_read_instance_masks_splits_label_image(tmp_path, name):
    labels = np.zeros((48, 64), np.uint8)
    labels[5:20, 5:30], labels[10:40, 30:50] = 1, 2
    colors = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]])
    if name == "palette.png":
        (image := Image.fromarray(labels)).putpalette(colors.tobytes())
        image.save(tmp_path / name)
    else:
        save_array(tmp_path / name, {"16.png": labels * np.uint16(1000), "color.png": colors[labels]}.get(name, labels))
    np.testing.assert_array_equal(images.read_instance_masks(tmp_path / name), [labels == 1, labels == 2])


@pytest.mark.parametrize("sigma", [0.5, 2, 5])
@pytest.mark.parametrize("name", ["soft.png", "soft.jpg", "cutout.png", "probabilities.npy"])
def test_read_instance_masks_keeps_soft_mask_whole(tmp_path, name, sigma):
    soft_mask = cv2.GaussianBlur(cv2.circle(np.zeros((48, 64), np.uint8), (30, 24), 15, 255, -1), (0, 0), sigma)
    encodings = {"cutout.png": RGB * (soft_mask > 127)[..., None], "probabilities.npy": soft_mask / 255}
    save_array(tmp_path / name, encodings.get(name, soft_mask))
    (mask,) = images.read_instance_masks(tmp_path / name)
    assert mask[24, 30] and not mask[0, 0]


def test_read_mask_ignores_artifacts_of_lossy_webp(tmp_path):
    mask = cv2.circle(np.zeros((48, 64), np.uint8), (30, 24), 15, 255, -1)
    Image.fromarray(mask).save(tmp_path / "mask.webp")
    np.testing.assert_array_equal(images.read_mask(tmp_path / "mask.webp"), mask > 0)


@pytest.mark.parametrize("far_depth", [65.535, 1e4, 1e10, 3e38])
@pytest.mark.parametrize("far_pixels", [np.s_[2, 3], np.s_[:, :36]], ids=["pixel", "background"])
def test_patch_depth_is_independent_of_far_pixels(far_depth, far_pixels):
    depth, expected_depth, box = METERS.copy(), METERS.copy(), np.array([20.0, 14, 20, 20])
    depth[far_pixels], expected_depth[far_pixels] = far_depth, 0
    patch = extract_patch(Window(0, 0, 64, 48), RGB, depth, None, INTRINSICS, box, 1)
    compiled_patch = jax.jit(attach_depths)(patch, depth, jnp.zeros_like(depth))  # as in an export
    for actual in (patch, compiled_patch):
        np.testing.assert_allclose(actual.depth * actual.depth_unit, expected_depth, atol=2e-5)


def test_training_record_is_independent_of_far_pixel():
    instance = Instance(1, Pose(np.eye(3), np.array([0, 0, 0.6])), read_mask=lambda: np.ones((48, 64), bool))
    records = []
    for value in (0, 1e4):
        depth = METERS.copy()
        depth[15, 20] = value
        frame = Frame(0, 0, INTRINSICS, (instance,), lambda: RGB, depth.copy)
        records += extract_records(frame, create_demo_objects(), 32, 2.0)
    np.testing.assert_equal(*records)


def test_patch_keeps_depth_of_distant_object():
    patch = extract_patch(Window(0, 0, 64, 48), RGB, 40 * METERS, None, INTRINSICS, np.array([20.0, 14, 20, 20]), 1)
    np.testing.assert_allclose(patch.depth * patch.depth_unit, 40 * METERS, atol=5e-4)


def test_patch_stores_float16_depth():
    depth = METERS.astype(np.float16)
    patch = extract_patch(Window(0, 0, 64, 48), RGB, depth, None, INTRINSICS, np.array([20.0, 14, 20, 20]), 1)
    np.testing.assert_allclose(patch.depth * patch.depth_unit, np.float32(depth), atol=2e-5)
