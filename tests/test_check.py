"""Tests of label validation in `posejax check` and before training."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image

from data_pipelines.io.meshes import read_mesh, write_mesh
from data_pipelines.layouts import detect_layout, open_dataset
from data_pipelines.validation.diagnosis import diagnose_labels
from posejax.types import Pose
from tests.commands import TRAIN, run_command
from tests.layouts import edit_json

FLIP_YZ, FLIP_Y = np.diag([1.0, -1, -1]), np.diag([1.0, -1, 1])


@pytest.fixture
def dataset_root(demo_data, tmp_path):
    """Return a copy of `demo_data` whose training split is its 12 test frames."""
    root = shutil.copytree(demo_data, tmp_path / "mes données", ignore=shutil.ignore_patterns("train"))
    (root / "test").rename(root / "train")
    return root


def create_pose_editor(transform_pose):
    def edit_poses(scene_annotations):
        for annotation in (annotation for annotations in scene_annotations.values() for annotation in annotations):
            rotation, translation = transform_pose(
                np.reshape(annotation["cam_R_m2c"], (3, 3)), np.array(annotation["cam_t_m2c"])
            )
            annotation.update(cam_R_m2c=rotation.ravel().tolist(), cam_t_m2c=translation.tolist())

    return lambda root: edit_json(root / "train/000000/scene_gt.json", edit_poses)


def create_camera_editor(**overrides):
    def edit_cameras(scene_cameras):
        for camera in scene_cameras.values():
            camera.update(overrides)

    return lambda root: edit_json(root / "train/000000/scene_camera.json", edit_cameras)


def create_mesh_editor(vertex_transform):
    def edit_mesh(root):
        mesh = read_mesh(root / "models/obj_000001.ply", 1)
        write_mesh(root / "models/obj_000001.ply", replace(mesh, vertices=mesh.vertices @ vertex_transform.T), 1)
        (root / "models/models_info.json").unlink()

    return edit_mesh


MESH_FILE, CAMERA_FILE, POSE_FILE = "obj_000001.ply", "scene_camera.json", "scene_gt.json"
# Error name -> (function that injects the error into a dataset, expected file name, expected message fragment)
LABEL_ERRORS = {
    "meters": (create_mesh_editor(np.eye(3) / 1000), MESH_FILE, "are in millimeters"),
    "centimeters": (create_mesh_editor(np.eye(3) / 10), MESH_FILE, "Multiply the mesh vertices by 10."),
    "y up": (create_mesh_editor(np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])), MESH_FILE, "by (x, -z, y)"),
    "depth scale": (create_camera_editor(depth_scale=10), CAMERA_FILE, "Divide depth_scale by 10,"),
    "resolution": (create_camera_editor(cam_K=[800, 0, 319.5, 0, 800, 239.5, 0, 0, 1]), CAMERA_FILE, "about 640 x 480"),
    "column-major": (create_camera_editor(cam_K=[400, 0, 0, 0, 400, 0, 159.5, 119.5, 1]), CAMERA_FILE, "row by row"),
    "transposed": (create_pose_editor(lambda r, t: (r.T, t)), POSE_FILE, "are transposed"),
    "inverted": (create_pose_editor(lambda r, t: (r.T, -r.T @ t)), POSE_FILE, "Invert them"),
    "mirrored": (create_pose_editor(lambda r, t: (FLIP_Y @ r, t)), POSE_FILE, "is mirrored"),
    "left-handed": (create_pose_editor(lambda r, t: (FLIP_Y @ r @ FLIP_Y, FLIP_Y @ t)), POSE_FILE, "mirrored in y"),
    "opengl": (create_pose_editor(lambda r, t: (FLIP_YZ @ r, FLIP_YZ @ t)), POSE_FILE, "poses are in OpenGL"),
    "opengl rotations": (create_pose_editor(lambda r, t: (FLIP_YZ @ r, t)), POSE_FILE, "rotations are in OpenGL"),
    "translation unit": (create_pose_editor(lambda r, t: (r, t / 1000)), POSE_FILE, "Multiply them by 1000."),
    "offset": (create_pose_editor(lambda r, t: (r, t + np.array([0, 130, 0]))), POSE_FILE, "no candidate label error"),
}


@pytest.mark.parametrize("error_name", LABEL_ERRORS)
def test_check_and_train_report_label_error_and_file(dataset_root, tmp_path, error_name):
    inject_error, expected_file_name, expected_fragment = LABEL_ERRORS[error_name]
    inject_error(dataset_root)
    for command in (["check"], TRAIN):
        output = run_command(*command, "--data", dataset_root, "--out", tmp_path / command[0], status=2)
        error_message = output.split("Error: ")[1]
        assert expected_file_name in error_message and expected_fragment in error_message.splitlines()[0]
    assert not (tmp_path / "train").exists()


def test_check_draws_corrected_outline_on_object(dataset_root, tmp_path):
    frames = open_dataset(dataset_root, "train").frames
    mask_union = np.any([instance.read_mask() for frame in frames for instance in frame.instances], axis=0)
    LABEL_ERRORS["opengl"][0](dataset_root)
    assert "train_object_1.jpg" in run_command("check", "--data", dataset_root, "--out", tmp_path / "out", status=2)
    red, green, _ = np.asarray(Image.open(tmp_path / "out/train_object_1.jpg"), int)[::3, 960::3].transpose(2, 0, 1)
    assert np.sum(green - red > 80) > 20 and mask_union[green - red > 80].mean() > 0.7


@pytest.mark.parametrize("missing_directory", ["depth", "mask_visib"])
def test_check_detects_label_error_with_only_masks_or_only_depth(dataset_root, tmp_path, missing_directory):
    shutil.rmtree(dataset_root / "train/000000" / missing_directory)
    assert "No label error" in run_command("check", "--data", dataset_root, "--out", tmp_path / "out")
    LABEL_ERRORS["transposed"][0](dataset_root)
    assert "transposed" in run_command("check", "--data", dataset_root, "--out", tmp_path / "out", status=2)


def test_check_reports_missing_and_invalid_data_without_modifying_dataset(dataset_root, tmp_path):
    scene_directory = dataset_root / "train/000000"
    trimesh.creation.box((30, 40, 120)).export(dataset_root / "models/obj_000007.ply")
    Image.new("L", (320, 240)).save(scene_directory / "mask_visib/000001_000000.png")
    single_pixel_mask = np.arange(320 * 240).reshape(240, 320) == 38_560
    Image.fromarray(single_pixel_mask).save(scene_directory / "mask_visib/000002_000000.png")
    Image.new("I;16", (320, 240)).save(scene_directory / "depth/000003.png")
    edit_json(scene_directory / POSE_FILE, lambda annotations: annotations["4"][0].update(cam_t_m2c=[900, 0, 500]))
    create_pose_editor(lambda r, t: (1.014 ** (1 / 3) * r, t))(dataset_root)
    expected_mtimes = {path: path.stat().st_mtime_ns for path in dataset_root.rglob("*")}
    output = run_command("check", "--data", dataset_root, "--out", tmp_path / "out")
    for expected_fragment in (
        "models_info.json does not describe obj_000007 (130 mm)",
        "models_eval has no meshes",
        "2 without measured depth (first in scene 0, image 3)",
        "2 with no mask on the posed mesh (first in scene 0, image 1)",
        "1 outside the image (first in scene 0, image 4)",
    ):
        assert expected_fragment in output
    assert {path: path.stat().st_mtime_ns for path in dataset_root.rglob("*")} == expected_mtimes
    (tmp_path / "empty").mkdir()
    assert "holds no data set" in run_command("check", "--data", tmp_path / "empty", status=2)


def test_check_rejects_instance_count_above_limit(dataset_root):
    pose_path = dataset_root / "train/000000/scene_gt.json"
    original_annotations = json.loads(pose_path.read_text())
    edit_json(pose_path, lambda annotations: annotations.update({"0": original_annotations["0"] * 501}))
    (dataset_root / "train/000000/scene_gt_info.json").unlink()
    assert "The limit is 1,000" in run_command("check", "--data", dataset_root, status=2)


def transpose_rotations(frame):
    instances = [
        replace(instance, pose=Pose(instance.pose.rotation.T, instance.pose.translation))
        for instance in frame.instances
    ]
    return replace(frame, instances=instances)


@pytest.mark.parametrize(
    "dataset_path",
    ["lmcat", "lmo", "layouts/Linemod_preprocessed", "layouts/YCB_Video_Dataset", "layouts/linemod_original"],
)
def test_diagnose_labels_accepts_real_labels_and_detects_transposed_rotations(real_data, dataset_path):
    for split in detect_layout(real_data / dataset_path)[1]:
        dataset = open_dataset(real_data / dataset_path, split)
        assert [diagnostic.message for diagnostic in diagnose_labels(dataset) if diagnostic.message] == []
    has_depth = dataset.frames[0].read_depth is not None  # This copy of LM-O has neither depth maps nor masks.
    transposed_dataset = replace(dataset, frames=[transpose_rotations(frame) for frame in dataset.frames])
    assert any("transposed" in diagnostic.message for diagnostic in diagnose_labels(transposed_dataset)) == has_depth
