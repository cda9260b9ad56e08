"""The steps from the arguments of `train_model` or `preview_inputs` to a config, a model and its training data."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.sources.protocols import TrainingSource
from posejax import methods
from posejax.config.flattening import flatten_config
from posejax.config.overrides import read_config_file
from posejax.methods.base import Model
from posejax.methods.segmenter.component import DEFAULT_BUDGET_FRACTION
from posejax.paths import parse_path
from posejax.runs.directory import resolve_run_config
from posejax.runs.migration import get_stored_method_class
from posejax.training.data import TrainingData
from posejax.types import PatchSpec, PathLike, UserError

logger = logging.getLogger(__name__)


def collect_settings(
    config: PathLike | None,
    overrides: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    with_segmenter: bool | None = None,
    init_from: PathLike | None = None,
) -> dict[str, Any]:
    """Merge the `config` file, `overrides` and those of `options` that are set, by dotted key and in that order."""
    settings = (read_config_file(Path(config)) if config else {}) | flatten_config(overrides or {})
    settings |= {key: value for key, value in options.items() if value}
    if init_from:
        settings["init_from"] = str(parse_path(init_from))
    if with_segmenter:
        settings.setdefault("model.segmenter_share", DEFAULT_BUDGET_FRACTION)
    elif with_segmenter is not None:
        settings["model.segmenter_share"] = 0.0
    if settings.get("model.name") == "zero_shot":
        raise UserError("zero_shot needs no training. Run `posejax onboard --mesh PATH --out RUN`.")
    return settings


def resolve_source_config(source: TrainingSource, path: Path | None, settings: Mapping[str, Any]) -> ConfigDict:
    """Return the config for `settings` in the run `path`, with the default method and the patches of `source`."""
    config = resolve_run_config(path, settings, methods.select_default_method(has_depth=True), source.mesh_only)
    if not source.has_depth(config.data):
        config = resolve_run_config(path, settings, methods.select_default_method(has_depth=False), source.mesh_only)
    if config.model.search and "model.search" not in settings and not source.has_faces(config.data):
        logger.info("Some objects have no faces, so poses are not verified: model.search is false.")
        config.model.search = False
    patch_spec = source.resolve_patch_spec(PatchSpec(config.data.patch_size, config.data.patch_margin))
    config.data.patch_size, config.data.patch_margin = patch_spec
    return config


def open_model_and_data(source: TrainingSource, config: ConfigDict, check_labels: bool) -> tuple[Model, TrainingData]:
    """Return the model of `config` for the objects of `source`, and the data that it trains on."""
    method_class = get_stored_method_class(config.model)
    # The data determines the object count, which does not affect what the model requires of the data.
    data = source.open_training_data(config, methods.build_model(config.model, 1, method_class), check_labels)
    return methods.build_model(config.model, len(data.objects), method_class), data
