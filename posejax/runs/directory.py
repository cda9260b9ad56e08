"""The run directory's metadata: `run.json`, `objects.npz` and `history.json`."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from posejax import methods
from posejax.config.flattening import flatten_config
from posejax.config.inheritance import derive_warm_start_defaults, select_inherited_settings
from posejax.config.overrides import resolve_config
from posejax.config.validation import diff_configs
from posejax.files import read_json, translate_read_errors, write_json
from posejax.methods.base import Model
from posejax.outputs import claim_directory
from posejax.paths import parse_path
from posejax.runs.checkpoints import get_checkpoint_steps
from posejax.runs.migration import FORMAT_VERSION, get_resume_defaults, get_stored_method_class, migrate_config
from posejax.runs.object_store import load_objects, save_objects
from posejax.types import Objects, UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """The contents of `run.json`, which do not change after the first step."""

    path: Path
    config: dict[str, Any]  # migrated to the current format
    objects: Objects
    steps: dict[str, int]  # by stage name, in order
    fingerprint: str  # of the training labels
    format_version: int = FORMAT_VERSION

    @property
    def total_steps(self) -> int:
        return sum(self.steps.values())

    def resolve_model_config(self, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the `model` section with `overrides`, which may change the settings that no weight depends on."""
        model_config = self.config["model"]
        if not overrides:
            return model_config
        mutable_keys = [f"model.{name}" for name in self.build_model().prediction_settings]
        for key in (overrides := flatten_config(overrides)):
            if key not in mutable_keys:
                raise UserError(
                    f"{key} cannot be changed after training. These can: {', '.join(mutable_keys) or 'none'}."
                )
        settings = flatten_config({"model": model_config}) | overrides
        return resolve_config(settings, method_class=get_stored_method_class(model_config)).model.to_dict()

    def build_model(self, overrides: Mapping[str, Any] | None = None) -> Model:
        """Build the run's model, with the `overrides` of `resolve_model_config`."""
        model_config = self.resolve_model_config(overrides)
        return methods.build_model(model_config, len(self.objects), get_stored_method_class(model_config))

    def read_history(self) -> list[dict[str, float]]:
        """Return the logged rows up to the last checkpoint, each with its "step", or none if they are damaged."""
        if not (path := self.path / "history.json").exists():
            return []
        try:
            with translate_read_errors(path, "logged rows"):
                rows = read_json(path)
                return [{name: float(x) for name, x in row.items()} | {"step": int(row["step"])} for row in rows]
        except UserError as error:
            logger.warning(f"{error}. The earlier training curves are omitted.")
            return []

    def write_history(self, history: list[dict[str, float]]) -> None:
        """Replace the logged rows."""
        write_json(self.path / "history.json", history)

    def write_metadata(self) -> None:
        """Create the metadata files. `run.json` is written last, because its presence marks a run."""
        object_rows = save_objects(self.path, self.objects)
        metadata = {"config": self.config, "steps": self.steps, "fingerprint": self.fingerprint, "objects": object_rows}
        write_json(self.path / "run.json", {"format": FORMAT_VERSION, **metadata})


def is_run(path: Path) -> bool:
    """Return whether a run has been started in the directory `path`."""
    return (path / "run.json").exists()


def has_results(path: Path) -> bool:
    """Return whether `path` holds a run with a checkpoint or onboarded objects. Any other run starts again."""
    return is_run(path) and bool(get_checkpoint_steps(path) or not open_run(path).steps)


def open_run(path: Path) -> Run:
    """Read a run's metadata, without its checkpoints."""
    if not is_run(path):
        raise UserError(
            f"{path} is not a run directory: it has no run.json. Give the --out of `posejax train` or `onboard`."
        )
    with translate_read_errors(path / "run.json", "the metadata of a run"):
        stored = read_json(path / "run.json")
        if (version := stored["format"]) not in range(1, FORMAT_VERSION + 1):
            raise UserError(f"{path} has format {version}, and this posejax reads up to {FORMAT_VERSION}. Upgrade it.")
        config, objects = migrate_config(stored["config"], version), load_objects(path, stored["objects"])
        return Run(path, config, objects, stored["steps"], stored["fingerprint"], version)


def _get_stored_defaults(path: Path | None, init_from: str, mesh_only: bool) -> tuple[Run | None, dict[str, Any]]:
    """Return the run in `path`, or else that in `init_from`, and the defaults that it determines."""
    if path and has_results(path):  # A run resumes without the run that it started from.
        run = open_run(path)
        if init_from and run.config["init_from"]:
            return run, select_inherited_settings(run.config, run.build_model().prediction_settings)
        return run, get_resume_defaults(run.config, run.format_version)
    if not init_from:
        return None, {}
    if not (source := open_run(parse_path(init_from))).steps:
        raise UserError(f"{source.path} was onboarded, so it has no trained weights for --init-from.")
    return source, derive_warm_start_defaults(source.config, source.build_model().prediction_settings, mesh_only)


def resolve_run_config(
    path: Path | None, overrides: Mapping[str, Any], default_model: str, mesh_only: bool
) -> ConfigDict:
    """Resolve `overrides` for training into `path`, in the terms of the run that it holds or starts from, if any."""
    run, stored_defaults = _get_stored_defaults(path, str(overrides.get("init_from", "")), mesh_only)
    settings = {"model.name": default_model, **stored_defaults, **overrides}
    if run and settings["model.name"] == run.config["model"]["name"]:
        return resolve_config(settings, mesh_only, get_stored_method_class(run.config["model"]))
    return resolve_config({"model.name": default_model, **overrides}, mesh_only)


def open_resumable_run(path: Path, config: ConfigDict) -> Run | None:
    """Return the run in `path` if it has results. Raise `UserError` if its config differs from `config`."""
    if not has_results(path):
        return None
    run = open_run(path)
    if differences := diff_configs(flatten_config(run.config), flatten_config(config)):
        raise UserError(
            f"{path} holds a run with other settings: {'; '.join(differences[:5])}. "
            "Repeat its command to resume it, or choose another --out."
        )
    return run


@contextmanager
def claim_run_directory(path: Path) -> Iterator[None]:
    """Lock `path`, which must be new, empty or a run, and delete the files of a start that left no results."""
    with claim_directory(path, "run"):
        if not has_results(path):
            names = "run.json", "surfaces.npz", "descriptors.npz", "encoder.safetensors", "history.json"
            for name in (*names, *(x.name for x in path.glob("records*.npz"))):
                (path / name).unlink(missing_ok=True)
        yield
