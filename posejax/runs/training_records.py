"""`records.npz`: a summary of a run's training data, which reveals changed data and evaluation on training frames."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from posejax.files import open_arrays, open_atomic_writer
from posejax.types import Objects, Patch, Pose, UserError

_GRID_SIZE = 4
# Of the mean color, mask and depth in a cell, so that another image decoder gives the same signature.
_SIGNATURE_TOLERANCE = 0.004


class RecordSummary(NamedTuple):
    """The first two fields have a row for each training record."""

    label_keys: np.ndarray  # [N] uint64
    intrinsics: np.ndarray  # [N, 3, 3] float32
    sampled_rows: np.ndarray  # [S]
    signatures: np.ndarray  # [S, K]: of the records at `sampled_rows`
    background_means: np.ndarray  # [T]: of each background texture

    @classmethod
    def create_without_records(cls, textures: np.ndarray) -> "RecordSummary":
        """Return the summary of packed background `textures` alone."""
        means = np.ascontiguousarray(textures).view(np.uint8).mean(axis=(1, 2)) / 255
        return cls(np.zeros(0, np.uint64), np.zeros((0, 3, 3)), np.zeros(0, int), np.zeros((0, 0)), means)


def compute_label_keys(labels: Iterable[tuple[int, Pose]]) -> np.ndarray:
    """Return a 64-bit digest of each object id and pose in `labels`."""
    rows = (np.concatenate([[object_id], *map(np.ravel, pose)]).round(5) + 0.0 for object_id, pose in labels)
    return np.frombuffer(b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows), "<u8")


def compute_signatures(patches: Patch) -> np.ndarray:
    """Return the mean color, mask and depth of a grid of cells in each of a batch of `patches`, as [B, K]."""
    size = patches.depth.shape[1]
    weights = np.float32(np.arange(size) * _GRID_SIZE // size == np.arange(_GRID_SIZE)[:, None]) * _GRID_SIZE / size
    depths = patches.depth * (patches.depth_unit / np.maximum(patches.translation[:, 2], 1e-6))[:, None, None]
    planes = *np.moveaxis(patches.rgb / np.float32(255), -1, 0), patches.mask, depths
    return np.hstack([(weights @ plane @ weights.T).reshape(len(plane), -1) for plane in planes], dtype=np.float32)


def are_similar(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays of signatures describe the same images."""
    return first.shape == second.shape and np.allclose(first, second, rtol=0, atol=_SIGNATURE_TOLERANCE)


def save_record_summary(directory: Path, summary: RecordSummary) -> None:
    """Write `summary` into the run `directory`."""
    with open_atomic_writer(directory / "records.npz") as file:
        np.savez_compressed(file, allow_pickle=False, **summary._asdict())


def copy_record_summaries(source_directory: Path, directory: Path) -> None:
    """Copy the summaries of the run that the run in `directory` starts from."""
    for number, path in enumerate(sorted(source_directory.glob("records*.npz")), 1):
        with open_atomic_writer(directory / f"records_{number}.npz") as file:
            file.write(path.read_bytes())


def _read_summary(path: Path) -> RecordSummary:
    with open_arrays(path, "a summary of training records") as arrays:
        return RecordSummary(**arrays)


def load_record_summary(directory: Path) -> RecordSummary | None:
    """Return the summary in the run `directory`, or None for an onboarded or imported run, or one of format 1-4."""
    return _read_summary(path) if (path := directory / "records.npz").exists() else None


def load_all_record_summaries(directory: Path) -> list[RecordSummary]:
    """Return the summaries of the run in `directory` and of the runs that it descends from."""
    return list(map(_read_summary, sorted(directory.glob("records*.npz"))))


def check_same_data(directory: Path, stored_objects: Objects, objects: Objects, summary: RecordSummary) -> None:
    """Raise `UserError` if `objects` or `summary` differ from those of the run in `directory`, given equal labels."""
    stored_summary, changes = load_record_summary(directory), []
    for object_id, model in objects.items():
        geometry, appearance = zip(
            *(
                ((x.mesh.vertices[x.mesh.faces], x.diameter), (x.mesh.colors, x.mesh.uv, x.mesh.texture))
                for x in (stored_objects[object_id], model)
            )
        )
        symmetries = [(x.discrete_symmetries, x.continuous_symmetries) for x in (stored_objects[object_id], model)]
        # Formats 1-4 have no textures.
        for stored, current in (geometry, symmetries, *[appearance] * bool(stored_summary)):
            if not all(map(_are_close, stored, current)):
                changes.append(f"object {model.name}")
    if stored_summary:
        changes += ["the cameras"] * (not _are_close(stored_summary.intrinsics, summary.intrinsics))
        changes += ["the images"] * (not are_similar(stored_summary.signatures, summary.signatures))
        changes += ["data.backgrounds"] * (not are_similar(stored_summary.background_means, summary.background_means))
    if changes:
        raise UserError(
            f"{directory} was trained on other data: there is a difference in {', '.join(dict.fromkeys(changes))}. "
            "Restore the data, or choose another --out."
        )


def _are_close(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    if first is None or second is None:
        return first is second
    return np.shape(first) == np.shape(second) and np.allclose(first, second, atol=1e-6)
