"""Local and `gs://` paths behind the interface of `pathlib`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from posejax.types import PathLike, UserError

# Otherwise `etils.epath` imports TensorFlow to access a bucket.
os.environ.setdefault("EPATH_USE_TF", "false")

_URL_PATTERN = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/+(.*)")  # `pathlib` reduces "gs://" to "gs:/".


def parse_path(location: PathLike) -> Path:
    """Return a `pathlib` path, or an `etils.epath` path for a `gs://` URL. Other URLs raise `UserError`."""
    if not (match := _URL_PATTERN.fullmatch(os.fspath(location))):
        return Path(location)
    if match[1] != "gs":
        raise UserError(f"{location}: {match[1]}:// is not supported. Give a local path or a gs:// URL.")
    import fsspec
    from etils import epath

    # A cached listing would hide the files that TensorStore and other hosts write.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return cast(Path, epath.Path(f"gs://{match[2]}"))


def is_remote(path: Path) -> bool:
    """Return whether `path` is in a bucket, which has no locks, no empty directories and no atomic rename."""
    return str(path).startswith("gs://")


def resolve_path(path: Path) -> Path:
    """Return the absolute form of `path`, without symbolic links."""
    return path if is_remote(path) else path.resolve()


def get_size_and_mtime(path: Path) -> tuple[int, int]:
    """Return the size of the file `path` in bytes, and its modification time in seconds."""
    status: Any = path.stat()
    return (status.length, status.mtime) if is_remote(path) else (status.st_size, int(status.st_mtime))


def walk_directory(directory: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield as `Path.walk` does, following symbolic links. The caller may prune and sort the subdirectories."""
    if not is_remote(directory):
        yield from directory.walk(follow_symlinks=True)
        return
    entries = {entry.name: entry.is_dir() for entry in directory.iterdir()}
    subdirectories = [name for name, is_directory in entries.items() if is_directory]
    yield directory, subdirectories, [name for name, is_directory in entries.items() if not is_directory]
    for name in subdirectories:
        yield from walk_directory(directory / name)
