"""Tests of recovery from SIGKILL and from a full disk."""

import os
import shutil
import signal
import sys
import time

import numpy as np
import pytest

from data_pipelines.sources import open_data_source
from posejax.config.flattening import flatten_config
from posejax.config.overrides import resolve_config
from posejax.files import open_atomic_writer
from posejax.pipeline.estimator import Estimator
from posejax.runs.directory import is_run, open_run
from posejax.training.loop import TrainingLoop
from tests.commands import TRAIN, TRAIN_BRIEFLY, read_weights, run_command, start_command, wait_for_exit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Requires Linux signals and resource limits.")
SAVE_EVERY_STEP = ["--set", "log.checkpoint_seconds=0"]


def get_checkpoint_step(run_directory):
    """Return the step of the latest complete checkpoint in `run_directory`, or 0 if there is none."""
    return max((int(path.name) for path in run_directory.glob("checkpoints/*") if path.name.isdigit()), default=0)


def wait_for_checkpoint(process, run_directory, step):
    """Block until `run_directory` has a checkpoint at `step` or later, or `process` exits."""
    while process.poll() is None and not (is_run(run_directory) and get_checkpoint_step(run_directory) >= step):
        time.sleep(0.01)


def read_logged_steps(run_directory):
    return [row["step"] for row in open_run(run_directory).read_history()]


@pytest.mark.slow
def test_train_run_resumes_random_snapshots_to_identical_weights(demo_data, tmp_path):
    """A snapshot taken under SIGSTOP equals the directory after SIGKILL, so one process provides all 20 cases."""
    run_directory, rng = tmp_path / "run", np.random.default_rng(0)
    options = ["--steps", 26, "--set", "data.holdout=0", *SAVE_EVERY_STEP]
    process = start_command(*TRAIN, *options, "--data", demo_data, "--out", run_directory)
    snapshots = [tmp_path / str(step) for step in range(20)]
    for step, snapshot in enumerate(snapshots):
        wait_for_checkpoint(process, run_directory, step)
        time.sleep(rng.uniform(0, 0.15))
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        shutil.copytree(run_directory, snapshot)
        process.send_signal(signal.SIGCONT)
    wait_for_exit(process)
    partial_save_count = sum(any(snapshot.glob("checkpoints/*tmp*")) for snapshot in snapshots)
    assert partial_save_count >= 3, "At least 3 snapshots must be taken during a checkpoint save."
    run = open_run(run_directory)
    config, model = resolve_config(flatten_config(run.config) | {"log.checkpoint_seconds": 600.0}), run.build_model()
    training_data = open_data_source(demo_data).open_training_data(config, model, check_labels=False)
    loop = TrainingLoop(model, config, training_data)  # Shared, because tracing the step 20 times takes minutes.
    expected_weights = read_weights(run_directory)
    for snapshot in snapshots:
        assert isinstance(loop.train_run(snapshot), Estimator)
        np.testing.assert_equal(read_weights(snapshot), expected_weights)


@pytest.mark.slow
def test_train_resumes_after_20_sigkills_to_identical_weights(demo_data, brief_run, tmp_path):
    command, rng = [*TRAIN_BRIEFLY, "--data", demo_data, "--out", tmp_path], np.random.default_rng(0)
    for _ in range(20):
        process = start_command(*command, *SAVE_EVERY_STEP)
        wait_for_checkpoint(process, tmp_path, get_checkpoint_step(tmp_path) + 1)
        time.sleep(rng.uniform(0, 0.4))
        process.kill()
        wait_for_exit(process, status=-9)
    assert "Resuming at step" in run_command(*command)
    np.testing.assert_equal(read_weights(tmp_path), read_weights(brief_run))
    assert read_logged_steps(tmp_path) == read_logged_steps(brief_run)


@pytest.mark.slow
def test_train_reports_full_disk_and_preserves_last_checkpoint(demo_data, brief_run, tmp_path, monkeypatch):
    import resource

    command = [*TRAIN_BRIEFLY, "--data", demo_data, "--out", tmp_path]
    process = start_command(*command, *SAVE_EVERY_STEP)
    wait_for_checkpoint(process, tmp_path, 1)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))  # A save then fails after a partial write.
    assert "Free disk space" in wait_for_exit(process, status=2)
    checkpoint_step, disk_usage = get_checkpoint_step(tmp_path), shutil.disk_usage(tmp_path)
    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage._replace(free=100_000))
        assert "only 0.1 MB is free" in run_command(*command, *SAVE_EVERY_STEP, status=2)
    assert f"Resuming at step {checkpoint_step} " in run_command(*command)
    np.testing.assert_equal(read_weights(tmp_path), read_weights(brief_run))


def test_open_atomic_writer_preserves_file_on_error(tmp_path):
    (path := tmp_path / "results.csv").write_text("old")
    with pytest.raises(OSError, match=r"No space.*results\.csv"), open_atomic_writer(path) as file:
        file.write(b"new")
        raise OSError(28, "No space left on device")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
