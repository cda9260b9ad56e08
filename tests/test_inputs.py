"""Tests of patch cropping and data augmentation."""

import jax
import numpy as np
import pytest
from scipy.spatial import KDTree

from data_pipelines.demo_objects import create_demo_objects, render_demo_frames
from data_pipelines.layouts import open_dataset
from data_pipelines.records.extraction import extract_records
from posejax.geometry import back_project, create_pixel_grid, invert_pose, project_points, transform_points
from posejax.geometry.meshes import sample_surface_points
from posejax.inputs.augment import Augmentation
from posejax.inputs.crops import create_facing_view, sample_color, sample_maps
from posejax.inputs.patches import create_square_window, extract_patch
from posejax.inputs.textures import generate_textures
from posejax.types import Pose


@pytest.mark.parametrize("size", [48, 192])
def test_sample_maps_back_projects_onto_mesh_after_roll_and_zoom(demo_data, size):
    dataset = open_dataset(demo_data, "test", "duck")
    surface_tree = KDTree(sample_surface_points(dataset.objects[1].mesh, 100_000))

    @jax.jit
    def compute_object_points(patch, key):
        box, roll = Augmentation(roll=180).augment_box(key, patch.box)
        view = create_facing_view(patch.intrinsics, box, 64, 1.3, roll)
        maps, pose = sample_maps(patch, view, 64), view.to_view(Pose(patch.rotation, patch.translation))
        point_clouds = [back_project(view.intrinsics, create_pixel_grid(64, 64), z) for z in (maps.depth, maps.surface)]
        return [transform_points(invert_pose(pose), points) for points in point_clouds], maps.mask & (maps.surface > 0)

    for frame in dataset.frames[:3]:
        point_clouds, mask = compute_object_points(
            extract_records(frame, dataset.objects, size, 2.0)[0].patch, jax.random.key(frame.image_id)
        )
        assert mask.sum() > 300
        for points in point_clouds:
            assert np.median(surface_tree.query(points[mask])[0]) < 0.001


@pytest.mark.parametrize("box", [(100, 80, 30, 40), (20, 30, 150, 100), (-20, -10, 60, 60), (220, 170, 60, 50)])
def test_sample_color_matches_projection_of_view_rays(box):
    x, y = np.meshgrid(np.arange(250), np.arange(200))
    rgb = np.stack([x, y, np.full_like(x, 255)], axis=-1).astype(np.uint8)
    intrinsics, box = np.array([[300.0, 0, 120], [0, 280, 90], [0, 0, 1]]), np.array(box, float)
    patch = extract_patch(create_square_window(box, 96, 2.0), rgb, None, None, intrinsics, box, 1)
    view = create_facing_view(patch.intrinsics, patch.box, 32, 1.2, 0.4)
    color = 255 * np.asarray(sample_color(patch, view, 32))
    expected = project_points(intrinsics, back_project(view.intrinsics, create_pixel_grid(32, 32)) @ view.rotation)
    in_bounds = color[..., 2] > 254.9
    assert in_bounds.sum() > 100
    np.testing.assert_allclose(color[in_bounds][:, :2], expected[in_bounds], atol=1.01)
    np.testing.assert_allclose(np.mean(color[..., :2] - expected, where=in_bounds[..., None]), 0, atol=0.3)
    # Each of the two interpolations spans one patch pixel.
    filter_radius = 2 * intrinsics[0, 0] / patch.intrinsics[0, 0]
    assert not color[(expected < -filter_radius).any(axis=-1)].any()


def test_augmentation_is_identity_when_disabled_and_preserves_missing_depth():
    rng, key = np.random.default_rng(0), jax.random.key(0)
    color, depth = rng.random((16, 16, 3)), rng.random((16, 16)) * (rng.random((16, 16)) > 0.3)
    disabled = Augmentation(**dict.fromkeys(vars(Augmentation()), 0.0))
    np.testing.assert_allclose(disabled.augment_colors(key, color), color, atol=1e-6)
    np.testing.assert_allclose(disabled.augment_depths(key, depth), depth, atol=1e-6)
    noisy_depth = Augmentation().augment_depths(key, depth)
    assert not noisy_depth[depth == 0].any() and 0 < abs(noisy_depth - depth)[noisy_depth > 0].max() < 0.004


def test_augment_surroundings_occludes_consistently_and_replaces_blank_background():
    objects = {1: create_demo_objects()[1]}
    patch = extract_records(next(render_demo_frames(objects, 1, 0)), objects, 64, 2.0)[0].patch
    keys = jax.random.split(jax.random.key(0), 32)

    def augment_patch(patch, **config):
        return jax.jit(jax.vmap(Augmentation(**config).augment_surroundings, (0, None, None)))(
            keys, patch, generate_textures()
        )

    occluded = augment_patch(patch, occlusion=1.0)
    occluded_mask = patch.mask & ~occluded.mask
    assert 0.1 < occluded_mask.sum() / patch.mask.sum() / 32 < 0.5
    assert occluded.mask.sum(axis=(1, 2)).min() > 0.3 * patch.mask.sum()
    assert np.mean((occluded.depth < patch.surface)[occluded_mask]) > 0.9
    assert (occluded.rgb == patch.rgb)[occluded.mask].all()
    assert (occluded.rgb != patch.rgb)[occluded_mask].mean() > 0.9
    blank_patch = patch._replace(rgb=patch.rgb * patch.mask[..., None])
    assert (augment_patch(patch, background=1e-6).rgb == patch.rgb).all()
    assert augment_patch(blank_patch, background=1e-6).rgb[:, ~patch.mask].mean(axis=(1, 2)).min() > 0
    # The occluder's texture index must be independent of the random sample that enables the occluder.
    red_textures = np.arange(4, dtype=np.int32).reshape(4, 1, 1) * np.full((256, 256), 85, np.int32)
    augment_batch = jax.vmap(Augmentation(occlusion=0.25).augment_surroundings, (0, None, None))
    augmented = jax.jit(augment_batch)(jax.random.split(keys[0], 400), patch, red_textures)
    occluder_red_means = [
        rgb[patch.mask & ~mask, 0].mean()
        for rgb, mask in zip(*jax.device_get((augmented.rgb, augmented.mask)))
        if (mask != patch.mask).any()
    ]
    assert 105 < np.mean(occluder_red_means) < 150
