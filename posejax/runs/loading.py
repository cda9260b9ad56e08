"""Loading a run as an estimator."""

import logging
from collections.abc import Mapping
from typing import Any

from posejax.methods.base import Model, SupportsDescriptors
from posejax.paths import parse_path
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.protocols import Variables
from posejax.runs.checkpoints import restore_variables
from posejax.runs.directory import Run, open_run
from posejax.runs.object_store import load_surfaces
from posejax.runs.onboarded import load_onboarded_variables
from posejax.runs.process import enable_compilation_cache
from posejax.types import PathLike

logger = logging.getLogger(__name__)


def create_estimator(run: Run, model: Model, variables: Variables) -> Estimator:
    """Return the estimator of `model` with `variables`, for the objects of `run`."""
    surfaces = load_surfaces(run.path, run.objects) if model.pipeline.input_spec.needs_surfaces else None
    return Estimator(model.pipeline, variables, run.objects, surfaces=surfaces)


def restore_estimator(run: Run, overrides: Mapping[str, Any] | None = None) -> tuple[Estimator, int]:
    """Return the estimator at the latest intact checkpoint of `run`, and that checkpoint's step."""
    enable_compilation_cache()
    model = run.build_model(overrides)
    if not model.stages:
        return create_estimator(run, model, load_onboarded_variables(run.path, run.objects)), 0
    variables, step = restore_variables(run.path, model)
    if step < run.total_steps:
        logger.warning(f"The run is not finished. Using its checkpoint at step {step:,} of {run.total_steps:,}.")
    if isinstance(model.pipeline.coarse_estimator, SupportsDescriptors):
        variables |= load_onboarded_variables(run.path, run.objects)
    return create_estimator(run, model, variables), step


def load(run: PathLike, overrides: Mapping[str, Any] | None = None) -> Estimator:
    """Return the estimator in the directory `run`. `overrides` changes prediction settings, such as "model.looks"."""
    return restore_estimator(open_run(parse_path(run)), overrides)[0]
