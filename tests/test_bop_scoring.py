"""Tests of BOP's detection task, of submissions, and of the messages for results that do not fit the data."""

import json
import shutil

import numpy as np
import pytest
from scipy.io import savemat
from scipy.spatial.transform import Rotation

from data_pipelines.detections import GroundTruthDetector
from data_pipelines.layouts import open_dataset
from posejax import compare_evaluations, evaluate_run, score_results
from posejax.evaluation.average_precision import compute_average_precision
from posejax.evaluation.bop_names import format_submission_name
from posejax.evaluation.results import read_results
from posejax.types import UserError
from tests import bop_data, vectors
from tests.bop_data import (
    EXACT_RESULTS,
    IMAGE_IDS,
    OBJECT_IDS,
    TRANSLATIONS,
    create_annotation,
    format_result,
    score_lines,
    write_json,
)
from tests.commands import run_command
from tests.layouts import edit_json, write_image, write_lines

FAR_TRANSLATION = (0, 400, 1000)


@pytest.fixture
def root(tmp_path):
    return bop_data.write_dataset(tmp_path / "data")


@pytest.fixture
def detection_root(tmp_path):
    """Return a dataset whose detection task has 3 visible instances of object 1, and 1 of object 5."""
    bop_data.write_models((root := tmp_path / "data") / "models")
    annotations = {
        3: [create_annotation(1), create_annotation(1, TRANSLATIONS[5]), create_annotation(1, TRANSLATIONS[8])],
        7: [create_annotation(1), create_annotation(5)],
        9: [],
        20: [create_annotation(1), create_annotation(8)],  # It is not listed.
    }
    bop_data.write_scene(root / "test/000002", annotations=annotations)
    fractions = {3: [1, 0.1, 0.09], 7: [1, 1], 9: [], 20: [1, 1]}
    infos = {image_id: [{"visib_fract": value} for value in values] for image_id, values in fractions.items()}
    write_json(root / "test/000002/scene_gt_info.json", infos)
    write_json(root / "test_targets_bop24.json", [{"scene_id": 2, "im_id": image_id} for image_id in (3, 7, 9)])
    return root


def test_score_computes_detection_map(detection_root, tmp_path):
    lines = [
        format_result(20, 1, FAR_TRANSLATION, 0.99),  # ignored: the image is not listed
        format_result(3, 1, TRANSLATIONS[8], 0.95),  # ignored: the instance is 9% visible
        format_result(3, 1, score=0.9),  # true positive
        format_result(3, 1, score=0.8),  # false positive: a duplicate
        format_result(9, 1, score=0.7),  # false positive: the image has no instance
        format_result(7, 1, score=0.6),  # true positive
        format_result(7, 8, score=0.5),  # ignored: the object has no target
        format_result(7, 5, (90, 12, 1000), 0.4),  # 0.12 diameters, and 2.4 px at width 64, which is 24 px at 640
    ]
    metrics = score_lines(detection_root, lines, output_directory=tmp_path / "out")
    # Object 1 has precision 1 up to recall 1/3 (34 levels), and 1/2 up to 2/3 (33 levels). Object 5 passes 8 of the
    # MSSD thresholds and 6 of the MSPD thresholds.
    object_1_precision = (34 + 33 / 2) / 101
    expected = {
        "bop24_mAP_mssd": (object_1_precision + 0.8) / 2,
        "bop24_mAP_mspd": (object_1_precision + 0.6) / 2,
        "bop24_mAP": (object_1_precision + 0.7) / 2,
        "count": 4,
        "images": 3,
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert list(metrics["protocols"]) == ["bop24"]
    assert compare_evaluations(tmp_path / "out").rows[-1] == ["all", "60.00"]


@pytest.mark.parametrize(("false_positive_count", "expected_map"), [(99, 0.5), (100, 0)])
def test_score_keeps_100_detections_per_image(detection_root, false_positive_count, expected_map):
    lines = [format_result(7, 5, score=0.1), *[format_result(7, 8)] * false_positive_count]
    assert score_lines(detection_root, lines)["bop24_mAP"] == expected_map


def test_score_defaults_to_localization_with_both_target_lists(root):
    write_json(root / "test_targets_bop24.json", [{"scene_id": 2, "im_id": 3}])
    assert "bop24" not in score_lines(root, EXACT_RESULTS[:3])["protocols"]
    metrics = score_lines(root, EXACT_RESULTS[:3], protocols=["bop19", "bop24"])
    assert (metrics["bop19_average_recall_mssd"], metrics["bop24_mAP"]) == pytest.approx((1 / 3, 1))


def test_compute_average_precision_matches_definition():
    rng = np.random.default_rng(0)
    for _ in range(30):
        outcomes = rng.random(rng.integers(12)) < 0.5
        target_count = outcomes.sum() + rng.integers(1, 3)
        points = [(outcomes[:n].sum() / target_count, outcomes[:n].mean()) for n in range(1, len(outcomes) + 1)]
        expected = np.mean([max((p for r, p in points if r >= level), default=0) for level in np.linspace(0, 1, 101)])
        assert compute_average_precision(outcomes, target_count) == pytest.approx(expected)


def test_score_rejects_inconsistent_image_times(root):
    lines = [format_result(3, 1, seconds=1), format_result(3, 5, seconds=1.0009), format_result(7, 1, seconds=4)]
    assert score_lines(root, lines, protocols="bop19")["bop19_average_time_per_image"] == 2.5
    with pytest.raises(UserError, match="scene 2, image 7 have the times 4 and 9"):
        score_lines(root, [*lines, format_result(7, 5, seconds=9)])


@pytest.mark.parametrize(
    ("format_line", "message"),
    [
        (lambda i, j, t: format_result(i, 6, t), r"obj_id are 6, .* have 1, 5, 8"),
        (lambda i, j, t: format_result(i, j - 1, t), "1 too low"),
        (lambda i, j, t: format_result(i, OBJECT_IDS.index(j) + 1, t), "class indices from 1"),
        (lambda i, j, t: format_result(i, j, t, scene_id=0), "scene ids are 0, expected 2"),
        (lambda i, j, t: format_result(i + 1, j, t), "image ids are 4, 8, 21, expected 3, 7, 20"),
        (lambda i, j, t: format_result(i, j, [x / 10 for x in t]), "in centimeters"),
        (lambda i, j, t: format_result(i, j, [x / 25.4 for x in t]), "in inches"),
        (lambda i, j, t: format_result(i, j, [x * 1000 for x in t]), "in micrometers"),
        (lambda i, j, t: format_result(i, j, [t[0], -t[1], -t[2]]), "OpenGL"),
    ],
)
def test_score_names_cause_of_unmatched_results(root, format_line, message):
    with pytest.raises(UserError, match=message):
        score_lines(root, [format_line(i, j, TRANSLATIONS[j]) for i in IMAGE_IDS for j in OBJECT_IDS])


def parse_submission_name(file_name):
    """Split `file_name` as BOP specifies: METHOD_DATASET-SPLIT[-TYPE][_ANYTHING].csv."""
    stem, extension = file_name.split(".")
    assert extension == "csv"
    return stem.split("_")[1].split("-")


@pytest.mark.parametrize(
    ("directory_name", "split", "expected"),
    [
        ("lmo", "test", ["lmo", "test"]),
        ("T-LESS", "test_primesense", ["tless", "test", "primesense"]),
        ("my_parts-v1.2", "val", ["mypartsv12", "val"]),
    ],
)
def test_open_dataset_derives_submission_name(tmp_path, directory_name, split, expected):
    bop_data.write_models((root := tmp_path / directory_name) / "models")
    bop_data.write_scene(root / split / "000002")
    assert parse_submission_name(f"posejax_{open_dataset(root).submission_name}.csv") == expected
    assert parse_submission_name(f"posejax_{format_submission_name('ipd', 'test', 'cam1')}.csv") == ["ipd", "test"]


@pytest.fixture
def stored_directory(tmp_path):
    """Return a directory with the run `segmenter`, the dataset `duck`, and a detection for each of its test images."""
    shutil.unpack_archive(vectors.REFERENCE_DIRECTORY / "stored_data.tar.xz", tmp_path, filter="data")
    dataset = open_dataset(tmp_path / "duck")
    detections = [
        {"scene_id": frame.scene_id, "image_id": frame.image_id, "category_id": 1, "score": 1, "bbox": box.tolist()}
        for frame in dataset.frames
        for box in [GroundTruthDetector(dataset).get_regions(frame)[0].box]
    ]
    write_json(tmp_path / "boxes.json", detections)
    return tmp_path


def test_eval_writes_submission_for_split_without_labels(stored_directory):
    run, data, output_directory = (stored_directory / name for name in ("segmenter", "duck", "out"))
    options = ["--data", data, "--out", output_directory, "--split", "test"]
    frame = open_dataset(data).frames[-1]
    write_json(
        data / "test_targets_bop19.json", [{"scene_id": 0, "im_id": frame.image_id, "obj_id": 1, "inst_count": 1}]
    )
    for path in data.glob("test/*/scene_gt*.json"):
        path.unlink()
    assert "Give --detections" in run_command("eval", run, *options, "--regions", "truth", status=2)
    assert "not scored" in run_command("eval", run, *options, "--detections", stored_directory / "boxes.json")
    header, line = (output_directory / "posejax_duck-test.csv").read_text().splitlines()
    assert (header, len(line.split(","))) == ("scene_id,im_id,obj_id,score,R,t,time", 7)
    (result,) = read_results(output_directory / "results.csv")
    assert result[:3] == (*frame.key, 1)
    np.testing.assert_allclose(result.pose.translation, frame.instances[0].pose.translation, atol=0.02)


def test_eval_hides_object_ids_in_detection_task(stored_directory):
    run, data, output_directory = (stored_directory / name for name in ("segmenter", "duck", "out"))
    image_ids = [frame.image_id for frame in open_dataset(data).frames[:2]]
    edit_json(data / "test/000000/scene_gt.json", lambda labels: labels[str(image_ids[0])].clear())
    write_json(data / "test_targets_bop24.json", [{"scene_id": 0, "im_id": image_id} for image_id in image_ids])
    metrics = evaluate_run(
        run, data=data, detections=stored_directory / "boxes.json", output_directory=output_directory
    )
    assert [result.image_id for result in read_results(output_directory / "results.csv")] == image_ids
    assert (
        metrics["count"] == 1
        and 0 < metrics["bop24_mAP"] == score_results(output_directory / "results.csv", data=data)["bop24_mAP"]
    )


def test_score_reads_posecnn_and_densefusion_mat_results(tmp_path):
    root, rng = tmp_path / "data", np.random.default_rng(0)
    write_lines(root / "image_sets/classes.txt", ["011_banana", "035_power_drill"])
    write_lines(root / "image_sets/keyframe.txt", ["0049/000005", "0048/000001"])
    for name in ("011_banana", "035_power_drill"):
        write_lines(root / "models" / name / "points.xyz", rng.uniform(-0.05, 0.05, 60))
    posecnn_directory, densefusion_directory = root / "results_PoseCNN_RSS2018", tmp_path / "densefusion"
    posecnn_directory.mkdir()
    densefusion_directory.mkdir()
    for index, prefix in enumerate(("data/0049/000005", "data/0048/000001")):
        rotations, translations = Rotation.random(2, rng=rng), rng.uniform(0.5, 1, (2, 3))
        write_image(root / f"{prefix}-color.png", np.zeros((4, 4, 3), np.uint8))
        matrices = np.concatenate([rotations.as_matrix(), translations[..., None]], axis=2).transpose(1, 2, 0)
        metadata = {"cls_indexes": [1, 2], "poses": matrices, "intrinsic_matrix": np.diag([500, 500, 1])}
        savemat(root / f"{prefix}-meta.mat", {**metadata, "factor_depth": 10_000})
        poses = np.column_stack([np.roll(rotations.as_quat(), 1, axis=1), translations])[::-1]
        variables = {"rois": [[0, 2, 0, 0, 3, 3], [0, 1, 0, 0, 3, 3]], "labels": np.zeros((4, 4)), "poses_icp": poses}
        savemat(posecnn_directory / f"{index:06d}.mat", {**variables, "poses": poses + 0.03 * np.eye(7)[4]})
        savemat(densefusion_directory / f"{index:04d}.mat", {"poses": poses * [[1], [index]]})
    for directory, options, expected in (
        (posecnn_directory, [], 70),
        (posecnn_directory, ["--icp"], 100),
        (densefusion_directory, [], 75),
    ):
        run_command("score", directory, "--data", root, "--out", tmp_path / "out", "--protocol", "ycbv", *options)
        scores = json.loads((tmp_path / "out/metrics.json").read_text())["protocols"]["ycbv"]["metrics"]
        assert scores["add_auc_exact"]["percent"] == pytest.approx(expected, abs=1e-2)
    with pytest.raises(UserError, match="original YCB_Video_Dataset"):
        score_results(densefusion_directory, data=bop_data.write_dataset(tmp_path / "bop"))
