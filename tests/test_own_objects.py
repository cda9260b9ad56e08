"""Training from mesh files, and pose prediction in full images."""

import json
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from data_pipelines.demo_objects import INTRINSICS, create_demo_objects, render_demo_frames
from data_pipelines.io.camera_files import CameraFile
from data_pipelines.io.custom_meshes import read_custom_objects
from data_pipelines.io.meshes import write_mesh
from data_pipelines.sources.mesh import MeshTrainingData
from posejax import load
from posejax.config.overrides import resolve_config
from posejax.geometry.cameras import compute_mask_box
from posejax.geometry.icp import refine_with_icp
from posejax.geometry.meshes import sample_surface_points
from posejax.geometry.symmetries import get_symmetry_transforms
from posejax.inputs.patches import select_patches
from posejax.methods.segmenter import detection
from posejax.pipeline.objects import pack_objects
from posejax.pipeline.protocols import Observation
from posejax.training.batches import BatchSampler
from posejax.training.renders import render_records
from posejax.types import Mesh, Pose, UserError
from tests.batches import read_batches
from tests.commands import create_shared_directory, run_command
from tests.test_docs import read_examples

DUCK, MESH_OFFSET = create_demo_objects()[1], np.array([0.3, -0.2, 0.1])
# Vertex colors that encode the position let a small network learn all viewpoints in seconds.
DUCK = replace(DUCK, mesh=replace(DUCK.mesh, colors=np.float32(0.5 + DUCK.mesh.vertices / [0.14, 0.08, 0.12])))
OVERRIDES = {"model.width": 16, "model.crop_size": 32, "model.ebb": False, "model.assa": False, "batch_size": 8}
OVERRIDES |= {"model.segmenter_share": 0.5, "data.holdout": 0, "renders.reuse": 8}


def compute_add_error(predicted_pose, expected_pose):
    """Return the ADD error in diameters. `predicted_pose` applies to the duck translated by `MESH_OFFSET`."""
    (rotation, translation), points = predicted_pose, DUCK.mesh.vertices
    predicted_points = (points + MESH_OFFSET) @ np.transpose(rotation) + translation
    expected_points = points @ expected_pose.rotation.T + expected_pose.translation
    return np.linalg.norm(predicted_points - expected_points, axis=1).mean() / DUCK.diameter


@pytest.fixture(scope="session")
def mesh_run(tmp_path_factory):
    """Return the directory of a run trained only on the duck's mesh, which is stored in centimeters."""

    def train_model(directory):
        directory.mkdir()
        mesh_path = directory / "my duck.PLY"
        write_mesh(mesh_path, Mesh(DUCK.mesh.vertices + MESH_OFFSET, DUCK.mesh.faces, DUCK.mesh.colors), 0.01)
        options = [f"--set={key}={value}" for key, value in OVERRIDES.items()]
        command = ["train", "--mesh", mesh_path, "--units", "cm", "--out", directory / "run", "--steps", 5000]
        run_command(*command, *options)

    return create_shared_directory(tmp_path_factory, "mesh", train_model) / "run"


@pytest.fixture(scope="session")
def frames():
    """Return frames from the demo renderer, which shares only the rasterizer with the training renderer."""
    return list(render_demo_frames({1: DUCK}, 30, seed=5))


@pytest.mark.slow
def test_predict_detects_object_in_directory_of_upscaled_images(mesh_run, frames, tmp_path):
    for name in ("rgb", "depth"):
        (tmp_path / name).mkdir()
    for index, frame in enumerate(frames):
        for name, image in (("rgb", frame.read_rgb()), ("depth", (10_000 * frame.read_depth()).astype(np.uint16))):
            Image.fromarray(image.repeat(3, axis=0).repeat(3, axis=1)).save(tmp_path / name / f"view {index:02d}.png")
    camera_path = tmp_path / "camera.txt"
    np.savetxt(camera_path, [[3, 0, 1], [0, 3, 1], [0, 0, 1]] @ INTRINSICS)
    image_options = [f"--{name}={tmp_path / name}" for name in ("rgb", "depth")]
    run_command("predict", mesh_run, *image_options, "--depth-scale", 0.1, "--camera", camera_path, "--out", tmp_path)
    document, errors = json.loads((tmp_path / "poses.json").read_text()), []
    for entry, frame in zip(document["images"], frames):
        for pose in entry["poses"][:1]:
            errors.append(compute_add_error((pose["rotation"], pose["translation"]), frame.instances[0].pose))
            assert pose["name"] == "my duck" and 0 < max(pose["uncertainty"]["translation"]) < 0.2
    # A frame without a pose is a failure. The expected success rate is 0.9: with 30 frames, 0.7 is over 3 sigma lower.
    assert document["units"] == "metres" and np.sum(np.array(errors) < 0.1) >= 0.7 * len(frames)
    assert np.median(errors) < 0.03
    assert len(list(tmp_path.glob("overlays/*.jpg"))) == len(frames)


def duplicate_instance(frame):
    """Return an image with two copies of the 160 columns around the duck in `frame`, and the mask of each copy."""
    rgb, mask = frame.read_rgb(), frame.instances[0].read_mask()
    left = int(np.clip(compute_mask_box(mask)[0] - 40, 0, 160))
    columns = np.s_[:, left : left + 160]
    masks = [np.pad(mask[columns], ((0, 0), padding)) for padding in ((0, 160), (160, 0))]
    return np.hstack([rgb[columns]] * 2), masks


def compute_min_iou(regions, expected_masks):
    """Return the minimum, over `expected_masks`, of the IoU with the best-matching mask of `regions`."""
    masks = [region.read_mask() for region in regions]
    return min(
        max((np.sum(mask & expected_mask) / np.sum(mask | expected_mask) for mask in masks), default=0)
        for expected_mask in expected_masks
    )


def test_find_regions_separates_two_instances_given_exact_votes(frames, monkeypatch):
    for frame in frames:
        rgb, masks = duplicate_instance(frame)
        probabilities, boxes = np.zeros((80, 120, 1), np.float32), np.ones((80, 120, 4))
        for mask in masks:
            cell_indices = np.nonzero(mask[::4, ::4])
            probabilities[cell_indices], boxes[cell_indices] = 1, compute_mask_box(mask)
        monkeypatch.setattr(detection, "compute_votes", lambda *_, votes=(probabilities, boxes): votes)
        regions = detection.find_regions(None, None, [1], rgb, 320)
        assert len(regions) == 2 and compute_min_iou(regions, masks) > 0.75


@pytest.mark.slow
def test_estimator_separates_two_instances_and_rejects_empty_scene(mesh_run, frames):
    estimator = load(mesh_run)

    def detect_regions(rgb):
        return estimator.detect_regions(Observation(lambda: (rgb, None), INTRINSICS))

    ious = [compute_min_iou(detect_regions(rgb), masks) for rgb, masks in map(duplicate_instance, frames)]
    assert np.median(ious) > 0.6
    rgb, depth, mask = frames[9].read_rgb(), frames[9].read_depth(), frames[9].instances[0].read_mask()
    empty_rgb, empty_depth = np.where(mask[..., None], rgb[-1, 0], rgb), np.where(mask, depth[:, :1], depth)
    assert estimator.predict(empty_rgb, INTRINSICS, empty_depth) == []
    assert estimator.predict(empty_rgb, INTRINSICS, empty_depth, boxes=[compute_mask_box(mask)])[0].score < 0.3


@pytest.mark.slow
def test_documented_export_example_matches_predict_example_without_posejax(mesh_run, frames, tmp_path):
    run_command("export", mesh_run, "--out", tmp_path / "part.jax")
    frame, predict_example = frames[1], read_examples("prediction.md")[0]
    export_example = "".join(read_examples("export.md")[:2])
    box = compute_mask_box(frame.instances[0].read_mask()[::2, ::2])  # At half resolution, the crop is not downscaled.
    namespace = {"rgb": frame.read_rgb()[::2, ::2], "depth": frame.read_depth()[::2, ::2]}
    namespace |= {"intrinsics": INTRINSICS / [[2], [2], [1]], "x": box[0], "y": box[1], "width": 31, "height": 31}
    np.savez(tmp_path / "inputs.npz", **namespace)
    program = f"""
import json, numpy, sys
globals().update(numpy.load("inputs.npz"))
{export_example}
assert not {{"posejax", "flax"}} & set(sys.modules)
print(json.dumps({{name: value.tolist() for name, value in exported.items()}}))
"""
    exported = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path))
    exec(predict_example.replace('"runs/part"', repr(str(mesh_run))), namespace)
    prediction = namespace["prediction"]
    np.testing.assert_allclose(exported["rotation"], prediction.pose.rotation, atol=1e-3)
    np.testing.assert_allclose(exported["translation"], prediction.pose.translation, atol=3e-4)
    assert exported["found"] and exported["score"] == pytest.approx(prediction.score, abs=1e-3)


def test_batch_sampler_renders_correct_labels_independent_of_shard_and_first_step(fast_compilation):
    objects, config = (
        {4: DUCK, 9: create_demo_objects()[2]},
        resolve_config(OVERRIDES | {"renders.reuse": 2, "data.holdout": 0.1}),
    )
    sampler = BatchSampler(MeshTrainingData(objects, config.data), config, block_length=4)
    batches = read_batches(sampler, 0, 7)
    assert len(sampler.validation_patches) == 96  # These overwrite the ring buffer.
    np.testing.assert_equal(read_batches(sampler, 6, 1), batches[6:])
    settings = config.data.patch_size, config.data.patch_margin, config.renders.neighbors
    render_shard = jax.jit(render_records, static_argnums=(3, 4, 5))
    shard = render_shard(sampler._ring._seed, np.arange(4, 8, dtype=np.uint32), sampler._ring._scene, *settings)
    np.testing.assert_allclose(shard.rotation, batches[0].rotation[4:], atol=1e-6)
    assert np.mean(shard.rgb != batches[0].rgb[4:]) < 1e-3
    assert len({batch.rotation.tobytes() for batch in batches}) == 4
    assert {int(object_id) for batch in batches for object_id in batch.object_id} == {4, 9}
    for patch in (select_patches(batches[0], row) for row in range(8)):
        (y, x), model = np.nonzero(patch.mask), objects[int(patch.object_id)]
        rays = np.linalg.inv(patch.intrinsics) @ [x, y, np.ones_like(x)]
        camera_points = (rays * patch.surface[y, x] * patch.depth_unit).T
        object_points = (camera_points - patch.translation) @ patch.rotation
        distances, _ = KDTree(sample_surface_points(model.mesh, 20_000)).query(object_points)
        assert distances.mean() < 0.015 * model.diameter
        depth_errors = abs(patch.depth.astype(int) - patch.surface)[patch.mask & (patch.depth > 0)] * patch.depth_unit
        assert 0 < np.median(depth_errors) < 0.05 * model.diameter


def test_refine_with_icp_converges_despite_outliers_and_preserves_correct_pose():
    model, rng = create_demo_objects()[2], np.random.default_rng(0)
    arrays = jax.tree.map(lambda column: column[0], pack_objects({2: model}))
    expected_pose = Pose(Rotation.random(rng=rng).as_matrix(), np.array([0.1, 0, 0.8]))
    measured_points = sample_surface_points(model.mesh, 600) @ expected_pose.rotation.T + expected_pose.translation
    measured_points[:60] += rng.normal(0, 0.03, (60, 3))
    rotation_error = Rotation.from_rotvec([0.06, -0.05, 0.04]).as_matrix()
    perturbed_pose = Pose(rotation_error @ expected_pose.rotation, expected_pose.translation + 0.003)
    refine_pose, weights = jax.jit(refine_with_icp), np.full(600, 1 / 600)
    for initial_pose in (perturbed_pose, expected_pose):
        pose, _ = refine_pose(initial_pose, measured_points, weights, arrays.planes, arrays.centers, arrays.half_sizes)
        np.testing.assert_allclose(pose.rotation, expected_pose.rotation, atol=0.015)
        np.testing.assert_allclose(pose.translation, expected_pose.translation, atol=5e-4)


def test_group_votes_separates_adjacent_instances_by_box():
    probabilities, boxes = np.zeros((10, 20)), np.ones((10, 20, 4))
    probabilities[2:8, 2:14], boxes[:, :8], boxes[:, 8:] = 0.9, [8, 8, 24, 24], [24, 8, 32, 24]
    groups = detection.group_votes(probabilities, boxes)
    expected = [(pytest.approx([8, 8, 24, 24]), 36), (pytest.approx([24, 8, 32, 24]), 36)]
    assert [(box.tolist(), len(cell_indices)) for box, _, cell_indices in groups] == expected


@pytest.mark.parametrize("suffix", ["ply", "obj", "stl", "glb"])
def test_read_custom_objects_reads_format_and_rejects_implausible_unit(tmp_path, suffix):
    trimesh.creation.box((0.03, 0.04, 0.12)).export(path := tmp_path / f"obj_000006.{suffix}")
    assert read_custom_objects([path], "m", [])[6].diameter == pytest.approx(0.13)
    with pytest.raises(UserError, match="--units m"):
        read_custom_objects([path], "mm" if suffix == "glb" else None, [])


@pytest.mark.parametrize("suffix", ["obj", "glb"])
def test_read_custom_objects_preserves_texture_of_coarse_mesh(tmp_path, suffix):
    checkerboard = Image.fromarray((np.indices((64, 64)) // 16).sum(axis=0).astype(np.uint8) % 2 * 255).convert("RGB")
    corners = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0.0]])
    visual = trimesh.visual.TextureVisuals(corners[:, :2], image=checkerboard)
    trimesh.Trimesh(corners, [[0, 1, 2], [0, 2, 3]], visual=visual).export(path := tmp_path / f"square.{suffix}")
    mesh = read_custom_objects([path], "m", [])[1].mesh
    assert np.mean((mesh.colors[:, 0] < 0.2) == np.floor(4 * mesh.vertices[:, :2]).sum(axis=1) % 2) > 0.85


def test_read_custom_objects_completes_fits_and_validates_symmetries(tmp_path):
    box_path, cone_path = paths = tmp_path / "box.stl", tmp_path / "cone.stl"
    trimesh.creation.box((40, 40, 120)).apply_translation([500, 0, 70]).export(box_path)
    cone_transform = trimesh.transformations.rotation_matrix(0.15, [1, 0, 0])
    trimesh.creation.cone(20, 120, 64).apply_transform(cone_transform).export(cone_path)
    objects = read_custom_objects(paths, None, ["box=z:4,x:2", "cone=z"])
    transforms, corners = get_symmetry_transforms(objects[1]), objects[1].mesh.vertices
    distances, _ = KDTree(corners).query(corners @ transforms[:, :3, :3].mT + transforms[:, None, :3, 3])
    assert len(transforms) == 8 and distances.max() < 1e-3
    assert abs(objects[2].continuous_symmetries[0, 0] @ cone_transform[:3, 2]) > 0.9999
    error_messages = {"box=z": "moves the surface", "cone=x:2": "moves", "z": "name its", "box=w": "z:N"}
    for declaration, message in error_messages.items():
        with pytest.raises(UserError, match=message):
            read_custom_objects(paths, None, [declaration])


CAMERA_FILES = {
    "plain.json": '\ufeff{"fx": 600, "fy": 610, "cx": 320, "cy": 240}',
    "scene_camera.json": '{"7": {"cam_K": [600, 0, 320, 0, 610, 240, 0, 0, 1], "depth_scale": 0.1}}',
    "open3d.json": '{"width": 640, "height": 480, "intrinsic_matrix": [600, 0, 0, 0, 610, 0, 320, 240, 1]}',
    "opencv.yml": "%YAML:1.0\n---\ncamera_matrix: !!opencv-matrix\n  data: [600, 0, 320, 0, 610, 240, 0, 0, 1]",
    "spreadsheet.csv": '"600";"0";"320"\n"0";"610";"240"\n"0";"0";"1"',
    "printed.txt": "# K\n[[600.   0. 320.]\n [  0. 610. 240.]\n [  0.   0.   1.]]",
    "matrix.csv": "600,0,320\r\n0,610,240\r\n0,0,1\r\n\r\n",
}


@pytest.mark.parametrize("name", CAMERA_FILES)
def test_camera_file_reads_format_and_validates_image_size(tmp_path, name):
    (tmp_path / name).write_text(CAMERA_FILES[name], encoding="utf-8")
    camera_file, image_path = CameraFile(tmp_path / name), tmp_path / "000007.png"
    camera = camera_file.get_camera(image_path, (480, 640, 3))
    assert camera.intrinsics.tolist() == [[600, 0, 320], [0, 610, 240], [0, 0, 1]]
    with pytest.raises(UserError, match="640 x 480"):
        camera_file.get_camera(image_path, (960, 1280, 3))
