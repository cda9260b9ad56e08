"""Storage of the object table: JSON rows, the arrays in `objects.npz`, and arrays that are derived from it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from posejax.files import open_arrays, open_atomic_writer
from posejax.registration.surfaces import SurfaceModel
from posejax.types import Mesh, ObjectModel, Objects

_ROW_FIELDS = ("id", "name", "diameter", "symmetric")
_MESH_FIELDS = ("mesh", "scoring_mesh")
_SYMMETRY_FIELDS = ("discrete_symmetries", "continuous_symmetries")
_STORED_MESH_KEYS = {"vertices": "vertices", "faces": "faces", "colors": "colours"}  # by field of `Mesh`
_TEXTURE_FIELDS = ("uv", "texture")  # of "mesh", if it has a texture


def save_objects(directory: Path, objects: Objects) -> list[dict[str, Any]]:
    """Write the arrays into `directory`, and return the rows."""
    arrays: dict[str, Any] = {}
    for object_id, model in objects.items():
        arrays |= {f"{object_id}.{name}": getattr(model, name) for name in _SYMMETRY_FIELDS}
        for name in _MESH_FIELDS:
            mesh = getattr(model, name)
            arrays |= {f"{object_id}.{name}.{key}": getattr(mesh, field) for field, key in _STORED_MESH_KEYS.items()}
        if model.mesh.texture is not None:
            arrays |= {f"{object_id}.mesh.{name}": getattr(model.mesh, name) for name in _TEXTURE_FIELDS}
    with open_atomic_writer(directory / "objects.npz") as file:
        np.savez(file, **arrays)
    return [{name: getattr(model, name) for name in _ROW_FIELDS} for model in objects.values()]


def load_objects(directory: Path, rows: list[dict[str, Any]]) -> Objects:
    """Return the table that `save_objects` wrote."""
    path, objects = directory / "objects.npz", {}
    with open_arrays(path, "stored meshes") as arrays:
        for row in rows:
            fields: dict[str, Any] = {name: arrays[f"{row['id']}.{name}"] for name in _SYMMETRY_FIELDS}
            for name in _MESH_FIELDS:
                prefix = f"{row['id']}.{name}."
                mesh_arrays = [arrays[prefix + key] for key in _STORED_MESH_KEYS.values()]
                fields[name] = Mesh(*mesh_arrays, *(arrays.get(prefix + key) for key in _TEXTURE_FIELDS))
            objects[row["id"]] = ObjectModel(**row, **fields)
    return objects


def save_object_rows(path: Path, object_ids: Iterable[int], columns: Mapping[str, np.ndarray]) -> None:
    """Write `columns`, whose rows belong to `object_ids` in ascending order."""
    with open_atomic_writer(path) as file:
        np.savez(file, allow_pickle=False, object_ids=sorted(object_ids), **columns)


def load_object_rows(path: Path, object_ids: Iterable[int]) -> dict[str, np.ndarray]:
    """Return the rows of `object_ids` in ascending order. After an interrupted onboarding, the file has more."""
    with open_arrays(path, "arrays by object id") as arrays:
        indices = list(map(arrays["object_ids"].tolist().index, sorted(object_ids)))
        return {name: arrays[name][indices] for name in arrays if name != "object_ids"}


def save_surfaces(directory: Path, object_ids: Iterable[int], surfaces: SurfaceModel) -> None:
    """Write the stacked surface models of `object_ids` into `directory`."""
    save_object_rows(directory / "surfaces.npz", object_ids, surfaces._asdict())


def load_surfaces(directory: Path, object_ids: Iterable[int]) -> SurfaceModel | None:
    """Return the surface models that `save_surfaces` wrote, or None for a run that was created without them."""
    path = directory / "surfaces.npz"
    return SurfaceModel(**load_object_rows(path, object_ids)) if path.exists() else None
