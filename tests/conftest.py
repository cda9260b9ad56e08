"""Shared fixtures, and the order in which tests run."""

import os
from pathlib import Path

import jax
import pytest

from data_pipelines.demo_objects import create_demo_objects, render_demo_frames
from data_pipelines.io.bop_writer import write_objects, write_scene
from posejax import caching
from posejax.runs.process import speed_up
from tests.commands import TRAIN, TRAIN_BRIEFLY, create_shared_directory, run_command

SLOWEST_MODULES = ("scale", "platforms", "own_objects", "pretrained", "hybrid_rgb", "stored_data", "lowering")
SLOWEST_MODULES += ("tracking", "zero_shot", "onnx_export", "search", "registration", "pnp", "pnp_layer")

speed_up()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.


@pytest.fixture(scope="session")
def real_data():
    """Return the directory in POSEJAX_TEST_DATA, or skip the test."""
    if not Path(os.environ.get("POSEJAX_TEST_DATA", "unset"), "lmcat").is_dir():
        pytest.skip("POSEJAX_TEST_DATA is not set to a directory that contains lmcat/")
    return Path(os.environ["POSEJAX_TEST_DATA"])


@pytest.fixture(scope="session")
def demo_data(tmp_path_factory):
    """Return a BOP directory with a duck and a symmetric spool. Tests must copy it before modifying it."""

    def write_dataset(root):
        objects = {object_id: model for object_id, model in create_demo_objects().items() if object_id != 2}
        write_objects(root, objects)
        write_scene(root / "train" / "000000", render_demo_frames(objects, 120, seed=0))
        write_scene(root / "test" / "000000", render_demo_frames(objects, 12, seed=1))

    return create_shared_directory(tmp_path_factory, "demo données", write_dataset)


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory, demo_data):
    """Return the run directory of a small `hybrid` model trained on `demo_data`."""

    def train_model(run_directory):
        run_command(*TRAIN, "--data", demo_data, "--out", run_directory)

    return create_shared_directory(tmp_path_factory, "demo run", train_model)


@pytest.fixture(scope="session")
def brief_run(tmp_path_factory, demo_data):
    """Return the directory of an uninterrupted run, which is the reference for resumed runs."""

    def train_model(run_directory):
        run_command(*TRAIN_BRIEFLY, "--data", demo_data, "--out", run_directory)

    return create_shared_directory(tmp_path_factory, "brief", train_model)


@pytest.fixture
def fast_compilation():
    """Disable most XLA optimizations, for tests whose duration is dominated by compilation."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def full_precision():
    """Use the highest matmul precision. By default, a GPU or TPU rounds products to three significant digits."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(params=["cpu", "default"])
def platform_form(request, monkeypatch):
    """Force the CPU branch, and then the accelerator branch, of `platform_dependent` on any device."""

    def call_branch(*operands, **branches):
        return branches[request.param](*operands)

    monkeypatch.setattr(jax.lax, "platform_dependent", call_branch)
    monkeypatch.setattr(caching, "_get_entry_path", lambda key: None)


def pytest_collection_modifyitems(items):
    """Schedule the slowest modules first, to balance the load of the workers."""
    ranks = {f"test_{name}.py": rank for rank, name in enumerate(SLOWEST_MODULES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))
