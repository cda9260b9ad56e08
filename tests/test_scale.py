"""Training and evaluation on multiple devices and in multiple processes."""

import json
import signal
import time

import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from posejax.runs.directory import open_run
from tests.commands import (
    TRAIN,
    TRAIN_BRIEFLY,
    find_free_address,
    read_weights,
    run_command,
    start_command,
    wait_for_exit,
)


def start_two_processes(*arguments):
    """Start the command `arguments` in two connected processes with two devices each."""
    command = [*arguments, "--coordinator", find_free_address(), "--hosts", 2]
    return [start_command(*command, "--host", host_index, devices=2) for host_index in range(2)]


def wait_until(condition, processes):
    """Poll until `condition()` is true. Fail if any of `processes` exits first."""
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)


def list_checkpoint_steps(run_directory):
    return [int(path.name) for path in run_directory.glob("checkpoints/*") if path.name.isdigit()]


def read_losses(run_directory):
    return np.array([row["pose/loss"] for row in open_run(run_directory).read_history()])


def read_batch_statistics(run_directory):
    return ravel_pytree(read_weights(run_directory)["pose"]["batch_stats"])[0]


@pytest.mark.slow
def test_train_in_two_processes_matches_one_and_resumes_after_sigkill(demo_data, tmp_path):
    # At this learning rate, rounding errors do not grow between steps.
    overrides = ["optimiser.learning_rate=1e-5", "data.holdout=0", "log.checkpoint_seconds=0"]
    overrides += ["model.ebb=false", "model.assa=false"]  # Each batch norm adds a slow all-reduce between processes.
    command = [*TRAIN, "--data", demo_data, "--steps", 21, *(f"--set={override}" for override in overrides), "--out"]
    reference_run, single_process_run, resumed_run = (tmp_path / name for name in ("reference", "single", "resumed"))
    for process in start_two_processes(*command, reference_run):
        assert "4 x cpu" in wait_for_exit(process)
    run_command(*command, single_process_run, "--set", "log.checkpoint_seconds=60")
    np.testing.assert_allclose(read_losses(reference_run), read_losses(single_process_run), rtol=2e-3)

    processes = start_two_processes(*command, resumed_run)
    wait_until(lambda: list_checkpoint_steps(resumed_run), processes)
    for process in processes[::-1]:  # A scheduler kills all tasks of a job when one fails.
        process.kill()
        wait_for_exit(process, status=-signal.SIGKILL)
    for process in start_two_processes(*command, resumed_run):
        assert "Resuming" in wait_for_exit(process)
    np.testing.assert_equal(read_weights(resumed_run), read_weights(reference_run))
    np.testing.assert_array_equal(read_losses(resumed_run), read_losses(reference_run))

    # Resume on one device from the checkpoint at step 20, which four devices wrote.
    (resumed_run / "checkpoints" / "21").rename(tmp_path / "final_checkpoint")
    assert "Resuming at step 20" in run_command(*command, resumed_run, "--set", "log.checkpoint_seconds=60")
    np.testing.assert_allclose(read_losses(resumed_run), read_losses(reference_run), rtol=1e-3)


@pytest.mark.slow
def test_eval_in_two_processes_matches_one(demo_data, demo_run, tmp_path):
    command = ["eval", demo_run, "--data", demo_data, "--protocol", "fusionnetv2", "--out"]
    for process in start_two_processes(*command, tmp_path / "two"):
        wait_for_exit(process)
    run_command(*command, tmp_path / "one")
    expected, actual = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("one", "two"))
    assert [metrics.pop("hardware")["host_count"] for metrics in (expected, actual)] == [1, 2]
    assert min(expected.pop("pose_seconds"), actual.pop("pose_seconds")) > 0
    assert actual == expected


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_train_saves_current_step_on_signal(demo_data, brief_run, tmp_path, signal_number):
    command = [*TRAIN_BRIEFLY, "--data", demo_data, "--out", tmp_path]
    process = start_command(*command)
    next(line for line in process.stdout if line.startswith("Step "))
    process.send_signal(signal_number)
    output = wait_for_exit(process, status=128 + signal_number)
    (step,) = list_checkpoint_steps(tmp_path)
    assert f"Saved step {step}:" in output
    run_command(*command)
    np.testing.assert_equal(read_weights(tmp_path), read_weights(brief_run))


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "norm_batch_size"), [("jit", 0), ("pmap", 4)])
def test_run_block_on_four_devices_matches_one(demo_data, parallel, norm_batch_size):
    """Compare in float64: in float32, one ReLU input whose sign changes by rounding alters the gradient by up to 2%."""
    output = wait_for_exit(
        start_command(demo_data, parallel, norm_batch_size, devices=4, module="tests.device_updates")
    )
    errors = json.loads(output.splitlines()[-1])
    assert errors["device_count"] == 4 and errors["gradient"] < 1e-9 and errors["variables"] < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["jit", "pmap"])
def test_train_on_four_devices_matches_loss_and_batch_statistics_of_one(demo_data, tmp_path, parallel):
    command = [*TRAIN, "--data", demo_data, "--steps", "1", "--set", "data.holdout=0", "--out"]
    run_command(*command, tmp_path / "one")
    process = start_command(*command, tmp_path / "four", "--set", f"parallel={parallel}", devices=4)
    assert "4 x cpu" in wait_for_exit(process)
    expected, actual = read_batch_statistics(tmp_path / "one"), read_batch_statistics(tmp_path / "four")
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)
    np.testing.assert_allclose(read_losses(tmp_path / "four"), read_losses(tmp_path / "one"), rtol=1e-4)


@pytest.mark.parametrize("device_count", [1, 4])
def test_batch_sampler_gives_the_same_batches_from_every_record_feed(device_count):
    output = wait_for_exit(start_command(devices=device_count, module="tests.record_feeds"))
    results = json.loads(output.splitlines()[-1])
    partitioned_field = "partitioned_records" if device_count > 1 else "local_records"
    assert [field for field, _ in results] == ["replicated_records", partitioned_field, "local_records"]
    # A record's id is its position in the run modulo 37, and a render's is 100 plus its index.
    is_render = np.isin(np.arange(16), [1, 4, 7, 9, 12, 15])
    expected = np.zeros((9, 16), int)
    expected[:, ~is_render] = np.arange(20, 110).reshape(9, 10) % 37
    expected[:, is_render] = 100 + np.arange(12, 66).reshape(9, 6)
    for _, image_ids in results:
        np.testing.assert_array_equal(image_ids, expected)
