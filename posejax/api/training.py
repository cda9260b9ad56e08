"""`train_model`, the function behind `posejax train`."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax

from data_pipelines.io.custom_meshes import read_custom_objects
from data_pipelines.sources import open_data_source
from data_pipelines.sources.mesh import MeshSource
from posejax.api.arguments import check_training_arguments, to_tuple
from posejax.api.training_setup import collect_settings, open_model_and_data, resolve_source_config
from posejax.object_names import ObjectNames
from posejax.paths import parse_path
from posejax.pipeline.estimator import Estimator
from posejax.runs.directory import has_results, open_resumable_run, open_run
from posejax.runs.migration import FORMAT_VERSION, restore_stored_meshes
from posejax.runs.process import enable_compilation_cache
from posejax.signals import defer_signals
from posejax.training.loop import TrainingLoop
from posejax.types import PathLike

logger = logging.getLogger(__name__)


def train_model(
    output_directory: PathLike,
    *,
    data: PathLike | None = None,
    meshes: PathLike | Iterable[PathLike] = (),
    model: str | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    overrides: Mapping[str, Any] | None = None,
    config: PathLike | None = None,
    init_from: PathLike | None = None,
    objects: ObjectNames = "",
    units: str | None = None,
    symmetries: str | Iterable[str] = (),
    with_segmenter: bool | None = None,
    check_labels: bool = True,
    profile: bool = False,
    start_time: float | None = None,
) -> Estimator:
    """Train on `data` or on renders of `meshes`, and return the estimator. The same call again resumes the run.

    Args:
      output_directory: the run directory. It must be new, empty, or hold a run with the same settings.
      data: a data directory in any known layout.
      meshes: mesh files or BOP `models` directories, instead of `data`.
      model: the method's name. Default: "hybrid", or "hybrid_rgb" if `data` has no depth.
      steps: the number of steps.
      minutes: instead of `steps`, the duration of the whole call.
      overrides: settings by dotted key or nested, such as {"batch_size": 64, "model.width": 48}.
      config: a Python config file. `overrides` take precedence over it, and the other arguments over both.
      init_from: a run to start from. Its model and training settings become the defaults.
      objects: the names or ids to select from `data`. Default: all.
      units: of `meshes`: "mm", "cm", "m" or "in". Default: "mm", and "m" for GLB.
      symmetries: of `meshes`, such as "z", "bolt=z:6" or "auto".
      with_segmenter: whether to train a segmenter too. Default: only for `meshes`.
      check_labels: whether to compare the labels with the images before a new run.
      profile: whether to write a trace of one block of steps per stage into `logs/`, for TensorBoard.
      start_time: the `time.monotonic()` value that `minutes` count from. Default: now.

    Raises:
      UserError: if the arguments or the files are invalid.
      TrainingInterruptedError: after SIGTERM, once a checkpoint is saved. Ctrl-C also saves one.
    """
    start_time, path = start_time or time.monotonic(), parse_path(output_directory)
    mesh_paths, symmetries = list(map(parse_path, to_tuple(meshes))), to_tuple(symmetries)
    objects = ",".join(map(str, to_tuple(objects)))
    check_training_arguments(data, mesh_paths, steps, minutes, objects, units, symmetries)
    enable_compilation_cache()

    options = {"model.name": model, "minutes": minutes, "data.objects": objects, "log.profile": profile}
    settings = collect_settings(config, overrides, options, with_segmenter, init_from)
    if steps is not None:
        settings |= {"steps": steps, "minutes": 0.0}
    # A host that exited alone during start-up would block the others.
    with defer_signals() if jax.process_count() > 1 else nullcontext():
        source = open_data_source(data) if data else _open_mesh_source(path, mesh_paths, units, symmetries)
        resolved_config = resolve_source_config(source, path, settings)
        is_new_run = open_resumable_run(path, resolved_config) is None
        built_model, training_data = open_model_and_data(source, resolved_config, check_labels and is_new_run)
        estimator = TrainingLoop(built_model, resolved_config, training_data).train_run(path, start_time)
    logger.info(f"The run is in {path}.")
    return estimator


def _open_mesh_source(path: Path, mesh_paths: list[Path], units: str | None, symmetries: tuple[str, ...]) -> MeshSource:
    objects = read_custom_objects(mesh_paths, units, symmetries)
    if has_results(path) and (run := open_run(path)).format_version < FORMAT_VERSION:
        objects = restore_stored_meshes(run.objects, objects, any(text.endswith("auto") for text in symmetries))
    return MeshSource(objects)
