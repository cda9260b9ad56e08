"""The variables that are not trained: `encoder.safetensors`, and `descriptors.npz` by object id."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import load, save

from posejax.files import open_atomic_writer, translate_read_errors
from posejax.pipeline.protocols import Variables
from posejax.runs.object_store import load_object_rows, save_object_rows


def save_encoder(directory: Path, params: dict[str, Any]) -> None:
    """Write the encoder's `params`, so that the run needs no download."""
    with open_atomic_writer(directory / "encoder.safetensors") as file:
        file.write(save(flatten_dict(params, sep="/")))


def save_descriptors(directory: Path, object_ids: Iterable[int], descriptors: dict[str, Any]) -> None:
    """Write the stacked descriptor models of `object_ids`."""
    save_object_rows(directory / "descriptors.npz", object_ids, descriptors)


def load_onboarded_variables(directory: Path, object_ids: Iterable[int]) -> Variables:
    """Return the "encoder" and the "descriptors" of `object_ids`."""
    with translate_read_errors(path := directory / "encoder.safetensors", "the run's encoder", SafetensorError):
        encoder = unflatten_dict(load(path.read_bytes()), sep="/")
    return {"encoder": encoder, "descriptors": load_object_rows(directory / "descriptors.npz", object_ids)}
