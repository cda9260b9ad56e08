"""The Python API: its manual page, its return values, and its side effects."""

import json
import logging
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import posejax
from data_pipelines.layouts import open_dataset
from posejax.runs.directory import open_run
from tests import vectors
from tests.commands import SMALL_CONFIG, read_weights, run_command
from tests.markers import requires_tensorflow
from tests.test_docs import read_examples


@pytest.fixture
def stored_directory(tmp_path, monkeypatch):
    shutil.unpack_archive(vectors.REFERENCE_DIRECTORY / "stored_data.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_manual_examples_run_without_printing_or_tensorflow(demo_data, tmp_path):
    (tmp_path / "data").symlink_to(demo_data)
    examples = read_examples("python-api.md")
    examples[0] = examples[0].replace("logging.INFO", "logging.WARNING")
    checks = """
import json, sys
assert metrics == json.load(open("scores/duck/metrics.json")) and metrics["count"] == 12
assert rescored["protocols"] == metrics["protocols"] and accuracy > 50
assert np.allclose(same_pose.get_matrix(), matrix, atol=1e-5)
assert np.allclose(world_from_object.translation, frame.instances[0].pose.translation + [0, 0, 0.5], atol=0.02)
assert "tensorflow" not in sys.modules
"""
    program = "\n".join([*examples, checks])
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
    assert all(line.startswith("WARNING:posejax.") for line in process.stderr.splitlines()), process.stderr


@pytest.mark.slow
def test_train_model_matches_the_command(demo_data, brief_run, tmp_path, caplog):
    overrides = SMALL_CONFIG | {"log": {"evaluations": np.int64(4)}}
    with caplog.at_level(logging.INFO, "posejax"):
        estimator = posejax.train_model(str(tmp_path), data=str(demo_data), steps=200, overrides=overrides)
        finished = posejax.train_model(tmp_path, data=demo_data, steps=200, overrides=overrides)
    assert "Step 200" in caplog.text and "already finished" in caplog.text
    assert open_run(tmp_path).config == open_run(brief_run).config
    np.testing.assert_equal(estimator.variables, read_weights(brief_run))
    np.testing.assert_equal(finished.variables, estimator.variables)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either --data or --mesh"),
        ({"data": "missing"}, "missing is not a directory"),
        ({"meshes": "missing.ply"}, "missing.ply"),
        ({"meshes": "duck/models/obj_000001.ply", "units": "feet"}, "units"),
        ({"data": "duck", "steps": 0}, "steps must be positive"),
        ({"data": "duck", "minutes": 0}, "minutes must be positive"),
        ({"data": "duck", "steps": 1, "minutes": 1}, "not both"),
        ({"data": "duck", "objects": ["cat"]}, "no object 'cat'"),
    ],
)
def test_train_model_rejects_invalid_arguments(stored_directory, arguments, message):
    with pytest.raises(posejax.UserError, match=message):
        posejax.train_model("run", **arguments)
    assert not (stored_directory / "run").exists()


def test_score_results_writes_nothing_by_default(stored_directory):
    paths = set(stored_directory.rglob("*"))
    metrics = posejax.score_results("evaluation/results.csv", data="duck", protocols="fusionnetv2")
    expected = json.loads((stored_directory / "evaluation" / "metrics.json").read_text())
    assert metrics["protocols"]["fusionnetv2"] == expected["protocols"]["fusionnetv2"]
    assert set(stored_directory.rglob("*")) == paths


@requires_tensorflow
def test_evaluate_run_rejects_prepared_patches_that_are_too_small(stored_directory):
    manifest = json.loads((path := stored_directory / "prepared" / "prepared.json").read_text())
    path.write_text(json.dumps(manifest | {"patch_size": 32}))
    with pytest.raises(posejax.UserError, match="patches of 32 pixels, and the model needs 64"):
        posejax.evaluate_run("segmenter", data="prepared")


def test_predict_files_matches_the_command_and_the_released_pose(stored_directory):
    expected = vectors.load_json("stored_data")["segmenter"]
    frame = open_dataset("duck", "train").frames[expected["image_id"]]
    Image.fromarray(frame.read_rgb()).save("rgb.png")
    Image.fromarray(np.rint(10_000 * frame.read_depth()).astype(np.uint16)).save("depth.png")
    np.savetxt("camera.txt", frame.intrinsics)
    files = {"rgb": "rgb.png", "depth": "depth.png", "camera": "camera.txt"}
    document = posejax.predict_files("segmenter", **files, depth_scale=0.1, boxes=[expected["box"]])
    options = [f"--{name}={path}" for name, path in files.items()]
    box = ",".join(map(str, expected["box"]))
    run_command("predict", "segmenter", *options, "--depth-scale", 0.1, "--box", box, "--out", "poses")
    assert json.loads((stored_directory / "poses" / "poses.json").read_text()) == document
    (pose,) = document["images"][0]["poses"]
    np.testing.assert_allclose(pose["translation"], expected["stored"]["translation"], atol=2e-4)


def test_every_export_is_importable():
    assert {"train_model", "evaluate_run", "score_results", "load", "Pose", "Prediction"} <= set(posejax.__all__)
    assert all(getattr(posejax, name) for name in posejax.__all__)
    assert posejax.__version__ in run_command("--version")
