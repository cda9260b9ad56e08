"""Reading of datasets, images, meshes, detections and results, including malformed files."""

import gzip
import json
import shutil
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from data_pipelines.detections import FileDetector
from data_pipelines.io import images
from data_pipelines.io.meshes import read_mesh
from data_pipelines.layouts import open_dataset
from data_pipelines.records.extraction import extract_split
from data_pipelines.records.sampling import IndexSampler
from data_pipelines.records.stores import MemoryStore
from data_pipelines.records.training_data import RecordTrainingData
from posejax import files
from posejax.config.overrides import resolve_config
from posejax.evaluation.results import read_results
from posejax.files import read_json, read_text
from posejax.types import UserError
from tests.layouts import edit_json


@pytest.fixture
def data_directory(demo_data, tmp_path):
    """Return a writable copy of `demo_data` without its training split."""
    return shutil.copytree(demo_data, tmp_path / "data", ignore=shutil.ignore_patterns("train"))


def extract_patches(root):
    _, patches = extract_split(open_dataset(root), 64, 2.0)
    return list(patches)


def read_masks(dataset):
    return [instance.read_mask() for frame in dataset.frames for instance in frame.instances]


def test_extract_split_ignores_file_encodings_and_hidden_files(data_directory):
    expected = extract_patches(data_directory)
    scene = data_directory / "test" / "000000"
    for path in data_directory.rglob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    for path in list(scene.glob("rgb/*")):
        Image.open(path).convert("RGBA").save(path.with_suffix(".PNG"))
        path.unlink()
    for path, mode in zip(sorted(scene.glob("mask_visib/*")), ["RGB", "1", "P", "RGBA", "L"]):
        mask = Image.open(path)
        (mask.point(lambda value: value > 0) if mode == "L" else mask.convert(mode)).save(path)
    for directory in (data_directory, data_directory / "models", data_directory / "test", scene / "rgb"):
        for name in (".DS_Store", "._000001.png", "._obj_000001.ply"):
            (directory / name).write_bytes(b"\0\5\26\7")
    np.testing.assert_equal(extract_patches(data_directory), expected)


def test_open_dataset_derives_missing_masks_and_diameters(data_directory):
    original_dataset = open_dataset(data_directory)
    expected_masks = read_masks(original_dataset)
    shutil.rmtree(data_directory / "test" / "000000" / "mask_visib")
    (data_directory / "models" / "models_info.json").unlink()
    dataset = open_dataset(data_directory)
    assert dataset.objects[1].diameter == pytest.approx(original_dataset.objects[1].diameter)
    for mask, expected_mask in zip(read_masks(dataset), expected_masks):
        assert np.sum(mask != expected_mask) <= 0.02 * expected_mask.sum()


def test_record_training_data_skips_and_logs_empty_mask(data_directory, caplog):
    Image.new("L", (320, 240)).save(data_directory / "test" / "000000" / "mask_visib" / "000000_000000.png")
    datasets = [open_dataset(data_directory)]
    store = MemoryStore(datasets, 64, 2.0)
    data = RecordTrainingData(datasets, store, resolve_config({}).data, seed=0, needs_depth=True)
    assert data.record_count == 23
    assert "1 with no mask on the posed mesh" in caplog.text


def truncate_color_image(scene):
    path = scene / "rgb/000002.jpg"
    path.write_bytes(path.read_bytes()[:2000])


def set_unknown_object_id(scene):
    edit_json(scene / "scene_gt.json", lambda labels: labels["4"][0].update(obj_id=9))


def set_mirrored_rotation(scene):
    edit_json(scene / "scene_gt.json", lambda labels: labels["4"][0].update(cam_R_m2c=[1, 0, 0, 0, 1, 0, 0, 0, -1]))


def remove_camera(scene):
    edit_json(scene / "scene_camera.json", lambda cameras: cameras.pop("5"))


def set_diameter_in_meters(scene):
    edit_json(scene / "../../models/models_info.json", lambda models: models["1"].update(diameter=0.12))


@pytest.mark.parametrize(
    ("corrupt_scene", "message"),
    [
        (truncate_color_image, "000002.jpg.*truncated"),
        (lambda scene: shutil.copy(scene / "rgb/000001.jpg", scene / "rgb/000002.png"), "only in extension"),
        (lambda scene: (scene / "depth/000003.png").unlink(), "000003.png does not exist"),
        (lambda scene: Image.new("L", (320, 240)).save(scene / "depth/000001.png"), "000001.png has 8-bit"),
        (lambda scene: Image.new("I;16", (160, 160)).save(scene / "depth/000001.png"), "image 1: the depth has shape"),
        (set_unknown_object_id, "image 4, object 9"),
        (set_mirrored_rotation, "mirrored"),
        (remove_camera, "scene_camera.json, image 5"),
        (set_diameter_in_meters, "millimeters"),
        (lambda scene: (scene / "../../models/obj_000001.ply").write_text("ply\n"), "obj_000001.ply"),
        (shutil.rmtree, "no data set in a known layout"),
    ],
)
def test_extract_split_reports_invalid_data(data_directory, corrupt_scene, message):
    corrupt_scene(data_directory / "test" / "000000")
    with pytest.raises(UserError, match=message):
        extract_patches(data_directory)


def test_read_mesh_accepts_quads_blank_lines_latin1_comments_and_no_colors(tmp_path):
    header = "ply\nformat ascii 1.0\nelement vertex 4\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    header += "comment modèle\n\nelement face 1\nproperty list uchar int vertex_index\nend_header\n"
    (tmp_path / "quad.ply").write_text(header + "0 0 0\n10 0 0\n10 10 0\n0 10 0\n\r\n4 0 1 2 3\n", "latin-1")
    mesh = read_mesh(tmp_path / "quad.ply", 1e-3)
    assert (mesh.faces.shape, mesh.colors.shape, mesh.vertices.max()) == ((2, 3), (4, 3), 0.01)


def test_read_rgb_rejects_oversized_image(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "oversized.png")
    with pytest.raises(UserError, match="limit"):
        images.read_rgb(tmp_path / "oversized.png")


def test_file_detector_returns_top_scored_region_with_mask(demo_data, tmp_path):
    dataset = open_dataset(demo_data)
    shared_fields = {"scene_id": 0, "image_id": 0, "bbox": [1, 2, 3, 4]}
    entries = [
        {**shared_fields, "category_id": 1, "score": 0.2},
        {
            **shared_fields,
            "category_id": 1,
            "score": 0.9,
            "segmentation": {"size": [5, 10], "counts": [2, 40, 3, 1, 4]},
        },
        # The same runs in COCO's compressed encoding: 2, 8 + 32 * 1, 3, then 1 - 40 = 25 + 32 * -2 and 4 - 3.
        {**shared_fields, "category_id": 3, "score": 0.5, "segmentation": {"size": [5, 10], "counts": "2X13iN1"}},
    ]
    (tmp_path / "boxes.json").write_text(json.dumps(entries))
    detector = FileDetector(dataset, tmp_path / "boxes.json")
    expected = np.isin(np.arange(50), [*range(2, 42), 45]).reshape(5, 10, order="F")
    regions = detector.get_regions(dataset.frames[0])
    assert [region.score for region in regions] == [0.9, 0.5]
    for region in regions:
        np.testing.assert_array_equal(region.read_mask(), expected)
    assert detector.get_regions(dataset.frames[1]) == []


def test_index_sampler_depends_only_on_example_index():
    sampler = IndexSampler(seed=3, split_sizes=(10, 70), weights=(1, 3))
    indices = sampler.sample_indices(np.arange(4000))
    np.testing.assert_array_equal(sampler.sample_indices(np.arange(150, 160)), indices[150:160])
    assert np.mean(indices < 10) == 0.25
    epochs = indices[indices < 10].reshape(-1, 10)
    assert (np.sort(epochs) == np.arange(10)).all() and len(np.unique(epochs, axis=0)) == len(epochs)


def test_real_cat_surface_matches_measured_depth(real_data):
    dataset = open_dataset(real_data / "lmcat", "train")
    assert (dataset.benchmark, dataset.objects[6].name, len(dataset.frames)) == ("linemod", "cat", 177)
    for patch in islice(extract_split(dataset, 128, 2.0)[1], 10):
        valid_mask = patch.mask & (patch.surface > 0) & (patch.depth > 0)
        assert valid_mask.sum() > 0.8 * patch.mask.sum()
        depth_errors = abs(patch.depth.astype(float) - patch.surface)[valid_mask]
        assert np.median(depth_errors) * patch.depth_unit < 0.008


def create_palette_image(mask, colors):
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(colors)
    return image


MASK_ENCODERS = {
    "ones.png": lambda mask: Image.fromarray(np.dstack([mask] * 3).astype(np.uint8)),
    "red.png": lambda mask: Image.fromarray(mask[..., None] * np.uint8([255, 0, 0])),
    "16 bits.png": lambda mask: Image.fromarray(mask * np.uint16(65535)),
    "white first.png": lambda mask: create_palette_image(~mask, [255, 255, 255, 0, 0, 0]),
    "no black.png": lambda mask: create_palette_image(mask, [68, 1, 84, 253, 231, 37]),
    "alpha.png": lambda mask: Image.fromarray(np.uint8(255) * np.dstack([mask | True] * 3 + [mask])),
    "black on transparent.png": lambda mask: Image.fromarray(np.uint8(255) * np.dstack([mask & False, mask])),
    "lossy.JPG": lambda mask: Image.fromarray(mask * np.uint8(255)),
}


@pytest.mark.parametrize("name", MASK_ENCODERS)
def test_read_mask_is_independent_of_encoding(tmp_path, name):
    mask = np.hypot(*np.mgrid[-20:20, -25:25]) < 13
    MASK_ENCODERS[name](mask).save(tmp_path / name)
    np.testing.assert_array_equal(images.read_mask(tmp_path / name), mask)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "I;16"])
def test_read_rgb_converts_gray_and_palette_images(tmp_path, mode):
    gray = np.arange(256, dtype=np.uint8).reshape(16, 16)
    image = Image.fromarray(gray * np.uint16(257)) if mode == "I;16" else Image.fromarray(gray).convert(mode)
    image.save(tmp_path / "é 1.PNG")
    np.testing.assert_array_equal(images.read_rgb(tmp_path / "é 1.PNG"), np.dstack([gray] * 3))


def test_read_rgb_rejects_executable_image_format(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png", format="EPS")
    with pytest.raises(UserError, match="cannot identify"):
        images.read_rgb(tmp_path / "a.png")


@pytest.mark.parametrize(("name", "read_file"), [("a.json", read_json), ("a.csv", read_text), ("a.ply", read_mesh)])
def test_readers_reject_oversized_file(tmp_path, name, read_file):
    with (tmp_path / name).open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    extra_arguments = [1.0] if read_file is read_mesh else []
    with pytest.raises(UserError, match="limit of 1 GB"):
        read_file(tmp_path / name, *extra_arguments)


def test_read_json_limits_decompressed_size(tmp_path, monkeypatch):
    (tmp_path / "a.json.GZ").write_bytes(gzip.compress(b"[1]" + b" " * 5000))
    assert read_json(tmp_path / "a.json.GZ") == [1]
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    with pytest.raises(UserError, match="limit"):
        read_json(tmp_path / "a.json.GZ")


def test_read_mesh_keeps_first_vertex_after_byte_order_mark(tmp_path):
    (tmp_path / "é 1.OBJ").write_text("v 0 0 0\r\nv 1 0 0\r\nv 1 1 0\r\nv 0 1 3\r\nf 1 2 3 4\r\n", "utf-8-sig")
    assert read_mesh(tmp_path / "é 1.OBJ", 1).vertices.tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 3]]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_read_results_maps_spreadsheet_columns_by_header(tmp_path, delimiter):
    text = ",obj_id,scene_id,im_id,score,t,R,time,\n0,5,2,3,0.5,1 2 900,1 0 0 0 1 0 0 0 1,-1,\n"
    (tmp_path / "a.csv").write_text(text.replace(",", delimiter))
    (result,) = read_results(tmp_path / "a.csv")
    assert result[:4] == (2, 3, 5, 0.5) and result.pose.translation[2] == 0.9
