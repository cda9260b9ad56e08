"""Tests of `posejax preview`, and of the options of the renders that it shows."""

import jax
import numpy as np
import pytest
from PIL import Image

from data_pipelines.demo_objects import create_demo_objects
from data_pipelines.sources import open_data_source
from data_pipelines.sources.directory import SampledDirectorySource
from posejax.api.training_setup import open_model_and_data, resolve_source_config
from posejax.inputs import appearance, sensor
from posejax.inputs.augment import Augmentation
from posejax.inputs.patches import stack_patches
from posejax.inputs.viewpoints import sample_viewpoints
from posejax.layers.basic import Mode
from posejax.pipeline.objects import pack_objects
from posejax.pipeline.protocols import PipelineInputs, TrainingContext
from tests.commands import TRAIN, run_command


def test_preview_command_draws_augmented_examples_and_protects_other_files(demo_data, tmp_path, fast_compilation):
    path = tmp_path / "sheet.png"
    command = ["preview", *TRAIN[2:], "--data", demo_data, "--count", 10, "--out", path]
    run_command(*command)
    with Image.open(path) as image:
        pixels = np.array(image)
    assert pixels.shape == (8 + 18 + 3 * 146, 8 + 4 * (3 * 128 + 8), 3)  # Ten strips of three tiles, in four columns.
    color, label, depth = np.split(pixels[26:154, 8:392].astype(int), 3, axis=1)
    assert 0.1 < np.any(color != label, axis=-1).mean() < 0.8
    assert color.std() > 10 and depth.std() > 10 and np.ptp(depth, axis=-1).max() == 0
    assert (pixels[-146:, -392:] == 255).all()
    run_command(*command)
    path.write_bytes(b"a photograph")
    assert "not an earlier output" in run_command(*command, status=2)


@pytest.mark.parametrize("frame_count", [3, 10_000])
def test_sampled_source_spans_the_training_split(demo_data, frame_count):
    source = SampledDirectorySource(demo_data, frame_count)
    data_config = resolve_source_config(source, None, {"data.stream": True}).data
    (sampled,), (whole,) = (x.read_training_splits(data_config) for x in (source, open_data_source(demo_data)))
    image_ids, all_ids = ([frame.image_id for frame in dataset.frames] for dataset in (sampled, whole))
    assert len(image_ids) == min(frame_count, len(all_ids)) and set(image_ids) <= set(all_ids)
    assert image_ids[-1] > np.median(all_ids)


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.name": "hybrid_rgb", "model.crop_size": 32},
        {"model.name": "lightfusion", "model.crop_size": 32, "model.segmenter_share": 0.3},
        {"model.name": "epropnp", "model.crop_size": 64},
    ],
    ids=lambda overrides: overrides["model.name"],
)
@pytest.mark.slow
def test_input_images_label_the_pixels_of_the_object(demo_data, overrides, fast_compilation):
    source = open_data_source(demo_data)
    config = resolve_source_config(source, None, overrides | {"data.objects": "duck"})
    model, data = open_model_and_data(source, config, check_labels=False)
    patches = stack_patches(data.validation_patches)
    patches = patches._replace(rgb=np.uint8(patches.mask[..., None] * [255, 0, 0]))
    backgrounds = data.backgrounds._replace(textures=0 * data.backgrounds.textures, frames=None)
    context = TrainingContext(Mode(True), Augmentation(colour=0, hue=0, depth_holes=0), backgrounds)
    inputs, keys = PipelineInputs({}, patches, pack_objects(data.objects)), jax.random.split(jax.random.key(0), 6)
    for stage in model.stages:
        images = jax.jit(lambda inputs, stage=stage: stage.create_input_images(inputs, keys, context))(inputs)
        stride, mask = images.color.shape[1] // images.label_mask.shape[1], np.array(images.label_mask)
        red, _, blue = np.moveaxis(np.array(images.color)[:, ::stride, ::stride], -1, 0)
        # The flow refiner's labels are at a perturbed pose.
        assert np.mean((red - blue)[mask] > 0.5) > 0.75, stage.name
        assert np.percentile(np.abs(np.array(images.label)[mask] - 0.5), 95) <= 0.52, stage.name


@pytest.mark.parametrize(("up_axis", "up_vector"), [("z", [0, 0, 1]), ("-z", [0, 0, -1]), ("y", [0, 1, 0])])
def test_upright_viewpoints_cover_upper_hemisphere_with_limited_roll(up_axis, up_vector):
    rotations = sample_viewpoints({1: create_demo_objects()[1]}, up_axis).rotations
    x, y, z = (rotations @ up_vector).T
    assert 29 < np.degrees(np.abs(np.arctan2(x, -y))).max() < 30.01 and z.max() < 1e-6
    np.testing.assert_allclose(-rotations[:, 2].mean(axis=0), np.multiply(0.5, up_vector), atol=0.03)


def test_upright_share_mixes_upright_and_uniform_viewpoints():
    rotations = sample_viewpoints({1: create_demo_objects()[1]}, "z", 0.4).rotations
    assert np.mean(rotations[:, 2, 2] > 0) == pytest.approx(0.6 / 2, abs=0.03)  # seen from below


def test_indirect_effects_darken_cavities_but_not_the_rim_and_correct_exposure(fast_compilation):
    distances = np.hypot(*np.indices((64, 64)) - 32)
    mask, is_cavity, normals = distances < 16, distances < 3, (np.zeros((64, 64), np.float32),) * 3
    depth = np.float32(1 - np.sqrt(np.maximum(16**2 - distances**2, 0)) / 320 + 0.04 * is_cavity)  # a sphere

    def add_effects(key):
        return appearance.add_indirect_effects(key, np.full((3, 64, 64), 0.1), mask, depth, normals, 0.1, 1.0)[0]

    images = np.array(jax.jit(jax.vmap(add_effects))(jax.random.split(jax.random.key(0), 32)))
    regions = is_cavity, abs(distances - 11) < 1, mask & (distances > 14), ~mask & (distances < 20), distances > 42
    cavity, surface, rim, surroundings, far_background = (images[:, pixels].mean(axis=1) for pixels in regions)
    assert (cavity <= surface).all() and np.median(cavity / surface) < 0.8
    np.testing.assert_allclose(rim, surface, rtol=0.01)
    assert (surroundings <= far_background).all() and np.median(surroundings / far_background) < 0.95
    assert ((images.mean(axis=(1, 2)) > 0.2) & (images.mean(axis=(1, 2)) < 0.42)).all()


def test_camera_that_blurs_intensities_expands_bright_regions(fast_compilation):
    stripes, keys = (
        np.broadcast_to(0.2 + 0.5 * (np.arange(32) % 8 < 4), (3, 32, 32)),
        jax.random.split(jax.random.key(0), 64),
    )
    means = [
        jax.vmap(lambda key, x=x: sensor.simulate_camera(key, stripes, x))(keys).mean() / 255 for x in (False, True)
    ]
    assert means[0] == pytest.approx(0.45, abs=0.01) and means[1] > means[0] + 0.005
