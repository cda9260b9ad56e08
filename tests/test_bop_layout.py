"""Tests of BOP's datasets as they are published, and of their target lists."""

import shutil

import numpy as np
import pytest

from data_pipelines.layouts import TRAINING_SPLITS, detect_layout, open_dataset
from data_pipelines.sources import open_data_source
from posejax import check_dataset, train_model
from posejax.config.overrides import resolve_config
from posejax.types import UserError
from tests import bop_data
from tests.bop_data import EXACT_RESULTS, IMAGE_IDS, create_annotation, format_result, score_lines, write_scene
from tests.commands import run_command
from tests.layouts import edit_json, write_lines

SCENE = "test/000002"


@pytest.fixture
def root(tmp_path):
    return bop_data.write_dataset(tmp_path / "data")


def list_targets(dataset):
    return [(frame.image_id, object_id) for frame in dataset.frames for object_id in frame.count_targets()]


def test_open_dataset_defaults_to_primesense_split(root):
    (root / "test").rename(root / "test_primesense")
    for name in ("test_kinect", "val", "train_primesense", "train_pbr"):
        write_scene(root / name / "000002")
    for dataset in (open_dataset(root), open_dataset(root, "test")):
        assert (dataset.split, dataset.has_target_list) == ("test_primesense", True)
    assert open_dataset(root, TRAINING_SPLITS).split == "train_pbr"


def test_open_dataset_reads_cad_models(root):
    (root / "models").rename(root / "models_eval")
    assert "decimated" in " ".join(open_dataset(root).notes)
    bop_data.write_models(root / "models_cad", subdivide=True)
    model = open_dataset(root).objects[1]
    assert (len(model.mesh.faces), len(model.scoring_mesh.faces)) == (48, 12)


def test_open_dataset_reads_gray_tiff_images(root):
    shutil.rmtree(root / "test")
    write_scene(root / SCENE, color_name="gray", image_suffix=".tif")
    bop_data.write_depth_maps(root / SCENE / "depth", 999, suffix=".tif")
    dataset = open_dataset(root)
    np.testing.assert_array_equal(dataset.frames[0].read_rgb(), np.full((48, 64, 3), 93))
    np.testing.assert_allclose(dataset.frames[0].read_depth(), 0.999)
    assert dataset.image_width == 64


def test_open_dataset_selects_sensor(root):
    shutil.rmtree(root / "test")
    write_scene(root / SCENE, "_cam1", gray_level=10)
    bop_data.write_depth_maps(root / SCENE / "depth_cam1", 999)
    bop_data.write_json(root / SCENE / "scene_gt_info_cam1.json", dict.fromkeys(IMAGE_IDS, [{"visib_fract": 0.5}] * 3))
    frame = open_dataset(root).frames[0]
    assert (frame.read_rgb().max(), frame.instances[0].visible_fraction) == (13, 0.5)
    assert frame.read_depth().max() == pytest.approx(0.999)
    write_scene(root / SCENE, "_cam2", gray_level=20)
    with pytest.raises(UserError, match=r"test_cam1, test_cam2\. Select one with --split"):
        open_dataset(root)
    assert open_dataset(root, "test_cam2").frames[0].read_rgb().max() == 23
    write_scene(root / SCENE, "_photoneo", color_name="gray", gray_level=30)
    dataset = open_dataset(root)
    assert (dataset.split, dataset.has_target_list, dataset.frames[0].read_rgb().max()) == ("test_photoneo", True, 33)


def test_open_dataset_reads_split_without_labels(root, tmp_path):
    (root / SCENE / "scene_gt.json").unlink()
    edit_json(root / "test_targets_bop19.json", lambda targets: targets[0].update(inst_count=4))
    assert open_dataset(root, objects="1,8").frames[0].count_targets() == {1: 4, 8: 1}
    assert "no labels" in check_dataset(root, tmp_path / "check").summary[1]
    with pytest.raises(UserError, match="has no labels"):
        score_lines(root, EXACT_RESULTS)
    write_scene(root / "val/000001")
    assert (open_dataset(root).split, open_dataset(root, "test").has_labels) == ("val", False)


def test_open_dataset_applies_image_lists_to_single_scene(root):
    write_lines(root / "image_set/lmo_bop_test.txt", ["000007"])
    assert list_targets(open_dataset(root)) == [(7, 1), (7, 5), (7, 8)]
    write_lines(root / "image_set/lmo_test.txt", ["000003", "000007"])
    assert detect_layout(root)[1] == ["bop_test", "test", "test_bop"]
    assert score_lines(root, EXACT_RESULTS, protocols="linemod")["count"] == 6
    shutil.rmtree(root / "image_set")
    write_lines(root / "image_set/ape_test.txt", [3, 7])
    write_lines(root / "image_set/can_test.txt", [7])
    assert list_targets(open_dataset(root)) == [(3, 1), (7, 1), (7, 5)]


def add_target(**fields):
    target = {"scene_id": 2, "im_id": 3, "obj_id": 1, "inst_count": 1, **fields}
    return lambda root: edit_json(root / "test_targets_bop19.json", lambda targets: targets.append(target))


def edit_labels(mutate_labels):
    return lambda root: edit_json(root / SCENE / "scene_gt.json", mutate_labels)


def list_absent_detection_image(root):
    (root / "test_targets_bop19.json").unlink()
    bop_data.write_json(root / "test_targets_bop24.json", [{"scene_id": 2, "im_id": i} for i in (3, 4)])


@pytest.mark.parametrize(
    ("corrupt_dataset", "message"),
    [
        (edit_labels(lambda labels: labels.pop("7")), "scene 2, image 7, object 1, but the split has no such image"),
        (edit_labels(lambda labels: labels["7"].pop()), "image 7, object 8, but inst_count is 1 and the image has 0"),
        (add_target(scene_id=3), "scene 3, image 3"),
        (add_target(obj_id=9), "object 9, but there is no mesh"),
        (add_target(), "twice"),
        (list_absent_detection_image, "scene 2, image 4"),
        (lambda root: write_lines(root / "image_set/keyframe.txt", ["0002/000003", "0004/000001"]), "scene 4, image 1"),
    ],
)
def test_score_and_check_reject_absent_listed_target(root, tmp_path, corrupt_dataset, message):
    corrupt_dataset(root)
    with pytest.raises(UserError, match=message):
        score_lines(root, EXACT_RESULTS, split=detect_layout(root)[1][0])
    assert message in run_command("check", "--data", root, "--out", tmp_path / "check", status=2)


def test_score_keeps_target_with_nan_visible_fraction(root):
    infos = dict.fromkeys(IMAGE_IDS, [{"visib_fract": np.nan}] * 3)
    bop_data.write_json(root / SCENE / "scene_gt_info.json", infos)
    assert score_lines(root, EXACT_RESULTS, all_instances=True, protocols="bop19")["protocols"]["bop19"]["count"] == 9


def test_score_ignores_absent_targets_of_unselected_objects(root):
    add_target(scene_id=3)(root)
    metrics = score_lines(root, EXACT_RESULTS, objects="5", protocols="linemod")
    assert (metrics["count"], metrics["excluded_objects"]) == (3, [1, 8])
    assert score_lines(root, EXACT_RESULTS, all_instances=True, protocols="linemod")["count"] == 9


@pytest.mark.parametrize("convert_id", [str, float])
def test_open_dataset_accepts_target_ids_as_text_or_floats(root, convert_id):
    target = {"scene_id": 2, "im_id": 7, "obj_id": 5, "inst_count": 1}
    bop_data.write_json(root / "test_targets_bop19.json", [{key: convert_id(value) for key, value in target.items()}])
    assert list_targets(open_dataset(root)) == [(7, 5)]


@pytest.mark.parametrize(
    "rotation", [np.diag([2, 0.5, 1]), [[1, 0.2, 0], [0, 1, 0], [0, 0, 1]], np.full((3, 3), np.nan)]
)
def test_open_dataset_rejects_non_orthonormal_rotation(root, rotation):
    edit_labels(lambda labels: labels["7"][1].update(cam_R_m2c=np.ravel(rotation).tolist()))(root)
    with pytest.raises(UserError, match=r"scene_gt\.json, scene 2, image 7, object 5.*cam_R_m2c.*not orthonormal"):
        open_dataset(root)


@pytest.mark.parametrize(
    ("camera", "message"),
    [
        *(({"depth_scale": value}, f"depth_scale is {value}") for value in (0, -1, np.nan, np.inf, None)),
        ({"cam_K": [0.9, 0, 0.5, 0, 1.2, 0.5, 0, 0, 1]}, "in pixels"),
        ({"cam_K": [200, 200, 32, 24]}, r"cam_K is \[200, 200, 32, 24\]"),
    ],
)
def test_open_dataset_rejects_invalid_camera(root, camera, message):
    bop_data.write_depth_maps(root / SCENE / "depth", 999)
    edit_json(root / SCENE / "scene_camera.json", lambda cameras: cameras["7"].update(camera))
    with pytest.raises(UserError, match=rf"scene_camera\.json.*image 7.*{message}"):
        open_dataset(root)


@pytest.mark.parametrize(
    ("directory_name", "file_name", "options", "expected_recall"),
    [
        ("itodd", "a.csv", {}, 1),
        ("data", "a_itodd-test.csv", {}, 1),
        ("data", "a.csv", {"vsd_delta_mm": 5}, 1),
        ("data", "a.csv", {}, 0),
    ],
)
def test_score_selects_vsd_delta_by_dataset(tmp_path, directory_name, file_name, options, expected_recall):
    bop_data.write_models((root := tmp_path / directory_name) / "models")
    write_scene(root / SCENE, annotations={3: [create_annotation(1)]})
    # The plate covers columns 24 to 39. The estimate covers 31 to 46, and an occluder 10 mm in front of the plate hides
    # the 14 columns that they do not share. With a delta of 15 mm those are visible, and VSD is 14 / 23, above 0.5.
    depth_mm = np.where((np.arange(64) >= 31) & (np.arange(64) <= 39), 999, 989)
    bop_data.write_depth_maps(root / SCENE / "depth", depth_mm, [3])
    metrics = score_lines(root, [format_result(3, 1, (35, 0, 1000))], file_name, protocols="bop19", **options)
    assert metrics["bop19_average_recall_vsd"] == expected_recall


def test_read_training_splits_detects_leakage_with_repeated_poses_and_sensor_split(root):
    (root / "test").rename(root / "test_primesense")
    write_scene(root / "train/000000", annotations={3: [create_annotation(1)]})
    with pytest.raises(UserError, match="also in split test_primesense, as scene 2, image 3"):
        open_data_source(root).read_training_splits(resolve_config({}).data)


def test_train_model_rejects_default_split_that_eval_also_reads(tmp_path):
    bop_data.write_models(object_directory := tmp_path / "data/ape", [1])
    (object_directory / "obj_000001.ply").rename(object_directory / "mesh.ply")
    write_lines(object_directory / "data/rot0.rot", ["3 3", *bop_data.IDENTITY])
    write_lines(object_directory / "data/tra0.tra", ["1 3", 0, 0, 100])
    with pytest.raises(UserError, match=r"would read the same frames.*data\.splits=all"):
        train_model(tmp_path / "run", data=tmp_path / "data", steps=1)
    assert not (tmp_path / "run").exists()
