"""`run_demo`, the function behind `posejax demo`."""

import logging
import shutil
from pathlib import Path
from typing import Any

from data_pipelines.demo_objects import create_demo_objects, render_demo_frames
from data_pipelines.io.bop_writer import write_objects, write_scene
from posejax.api.evaluation import evaluate_run
from posejax.api.training import train_model
from posejax.outputs import claim_directory
from posejax.paths import is_remote, parse_path
from posejax.runs.process import enable_compilation_cache
from posejax.types import PathLike, UserError

logger = logging.getLogger(__name__)

_FRAME_COUNTS = {"train": 400, "test": 100}


def run_demo(output_directory: PathLike, *, minutes: float = 2.0) -> dict[str, Any]:
    """Render an object into `data/`, train `run/` for `minutes`, and return the metrics in `evaluation/`."""
    enable_compilation_cache()
    with claim_directory(directory := parse_path(output_directory), "demo"):
        _write_demo_data(data := directory / "data")
        train_model(directory / "run", data=data, minutes=minutes)
        return evaluate_run(
            directory / "run", data=data, output_directory=directory / "evaluation", protocols="fusionnetv2"
        )


def _write_demo_data(data: Path) -> None:
    if is_remote(data):
        raise UserError(f"The demo writes to a local directory, got {data.parent}.")
    objects = {1: create_demo_objects()[1]}
    for seed, (split, frame_count) in enumerate(_FRAME_COUNTS.items()):
        if not (data / split / "000000" / "scene_gt.json").exists():
            logger.info(f"Rendering {frame_count} {split} scenes into {data}.")
            write_objects(data, objects)
            shutil.copytree(data / "models", data / "models_eval", dirs_exist_ok=True)
            write_scene(data / split / "000000", render_demo_frames(objects, frame_count, seed))
