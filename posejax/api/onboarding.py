"""`onboard_meshes`, the function behind `posejax onboard`."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from data_pipelines.io.custom_meshes import read_custom_objects
from posejax import methods
from posejax.api.arguments import to_tuple
from posejax.config.flattening import flatten_config
from posejax.config.overrides import resolve_config
from posejax.inputs.textures import generate_textures
from posejax.methods.zero_shot.method import ZeroShot
from posejax.methods.zero_shot.weights import load_encoder_params
from posejax.paths import parse_path
from posejax.pipeline.estimator import Estimator
from posejax.registration.surfaces import build_surface_model
from posejax.runs.directory import Run, claim_run_directory, is_run, open_resumable_run, open_run
from posejax.runs.loading import restore_estimator
from posejax.runs.object_store import load_surfaces, save_surfaces
from posejax.runs.onboarded import load_onboarded_variables, save_descriptors, save_encoder
from posejax.runs.process import enable_compilation_cache
from posejax.terminal import show_progress
from posejax.types import ObjectModel, Objects, PathLike, UserError

logger = logging.getLogger(__name__)

_SETTINGS = ("model.encoder", "model.crop_size", "model.view_count")


def onboard_meshes(
    output_directory: PathLike,
    *,
    meshes: PathLike | Iterable[PathLike],
    units: str | None = None,
    symmetries: str | Iterable[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Estimator:
    """Write a `zero_shot` run for `meshes`, or add them to the one in `output_directory`, and return its estimator.

    Args:
      output_directory: the run directory. It must be new, empty, or hold a `zero_shot` run.
      meshes: mesh files or BOP `models` directories. Those that the run already has are skipped.
      units: of the mesh files: "mm", "cm", "m" or "in". Default: "mm", and "m" for GLB.
      symmetries: of the mesh files, such as "z", "bolt=z:6" or "auto".
      overrides: "model.encoder", "model.crop_size" or "model.view_count". An existing run keeps its own.
    """
    path, settings = parse_path(output_directory), flatten_config(overrides or {})
    if not (mesh_paths := list(map(parse_path, to_tuple(meshes)))):
        raise UserError("Give --mesh: a mesh file, or a BOP models directory.")
    if unknown_keys := [key for key in settings if key not in _SETTINGS]:
        raise UserError(f"Onboarding has no setting {unknown_keys[0]!r}. Its settings are: {', '.join(_SETTINGS)}.")
    enable_compilation_cache()
    with claim_run_directory(path):
        stored_config = flatten_config(open_run(path).config) if is_run(path) else {}
        stored_settings = {key: value for key, value in stored_config.items() if key in _SETTINGS}
        if stored_config and stored_config["model.name"] != "zero_shot":
            raise UserError(f"{path} holds a {stored_config['model.name']} run. Choose another --out.")
        config = resolve_config({"model.name": "zero_shot", **stored_settings, **settings})
        run = open_resumable_run(path, config) or Run(path, config.to_dict(), {}, {}, "")
        objects = read_custom_objects(mesh_paths, units, to_tuple(symmetries), run.objects)
        if new_objects := {key: model for key, model in objects.items() if not _has_object(run, model)}:
            method = methods.build_model(config.model, len(new_objects)).method
            assert isinstance(method, ZeroShot)
            run = _add_objects(run, method, new_objects)
    logger.info(f"The run is in {path}. Objects: {len(run.objects)}, {len(new_objects)} new.")
    return restore_estimator(run)[0]


def _has_object(run: Run, model: ObjectModel) -> bool:
    """Return whether `run` has `model`. Raise `UserError` if it has another object with that id or name."""
    for stored in run.objects.values():
        if stored.id == model.id or stored.name == model.name:
            fields = [
                (x.id, *vars(x.mesh).values(), x.discrete_symmetries, x.continuous_symmetries) for x in (stored, model)
            ]
            if not all(map(np.array_equal, *fields)):
                raise UserError(
                    f"{run.path} already has object {stored.id} ({stored.name}), with another mesh or symmetry than "
                    f"{model.file}. Rename the file to add it as a new object, or choose another --out."
                )
            return True
    return False


def _add_objects(run: Run, method: ZeroShot, new_objects: Objects) -> Run:
    """Describe `new_objects` and store them. `run.json` is written last, so an interruption loses nothing."""
    rows = {}
    if run.objects:
        variables = load_onboarded_variables(run.path, run.objects)
        encoder_params, columns = variables["encoder"], (load_surfaces(run.path, run.objects), variables["descriptors"])
        rows = {key: jax.tree.map(lambda x, i=i: x[i], columns) for i, key in enumerate(sorted(run.objects))}
    else:
        save_encoder(run.path, encoder_params := load_encoder_params(method.encoder))
    constants = jax.device_put((encoder_params, generate_textures()))
    with show_progress("Onboarding", len(new_objects)) as update_progress:
        for index, (object_id, model) in enumerate(new_objects.items()):
            update_progress(index, model.name)
            surface = build_surface_model(model)
            rows[object_id] = surface, method.describe_object(model, surface, *constants)._asdict()
        update_progress(len(new_objects), "")
    surfaces, descriptors = jax.tree.map(lambda *leaves: np.stack(leaves), *(rows[key] for key in sorted(rows)))
    save_surfaces(run.path, rows, surfaces)
    save_descriptors(run.path, rows, descriptors)
    run = Run(run.path, run.config, dict(sorted({**run.objects, **new_objects}.items())), {}, "")
    run.write_metadata()
    return run
