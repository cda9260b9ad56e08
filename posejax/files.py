"""Reading and writing small files, with error messages that name the file."""

import gzip
import io
import json
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from posejax.paths import get_size_and_mtime, is_remote
from posejax.types import UserError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 1 << 30
_READ_ERROR_TYPES = (OSError, ValueError, TypeError, IndexError, AttributeError, EOFError)


@contextmanager
def translate_read_errors(
    source: Path | str, expected_content: str, *extra_error_types: type[Exception]
) -> Iterator[None]:
    """Convert errors from opening or parsing `source` to a `UserError` that names `expected_content`."""
    error_types: tuple[type[Exception], ...] = (*_READ_ERROR_TYPES, *extra_error_types)
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{source} does not exist. Expected {expected_content}.") from error
    except KeyError as error:
        raise UserError(f"{source} has no entry {error}. Expected {expected_content}.") from error
    except error_types as error:
        raise UserError(f"{source} cannot be read as {expected_content}: {error}") from error


def check_size(path: Path, uncompressed_bytes: int | None = None) -> None:
    """Raise `UserError` if `uncompressed_bytes`, by default the file size of `path`, exceeds `MAX_FILE_BYTES`."""
    if (get_size_and_mtime(path)[0] if uncompressed_bytes is None else uncompressed_bytes) > MAX_FILE_BYTES:
        raise UserError(f"{path} exceeds the size limit of {MAX_FILE_BYTES >> 30} GB. Split or simplify it.")


def read_bytes(path: Path) -> bytes:
    """Return the contents of `path`, decompressed if its suffix is .gz."""
    if path.suffix.lower() != ".gz":
        check_size(path)
        return path.read_bytes()
    with path.open("rb") as compressed_file, gzip.open(compressed_file) as file:
        check_size(path, file.seek(MAX_FILE_BYTES + 1))
        file.seek(0)
        return file.read()


def read_text(path: Path) -> str:
    """Return the contents of the UTF-8 file `path`."""
    with translate_read_errors(path, "UTF-8 text"):
        check_size(path)
        return io.TextIOWrapper(io.BytesIO(path.read_bytes()), "utf-8-sig").read()


def read_json(path: Path) -> Any:
    """Return the parsed contents of the JSON file `path`."""
    with translate_read_errors(path, "JSON", RecursionError, zlib.error):
        return json.loads(read_bytes(path))


@contextmanager
def open_arrays(path: Path, expected_content: str) -> Iterator[Any]:
    """Yield the array in the .npy file `path`, or the lazily read arrays in the .npz file `path`."""
    with translate_read_errors(path, expected_content, BadZipFile, zlib.error), path.open("rb") as file:
        yield np.load(file)


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that atomically replaces `path` on success.

    If the process is killed or the disk is full, the previous contents of `path` are preserved.
    """
    if is_remote(path):  # An object appears when its upload is complete.
        yield (buffer := io.BytesIO())
        path.write_bytes(buffer.getvalue())
        return
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with open_atomic_writer(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as JSON."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False))


def write_image(path: Path, image: "Image", **options: Any) -> None:
    """Write `image` to `path` atomically, as PNG or JPEG according to the suffix."""
    with open_atomic_writer(path) as file:
        image.save(file, "PNG" if path.suffix.lower() == ".png" else "JPEG", **options)
