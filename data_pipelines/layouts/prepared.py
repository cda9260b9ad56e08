"""Reader for the output directory of `posejax prepare`: TFDS records, label indexes and meshes."""

import hashlib
import os
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from data_pipelines.io.images import IMAGE_SUFFIXES
from posejax.files import open_arrays, read_json, translate_read_errors
from posejax.paths import get_size_and_mtime, parse_path, walk_directory
from posejax.runs.object_store import load_objects
from posejax.types import Dataset, Frame, Instance, Pose, UserError

NAME = "prepared"
FORMAT_VERSION = 1
MANIFEST_NAME = "prepared.json"
_MINIMAL_SUFFIXES = (  # The stamps of release 0.1.0 cover only these.
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".json", ".yml", ".txt"),
    *(".mat", ".ply", ".obj", ".xyz", ".dpt", ".rot", ".tra", ".dat"),
)
_DATA_SUFFIXES = (*_MINIMAL_SUFFIXES, *IMAGE_SUFFIXES)
# A directory that contains one of these files is an output of posejax, not source data.
_OUTPUT_MARKER_NAMES = {MANIFEST_NAME, "run.json", "metrics.json"} | {
    f".posejax-{output_type}" for output_type in ("prepared", "check", "run", "outputs")
}


def is_prepared(root: Path) -> bool:
    """Return whether `root` contains the complete output of `posejax prepare`."""
    return (root / MANIFEST_NAME).exists()


def read_manifest(root: Path) -> dict[str, Any]:
    """Return the contents of `prepared.json` in `root`, after checking its format version."""
    with translate_read_errors(root / MANIFEST_NAME, "a manifest of prepared data"):
        manifest = read_json(root / MANIFEST_NAME)
        if manifest["format"] != FORMAT_VERSION:
            raise UserError(f"{root} has format {manifest['format']}, expected {FORMAT_VERSION}. Upgrade posejax.")
    return manifest


def compute_fingerprint(source_directory: Path, suffixes: tuple[str, ...] = _DATA_SUFFIXES) -> str:
    """Return a hex digest that changes when a data file in `source_directory` is added, removed or modified."""
    digest = hashlib.sha256()
    for directory, subdirectories, file_names in walk_directory(source_directory):
        if directory != source_directory and _OUTPUT_MARKER_NAMES.intersection(file_names):
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(name for name in subdirectories if name[0] != "." and name != "detections")
        relative_directory = str(directory)[len(str(source_directory)) :]
        for name in sorted(name for name in file_names if name[0] != "." and name.lower().endswith(suffixes)):
            size, mtime = get_size_and_mtime(directory / name)
            digest.update(os.fsencode(f"{relative_directory}/{name} {size} {mtime}\n"))
    return digest.hexdigest()


def find_source_directory(root: Path) -> Path | None:
    """Return the source directory of the prepared data in `root`, or None if it does not exist on this machine.

    Raise `UserError` if the source directory has changed since the data was prepared.
    """
    manifest = read_manifest(root)
    source_directory = parse_path(manifest["source"])
    stamps = (compute_fingerprint(source_directory, suffixes) for suffixes in (_DATA_SUFFIXES, _MINIMAL_SUFFIXES))
    if source_directory.is_dir() and manifest["stamp"] not in stamps:
        raise UserError(
            f"{root} is stale: its source directory {source_directory} has changed. Run `posejax prepare` on it again."
        )
    return source_directory if source_directory.is_dir() else None


def splits(root: Path) -> list[str]:
    return list(read_manifest(root)["splits"]) if is_prepared(root) else []


def read_index(root: Path, split: str) -> np.ndarray:
    """Return the labels of `split` as an array of `extraction.INDEX_DTYPE`, with one row per instance."""
    with open_arrays(root / f"{split}.npy", "the index of a split") as index:
        return index


def read(root: Path, split: str) -> Dataset:
    """Read only the labels of `split`: prepared data contains no full images."""
    manifest, frames = read_manifest(root), []
    for (scene_id, image_id), group in groupby(read_index(root, split).tolist(), key=lambda row: row[:2]):
        rows = list(group)
        instances = tuple(
            Instance(object_id, Pose(rotation, translation), None if np.isnan(visibility) else visibility, is_target)
            for _, _, object_id, rotation, translation, _, visibility, is_target, _ in rows
        )
        frames.append(Frame(scene_id, image_id, rows[0][5], instances, None, None))
    return Dataset(
        root, split, objects=load_objects(root, manifest["objects"]), frames=frames, **manifest["splits"][split]
    )
