"""Tests of LightFusion's parameter count and two-stage training, and of the bundled config files."""

import json

import jax
import numpy as np
import pytest

from posejax import methods
from posejax.config.overrides import read_config_file, resolve_config
from posejax.pipeline.model_size import count_parameters
from posejax.runs import checkpoints
from posejax.runs.directory import open_run
from tests.commands import read_weights, run_command


@pytest.mark.parametrize(
    ("backbone", "published_count"), [("shufflenet", 11_274_627), ("resnet18", 22_284_339), ("resnet34", 32_385_075)]
)
def test_parameter_count_matches_paper_within_one_percent(backbone, published_count):
    pose_stage = methods.METHODS["lightfusion"](13, backbone=backbone).stages[0]
    shapes = jax.eval_shape(pose_stage.initialize_variables, jax.random.key(0))
    assert count_parameters(shapes) == pytest.approx(published_count, rel=0.01)


def test_build_model_accepts_every_config_file(pytestconfig):
    config_paths = sorted(pytestconfig.rootpath.glob("configs/*.py"))
    assert len(config_paths) >= 10
    for path in config_paths:
        assert f"--config configs/{path.name}" in path.read_text()
        config = resolve_config(read_config_file(path), mesh_only="--mesh" in path.read_text())
        model = methods.build_model(config.model, 13)
        assert set(model.get_variable_shapes()) == {stage.name for stage in model.stages}


@pytest.mark.slow
def test_train_runs_both_stages_and_resumes_refiner_stage(demo_data, tmp_path, monkeypatch):
    overrides = ["model.crop_size=16", "model.points=96", "model.refiner_share=0.4", "batch_size=4", "data.holdout=0"]
    train_command = ["train", "--model", "lightfusion", "--data", demo_data, "--steps", "40"]
    train_command += [f"--set={override}" for override in overrides]
    reference_run, interrupted_run = tmp_path / "reference", tmp_path / "interrupted"
    run_command(*train_command, "--out", reference_run)
    history = open_run(reference_run).read_history()
    distances = [row["pose/distance"] for row in history if "pose/distance" in row]
    assert np.mean(distances[-6:]) < np.mean(distances[:6])
    assert sum("refiner/distance" in row for row in history) == 16

    # Step 30 is in the refiner stage.
    def save_and_interrupt(manager, step, items, save_checkpoint=checkpoints.save_checkpoint):
        if step == 30:
            save_checkpoint(manager, step, items)
            raise KeyboardInterrupt

    with monkeypatch.context() as patcher:
        patcher.setattr(checkpoints, "save_checkpoint", save_and_interrupt)
        run_command(*train_command, "--out", interrupted_run, "--set", "log.checkpoint_seconds=0", status=130)
    interrupted_weights = read_weights(interrupted_run)
    assert "Resuming at step 30" in run_command(*train_command, "--out", interrupted_run)
    final_weights = read_weights(interrupted_run)
    np.testing.assert_equal(final_weights, read_weights(reference_run))
    np.testing.assert_equal(final_weights["pose"], interrupted_weights["pose"])
    kernels = [weights["refiner"]["params"]["conv3_r"]["kernel"] for weights in (final_weights, interrupted_weights)]
    assert not np.array_equal(*kernels)

    detection = {"scene_id": 0, "image_id": 0, "category_id": 1, "score": 1, "bbox": [100, 80, 90, 90]}
    detections_path = tmp_path / "detections.json"
    detections_path.write_text(json.dumps([detection]))
    eval_command = ["eval", reference_run, "--data", demo_data, "--out", tmp_path / "out", "--protocol", "linemod"]
    assert "needs a mask" in run_command(*eval_command, "--detections", detections_path, status=2)
    detection["segmentation"] = {"size": [240, 320], "counts": [240 * 320]}
    detections_path.write_text(json.dumps([detection]))
    assert "24 without an estimate" in run_command(*eval_command, "--detections", detections_path)
    assert "cannot be changed" in run_command(*eval_command, "--set", "model.regions=8", status=2)
