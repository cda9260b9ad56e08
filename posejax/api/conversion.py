"""`import_weights` and `export_model`, the functions behind `posejax import-torch` and `posejax export`."""

import logging
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax

from data_pipelines.layouts import TEST_SPLITS, detect_layout, open_dataset
from posejax import methods
from posejax.config.flattening import flatten_config
from posejax.config.overrides import resolve_config
from posejax.export import export_estimator
from posejax.files import open_atomic_writer
from posejax.methods.base import SupportsTorchImport
from posejax.object_names import ObjectNames
from posejax.outputs import check_file_owner
from posejax.paths import parse_path
from posejax.pipeline.estimator import Estimator
from posejax.runs.directory import open_run
from posejax.runs.loading import load
from posejax.runs.pytorch.importer import write_imported_run
from posejax.runs.pytorch.torch_files import read_state_dict
from posejax.types import PathLike, UserError

logger = logging.getLogger(__name__)

_OMITTED_OBJECT_IDS = {"linemod": (3, 7), "occlusion": (3, 7)}  # The standard 13 objects exclude the bowl and the cup.
_OTHER_MODEL_SUFFIXES = (
    *(".tflite", ".pb", ".h5", ".keras", ".pt", ".pth", ".pt2", ".engine", ".trt", ".mlmodel"),
    *(".mlpackage", ".safetensors", ".npz", ".pkl", ".ckpt", ".json"),
)


def import_weights(
    weights: PathLike,
    output_directory: PathLike,
    *,
    model: str,
    data: PathLike,
    refiner: PathLike | None = None,
    objects: ObjectNames = "",
    overrides: Mapping[str, Any] | None = None,
    prompt_user: Callable[[str], str] | None = None,
) -> None:
    """Convert PyTorch weights to a finished run. No code in the files is executed.

    Args:
      weights: the pose network's state dict.
      output_directory: the run directory to create.
      model: the method's name.
      data: the data directory that supplies the meshes, in the order of their ids.
      refiner: the refiner's state dict, for a method that has one.
      objects: the network's objects. Default: the benchmark's.
      overrides: settings by dotted key. fusionnetv2 requires "model.ebb_stages".
      prompt_user: called with a question for each required setting that `overrides` lacks.
    """
    method = methods.get_method_class(model)(1)
    if not isinstance(method, SupportsTorchImport):
        names = [name for name, cls in methods.METHODS.items() if isinstance(cls(1), SupportsTorchImport)]
        raise UserError(f"{model} has no PyTorch original. These have one: {', '.join(names)}.")
    dataset = open_dataset(data, [*TEST_SPLITS, *detect_layout(parse_path(data))[1]], objects)
    omitted_ids = () if objects else _OMITTED_OBJECT_IDS.get(dataset.benchmark, ())
    object_table = {object_id: row for object_id, row in dataset.objects.items() if object_id not in omitted_ids}
    settings = flatten_config(overrides or {})
    for key, question in method.ambiguous_torch_settings.items():
        if key not in settings:
            if prompt_user is None:
                raise UserError(f"{weights}: {question}? Set {key}.")
            settings[key] = prompt_user(f"{weights}: {question}")
    paths = {"pose": Path(weights)} | ({"refiner": Path(refiner)} if refiner else {})
    state_dicts = {name: read_state_dict(path) for name, path in paths.items()}
    config = resolve_config(
        {"model.name": model, **method.infer_torch_config(state_dicts, dataset.benchmark), **settings}
    )
    files = {name: (path, state_dicts[name]) for name, path in paths.items()}
    write_imported_run(parse_path(output_directory), config.to_dict(), object_table, files)
    object_names = ", ".join(row.name for row in object_table.values())
    logger.info(f"The run is in {output_directory}. Its objects are: {object_names}.")


def _is_export(path: Path) -> bool:
    try:
        return jax.export.deserialize(bytearray(path.read_bytes())).fun_name in ("pose", "estimate_pose")
    except Exception:  # FlatBuffers does not validate its input.
        return False


def _write_export(path: Path, content: bytes | bytearray, estimator: Estimator) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic_writer(path) as file:
        file.write(content)
    size, _ = estimator.pipeline.input_spec.patch_spec or (0, 0)
    logger.info(f"{path} takes a {size} x {size} crop: rgb, depth, mask, intrinsics, box and object id.")


def _export_onnx(run: PathLike, path: Path, overrides: Mapping[str, Any]) -> None:
    if missing_names := [name for name in ("onnx", "onnxruntime") if not find_spec(name)]:
        raise UserError(
            f"{path}: ONNX export requires {' and '.join(missing_names)}. In posejax's directory, run "
            "`pip install '.[onnx]'` with Python 3.14: ONNX Runtime has no build for 3.15."
        )
    from posejax.export.onnx.crop_model import convert_estimator
    from posejax.export.onnx.model import is_onnx_export

    check_file_owner(path, is_onnx_export)
    settings = flatten_config(overrides)
    if settings.get("model.dtype", open_run(parse_path(run)).config["model"].get("dtype")) == "bfloat16":
        logger.info("The ONNX model computes in float32, as posejax does with --set model.dtype=float32.")
        settings["model.dtype"] = "float32"
    estimator = load(run, settings)
    content, report = convert_estimator(estimator)
    _write_export(path, content, estimator)
    has_search = estimator.pipeline.input_spec.needs_surfaces
    logger.info(
        f"It holds the pipeline {'with' if has_search else 'without'} the search and the verifier, in "
        f"{len(content) / 1e6:.1f} MB, and takes {1000 * report.median_seconds:.0f} ms on one core in ONNX Runtime."
    )
    logger.info(
        f"It matches posejax on {report.match_count} of {report.crop_count} rendered crops, "
        f"within {report.max_errors['mm']:.4f} mm and {report.max_errors['degrees']:.4f} degrees."
        + " On the others, posejax has no stable pose."
        * (report.match_count < report.crop_count)
    )


def export_model(run: PathLike, output_file: PathLike, *, overrides: Mapping[str, Any] | None = None) -> None:
    """Write the function from a crop to a pose, with its weights, as one file that runs without posejax.

    The file is for ONNX Runtime if its suffix is .onnx, and otherwise for JAX.
    """
    if (suffix := (path := parse_path(output_file)).suffix.lower()) in _OTHER_MODEL_SUFFIXES:
        raise UserError(
            f"{path}: posejax exports JAX's format and ONNX, not {path.suffix}. "
            f"Name the file {path.stem}.jax or {path.stem}.onnx."
        )
    if suffix == ".onnx":
        return _export_onnx(run, path, overrides or {})
    check_file_owner(path, _is_export)
    estimator = load(run, overrides)
    _write_export(path, export_estimator(estimator).serialize(), estimator)
