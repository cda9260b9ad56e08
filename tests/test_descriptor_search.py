"""`hybrid_rgb` with `model.encoder`: the search over views, and its runs. A small random encoder needs no download."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import trimesh
from scipy.spatial.transform import Rotation

import posejax
from benchmarks.encoder_weights import write_random_encoder
from data_pipelines.demo_objects import create_demo_objects
from data_pipelines.layouts import open_dataset
from posejax import methods
from posejax.config.overrides import resolve_config
from posejax.export import export_estimator
from posejax.geometry.cameras import back_project, compute_mask_box, create_pixel_grid
from posejax.geometry.depth_rendering import render_depth
from posejax.inputs.crops import create_facing_view
from posejax.inputs.viewpoints import sample_viewpoints
from posejax.methods.hybrid.view_search import create_match_map, score_poses, search_views
from posejax.methods.hybrid.view_tables import build_view_table
from posejax.pipeline.protocols import Observation
from posejax.registration.matching import create_coordinate_evidence
from posejax.registration.surfaces import build_surface_model
from posejax.runs.backbone_weights import load_backbone_variables
from posejax.runs.directory import open_run
from posejax.types import Mesh, ObjectModel, Pose, Region
from tests import vectors
from tests.commands import run_command
from tests.poses import compute_max_distance

DUCK = create_demo_objects()[1]
INTRINSICS = np.array([[500.0, 0, 159.5], [0, 500, 119.5], [0, 0, 1]])


def test_view_table_of_a_cuboid_has_its_projected_areas_and_upright_rotations():
    extents = np.array([0.1, 0.06, 0.04])
    box = trimesh.creation.box(extents)
    mesh = Mesh(box.vertices + 0.2, box.faces.astype(np.int32), np.full((8, 3), 0.5, np.float32))
    model = ObjectModel(**vars(DUCK) | {"mesh": mesh, "diameter": np.linalg.norm(extents)})
    table = build_view_table(model, build_surface_model(model), sample_viewpoints({1: model}, "y"))
    np.testing.assert_allclose(table.areas, np.abs(table.view_directions) @ (extents.prod() / extents), rtol=0.1)
    assert np.mean(table.rotations[:, 2, 1] < 0) > 0.85 and np.mean(table.rotations[:, 1, 1] < 0) > 0.85


@pytest.mark.parametrize("is_occluded", [False, True])
def test_search_views_recovers_pose_from_noisy_coordinates(is_occluded, fast_compilation):
    surface, rng = build_surface_model(DUCK), np.random.default_rng(0)
    # The duck is object 1 and has no viewpoints here, so its rotations are uniform.
    table = jax.device_put(build_view_table(DUCK, surface, sample_viewpoints({2: DUCK})))

    @jax.jit
    def search_crop(view, foreground, coordinates, box, true_poses):
        evidence = create_coordinate_evidence(view, foreground, coordinates, np.full((12, 12), 0.02), surface)
        matches = create_match_map(evidence, box, 1.1)
        return *search_views(table, matches, np.eye(3)[None], 3), score_poses(table, matches, true_poses)[0]

    errors = []
    for rotation in Rotation.random(8, rng=rng).as_matrix():
        pose = Pose(rotation, np.array([0.05, -0.03, 0.6]))
        box = compute_mask_box(render_depth(DUCK.mesh, pose, INTRINSICS, (240, 320)) > 0)
        view = create_facing_view(INTRINSICS, box, 12, 1.1)
        expected_pose = jax.device_get(view.to_view(pose))
        depth = render_depth(DUCK.mesh, expected_pose, view.intrinsics, (12, 12))
        points = back_project(view.intrinsics, create_pixel_grid(12, 12), depth)
        coordinates = (points - expected_pose.translation) @ expected_pose.rotation - surface.center
        foreground = np.where((depth > 0) & (np.arange(12) >= 5 * is_occluded), 0.95, 0.05)
        coordinates += rng.normal(0, 0.01, coordinates.shape)
        center = expected_pose.translation + expected_pose.rotation @ surface.center
        true_poses = Pose(expected_pose.rotation[None], center[None])
        poses, scores, true_score = search_crop(view, foreground, coordinates, box, true_poses)
        assert np.all(np.diff(scores) <= 0) and scores[0] >= true_score
        # The distance is the least certain, so it is compared separately.
        scale = center[2] / poses.translation[0, 2]
        best_pose = Pose(poses.rotation[0], scale * poses.translation[0] - poses.rotation[0] @ surface.center)
        errors.append((compute_max_distance(DUCK, best_pose, expected_pose), abs(scale - 1)))
    # The visible part of an occluded object may not determine the position of the rest.
    assert (np.percentile(errors, 75 if is_occluded else 100, axis=0) < [0.2, 0.12]).all(), np.round(errors, 2)


def test_refiner_backbone_loads_the_first_stages_of_a_resnet(tmp_path):
    prefixes = ("backbone.conv1", "backbone.bn1", *(f"backbone.layer{i}.{j}" for i in (1, 2, 3) for j in (0, 1)))
    weights = vectors.generate_rgb_weights("epropnp_resnet34", prefixes)
    state_dict = {key.removeprefix("backbone."): value for key, value in weights.items()}
    safetensors.numpy.save_file(state_dict, tmp_path / "resnet.safetensors")
    config = resolve_config({"model.name": "hybrid_rgb", "model.refiner_backbone": "resnet18"})
    template = methods.build_model(config.model, 2).get_variable_shapes()
    variables = load_backbone_variables(str(tmp_path / "resnet.safetensors"), template)
    assert list(variables) == ["refiner"]
    kernel = variables["refiner"]["params"]["backbone"]["layer2.1"]["conv2"]["kernel"]
    np.testing.assert_array_equal(kernel, state_dict["layer2.1.conv2.weight"].transpose(2, 3, 1, 0))


@pytest.mark.slow
def test_run_with_encoder_trains_only_a_refiner_and_is_self_contained(demo_data, tmp_path):
    encoder, run = write_random_encoder(tmp_path / "encoder", width=128, block_count=1), tmp_path / "run"
    settings = {"encoder": encoder, "view_count": 48, "refiner_backbone": "resnet18", "support_axis": "z"}
    settings |= {"crop_size": 32, "hypotheses": 2, "refiner_steps": 2, "segmenter_share": 0}
    command = ["train", "--mesh", demo_data / "models", "--model", "hybrid_rgb", "--steps", 800, "--out", run]
    command += [f"--set=model.{key}={value}" for key, value in settings.items()]
    command += ["--set=renders.up=z", "--set=renders.appearance=1", "--set=batch_size=8", "--set=log.evaluations=1"]
    assert "validation" in run_command(*command)
    shutil.rmtree(encoder)
    assert "already finished" in run_command(*command)
    history = open_run(run).read_history()
    assert open_run(run).steps == {"refiner": 800} and history[-1]["refiner/loss"] < 0.7 * history[0]["refiner/loss"]

    run_command("eval", run, "--data", demo_data, "--regions", "truth", "--out", tmp_path / "out")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["misses"] == 0 and metrics["bop19_average_recall_mspd"] > 0.3

    frame, estimator = open_dataset(demo_data).frames[0], posejax.load(run)
    observation = Observation(lambda: (frame.read_rgb(), None), frame.intrinsics)
    patches = [
        estimator.extract_patch(observation, Region(x.object_id, compute_mask_box(x.read_mask())))
        for x in frame.instances
    ]
    separate, aligned = estimator.estimate_poses(patches), estimator.predict_patches(patches, [1.0, 1.0])
    ups = [[prediction.pose.rotation[:, 2] for prediction in predictions] for predictions in (separate, aligned)]
    assert np.dot(*ups[1]) >= np.dot(*ups[0])

    patch, depth = patches[0], np.zeros(patches[0].mask.shape, np.float32)
    outputs = export_estimator(estimator).call(
        patch.rgb, depth, patch.mask, patch.intrinsics, patch.box, patch.object_id
    )
    np.testing.assert_allclose(outputs["translation"], separate[0].pose.translation, atol=2e-3)
