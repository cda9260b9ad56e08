"""Tests of the camera file reader, with seeded random cameras in the formats of common tools."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml

from data_pipelines.io.camera_files import CameraFile
from posejax import UserError
from tests.test_distortion import project_with_opencv

PLAIN = {"fx": 572.4, "fy": 573.6, "cx": 325.3, "cy": 242.0}
SIZE = {"width": 640, "height": 480}
COEFFICIENT_NAMES = ["k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4"]


def read_camera(path, content=None, shape=(480, 640, 3)):
    if content is not None:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return CameraFile(path).get_camera(Path("000007.png"), shape)


def write_with_opencv(path, matrix, coefficients, is_fisheye):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    fields = {"image_width": 640, "image_height": 480, "camera_matrix": matrix, "fisheye_model": int(is_fisheye)}
    for key, value in (fields | {"distortion_coefficients": np.array(coefficients)}).items():
        storage.write(key, value)
    storage.release()


def create_documents(matrix, coefficients, is_fisheye):
    """Return the text of the camera by file name."""
    (fx, _, cx), (_, fy, cy), _ = rows = matrix.tolist()
    scalars, flat_matrix = {"fx": fx, "fy": fy, "cx": cx, "cy": cy}, matrix.ravel().tolist()
    named = dict(zip(["k1", "k2", "k3", "k4"] if is_fisheye else COEFFICIENT_NAMES, coefficients))
    model = {"distortion_model": "equidistant" if is_fisheye else "plumb_bob"}
    message = yaml.safe_dump(SIZE | model | {"k": flat_matrix, "d": coefficients, "roi": {"width": 0, "height": 0}})
    kalibr = {"camera_model": "pinhole", "intrinsics": [fx, fy, cx, cy], "resolution": [640, 480]}
    realsense_model = "distortion.kannala_brandt4" if is_fisheye else "distortion.brown_conrady"
    orb_slam = scalars | named | {"type": "KannalaBrandt8" if is_fisheye else "PinHole"}
    nerfstudio = {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "w": 640, "h": 480} | named
    documents = {
        "echo.yaml": f"{message}---\n{message}---\nwidth: [",
        "echo.txt": f"{message}---\n",
        "kalibr.yaml": yaml.safe_dump({"cam0": kalibr | model | {"distortion_coeffs": coefficients}}),
        "orb_slam.yaml": "%YAML:1.0\n" + yaml.safe_dump({f"Camera.{key}": value for key, value in orb_slam.items()}),
        "realsense.json": {"fx": fx, "fy": fy, "ppx": cx, "ppy": cy, "model": realsense_model, "coeffs": coefficients},
        "transforms.json": nerfstudio | {"camera_model": "OPENCV_FISHEYE" if is_fisheye else "OPENCV"},
        "flat.json": scalars | named | model,
        "nested.json": {"color": {"intrinsics": scalars, "distortion": named | model}, "depth": PLAIN},
        "scene_camera.json": {"7": {"cam_K": flat_matrix, "cam_dist": coefficients} | model},
    }
    for key in ("D", "dist", "distCoeffs", "dist_coeff", "distortion", "Distortion_Parameters", "kc"):
        documents[f"{key}.json"] = {"mtx": rows, key: [coefficients]} | model
    return documents


@pytest.mark.parametrize("seed", range(8))
def test_camera_file_reads_random_camera_from_every_format(tmp_path, seed):
    rng, is_fisheye = np.random.default_rng(seed), seed % 4 == 0
    (fx, fy), (cx, cy) = rng.uniform(400, 900) * rng.uniform(0.98, 1.02, 2), rng.normal([320, 240], 8)
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    coefficients = (rng.normal(0, 0.05, [4, 5, 8, 12][seed % 4]) * 10.0 ** rng.integers(-5, 1)).tolist()
    for name, content in create_documents(matrix, coefficients, is_fisheye).items():
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    for suffix in ("xml", "yml", "json"):
        write_with_opencv(tmp_path / f"opencv.{suffix}", matrix, coefficients, is_fisheye)
    np.savez(tmp_path / "calibration.npz", mtx=matrix, dist=coefficients, fisheye=is_fisheye)
    points = np.column_stack([rng.uniform(-0.5, 0.5, (9, 2)), np.ones(9)])
    expected = project_with_opencv(points, np.eye(3), "fisheye" if is_fisheye else "opencv", coefficients).T
    for path in tmp_path.iterdir():
        camera = read_camera(path)
        np.testing.assert_allclose(camera.intrinsics, matrix, rtol=1e-12, err_msg=path.name)
        actual = camera.distortion.distort_points(*points.T[:2])
        np.testing.assert_allclose(actual, expected, atol=1e-12, err_msg=path.name)


@pytest.mark.parametrize("seed", range(4))
def test_camera_file_gives_valid_camera_or_user_error_for_corrupted_file(tmp_path, seed):
    rng, matrix = np.random.default_rng(seed), np.array([[600.0, 0, 320], [0, 610, 240], [0, 0, 1]])
    tokens = ["", "null", "[]", "{}", '"x"', "NaN", "-1", "1e999", "true", "[[1], 2]", '{"data": 1}', "0"]
    for name, content in create_documents(matrix, [0.1, -0.2, 0.001, 0.002], seed % 2).items():
        words = (content if isinstance(content, str) else json.dumps(content, separators=(" , ", " : "))).split(" ")
        for _ in range(12):
            corrupted_words = list(words)
            corrupted_words[rng.integers(len(words))] = rng.choice(tokens)
            try:
                intrinsics = read_camera(tmp_path / name, " ".join(corrupted_words)).intrinsics
            except UserError as error:
                assert name in str(error)
            else:
                np.testing.assert_array_equal(intrinsics[[0, 1, 1, 2], [0, 0, 1, 2]], [600, 0, 610, 1])


@pytest.mark.parametrize(
    "text",
    [
        "600 610 320.5 240",
        "600 0 320.5 0\n0 610 240 0\n0 0 1 0\n0 0 0 1",
        "K = [600,0,320.5;0,610,240;0,0,1];",
        "array([[600., 0., 320.5],\n [0., 610., 240.],\n [0., 0., 1.]])",
        "sep=;\nCamera matrix\n600;0;320,5\n0;610;240\n0;0;1\n;;",
        "fx,fy,cx,cy\n600,610,320.5,240",
        "cy,cx,fy,fx\n240,320.5,610,600",
        "fx;fy;cx;cy\npx;px;px;px\n600;610;320,5;240",
        "# Number of cameras: 1\n1 PINHOLE 640 480 600 610 321 240.5",
        "fx = 600\nfy = 610\ncx = 320.5\ncy = 240",
    ],
)
def test_camera_file_reads_text_matrix(tmp_path, text):
    assert read_camera(tmp_path / "K.txt", text).intrinsics.tolist() == [[600, 0, 320.5], [0, 610, 240], [0, 0, 1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN | {"depth_scale": -1}, "depth_scale must be positive, got -1"),
        (PLAIN | {"depth_scale": 0}, "depth_scale must be positive, got 0"),
        (PLAIN | {"depth_scale": np.nan}, "depthscale must be finite, got nan"),
        (PLAIN | {"D": [np.nan, 0, 0, 0, 0]}, "d must be finite"),
        (PLAIN | {"fx": 0.001}, "0.001"),
        (PLAIN | {"fx": 4.2, "fy": 4.2}, "fx = 4.2 is implausible"),
        ({"K": [572, 0, 325, 100, 573, 242, 0, 0, 1]}, "100"),
        (PLAIN | {"D": [0.1, 0.05, 0.04, 0.02]}, "Add distortion_model"),
        (PLAIN | {"k1": 0.1, "k2": 0, "k3": 0, "k4": 0.1}, "Add distortion_model"),
        (PLAIN | {"distortion": {"alpha": 0.5}}, "alpha"),
        (PLAIN | {"distortion_model": "fov", "d": [0.9]}, "'fov' is not supported"),
        ({"cam0": {"camera_model": "ds", "intrinsics": [0.1, 0.5, 300, 300, 320, 240]}}, "6 numbers"),
        ({"cam0": PLAIN, "cam1": PLAIN}, "several cameras: cam0, cam1"),
        ({"8": PLAIN}, "no entry for 000007.png"),
    ],
)
def test_camera_file_rejects_invalid_or_ambiguous_values(tmp_path, content, message):
    with pytest.raises(UserError, match=f"camera.json.*{message}"):
        read_camera(tmp_path / "camera.json", content)


@pytest.mark.parametrize("stated_size", [{}, SIZE])
@pytest.mark.parametrize("center", [(630, 350), (406.6, 302.6), (424, 238), (160, 121), (256, 192), (965, 545)])
def test_camera_file_rejects_intrinsics_of_another_resolution(tmp_path, center, stated_size):
    content = PLAIN | stated_size | dict(zip(("cx", "cy"), center))
    with pytest.raises(UserError, match=f"cx = {center[0]}.* resolution"):
        read_camera(tmp_path / "camera.json", content)
    assert read_camera(tmp_path / "camera.json", content | {"is_crop": True}).intrinsics[0, 2] == center[0]


def test_camera_file_rejects_number_in_parentheses(tmp_path):
    with pytest.raises(UserError, match="k1 must be numeric"):
        read_camera(tmp_path / "camera.csv", "fx,fy,cx,cy,k1\n600,610,320,240,(0.25)")


def test_camera_file_accepts_crop_with_stated_size(tmp_path):
    content = PLAIN | {"cx": -20, "cy": 190, "width": 320, "height": 240}
    assert read_camera(tmp_path / "camera.json", content, (240, 320, 3)).intrinsics[0, 2] == -20


def test_camera_file_applies_ros_binning_and_region_of_interest(tmp_path):
    roi = {"x_offset": 100, "y_offset": 40, "width": 400, "height": 300}
    content = SIZE | {"K": [600, 0, 320.5, 0, 600, 240.5, 0, 0, 1], "binning_x": 2, "binning_y": 2, "roi": roi}
    camera = read_camera(tmp_path / "camera.json", content, (150, 200, 3))
    assert camera.intrinsics.tolist() == [[300, 0, 110], [0, 300, 100], [0, 0, 1]]


@pytest.mark.parametrize("template", ["[{}]", "{{<<: [{}]}}"])
def test_camera_file_bounds_yaml_alias_expansion(tmp_path, template):
    lines = [f"a{i + 1}: &a{i + 1} " + template.format(", ".join([f"*a{i}"] * 20)) for i in range(5)]
    with pytest.raises(UserError, match="aliases expand"):
        read_camera(tmp_path / "camera.yaml", "\n".join(["a0: &a0 {x: 1}", *lines, "K: *a5"]))


def test_camera_file_reads_yaml_aliases(tmp_path):
    text = "common: &common {fx: 600, cx: 320, cy: 240}\ncolor: {<<: *common, fy: 610}"
    assert read_camera(tmp_path / "camera.yaml", text).intrinsics.tolist() == [[600, 0, 320], [0, 610, 240], [0, 0, 1]]
