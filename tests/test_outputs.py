"""Tests that no command overwrites files that it does not own, and that interruptions and damage lose no work."""

import json
import logging
import shutil
import signal
import sys

import numpy as np
import pytest
from PIL import Image

import posejax
from data_pipelines.io.bop_writer import write_objects
from data_pipelines.layouts import open_dataset
from posejax.evaluation.results import read_results
from posejax.outputs import claim_files
from posejax.runs.checkpoints import get_checkpoint_steps
from posejax.runs.directory import open_run
from posejax.training.loop import TrainingLoop
from posejax.training.monitor import Monitor
from tests.commands import TRAIN_BRIEFLY, find_free_address, read_weights, run_command, start_command, wait_for_exit


@pytest.fixture(scope="module")
def interrupted_run(tmp_path_factory, demo_data):
    """Return a run that received Ctrl-C at step 195 of 200, after a checkpoint at step 190."""
    run_directory = tmp_path_factory.mktemp("interrupted")
    command = [*TRAIN_BRIEFLY, "--data", demo_data, "--out", run_directory, "--set", "log.block_steps=5"]
    add_metrics = Monitor.add_metrics
    signals = {190: signal.SIGTERM, 195: signal.SIGINT}

    def add_metrics_and_signal(monitor, step, *arguments):
        add_metrics(monitor, step, *arguments)
        if step in signals:
            signal.raise_signal(signals[step])

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Monitor, "add_metrics", add_metrics_and_signal)
        assert "SIGTERM. Saved step 190" in run_command(*command, status=143)
        assert "SIGINT. Saved step 195" in run_command(*command, status=130)
    return run_directory


def find_largest_file(directory):
    return max(filter(lambda path: path.is_file(), directory.rglob("*")), key=lambda path: path.stat().st_size)


def truncate_variables(checkpoint):
    (path := find_largest_file(checkpoint / "variables")).write_bytes(path.read_bytes()[:1000])


def flip_bit(checkpoint):
    data = bytearray((path := find_largest_file(checkpoint / "variables")).read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


DAMAGES = {
    "truncated": truncate_variables,
    "flipped bit": flip_bit,
    "no variables": lambda checkpoint: shutil.rmtree(checkpoint / "variables"),
    "empty metadata": lambda checkpoint: (checkpoint / "_CHECKPOINT_METADATA").write_text(""),
    "deleted": shutil.rmtree,
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGES)
def test_load_falls_back_to_intact_checkpoint(interrupted_run, tmp_path, caplog, damage):
    damaged, expected = (shutil.copytree(interrupted_run, tmp_path / name) for name in ("damaged", "expected"))
    DAMAGES[damage](damaged / "checkpoints" / "195")
    with caplog.at_level(logging.WARNING):
        weights = read_weights(damaged)
    assert "step 190 of 200" in caplog.text and ("damaged, so" in caplog.text) == (damage != "deleted")
    shutil.rmtree(expected / "checkpoints" / "195")
    np.testing.assert_equal(weights, read_weights(expected))


@pytest.mark.slow
def test_train_repairs_damaged_final_checkpoint_and_history(interrupted_run, demo_data, brief_run, tmp_path):
    run_directory = shutil.copytree(interrupted_run, tmp_path / "run")
    run_command(*(command := [*TRAIN_BRIEFLY, "--data", demo_data, "--out", run_directory]))
    truncate_variables(run_directory / "checkpoints" / "200")
    (run_directory / "history.json").write_text("")
    assert "Resuming at step 195" in run_command(*command)
    np.testing.assert_equal(read_weights(run_directory), read_weights(brief_run))
    for step in get_checkpoint_steps(run_directory):
        truncate_variables(run_directory / "checkpoints" / str(step))
    assert "no intact checkpoint" in run_command(*command, status=2)
    assert get_checkpoint_steps(run_directory) == [200, 195]


def change_camera(data):
    cameras = json.loads((path := data / "train/000000/scene_camera.json").read_text())
    for camera in cameras.values():
        camera["cam_K"][0] *= 1.01
    path.write_text(json.dumps(cameras))


def change_mesh_colors(data):
    objects = open_dataset(data, "train").objects
    objects[1].mesh.colors[:] = 1 - objects[1].mesh.colors
    write_objects(data, objects)


def scale_mesh(data):
    objects = open_dataset(data, "train").objects
    objects[1].mesh.vertices[:] *= 0.99
    write_objects(data, objects)


def change_image(data):
    path = sorted((data / "train/000000/rgb").iterdir())[0]
    Image.open(path).point(lambda value: value * 0.8).save(path)


@pytest.mark.parametrize(
    ("change_data", "expected_cause"),
    [(change_camera, "cameras"), (change_mesh_colors, "duck"), (scale_mesh, "duck"), (change_image, "images")],
)
def test_train_refuses_to_resume_on_changed_data(demo_data, brief_run, tmp_path, change_data, expected_cause):
    change_data(data := shutil.copytree(demo_data, tmp_path / "data"))
    run_directory = shutil.copytree(brief_run, tmp_path / "run")
    output = run_command(*TRAIN_BRIEFLY, "--data", data, "--out", run_directory, status=2)
    assert "other data" in output and expected_cause in output


def test_train_starts_again_in_run_without_checkpoint(demo_data, brief_run, tmp_path, monkeypatch):
    def interrupt_steps(*arguments):
        raise KeyboardInterrupt

    run_directory = shutil.copytree(brief_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    monkeypatch.setattr(TrainingLoop, "_run_steps", interrupt_steps)
    run_command(*TRAIN_BRIEFLY, "--steps", 20, "--no-check", "--data", demo_data, "--out", run_directory, status=130)
    assert open_run(run_directory).steps == {"pose": 20} and not open_run(run_directory).read_history()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Requires POSIX signals.")
def test_train_with_coordinator_exits_on_sigterm_before_first_step(demo_data, tmp_path):
    hosts = ["--coordinator", find_free_address(), "--hosts", 1, "--host", 0]
    process = start_command(*TRAIN_BRIEFLY, *hosts, "--data", demo_data, "--out", tmp_path)
    next(line for line in process.stdout if "multiply-accumulates" in line)
    process.terminate()
    assert "Stopped by SIGTERM" in wait_for_exit(process, status=143)


def test_export_replaces_only_an_export(brief_run, tmp_path):
    run_directory = shutil.copytree(brief_run, tmp_path / "run")
    (notes := tmp_path / "notes.jax").write_text("notes")
    assert "not an earlier output" in run_command("export", run_directory, "--out", notes, status=2)
    run_command("export", run_directory, "--out", run_directory / "objects.npz", status=2)
    assert "not .tflite" in run_command("export", run_directory, "--out", tmp_path / "x.tflite", status=2)
    assert notes.read_text() == "notes" and open_run(run_directory).objects
    for _ in range(2):
        posejax.export_model(run_directory, tmp_path / "model.jax")


@pytest.mark.parametrize(
    ("command", "name"),
    [("eval", "results.csv"), ("eval", "metrics.json"), ("score", "report.html"), ("predict", "poses.json")],
)
def test_command_refuses_foreign_file_and_locked_directory(demo_data, brief_run, tmp_path, command, name):
    scene, output_directory = demo_data / "test" / "000000", tmp_path / "out"
    (results := tmp_path / "results.csv").write_text("scene_id,im_id,obj_id,score,R,t,time\n")
    images = ["--rgb", scene / "rgb", "--depth", scene / "depth", "--camera", scene / "scene_camera.json"]
    arguments = {
        "eval": [brief_run, "--data", demo_data],
        "score": [results, "--data", demo_data],
        "predict": [brief_run, *images, "--box", "0,0,50,50", "--objects", "duck"],
    }[command]
    with claim_files(output_directory, []):
        assert "Another process" in run_command(command, *arguments, "--out", output_directory, status=2)
    (output_directory / name).write_text("{}")
    assert "not an earlier output" in run_command(command, *arguments, "--out", output_directory, status=2)
    assert (output_directory / name).read_text() == "{}"


def test_eval_replaces_unmarked_outputs_and_omits_damaged_history(demo_data, brief_run, tmp_path):
    run_directory = shutil.copytree(brief_run, tmp_path / "run")
    command = ["eval", run_directory, "--data", demo_data, "--protocol", "fusionnetv2", "--out", tmp_path]
    run_command(*command)
    assert "Training loss" in (tmp_path / "report.html").read_text()
    (tmp_path / ".posejax-outputs").unlink()
    (run_directory / "history.json").write_text("")
    assert "curves are omitted" in run_command(*command)
    assert "Training loss" not in (tmp_path / "report.html").read_text()


def test_eval_refuses_training_frames_in_test_split(demo_data, brief_run, tmp_path):
    data = shutil.copytree(demo_data, tmp_path / "data", ignore=shutil.ignore_patterns("test"))
    (data / "train").rename(data / "test")
    with pytest.raises(posejax.UserError, match=r"was trained on \d+ of the \d+ instances"):
        posejax.evaluate_run(brief_run, data=data)
    for path in (data / "test/000000/rgb").iterdir():  # Other images of the same poses are a valid test.
        Image.open(path).point(lambda value: value * 0.7).save(path)
    assert "training_instance_count" not in posejax.evaluate_run(brief_run, data=data, protocols="fusionnetv2")
    metrics = posejax.evaluate_run(brief_run, data=demo_data, split="train", protocols="fusionnetv2")
    assert metrics["training_instance_count"] > 100


def test_repeated_options_are_merged_or_refused(demo_data, tmp_path):
    command = ["check", "--data", demo_data, "--out", tmp_path, "--split", "test"]
    assert "no object 'dog'" in run_command(*command, "--objects", "dog", "--objects", "duck", status=2)
    assert "--data is given 2 times" in run_command(*command, "--data", demo_data, status=2)


def test_eval_keeps_poses_of_readable_frames(demo_data, brief_run, tmp_path):
    data = shutil.copytree(demo_data, tmp_path / "data", ignore=shutil.ignore_patterns("train"))
    (data / "test/000000/depth/000003.png").write_bytes(b"")
    output = run_command("eval", brief_run, "--data", data, "--out", tmp_path / "out", status=2)
    assert "1 of 12 frames failed" in output and "000003.png" in output
    image_ids = {result.image_id for result in read_results(tmp_path / "out" / "results.csv")}
    assert image_ids == set(range(12)) - {3} and not (tmp_path / "out" / "metrics.json").exists()
