"""`posejax export` to ONNX, and the check that precedes it."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from benchmarks.onnx_export import create_random_estimator
from data_pipelines.demo_objects import create_demo_objects
from data_pipelines.layouts import open_dataset
from data_pipelines.records.extraction import extract_records
from posejax import load
from posejax.export.crop_function import get_crop_inputs
from posejax.export.onnx import crop_model
from posejax.export.onnx.model import convert_function, load_function
from posejax.export.parity import ParityError, check_parity
from posejax.inputs.patches import attach_depths
from posejax.pipeline.composition import InputSpec
from posejax.types import Pose, Prediction
from tests import vectors
from tests.commands import run_command
from tests.test_docs import read_examples

pytestmark = pytest.mark.usefixtures("full_precision")

EARLIER_EXPORT = convert_function(lambda x: {"y": -x}, {"x": np.zeros(1, np.float32)}).SerializeToString()
OUTPUTS = {"rotation": np.eye(3), "translation": np.ones(3), "score": 0.5, "found": True, "covariance": np.eye(6)}


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(vectors.REFERENCE_DIRECTORY / "stored_data.tar.xz", directory, filter="data")
    return directory


def create_stub_estimator(compute_translation=lambda patch: np.ones(3)):
    def estimate_poses(patches, use_batches):
        return [Prediction(1, Pose(np.eye(3), compute_translation(patches[0])), 0.5, np.eye(6))]

    pipeline = SimpleNamespace(input_spec=InputSpec((16, 2.0)))
    return SimpleNamespace(pipeline=pipeline, objects=create_demo_objects(), estimate_poses=estimate_poses)


def assert_pose_matches(outputs, rotation, translation, score):
    assert outputs["found"] and outputs["score"] == pytest.approx(score, abs=2e-3)
    assert np.degrees(Rotation.from_matrix(np.array(outputs["rotation"]) @ np.transpose(rotation)).magnitude()) < 0.1
    assert np.linalg.norm(np.subtract(outputs["translation"], translation)) < 5e-4


def assert_model_matches(serialized_model, estimator, data_directory):
    """Compare the model with `estimator` on the frames of `data_directory`, and on inputs without a pose."""
    function, spec = load_function(serialized_model), estimator.pipeline.input_spec
    for frame in open_dataset(data_directory, "train").frames:
        patch = extract_records(frame, estimator.objects, *spec.patch_spec)[0].patch
        inputs = get_crop_inputs(patch := patch._replace(mask=patch.mask & spec.needs_mask))
        (expected,) = estimator.estimate_poses([attach_depths(patch, inputs["depth"], 0 * inputs["depth"])], False)
        assert_pose_matches(function(inputs), *expected.pose, expected.score)
    failures = [{"object_id": np.int32(99)}, *[{"depth": np.nan * inputs["depth"]}] * spec.needs_depth]
    for outputs in (function(inputs | changes) for changes in failures):
        assert not outputs["found"] and outputs["score"] == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"translation": np.array([1, 1, 1.0006])},
        {"rotation": Rotation.from_euler("x", 0.11, degrees=True).as_matrix()},
        {"rotation": np.full((3, 3), np.nan)},
        {"score": 0.52},
        {"covariance": 1.1 * np.eye(6)},
        {"found": False},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_check_parity_rejects_systematic_difference_for_one_object(changes):
    with pytest.raises(ParityError, match="object 3"):
        check_parity(create_stub_estimator(), lambda inputs: OUTPUTS | (changes if inputs["object_id"] == 3 else {}))


def test_check_parity_accepts_difference_that_perturbation_removes():
    def estimate_pose(inputs):
        is_perturbed = inputs["intrinsics"][0, 0] != inputs["intrinsics"][1, 1]
        return OUTPUTS | {"translation": np.array([1, 1, 1.0004 if is_perturbed else 2])}

    report = check_parity(create_stub_estimator(), estimate_pose)
    assert report.match_count == report.crop_count == 8 and report.max_errors["mm"] == pytest.approx(0.4)


def test_check_parity_rejects_estimator_without_stable_poses():
    estimator = create_stub_estimator(lambda patch: 1e4 * patch.intrinsics[0])
    with pytest.raises(ParityError, match="only 0 of 128"):
        check_parity(estimator, lambda inputs: OUTPUTS)


@pytest.mark.parametrize("name", ["onnx", "onnxruntime"])
def test_export_names_missing_extra(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    output = run_command("export", tmp_path, "--out", tmp_path / "part.onnx", status=2)
    assert f"requires {name}." in output and ".[onnx]" in output


@pytest.mark.parametrize("content", [b"", b"notes", onnx.ModelProto(producer_name="pytorch").SerializeToString()])
def test_export_preserves_foreign_file(content, tmp_path):
    (path := tmp_path / "part.ONNX").write_bytes(content)
    assert "not an earlier output" in run_command("export", tmp_path, "--out", path, status=2)
    assert path.read_bytes() == content


@pytest.mark.slow
def test_export_preserves_earlier_export_if_check_fails(stored_directory, tmp_path, monkeypatch):
    (path := tmp_path / "part.onnx").write_bytes(EARLIER_EXPORT)
    monkeypatch.setattr(crop_model, "convert_function", lambda *arguments: onnx.ModelProto())
    monkeypatch.setattr(crop_model, "load_function", lambda model: lambda inputs: OUTPUTS)
    assert "was not written" in run_command("export", stored_directory / "segmenter", "--out", path, status=2)
    assert path.read_bytes() == EARLIER_EXPORT


@pytest.mark.slow
def test_documented_onnx_example_matches_predict_without_jax(stored_directory, tmp_path):
    run_directory, path = stored_directory / "segmenter", tmp_path / "part.onnx"
    path.write_bytes(EARLIER_EXPORT)
    output = run_command("export", run_directory, "--out", path, "--set", "model.dtype=bfloat16")
    assert "without the search" in output and "computes in float32" in output
    with np.load(stored_directory / "export_inputs.npz") as arrays:
        inputs = dict(zip(["rgb", "depth", "mask", "intrinsics", "box", "object_id"], arrays.values()))
    assert [x.name for x in onnx.load(path).graph.input] == list(inputs)
    outputs, released = load_function(path.read_bytes())(inputs), vectors.load_json("stored_data")["export"]
    assert list(outputs) == list(OUTPUTS)
    assert_pose_matches(outputs, released["rotation"], released["translation"], released["score"])

    image = {name: inputs[name] for name in ("rgb", "depth", "intrinsics")}
    box = [*inputs["box"][:2], 31, 31]  # The crop is then not downscaled.
    np.savez(tmp_path / "inputs.npz", **image, **dict(zip(["x", "y", "width", "height"], box)))
    crop_example, _, onnx_example = read_examples("export.md")
    program = f"""
import json, numpy, sys
globals().update(numpy.load("inputs.npz"))
{crop_example}{onnx_example}
assert not {{"posejax", "jax"}} & set(sys.modules)
print(json.dumps({{name: value.tolist() for name, value in exported.items()}}))
"""
    outputs = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path))
    # Rounding can put the two on opposite sides of a threshold, so posejax is evaluated on both sides. Away from a
    # threshold, this change of the focal lengths moves the pose by 0.002 degrees.
    estimator, predictions = load(run_directory), []
    for factor in (1 - 1e-4, 1 + 1e-4):
        intrinsics = image["intrinsics"] * np.where(np.diag([1, 1, 0]), factor, 1)
        predictions += estimator.predict(**image | {"intrinsics": intrinsics}, boxes=[box], is_crop=True)
    expected = min(predictions, key=lambda prediction: np.abs(prediction.pose.rotation - outputs["rotation"]).max())
    assert_pose_matches(outputs, *expected.pose, expected.score)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "search"), [("segmenter", True), ("refiner", False)], ids=["search", "hybrid_rgb"])
def test_export_matches_stored_run(name, search, stored_directory, tmp_path, capfd):
    run_directory, path = stored_directory / name, tmp_path / "part.onnx"
    output = run_command("export", run_directory, "--out", path, "--set", f"model.search={search}")
    assert ("with the search" in output) == search and "onnxruntime" not in capfd.readouterr().err
    assert_model_matches(path.read_bytes(), load(run_directory, {"model.search": search}), stored_directory / "duck")


@pytest.mark.slow
def test_convert_estimator_matches_lightfusion(stored_directory):
    estimator = create_random_estimator(create_demo_objects(), {"model.name": "lightfusion"})
    assert_model_matches(crop_model.convert_estimator(estimator)[0], estimator, stored_directory / "duck")
