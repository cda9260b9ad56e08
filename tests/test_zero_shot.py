"""Tests of onboarding and of `zero_shot` with a small random encoder, which needs no download."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import jax
import numpy as np
import pytest

import posejax
from benchmarks.encoder_weights import write_random_encoder
from data_pipelines.demo_objects import create_demo_objects
from data_pipelines.io.meshes import write_mesh
from data_pipelines.layouts import open_dataset
from posejax.methods.zero_shot.descriptors import fit_descriptor_model
from posejax.methods.zero_shot.weights import load_encoder_params
from tests.commands import create_shared_directory, run_command


@pytest.fixture(scope="module")
def onboarded_run(tmp_path_factory, demo_data):
    def onboard_models(directory):
        encoder = write_random_encoder(directory / "encoder", width=128, block_count=1)
        options = [f"--set=model.encoder={encoder}", "--set=model.view_count=48"]
        run_command("onboard", "--mesh", demo_data / "models", "--out", directory / "run", *options)
        shutil.rmtree(encoder)  # The run is self-contained.

    return create_shared_directory(tmp_path_factory, "onboarded", onboard_models) / "run"


def test_eval_of_onboarded_models_directory_finds_poses_and_keeps_ids_and_symmetries(
    onboarded_run, demo_data, tmp_path
):
    run_command("eval", onboarded_run, "--data", demo_data, "--out", tmp_path, "--protocol", "linemod")
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["method"] == "zero_shot" and metrics["protocols"]["linemod"]["metrics"]["add_0.1d"]["percent"] > 90
    objects = posejax.load(onboarded_run).objects
    assert {key: len(model.continuous_symmetries) for key, model in objects.items()} == {1: 0, 3: 1}


def test_onboarding_adds_objects_and_preserves_the_others(onboarded_run, demo_data, tmp_path):
    run, mesh = shutil.copytree(onboarded_run, tmp_path / "run"), create_demo_objects()[2].mesh
    write_mesh(tmp_path / "bracket.ply", mesh, 0.001)
    before = posejax.load(run)
    after = posejax.onboard_meshes(str(run), meshes=[tmp_path / "bracket.ply", demo_data / "models"])
    assert {key: model.name for key, model in after.objects.items()} == {1: "duck", 2: "bracket", 3: "spool"}
    arrays = [(estimator.variables["descriptors"], estimator.object_arrays.surfaces) for estimator in (before, after)]
    jax.tree.map(lambda old, new: np.testing.assert_array_equal(old, new[[0, 2]]), *arrays)

    assert "0 new" in run_command("onboard", "--mesh", tmp_path / "bracket.ply", "--out", run)
    write_mesh(tmp_path / "bracket.ply", replace(mesh, vertices=2 * mesh.vertices), 0.001)
    assert "already has object 2" in run_command("onboard", "--mesh", tmp_path / "bracket.ply", "--out", run, status=2)
    options = ["--mesh", demo_data / "models", "--out", run]
    assert "other settings" in run_command("onboard", *options, "--set", "model.view_count=16", status=2)
    assert "posejax onboard" in run_command("train", *options, "--model", "zero_shot", status=2)
    assert list(posejax.load(run).objects) == [1, 2, 3]


def test_onboard_refuses_a_trained_run_and_a_directory_without_meshes(demo_run, demo_data, tmp_path):
    assert "holds a hybrid run" in run_command("onboard", "--mesh", demo_data / "models", "--out", demo_run, status=2)
    assert "obj_000001.ply" in run_command("onboard", "--mesh", demo_data, "--out", tmp_path, status=2)


def test_load_encoder_params_reads_cached_weights_without_a_request(tmp_path, monkeypatch):
    directory = write_random_encoder(tmp_path / "models--owner--encoder/snapshots/main", width=128, block_count=1)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    np.testing.assert_equal(load_encoder_params("owner/encoder"), load_encoder_params(str(directory)))


def test_onboard_without_weights_says_what_to_download(demo_data, tmp_path, monkeypatch):
    def fail_download(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty_cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    output = run_command("onboard", "--mesh", demo_data / "models", "--out", tmp_path, status=2)
    assert "facebook/dinov2-small/resolve/main/model.safetensors" in output and "model.encoder=DIRECTORY" in output


def test_predict_without_depth_points_to_hybrid_rgb(onboarded_run, demo_data):
    frame, estimator = open_dataset(demo_data).frames[0], posejax.load(onboarded_run)
    with pytest.raises(posejax.UserError, match="hybrid_rgb"):
        estimator.predict(frame.read_rgb(), frame.intrinsics)
    assert estimator.predict(frame.read_rgb(), frame.intrinsics, np.full((240, 320), np.nan)) == []


def test_fit_descriptor_model_suppresses_variation_between_views():
    rng, view_count = np.random.default_rng(0), 60
    identities, nuisance_basis = rng.normal(size=(16, 128)), rng.normal(size=(8, 128))

    def sample_tokens(count):
        return (
            identities + 3 * rng.normal(size=(count, 16, 8)) @ nuisance_basis + 0.1 * rng.normal(size=(count, 16, 128))
        )

    pixels = np.broadcast_to(14 * np.indices((4, 4))[::-1].reshape(2, -1).T + 6.5, (view_count, 16, 2))
    masks, weights = np.ones((view_count, 56, 56), bool), np.ones((view_count, 16))
    model = fit_descriptor_model(sample_tokens(view_count).reshape(-1, 4, 4, 128), masks, pixels, weights)
    tokens = sample_tokens(20)
    assert np.mean((tokens @ identities.T).argmax(axis=-1) == np.arange(16)) < 0.6
    assert (
        np.mean((model.describe_tokens(tokens)[0] @ model.keypoint_descriptors.T).argmax(axis=-1) == np.arange(16))
        > 0.95
    )
