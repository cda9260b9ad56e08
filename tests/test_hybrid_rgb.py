"""The `hybrid_rgb` method and its flow-based refiner."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from data_pipelines.demo_objects import create_demo_objects, render_demo_frames
from data_pipelines.layouts import open_dataset
from data_pipelines.records.extraction import extract_records
from posejax import load
from posejax.export import export_estimator
from posejax.geometry import transform_points
from posejax.inputs.crops import create_facing_view
from posejax.layers.hybrid import Correspondences
from posejax.methods.hybrid.flow import compute_flow_targets, fit_pose_to_flow, render_coordinates
from posejax.pipeline.objects import pack_objects
from posejax.runs.directory import open_run
from posejax.training.monitor import compute_validation_errors
from posejax.types import Pose
from tests.commands import TRAIN, run_command

DUCK = create_demo_objects()[1]
OBJECTS = {1: DUCK}


def pack_object(model):
    """Return the `ObjectArrays` row of `model`, without the leading axis."""
    return jax.tree.map(lambda column: column[0], pack_objects({model.id: model}))


def test_fit_pose_to_flow_recovers_pose_and_targets_exclude_occluded_points(fast_compilation):
    (record,) = extract_records(next(render_demo_frames(OBJECTS, 1, seed=3)), OBJECTS, 128, 2.0)
    patch, model = record.patch, pack_object(DUCK)
    rotation_error = Rotation.from_rotvec([0.1, -0.08, 0.1]).as_matrix()
    expected_pose = Pose(patch.rotation, patch.translation)
    initial_pose = Pose(rotation_error @ patch.rotation, 1.05 * patch.translation)

    @jax.jit
    def compute_targets(patch):
        view = create_facing_view(patch.intrinsics, patch.box, 64, 1.2, 0.3)
        return compute_flow_targets(patch, view, render_coordinates(initial_pose, view, model, size=64), model), view

    targets, view = compute_targets(patch)
    homogeneous_pixels = np.asarray(transform_points(targets.pose, targets.coordinates)) @ targets.intrinsics.T
    flow = homogeneous_pixels[:, :2] / homogeneous_pixels[:, 2:] - np.indices((32, 32))[::-1].reshape(2, -1).T
    assert 0.2 < np.abs(flow[targets.mask]).mean() < 3

    coordinates = 2 * (targets.coordinates - model.centers) / model.diameters  # in object radii
    outputs = Correspondences(coordinates, np.full(1024, -3.0), np.where(targets.mask, 9.0, -9.0), None, flow)
    fit_pose = jax.jit(fit_pose_to_flow)
    fitted_points = transform_points(fit_pose(initial_pose, outputs, view, model).pose, model.points)
    np.testing.assert_allclose(fitted_points, transform_points(expected_pose, model.points), atol=2e-4)

    fallback_pose = fit_pose(initial_pose, outputs._replace(foreground=np.full(1024, -9.0)), view, model).pose
    np.testing.assert_allclose(fallback_pose.translation, initial_pose.translation)

    occluded_targets, _ = compute_targets(patch._replace(mask=patch.mask & (np.arange(128) < 64)))
    assert 0.2 < occluded_targets.mask.sum() / targets.mask.sum() < 0.8


def test_render_coordinates_returns_zeros_for_mesh_without_faces(fast_compilation):
    model = pack_object(replace(DUCK, mesh=replace(DUCK.mesh, faces=DUCK.mesh.faces[:0])))
    intrinsics = np.array([[100.0, 0, 32], [0, 100, 32], [0, 0, 1]])
    view = create_facing_view(intrinsics, np.array([16.0, 16, 32, 32]), 32, 1.2)
    pose = Pose(np.eye(3), np.array([0, 0, 0.5]))
    assert not jax.jit(render_coordinates, static_argnames="size")(pose, view, model, size=32).any()


@pytest.mark.slow
def test_train_without_depth_selects_hybrid_rgb_with_effective_exportable_refiner(demo_data, tmp_path):
    data_directory = shutil.copytree(demo_data, tmp_path / "data", ignore=shutil.ignore_patterns("depth"))
    run_directory, output_directory = tmp_path / "run", tmp_path / "out"
    command = [*TRAIN, "--steps", "4000", "--data", data_directory, "--out", run_directory, "--objects", "duck"]
    # With 30 validation frames and only geometric and color augmentation, the accuracy is far from the thresholds.
    command += ["--set=data.holdout=0.25"]
    command += [f"--set=augment.{name}=0" for name in ("occlusion", "blur", "shading", "background")]
    assert "hybrid_rgb:" in run_command(*command)
    assert "VSD is absent" in run_command("eval", run_directory, "--data", data_directory, "--out", output_directory)
    assert json.loads((output_directory / "metrics.json").read_text())["bop19_average_recall_mspd"] > 0.6

    history = open_run(run_directory).read_history()
    accuracies = [row["held_out/add_0.1d"] for row in history if "held_out/add_0.1d" in row]
    assert accuracies[9] > 20  # Index 9 is the last validation before the refiner's stage.
    assert not any(row["skipped_steps"] for row in history)

    estimator, coarse_estimator = load(run_directory), load(run_directory, {"model.refiner_steps": 0})
    objects, frames = open_dataset(data_directory).objects, render_demo_frames(OBJECTS, 32, seed=5)
    patches = [extract_records(frame, objects, 64, 2.0)[0].patch for frame in frames]
    refined_error = np.median(compute_validation_errors(estimator, patches))
    coarse_error = np.median(compute_validation_errors(coarse_estimator, patches))
    assert refined_error < 0.9 * coarse_error

    patch, depth, exported = patches[0], np.zeros((64, 64), np.float32), export_estimator(estimator)
    outputs = exported.call(patch.rgb, depth, patch.mask, patch.intrinsics, patch.box, patch.object_id)
    (prediction,) = estimator.estimate_poses([patch])
    np.testing.assert_allclose(outputs["translation"], prediction.pose.translation, atol=2e-3)
