"""Tests of DINOv2 against `transformers`, and of `zero_shot` with the pretrained weights, which they download."""

from dataclasses import replace

import numpy as np
import pytest

import posejax
from benchmarks import bins
from data_pipelines.detections import FileDetector
from data_pipelines.layouts import open_dataset
from posejax.evaluation.inference import extract_detected_patches, predict_patches
from posejax.evaluation.scoring import score
from posejax.methods.zero_shot.descriptors import encode_images
from posejax.methods.zero_shot.weights import load_encoder_params


def assert_tokens_match(model, params, block_count, shape):
    torch, images = pytest.importorskip("torch"), np.random.default_rng(0).random((2, *shape, 3), np.float32)
    pixel_values = torch.tensor((images - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(0, 3, 1, 2)
    with torch.inference_mode():
        expected = model.layernorm(model(pixel_values, output_hidden_states=True).hidden_states[block_count])[:, 1:]
    np.testing.assert_allclose(encode_images(params, images).reshape(expected.shape), expected, atol=2e-3, rtol=1e-4)


@pytest.mark.slow
def test_pretrained_encoder_matches_transformers(full_precision):
    model = pytest.importorskip("transformers").Dinov2Model.from_pretrained("facebook/dinov2-small")
    for shape in ((168, 168), (252, 336)):
        assert_tokens_match(model, load_encoder_params("facebook/dinov2-small"), 10, shape)


@pytest.mark.slow
def test_gated_encoder_matches_transformers(full_precision, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2, "image_size": 70}
    config = transformers.Dinov2Config(**sizes, use_swiglu_ffn=True, layerscale_value=0.5, initializer_range=0.1)
    model = transformers.Dinov2Model(config).eval()
    model.save_pretrained(tmp_path)
    assert_tokens_match(model, load_encoder_params(str(tmp_path)), 5, (98, 56))


@pytest.mark.slow
def test_zero_shot_on_ycb_video_with_boxes_and_in_whole_images(real_data, tmp_path):
    dataset = open_dataset(real_data / "ycbv", "test", "2,3,12,15,19")
    dataset = replace(dataset, frames=[frame for frame in dataset.frames if frame.scene_id == 54][2::5])
    estimator = posejax.onboard_meshes(tmp_path, meshes=[model.file for model in dataset.objects.values()])
    for detector in (FileDetector(dataset, real_data / "ycbv/detections/yolox_ycbv-test.json"), None):
        results, *_ = predict_patches(
            estimator, extract_detected_patches(estimator, detector, dataset.frames, dataset.objects)
        )
        assert score(dataset, results, ["bop19"]).metrics["bop19_average_recall"] > 0.8


@pytest.mark.slow
def test_zero_shot_finds_touching_instances_once_each(tmp_path):
    estimator = posejax.onboard_meshes(tmp_path / "run", meshes=bins.write_bracket(tmp_path / "bracket.stl"))
    is_found = []
    for seed in range(3):
        rgb, depth, poses, visible_fractions = bins.render_bin(estimator.objects[1], seed)
        is_match = (
            bins.compute_errors(estimator.objects[1], estimator.predict(rgb, bins.INTRINSICS, depth), poses) < 0.1
        )
        assert is_match.sum(axis=0).max() == 1
        is_found += list(is_match.any(axis=0)[visible_fractions >= 0.5])
    assert np.mean(is_found) >= 0.7
