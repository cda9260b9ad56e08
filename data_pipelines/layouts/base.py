"""The interface of a dataset layout reader, and utilities that the readers have in common."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from posejax.files import read_text, translate_read_errors
from posejax.parsing import parse_number
from posejax.types import Dataset, Frame, Pose


class Layout(Protocol):
    """A module that reads one dataset directory layout."""

    NAME: str

    def splits(self, root: Path) -> list[str]:
        """Return the names of the splits in `root`, or an empty list if `root` has a different layout."""

    def read(self, root: Path, split: str) -> Dataset:
        """Read `split` from `root` without decoding any image."""


def parse_matrix(values: Any, field_name: str, *shape: int) -> np.ndarray:
    """Return `values`, a flat or nested list, as an array of `shape`. Raise `ValueError` that names `field_name`."""
    try:
        return np.array(values, float).reshape(shape)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{field_name} is {values!r:.200}, expected {np.prod(shape)} numbers") from error


def parse_positive_number(value: Any, field_name: str) -> float:
    """Return `value` as a finite, positive float. Raise `ValueError` that names `field_name`."""
    if (number := parse_number(value, field_name)) <= 0:
        raise ValueError(f"{field_name} is {value!r}, which is not positive")
    return number


def parse_annotated_pose(annotation: Mapping[str, Any]) -> Pose:
    """Return the pose in meters from an `annotation` in millimeters, in the format of BOP or its predecessor."""
    rotation = parse_matrix(annotation["cam_R_m2c"], "cam_R_m2c", 3, 3)
    return Pose(rotation, parse_matrix(annotation["cam_t_m2c"], "cam_t_m2c", 3) / 1000)


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines of the text file at `path`, without blank lines and comments that start with #."""
    return [line for raw_line in read_text(path).splitlines() if (line := raw_line.partition("#")[0].strip())]


def read_numbers(path: Path, *shape: int, skip_count: int = 0) -> np.ndarray:
    """Return the finite numbers in the text file at `path` as an array of `shape`, after the first `skip_count`."""
    with translate_read_errors(path, "a table of numbers"):
        numbers = np.array(" ".join(read_lines(path)).split()[skip_count:], float).reshape(shape)
        if not np.isfinite(numbers).all():
            raise ValueError("a value is not finite")
    return numbers


def _parse_frame_number(line: str) -> int:
    if not (match := re.fullmatch(r"(?:.*[/\\])?[A-Za-z_-]*(\d+)(?:\.0{1,2}|[A-Za-z_-]*(?:\.[A-Za-z]+)?)", line)):
        raise ValueError(f"{line!r} is neither a frame number nor an image path")
    return int(match[1])


def read_frame_numbers(path: Path) -> list[int]:
    """Return the frame number on each line of `path`. A line is a number or the path of an image."""
    with translate_read_errors(path, "one frame number per line"):
        return [_parse_frame_number(line.strip("\"',;")) for line in read_lines(path)]


def _composite_over_background(frame: Frame, read_background: Callable[[], np.ndarray]) -> np.ndarray:
    assert frame.read_rgb
    rgb = frame.read_rgb()
    foreground_mask = np.any([instance.read_mask() for instance in frame.instances if instance.read_mask], axis=0)
    # Flip vertically, so that the objects in the background have orientations that no labeled instance has.
    background = read_background()[::-1]
    return np.where(np.expand_dims(foreground_mask, -1), rgb, background) if background.shape == rgb.shape else rgb


def add_backgrounds(
    synthetic_frames: Sequence[Frame], background_readers: Sequence[Callable[[], np.ndarray]]
) -> list[Frame]:
    """Composite each of `synthetic_frames` over a real training image sampled from `background_readers`."""
    if not background_readers:
        return list(synthetic_frames)
    background_indices = np.random.default_rng(0).integers(len(background_readers), size=len(synthetic_frames))
    return [
        replace(frame, read_rgb=partial(_composite_over_background, frame, background_readers[index]))
        for frame, index in zip(synthetic_frames, background_indices)
    ]
