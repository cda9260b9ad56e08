"""Tests that the disk cache saves the work of a later process, and never returns a stale or damaged entry."""

import shutil
import subprocess
import sys
from dataclasses import dataclass

import jax
import numpy as np
import pytest

from posejax import caching, load
from posejax.methods.hybrid.method import Hybrid
from posejax.types import Pose
from tests.commands import read_weights


@pytest.fixture
def entry_directory(tmp_path):
    previous_directory = jax.config.values["jax_compilation_cache_dir"]
    jax.jit(lambda: 0)()  # JAX reads the setting for its own cache once.
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / "entries"
    jax.config.update("jax_compilation_cache_dir", previous_directory)


def run_traced(key, values):
    """Return the result of a new `jit` of one function under `key`, and whether the function was traced."""
    traces = []

    def scale_pose(values):
        traces.append(values)
        return Pose(2 * values, None)

    return jax.jit(caching.cache_trace(scale_pose, key, Pose))(values), bool(traces)


def test_cache_trace_traces_once_per_key_shape_and_setting(entry_directory):
    values = np.arange(3, dtype=np.float32)
    assert run_traced(Hybrid(1), values)[1]
    pose, was_traced = run_traced(Hybrid(1), values + 1)
    assert not was_traced and pose.translation is None and pose.rotation.tolist() == [2, 4, 6]
    assert run_traced(Hybrid(1, width=8), values)[1] and run_traced(Hybrid(1), values[:2])[1]
    with jax.default_matmul_precision("highest"):
        assert run_traced(Hybrid(1), values)[1]


def test_cache_trace_skips_outside_code_and_changed_source(entry_directory, tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class OutsideMethod(Hybrid):
        pass

    values = np.ones(3, np.float32)
    assert all(run_traced(OutsideMethod(1), values)[1] for _ in range(2))
    run_traced("key", values)
    (source_path := tmp_path / "added.py").write_text("pass")
    monkeypatch.setattr(caching, "_SOURCE_PATHS", [*caching._SOURCE_PATHS, source_path])
    assert all(run_traced("key", values)[1] for _ in range(2))
    monkeypatch.setattr(caching, "_SOURCE_DIGEST", caching._compute_source_digest())  # as in a new process
    assert [run_traced("key", values)[1] for _ in range(2)] == [True, False]


@pytest.mark.parametrize("seed", range(6))
def test_cache_arrays_recomputes_damaged_entry(entry_directory, seed):
    rng = np.random.default_rng(seed)
    expected = {"nested": {"values": rng.random(100)}}
    caching.cache_arrays("key", lambda: expected)
    np.testing.assert_equal(caching.cache_arrays("key", pytest.fail), expected)
    (path,) = entry_directory.iterdir()
    content, index = bytearray(path.read_bytes()), rng.integers(path.stat().st_size)
    content[index] ^= 1
    path.write_bytes(content[:index] if seed % 2 else content)
    np.testing.assert_equal(caching.cache_arrays("key", lambda: {"new": np.ones(1)}), {"new": np.ones(1)})


def test_cache_arrays_evicts_beyond_size_limit(entry_directory, monkeypatch):
    monkeypatch.setattr(caching, "MAX_CACHE_BYTES", 20_000)
    for key in range(5):
        caching.cache_arrays(key, lambda: {"values": np.zeros(1000)})
    assert len(list(entry_directory.iterdir())) == 2


def test_load_reads_replaced_checkpoint(demo_run, brief_run, tmp_path):
    run_directory = shutil.copytree(demo_run, tmp_path / "run")
    load(run_directory)
    (checkpoint,) = run_directory.glob("checkpoints/900")
    shutil.rmtree(checkpoint)
    shutil.copytree(brief_run / "checkpoints" / "200", checkpoint)
    np.testing.assert_equal(read_weights(run_directory), read_weights(brief_run))


@pytest.mark.slow
def test_warm_predict_imports_no_training_library(demo_data, brief_run, tmp_path):
    program = """
import atexit, sys
atexit.register(lambda: print(sorted({"optax", "orbax", "trimesh", "scipy.spatial"} & set(sys.modules))))
from posejax.cli import main
main()
"""
    scene = demo_data / "test" / "000000"
    images = ["--rgb", scene / "rgb", "--depth", scene / "depth", "--camera", scene / "scene_camera.json"]
    command = [sys.executable, "-c", program, "predict", brief_run, *images, "--box=0,0,99,99", "--objects=duck"]
    poses = []
    for name in ("first", "second"):
        output = subprocess.run([*command, "--out", tmp_path / name], check=True, capture_output=True, text=True)
        poses.append((tmp_path / name / "poses.json").read_text())
    assert output.stdout.strip() == "[]" and poses[0] == poses[1]


def test_training_modules_import_neither_pytorch_nor_trimesh():
    program = "import sys, posejax.api.training; assert not {'torch', 'trimesh.base'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
