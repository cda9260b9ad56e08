"""Tests of training data: split leakage, memory limits, backgrounds, patch geometry, and use without TensorFlow."""

import shutil
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import psutil
import pytest

from data_pipelines.layouts import open_dataset
from data_pipelines.records.segmentation_frames import read_segmentation_frames
from data_pipelines.sources import directory, preparation
from posejax import methods
from posejax.config.overrides import resolve_config
from posejax.inputs.augment import Augmentation
from posejax.inputs.compositing import NO_OBJECT, _sample_frame_crop
from posejax.inputs.patches import create_blank_patch
from posejax.inputs.textures import generate_textures
from posejax.training.memory import get_memory_limit
from tests import vectors
from tests.commands import TRAIN, run_command
from tests.markers import requires_tensorflow


@pytest.mark.parametrize("command", [TRAIN, pytest.param(["prepare"], marks=requires_tensorflow)])
def test_command_rejects_split_leakage(demo_data, tmp_path, command):
    data_directory = shutil.copytree(demo_data, tmp_path / "data", ignore=shutil.ignore_patterns("train"))
    (data_directory / "test").rename(data_directory / "train")
    shutil.copytree(data_directory / "train" / "000000", data_directory / "test" / "000005")
    output = run_command(*command, "--data", data_directory, "--out", tmp_path / "out", status=2)
    assert "is also in split test, as scene 5, image 0" in output


@pytest.mark.slow
def test_train_in_memory_does_not_import_tensorflow(demo_data, demo_run, tmp_path):
    program = "import sys; from posejax.cli import main\ntry: main()\nfinally: assert 'tensorflow' not in sys.modules"
    run_directory = shutil.copytree(demo_run, tmp_path / "run")
    subprocess.run([sys.executable, "-c", program, *TRAIN, "--data", demo_data, "--out", run_directory], check=True)


@pytest.mark.parametrize(
    "command",
    [
        "prepare --data duck",
        "train --data duck --no-check --set data.stream=true",
        "train --data prepared --set model.crop_size=32",
        "eval segmenter --data prepared",
    ],
)
def test_command_without_tensorflow_reports_required_python_version(tmp_path, monkeypatch, command):
    shutil.unpack_archive(vectors.REFERENCE_DIRECTORY / "stored_data.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(preparation, "find_spec", lambda name: None)
    monkeypatch.setattr(directory.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    output = run_command(*command.split(), "--out", "output", status=2)
    assert output.count("Error") == 1 and "Python 3.14" in output.splitlines()[-1]
    assert not list(tmp_path.glob("output/[!.]*")) and not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("membership", "limit_files", "expected"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": "1000", "slurm/job/step/memory.max": "max"}, 1000),
        ("0::/docker/1", {"memory.max": "2000"}, 2000),
        ("3:cpu,cpuacct:/job\n2:memory:/job", {"memory/job/memory.limit_in_bytes": "3000"}, 3000),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
    ids=["slurm", "container", "version 1", "unlimited"],
)
def test_get_memory_limit_reads_cgroups(tmp_path, membership, limit_files, expected):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in limit_files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert get_memory_limit(tmp_path) == expected


def test_augment_surroundings_replaces_blank_backgrounds_but_not_padding():
    rgb, mask = np.zeros((64, 64, 3), np.uint8), np.zeros((64, 64), bool)
    rgb[24:40, 24:40], mask[24:40, 24:40] = 200, True
    patch = create_blank_patch(64)._replace(rgb=rgb, mask=mask, box=np.float32([24, 24, 15, 15]))
    with_neighbor, photograph = rgb.copy(), np.maximum(rgb, 50)
    with_neighbor[5:20, 40:60], photograph[:30] = 90, 0
    textures = generate_textures([np.full((8, 8, 3), 128, np.uint8)])
    for image in (rgb, with_neighbor, photograph):
        actual = Augmentation().augment_surroundings(jax.random.key(0), patch._replace(rgb=image), textures).rgb
        np.testing.assert_array_equal(actual[image > 0], image[image > 0])
        assert (actual == 0).all(axis=-1).sum() == (30 * 64 if image is photograph else 0)


def test_segmenter_learns_no_background_for_objects_that_a_scene_does_not_label(demo_data):
    dataset = open_dataset(demo_data, "test")
    frame = next(frame for frame in dataset.frames if len({x.object_id for x in frame.instances}) == 2)
    duck_frame = replace(frame, instances=tuple(x for x in frame.instances if x.object_id == 1))
    for labeled_frame, expected_id in ((frame, NO_OBJECT), (duck_frame, 1)):
        frames = read_segmentation_frames([labeled_frame], dataset.objects)
        crop = jax.jit(_sample_frame_crop)(jax.random.key(0), frames)
        assert set(crop.supervised_ids[crop.object_ids == NO_OBJECT].tolist()) == {expected_id}


@pytest.mark.parametrize("model_name", ["hybrid", "hybrid_rgb", "lightfusion", "fusionnetv2"])
def test_training_patches_match_prediction_patches(model_name):
    config = resolve_config({"model.name": model_name, "model.crop_margin": 2.5})
    expected = methods.build_model(config.model, 1).pipeline.input_spec.patch_spec
    assert (config.data.patch_size, config.data.patch_margin) == pytest.approx(expected, abs=1e-3)


def test_hybrid_rgb_has_the_same_augmentation_for_meshes_and_data():
    for mesh_only in (False, True):
        assert resolve_config({"model.name": "hybrid_rgb"}, mesh_only).augment.occlusion == 0.5
