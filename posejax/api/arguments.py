"""Argument checks that need no JAX, so that the command line can run them before it imports the API."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from posejax.paths import parse_path, resolve_path
from posejax.types import UserError

REGION_SOURCES = ("truth", "stored", "segmenter")


def to_tuple(values: Any) -> tuple[Any, ...]:
    """Return `values` as a tuple. One string, path or integer becomes its only element."""
    return (values,) if isinstance(values, str | PathLike | int) else tuple(values)


def check_training_arguments(
    data: Any,
    meshes: Sequence[Any],
    steps: int | None,
    minutes: float | None,
    objects: str,
    units: str | None,
    symmetries: Sequence[str],
    **_: Any,
) -> None:
    """Raise `UserError` for arguments of `train_model` that exclude each other."""
    if steps is not None and minutes is not None:
        raise UserError("Give --steps or --minutes, not both.")
    if minutes is not None and not minutes > 0:
        raise UserError(f"minutes must be positive, got {minutes}.")
    if bool(data) == bool(meshes):
        raise UserError("Give either --data or --mesh.")
    if (units or symmetries) if data else objects:
        raise UserError("--units and --symmetry go with --mesh, and --objects goes with --data.")


def check_exclusive_options(values: Mapping[str, Any]) -> None:
    """Raise `UserError` if more than one of `values`, by option name, is true."""
    if len(names := [name for name, value in values.items() if value]) > 1:
        raise UserError(f"Give {names[0]} or {names[1]}, not both.")


def check_input_is_kept(input_file: Any, output_directory: Any, *output_patterns: str) -> None:
    """Raise `UserError` if `input_file` is one of the outputs `output_patterns` in `output_directory`."""
    if input_file and output_directory:
        path = resolve_path(parse_path(input_file))
        if path.parent == resolve_path(parse_path(output_directory)) and any(map(path.match, output_patterns)):
            raise UserError(f"The output would replace the input {input_file}. Change --out.")


def check_region_arguments(detections: Any, regions: str | None, initial_poses: Any = None) -> None:
    """Raise `UserError` unless the arguments of `evaluate_run` name at most one source of regions."""
    check_exclusive_options({"--detections": detections, "--regions": regions, "--initial-poses": initial_poses})
    if regions not in (None, *REGION_SOURCES):
        raise UserError(f"regions must be one of {', '.join(REGION_SOURCES)}, got {regions!r}.")
