"""Tests of runs that are stored in earlier formats. See `reference/README.md`."""

import numpy as np
import pytest

from posejax import load, methods
from posejax.config.flattening import flatten_config
from posejax.config.overrides import resolve_config
from posejax.runs import checkpoints
from posejax.runs.directory import open_resumable_run, open_run, resolve_run_config
from posejax.runs.migration import get_stored_method_class
from posejax.training.trainer import Trainer
from posejax.types import UserError
from tests import vectors

# The overrides of the commands that trained the stored runs.
COMMON_OVERRIDES = {"steps": 400, "batch_size": 8, "model.crop_size": 32, "data.objects": "duck"}
OVERRIDES_BY_VERSION = {1: {"model.width": 4}, 2: {"model.width": 6, "model.name": "hybrid_rgb"}, 3: {"model.width": 6}}


def get_run_directory(version):
    return vectors.REFERENCE_DIRECTORY / f"run_format_{version}"


@pytest.mark.parametrize("version", OVERRIDES_BY_VERSION)
def test_migrate_config_preserves_poses(version):
    estimator, inputs = load(get_run_directory(version)), vectors.load_arrays("run_format_1_poses")
    (prediction,) = estimator.predict(inputs["rgb"], inputs["intrinsics"], inputs["depth"], [inputs["box"]])
    expected = vectors.load_arrays(f"run_format_{version}_poses")
    np.testing.assert_allclose(prediction.pose.rotation, expected["rotation"], atol=2e-3)
    np.testing.assert_allclose(prediction.pose.translation, expected["translation"], atol=2e-4)


@pytest.mark.parametrize("version", OVERRIDES_BY_VERSION)
def test_migrated_run_is_resumable_and_restores_optimizer_state(version):
    run_directory, overrides = get_run_directory(version), COMMON_OVERRIDES | OVERRIDES_BY_VERSION[version]
    config = resolve_run_config(run_directory, overrides, default_model="hybrid", mesh_only=False)
    run = open_resumable_run(run_directory, config)
    assert run is not None
    model = run.build_model()
    assert methods.build_model(config.model, 1, get_stored_method_class(config.model)) == model
    trainer = Trainer(model, config, run.objects)
    template = trainer.get_state_shapes().to_checkpoint_items()
    items, _ = checkpoints.restore_checkpoint(run_directory, template, trainer.replicated)
    assert items["optimiser"]["pose"][1].count == 400


@pytest.mark.parametrize("version", OVERRIDES_BY_VERSION)
def test_migrate_config_adds_every_current_key(version):
    migrated_config = flatten_config(open_run(get_run_directory(version)).config)
    current_config = flatten_config(resolve_config({"model.name": migrated_config["model.name"]}))
    assert current_config.keys() - migrated_config.keys() == set()


@pytest.mark.parametrize("model_name", ["hybrid", "hybrid_rgb"])
def test_resolve_run_config_rejects_early_blocks_for_new_run(model_name, tmp_path):
    with pytest.raises(UserError, match=r"no setting 'model\.early_blocks'"):
        resolve_run_config(tmp_path, {"model.early_blocks": True}, default_model=model_name, mesh_only=False)
