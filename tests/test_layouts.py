"""Tests of the dataset layout readers."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.io import savemat
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from data_pipelines.demo_objects import create_demo_objects, render_demo_frames
from data_pipelines.detections import StoredDetector
from data_pipelines.io.bop_writer import write_objects, write_scene
from data_pipelines.io.meshes import write_mesh
from data_pipelines.layouts import detect_layout, open_dataset
from posejax.evaluation.inference import check_model_frames
from posejax.geometry.cameras import compute_mask_box
from posejax.geometry.meshes import compute_diameter, sample_surface_points
from posejax.geometry.symmetry_search import find_symmetries
from posejax.types import Mesh, UserError
from tests import layouts


@pytest.fixture(scope="module")
def frames():
    return list(render_demo_frames(create_demo_objects(), 4, seed=5))


def transform_vertices(dataset, instance):
    """Return the mesh vertices of `instance` in the camera frame."""
    return dataset.objects[instance.object_id].mesh.vertices @ instance.pose.rotation.T + instance.pose.translation


def compute_depth_residuals(dataset):
    """Yield, per instance in `dataset`, the median distance from its masked depth points to its posed mesh."""
    for frame in dataset.frames:
        depth = frame.read_depth()
        for instance in frame.instances:
            y, x = np.nonzero(instance.read_mask() & (depth > 0))
            points = np.column_stack([x, y, np.ones_like(x)]) @ np.linalg.inv(frame.intrinsics).T * depth[y, x, None]
            surface_tree = KDTree(sample_surface_points(dataset.objects[instance.object_id].mesh, 30_000))
            yield np.median(surface_tree.query((points - instance.pose.translation) @ instance.pose.rotation)[0])


def test_open_dataset_reads_ycb_video_with_synthetic_frames_and_posecnn_regions(frames, tmp_path):
    layouts.write_ycb_video(tmp_path, frames[:1], frames[1:3], frames[3:])
    assert detect_layout(tmp_path)[1] == ["train", "test", "train_synt"]
    test_dataset, synthetic_dataset = open_dataset(tmp_path), open_dataset(tmp_path, "train_synt")
    assert [(frame.scene_id, frame.image_id) for frame in test_dataset.frames] == [(48, 1), (48, 2)]
    assert max(*compute_depth_residuals(test_dataset), *compute_depth_residuals(synthetic_dataset)) < 0.0015
    symmetries = [(model.symmetric, len(model.continuous_symmetries)) for model in test_dataset.objects.values()]
    assert symmetries == [(False, 0), (False, 0), (True, 1)]
    foreground_mask, actual_rgb = layouts.build_label_map(frames[3]) > 0, synthetic_dataset.frames[0].read_rgb()
    expected_rgb = np.where(foreground_mask[..., None], frames[3].read_rgb(), frames[0].read_rgb()[::-1])
    np.testing.assert_array_equal(actual_rgb, expected_rgb)

    with pytest.raises(UserError, match="no stored predictions"):
        StoredDetector(test_dataset)
    (posecnn_directory := tmp_path / "toolbox" / "results_PoseCNN_RSS2018").mkdir(parents=True)
    savemat(
        posecnn_directory / "000001.mat",
        {"labels": layouts.build_label_map(frames[2]), "rois": [[0, 3, 10.7, 20, 50, 80], [0, 9, 0, 0, 5, 5]]},
    )
    test_dataset = open_dataset(tmp_path)
    (region,) = StoredDetector(test_dataset).get_regions(test_dataset.frames[1])
    assert (region.object_id, region.box.tolist()) == (3, [11, 21, 38, 58])
    np.testing.assert_array_equal(region.read_mask(), frames[2].instances[2].read_mask())


def test_open_dataset_reads_linemod_preprocessed_with_segnet_masks_and_occlusion_labels(frames, tmp_path):
    layouts.write_linemod_preprocessed(tmp_path, frames[:3])
    test_dataset, occlusion_dataset = open_dataset(tmp_path), open_dataset(tmp_path, "occlusion")
    assert [[instance.object_id for instance in frame.instances] for frame in test_dataset.frames] == [[2], [2]]
    assert [[instance.object_id for instance in frame.instances] for frame in occlusion_dataset.frames] == [[1, 3]] * 3
    assert max(*compute_depth_residuals(test_dataset), *compute_depth_residuals(occlusion_dataset)) < 0.0015
    (region,), empty_mask_regions = map(StoredDetector(test_dataset).get_regions, test_dataset.frames)
    assert empty_mask_regions == []
    expected_box = compute_mask_box(frames[1].instances[1].read_mask()) + np.array([0, 0, 1, 1])
    assert region.box.tolist() == expected_box.tolist()


def test_open_dataset_reads_cdpn_with_detections(frames, tmp_path):
    layouts.write_cdpn(tmp_path, frames)
    for split, frame in zip(("train", "test", "train_synt"), frames):
        dataset = open_dataset(tmp_path, split)
        (instance,) = dataset.frames[0].instances
        np.testing.assert_allclose(
            transform_vertices(dataset, instance),
            transform_vertices(replace(dataset, objects=create_demo_objects()), frame.instances[0]),
            atol=1e-6,
        )
        np.testing.assert_array_equal(instance.read_mask(), frame.instances[0].read_mask())
        assert dataset.frames[0].read_rgb()[~instance.read_mask()].mean() > 50
    test_dataset = open_dataset(tmp_path)
    assert StoredDetector(test_dataset).get_regions(test_dataset.frames[0])[0].box.tolist() == [10, 20, 30, 40]


@pytest.mark.parametrize("use_old_mesh", [False, True])
def test_open_dataset_preserves_camera_frame_points_of_original_linemod(frames, tmp_path, use_old_mesh):
    mesh, pose = create_demo_objects()[1].mesh, frames[0].instances[0].pose
    object_directory = tmp_path / "cam"
    data_directory = object_directory / "data"
    layouts.write_lines(data_directory / "rot12.rot", ["3 3", *(" ".join(map(str, row)) for row in pose.rotation)])
    layouts.write_lines(data_directory / "tra12.tra", ["1 3", *(100 * pose.translation)])
    Image.fromarray(frames[0].read_rgb()).save(data_directory / "color12.jpg")
    depth_mm = layouts.quantize_depth(frames[0], 1000)
    (data_directory / "depth12.dpt").write_bytes(np.int32([240, 320]).tobytes() + depth_mm.tobytes())
    if use_old_mesh:
        write_mesh(object_directory / "OLDmesh.ply", replace(mesh, vertices=mesh.vertices[:, [1, 2, 0]] - 0.01), 1e-3)
        transform = np.column_stack([np.eye(3)[[2, 0, 1]], np.full(3, 0.01)])
        element_lines = [f"{index} {value}" for index, value in enumerate(transform.ravel())]
        layouts.write_lines(object_directory / "transform.dat", ["12", *element_lines])
    else:
        write_mesh(object_directory / "mesh.ply", mesh, 1e-3)
    dataset = open_dataset(tmp_path)
    assert (dataset.split, dataset.objects[4].name, dataset.frames[0].image_id) == ("all", "camera", 12)
    expected_points = mesh.vertices @ pose.rotation.T + pose.translation
    np.testing.assert_allclose(transform_vertices(dataset, dataset.frames[0].instances[0]), expected_points, atol=1e-6)
    np.testing.assert_allclose(dataset.frames[0].read_depth(), frames[0].read_depth(), atol=6e-4)


def test_open_dataset_reads_nested_bop_with_split_lists_and_repeated_objects(frames, tmp_path):
    repeated_object_frames = [
        replace(frame, instances=(frame.instances[0], replace(frame.instances[1], object_id=1))) for frame in frames
    ]
    write_objects(tmp_path / "lm_models", create_demo_objects())
    write_scene(tmp_path / "test" / "000001", repeated_object_frames)
    write_scene(tmp_path / "train_pbr" / "000000", repeated_object_frames[:1])
    (tmp_path / "lm").mkdir()
    (tmp_path / "lm" / "test_targets_bop19.json").write_text(
        json.dumps([{"scene_id": 1, "im_id": 2, "obj_id": 1, "inst_count": 2}])
    )

    def list_target_image_ids(split, **options):
        dataset = open_dataset(tmp_path, split, **options)
        return [frame.image_id for frame in dataset.frames for instance in frame.instances if instance.is_target]

    assert list_target_image_ids("test") == [2, 2]
    assert len(list_target_image_ids("test", all_instances=True)) == 8
    assert list_target_image_ids(("train", "train_pbr")) == [0, 0]
    layouts.write_lines(tmp_path / "image_set" / "ape_train.txt", ["000003"])
    layouts.write_lines(tmp_path / "image_set" / "ape_test.txt", ["0", "1"])
    assert list_target_image_ids("train") == [3, 3]
    assert list_target_image_ids("test") == [0, 0, 1, 1]
    assert list_target_image_ids("test_bop") == [2, 2]
    layouts.write_lines(tmp_path / "image_set" / "ape_test.txt", ["9"])
    with pytest.raises(UserError, match=r"ape_test\.txt lists scene 1, image 9"):
        open_dataset(tmp_path)
    shutil.copytree(tmp_path / "lm_models", tmp_path / "other")
    with pytest.raises(UserError, match="a single dataset"):
        open_dataset(tmp_path, "train")


@pytest.mark.parametrize(
    ("primitive", "expected_discrete_count", "expected_continuous_count"),
    [
        (trimesh.creation.box((3, 5, 12)), 3, 0),
        (trimesh.creation.cylinder(2, 9), 1, 1),
        (trimesh.creation.cone(3, 9), 0, 1),
    ],
)
def test_find_symmetries_is_invariant_to_model_frame(primitive, expected_discrete_count, expected_continuous_count):
    vertices = Rotation.random(rng=0).apply(primitive.vertices / 100) + 0.05
    symmetries = find_symmetries(Mesh(vertices, primitive.faces, None), compute_diameter(vertices))
    assert len(symmetries["discrete_symmetries"]) == expected_discrete_count
    assert len(symmetries["continuous_symmetries"]) == expected_continuous_count


def test_check_model_frames_rejects_small_translation(demo_data):
    dataset = open_dataset(demo_data, objects="duck")
    model = dataset.objects[1]
    translated_mesh = replace(model.mesh, vertices=model.mesh.vertices + np.array([0, 0.0021, 0]))
    with pytest.raises(UserError, match=r"centers are 2\.1 mm apart"):
        check_model_frames({1: replace(model, mesh=translated_mesh)}, dataset)


@pytest.mark.parametrize(
    ("directory_name", "tolerance"),
    [("linemod_original", 0.005), ("Linemod_preprocessed", 0.011), ("YCB_Video_Dataset", 0.006)],
)
def test_open_dataset_aligns_posed_meshes_with_real_depth_and_masks(real_data, directory_name, tolerance):
    residuals = list(compute_depth_residuals(open_dataset(real_data / "layouts" / directory_name)))
    assert residuals and max(residuals) < tolerance


def test_open_dataset_returns_matching_cat_labels_for_original_linemod_and_bop(real_data):
    original_dataset = open_dataset(real_data / "layouts" / "linemod_original")
    bop_dataset = open_dataset(real_data / "lmcat", "train")
    check_model_frames(bop_dataset.objects, original_dataset)
    for original_frame in original_dataset.frames:
        bop_frame = next(frame for frame in bop_dataset.frames if frame.image_id == original_frame.image_id)
        (original_instance,), (bop_instance,) = original_frame.instances, bop_frame.instances
        bop_tree = KDTree(transform_vertices(bop_dataset, bop_instance))
        assert bop_tree.query(transform_vertices(original_dataset, original_instance))[0].max() < 1e-4
        original_mask, bop_mask = original_instance.read_mask(), bop_instance.read_mask()
        assert np.sum(original_mask & bop_mask) > 0.8 * np.sum(original_mask | bop_mask)
