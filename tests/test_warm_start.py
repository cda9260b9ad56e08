"""Tests of `train --init-from`."""

import logging
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from data_pipelines.demo_objects import create_demo_objects
from posejax import load, methods
from posejax.config.overrides import resolve_config
from posejax.runs import checkpoints
from posejax.runs.directory import Run, open_run, resolve_run_config
from posejax.runs.migration import get_stored_method_class
from posejax.runs.warm_start import WarmStart
from posejax.types import UserError
from tests import vectors
from tests.commands import TRAIN, run_command

SMALL_MODEL = {"model.width": 4, "model.crop_size": 16, "model.search": False}


def generate_variables(model, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), model.get_variable_shapes())


def write_random_run(path, objects, overrides, mesh_only=False):
    run = Run(path, resolve_config(overrides, mesh_only).to_dict(), objects, {"pose": 0}, "random")
    path.mkdir()
    run.write_metadata()
    with checkpoints.open_checkpoint_writer(path) as manager:
        checkpoints.save_checkpoint(manager, 0, {"variables": generate_variables(run.build_model(), seed=0)})
    return open_run(path)


@pytest.fixture(scope="module")
def source_run(tmp_path_factory):
    """Return a mesh-only run with a segmenter, for demo objects 1 and 2."""
    objects = {object_id: create_demo_objects()[object_id] for object_id in (1, 2)}
    return write_random_run(tmp_path_factory.mktemp("source") / "run", objects, SMALL_MODEL, mesh_only=True)


def test_warm_start_matches_rows_by_mesh_and_initializes_new_objects(source_run, caplog):
    first, second, third = create_demo_objects().values()
    # Id 1 now names another mesh, and the shared meshes are in the opposite order.
    objects = {1: replace(third, id=1), 5: replace(second, id=5), 9: replace(first, id=9)}
    with caplog.at_level(logging.INFO, "posejax"):
        warm_start = WarmStart(source_run, source_run.config["model"], objects)
    assert f"Loaded objects: {second.name}, {first.name}. New objects: {third.name}." in caplog.text
    initial = generate_variables(methods.build_model(source_run.config["model"], 3), seed=1)
    stored, initial, actual = (
        flatten_dict(x, sep="/")
        for x in (load(source_run.path).variables, initial, warm_start.transfer_variables(initial))
    )
    object_axes = {"pose/params/objects/embedding": 0, "pose/params/head/kernel": 1, "pose/params/head/bias": 0}
    object_axes |= {"segmenter/params/classes/kernel": 1, "segmenter/params/classes/bias": 0}
    assert actual.keys() == initial.keys()
    for name, array in actual.items():
        expected = stored[name]
        if (axis := object_axes.get(name)) is not None:
            blocks = np.split(initial[name], 3, axis)[0], *np.split(stored[name], 2, axis)[::-1]
            expected = np.concatenate(blocks, axis)
        np.testing.assert_array_equal(array, expected, name)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"model.width": 6}, r"pose/params/assa/\S+ is \[[\d, ]+\] there and \[[\d, ]+\] here"),
        ({"model.ebb": False}, r"pose/params/ebb1/\S+ is \[[\d, ]*\] there and absent here"),
    ],
)
def test_warm_start_names_first_incompatible_parameter(source_run, overrides, expected_message):
    config = resolve_run_config(None, {"init_from": str(source_run.path), **overrides}, "hybrid", mesh_only=True)
    with pytest.raises(UserError, match=expected_message):
        WarmStart(source_run, config.model, source_run.objects)


def test_fine_tuning_mesh_only_run_inherits_settings_and_keeps_rendering(source_run):
    config = resolve_run_config(None, {"init_from": str(source_run.path)}, "hybrid", mesh_only=False)
    assert (config.model.width, config.optimiser.name, config.seed) == (4, "muon", 1)
    assert config.optimiser.learning_rate == pytest.approx(0.3 * source_run.config["optimiser"]["learning_rate"])
    assert (config.renders.share, config.renders.all_views) == (0.5, True)
    assert config.model.sensor_error == resolve_config({}).model.sensor_error


def assert_warm_start_loads_all_variables(source):
    """Return the config of a run that starts from the `source` directory."""
    config = resolve_run_config(None, {"init_from": str(source)}, "hybrid", mesh_only=False)
    run = open_run(source)
    model = methods.build_model(config.model, len(run.objects), get_stored_method_class(config.model))
    variables = WarmStart(run, config.model, run.objects).transfer_variables({})
    assert jax.tree.map(np.shape, variables) == jax.tree.map(lambda x: x.shape, model.get_variable_shapes())
    np.testing.assert_equal(variables, load(source).variables)
    return config


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_warm_start_loads_released_format(version, tmp_path):
    source = vectors.REFERENCE_DIRECTORY / f"run_format_{version}"
    if version == 4:
        shutil.unpack_archive(vectors.REFERENCE_DIRECTORY / "stored_data.tar.xz", tmp_path, filter="data")
        source = tmp_path / "refiner"
    assert open_run(source).format_version == version
    assert_warm_start_loads_all_variables(source)


def test_train_continues_finished_run_and_resumes_without_it(demo_data, demo_run, tmp_path):
    source, run = shutil.copytree(demo_run, tmp_path / "source"), tmp_path / "run"
    # With the source's learning rate, the step needs no new compilation.
    command = ["train", "--data", demo_data, "--init-from", source, "--steps", 20, "--out", run, "--no-check"]
    command += ["--set=optimiser.learning_rate=0.006", "--set=log.evaluations=1", *TRAIN[-2:]]
    assert "at step 900. Loaded stages: pose. Loaded objects: duck, spool." in run_command(*command)
    source_history, history = open_run(source).read_history(), open_run(run).read_history()
    assert history[0]["pose/loss"] < source_history[0]["pose/loss"] / 2
    shutil.rmtree(source)
    assert "already finished" in run_command(*command)

    # Only the source was trained on these frames.
    (run / "records.npz").unlink()
    leaked_data = shutil.copytree(demo_data, tmp_path / "leaked", ignore=shutil.ignore_patterns("test"))
    (leaked_data / "train").rename(leaked_data / "test")
    assert "would bias the metrics" in run_command(
        "eval", run, "--data", leaked_data, "--out", tmp_path / "x", status=2
    )
