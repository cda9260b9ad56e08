"""Reading of user-supplied mesh files into an object table."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from data_pipelines.io.meshes import MESH_SUFFIXES, MeshFile
from data_pipelines.io.objects import read_models_directory
from posejax.geometry.meshes import compute_diameter
from posejax.geometry.symmetries import parse_symmetries
from posejax.geometry.symmetry_search import find_symmetries
from posejax.types import Mesh, ObjectModel, Objects, UserError

logger = logging.getLogger(f"posejax.{__name__}")

METERS_PER_UNIT = {"mm": 0.001, "cm": 0.01, "m": 1.0, "in": 0.0254}
# Accepted (min, max) diameters in meters, with and without --units.
_EXPLICIT_UNIT_DIAMETER_RANGE = (0.002, 10.0)
_DEFAULT_UNIT_DIAMETER_RANGE = (0.025, 2.0)


def _check_faces(mesh: Mesh, path: Path | None) -> None:
    if not len(mesh.faces):
        raise UserError(f"{path} has vertices but no faces, so it cannot be rendered. Reconstruct a surface first.")


def _suggest_units(stored_diameter: float) -> str:
    """Return advice that lists every unit in which a diameter of `stored_diameter` is accepted."""
    min_diameter, max_diameter = _EXPLICIT_UNIT_DIAMETER_RANGE
    unit_flags = [
        f"--units {unit} ({1000 * stored_diameter * meters_per_unit:.4g} mm)"
        for unit, meters_per_unit in METERS_PER_UNIT.items()
        if min_diameter <= stored_diameter * meters_per_unit <= max_diameter
    ]
    return f"Specify the unit that gives its size: {' or '.join(unit_flags)}." if unit_flags else "Scale the mesh."


def _read_model(path: Path, object_id: int, explicit_unit: str | None) -> ObjectModel:
    if path.suffix.lower() not in MESH_SUFFIXES:
        raise UserError(
            f"{path}: extension is {path.suffix!r}, expected one of {', '.join(MESH_SUFFIXES)}. "
            "Export the mesh in one of these formats."
        )
    unit = explicit_unit or ("m" if path.suffix.lower() == ".glb" else "mm")
    mesh_file = MeshFile(path, METERS_PER_UNIT[unit])
    scoring_mesh = mesh_file.scoring_mesh
    _check_faces(scoring_mesh, path)
    diameter = compute_diameter(scoring_mesh.vertices)
    min_diameter, max_diameter = _EXPLICIT_UNIT_DIAMETER_RANGE if explicit_unit else _DEFAULT_UNIT_DIAMETER_RANGE
    if not min_diameter <= diameter <= max_diameter:
        raise UserError(
            f"{path}: read in {unit}, the mesh has a diameter of {1000 * diameter:.4g} mm, expected "
            f"{1000 * min_diameter:g} to {1000 * max_diameter:g} mm. {_suggest_units(diameter / METERS_PER_UNIT[unit])}"
        )
    mesh = mesh_file.build_colored_mesh(edge_length=diameter / 128)
    color_note = "" if mesh.has_colors else " It has no colors, or one shade of gray."
    logger.info(f"Object {object_id}, {path.stem}: diameter {1000 * diameter:.4g} mm, read in {unit}.{color_note}")
    return ObjectModel(object_id, path.stem, mesh, scoring_mesh, diameter, file=path)


def _assign_object_ids(paths: Sequence[Path], existing_objects: Objects) -> list[int]:
    ids_by_name = {model.name: object_id for object_id, model in existing_objects.items()}
    explicit_ids = [
        int(match[1]) if (match := re.fullmatch(r"obj_(\d{1,9})", path.stem)) else ids_by_name.get(path.stem)
        for path in paths
    ]
    unused_ids = (object_id for object_id in count(1) if object_id not in {*explicit_ids, *existing_objects})
    return [next(unused_ids) if object_id is None else object_id for object_id in explicit_ids]


def read_custom_objects(
    paths: Sequence[Path], units: str | None, symmetries: Sequence[str], existing_objects: Objects | None = None
) -> Objects:
    """Return the object table for `paths`: BOP `models` directories, and mesh files whose coordinates are in `units`.

    `obj_000006.ply` gets object id 6. A file with another name gets the id of its namesake in `existing_objects`, or
    the lowest unused id. An element of `symmetries` is `ROTATIONS` or `NAME=ROTATIONS`.
    """
    if units not in (None, *METERS_PER_UNIT):
        raise UserError(f"units must be one of {', '.join(METERS_PER_UNIT)}, got {units!r}.")
    directories, paths = [path for path in paths if path.is_dir()], [path for path in paths if not path.is_dir()]
    if not paths and (symmetries or units not in (None, "mm")):
        raise UserError("--units and --symmetry go with mesh files. A models directory has its own, in millimeters.")
    directory_models = [model for directory in directories for model in read_models_directory(directory).values()]
    objects = {model.id: model for model in directory_models}
    object_ids, names = (
        _assign_object_ids(paths, {**(existing_objects or {}), **objects}),
        [path.stem for path in paths],
    )
    all_names = names + [model.name for model in directory_models]
    if min(len(set(all_names)), len({*object_ids, *objects})) < len(all_names):
        raise UserError(
            f"Object names and ids are derived from file names, and {', '.join(all_names)} contain a duplicate. "
            "Rename one of the files."
        )
    for model in directory_models:
        _check_faces(model.mesh, model.file)
    declared_symmetries: dict[str, list[str]] = {name: [] for name in names}
    for declaration in symmetries:
        name, _, rotations = declaration.rpartition("=")
        name = name or (names[0] if len(names) == 1 else "")
        if name not in declared_symmetries:
            raise UserError(f"--symmetry {declaration} must name its object, as in {names[0]}={rotations}.")
        declared_symmetries[name] += rotations.split(",")
    for object_id, path in sorted(zip(object_ids, paths)):
        model = objects[object_id] = _read_model(path, object_id, units)
        if declarations := declared_symmetries[model.name]:
            is_auto = declarations == ["auto"]
            symmetry_fields = (
                find_symmetries(model.mesh, model.diameter) if is_auto else parse_symmetries(model, declarations)
            )
            objects[object_id] = replace(model, symmetric=any(map(len, symmetry_fields.values())), **symmetry_fields)
    return dict(sorted(objects.items()))
