"""Construction of the object table from a dataset's meshes and model metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from data_pipelines.io.catalog import CATALOGS, CatalogEntry, detect_benchmark
from data_pipelines.io.images import index_files_by_stem
from data_pipelines.io.meshes import MeshFile
from data_pipelines.io.model_infos import DIAMETER_TOLERANCE, METERS_PER_MILLIMETER, apply_model_info, merge_model_info
from posejax.files import read_json, translate_read_errors
from posejax.geometry.meshes import compute_diameter
from posejax.geometry.symmetry_search import find_octahedral_symmetries
from posejax.types import Mesh, ObjectModel, Objects, UserError


def list_mesh_files(directory: Path) -> dict[int, Path]:
    """Return the paths of the `obj_<id>.ply` files in `directory`, by object id."""
    paths = index_files_by_stem(directory, (".ply",))
    return {int(stem[4:]): path for stem, path in paths.items() if stem[:4] == "obj_" and stem[4:].isdigit()}


def read_model_infos(directories: Sequence[Path]) -> tuple[dict[int, Any], Path]:
    """Return the merged `models_info.json` files of `directories` by object id, and the path to report errors for."""
    model_infos: dict[int, Any] = {}
    info_path = directories[0].parent
    for info_path in [path for directory in directories if (path := directory / "models_info.json").exists()]:
        with translate_read_errors(info_path, "diameters and symmetries by object id"):
            for object_key, model_info in read_json(info_path).items():
                model_infos[int(object_key)] = merge_model_info(
                    model_infos.get(int(object_key), {}), model_info, info_path
                )
    return model_infos, info_path


def read_models_directory(directory: Path) -> Objects:
    """Return the object table of a BOP `models` directory, with its ids, diameters and symmetries."""
    if not (mesh_paths := list_mesh_files(directory)):
        raise UserError(
            f"{directory} has no files such as obj_000001.ply. Give a BOP models directory, or the mesh files."
        )
    return read_objects(mesh_paths, {}, *read_model_infos([directory]))[1]


def read_objects(
    mesh_paths: Mapping[int, Path],
    scoring_mesh_paths: Mapping[int, Path],
    model_infos: Mapping[int, Any],
    info_path: Path,
) -> tuple[str, dict[int, ObjectModel]]:
    """Return the benchmark name and the object table for meshes in millimeters.

    `mesh_paths` and `scoring_mesh_paths` are fallbacks for one another. A diameter that is missing from `model_infos`
    is computed from the scoring mesh. Errors in `model_infos` are reported against `info_path`.
    """
    objects = {}
    for object_id, mesh_path in sorted({**scoring_mesh_paths, **mesh_paths}.items()):
        scoring_path = scoring_mesh_paths.get(object_id, mesh_path)
        mesh_file = MeshFile(mesh_path, METERS_PER_MILLIMETER)
        scoring_file = mesh_file if scoring_path == mesh_path else MeshFile(scoring_path, METERS_PER_MILLIMETER)
        mesh, scoring_mesh = mesh_file.build_colored_mesh(), scoring_file.scoring_mesh
        diameter = compute_diameter(scoring_mesh.vertices)
        model = ObjectModel(object_id, f"obj_{object_id:06d}", mesh, scoring_mesh, diameter, file=mesh_path)
        _check_mesh_scale(scoring_mesh, diameter, scoring_path)
        _check_mesh_scale(mesh, diameter, mesh_path)
        objects[object_id] = apply_model_info(model, model_infos.get(object_id, {}), info_path)
    benchmark = detect_benchmark(objects)
    for object_id, model in objects.items():
        if entry := CATALOGS[benchmark].get(object_id):
            name = entry.name if model.name == f"obj_{object_id:06d}" else model.name
            objects[object_id] = replace(model, name=name, symmetric=entry.symmetric)
    return benchmark, objects


def build_catalog_model(
    object_id: int, catalog_entry: CatalogEntry, mesh: Mesh, mesh_path: Path, scoring_mesh: Mesh | None = None
) -> ObjectModel:
    """Build an object model from `catalog_entry` and `mesh`, for layouts that have no `models_info` file.

    These layouts identify an object by its name. A namesake of another size keeps its diameter, and is asymmetric.
    """
    diameter, symmetric = catalog_entry.diameter_mm * METERS_PER_MILLIMETER, catalog_entry.symmetric
    for checked_mesh in (mesh, scoring_mesh or mesh):
        _check_mesh_scale(checked_mesh, diameter, mesh_path)
    if abs((mesh_diameter := compute_diameter(mesh.vertices)) / diameter - 1) > DIAMETER_TOLERANCE:
        diameter, symmetric = mesh_diameter, False
    return ObjectModel(object_id, catalog_entry.name, mesh, scoring_mesh or mesh, diameter, symmetric, file=mesh_path)


def add_detected_symmetries(objects: Objects) -> Objects:
    """Add the symmetries detected in the mesh to every symmetric object, for layouts that cannot declare them."""
    return {
        object_id: replace(model, **find_octahedral_symmetries(model.mesh, model.diameter))
        if model.symmetric
        else model
        for object_id, model in objects.items()
    }


def _check_mesh_scale(mesh: Mesh, diameter: float, path: Path) -> None:
    max_extent = np.ptp(mesh.vertices, axis=0).max()
    if not (diameter / 2 < max_extent < 2 * diameter and 2 * METERS_PER_MILLIMETER < max_extent < 50):
        raise UserError(
            f"{path}: read in this layout's unit, the mesh has an extent of "
            f"{max_extent / METERS_PER_MILLIMETER:.4g} mm and a diameter of "
            f"{diameter / METERS_PER_MILLIMETER:.4g} mm. BOP and LineMOD files are in millimeters, and "
            "YCB-Video and CDPN files in meters. Scale the mesh."
        )
