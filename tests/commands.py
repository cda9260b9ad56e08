"""Helpers that run the command line, in this process or in a subprocess."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys

import filelock
import pytest

from posejax import load
from posejax.cli import main

SMALL_CONFIG = {"model.width": 16, "model.crop_size": 32, "batch_size": 8, "data.holdout": 0.1}
SMALL_CONFIG |= {"model.search": False}  # These runs test the network. `test_search.py` adds the search to one.
TRAIN = ["train", *(f"--set={key}={value}" for key, value in {"steps": 900, **SMALL_CONFIG}.items())]
TRAIN_BRIEFLY = [*TRAIN, "--set=steps=200", "--set=log.evaluations=4"]


def run_command(*arguments, status=0):
    """Run a command in this process, check its exit `status`, and return its standard output and error."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert exit_info.value.code == status, output.getvalue()
    return output.getvalue()


def start_command(*arguments, devices=1, module="posejax"):
    """Start `module` in a subprocess with `devices` simulated CPU devices."""
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    if devices > 1:  # These runs have few steps, so compilation dominates.
        environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    command = [sys.executable, "-m", module, *map(str, arguments)]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A child of a background job would ignore SIGINT.
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def find_free_address():
    """Return a loopback address with an unused port."""
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{port_socket.getsockname()[1]}"


def wait_for_exit(process, status=0):
    """Check the exit `status` of `process`, and return its output."""
    output, _ = process.communicate(timeout=600)
    assert process.returncode == status, output
    return output


def read_weights(run_directory):
    return load(run_directory).variables


def create_shared_directory(tmp_path_factory, name, populate):
    """Return a directory that `populate` fills once for all pytest workers."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with filelock.FileLock(directory.with_suffix(".lock")):
        if not directory.with_suffix(".done").exists():
            populate(directory)
            directory.with_suffix(".done").touch()
    return directory
