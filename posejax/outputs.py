"""The ownership check and the lock that precede every write, so that no command overwrites another's files."""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

import filelock

from posejax.files import read_json, write_json
from posejax.paths import is_remote
from posejax.types import UserError

_LEASE_SECONDS = 60
_OWNED_NAMES_FILE = ".posejax-outputs"
_DIRECTORY_MANIFESTS = {"run": "run.json", "prepared": "prepared.json"}  # They identify a copy without hidden files.


def _create_busy_error(directory: Path) -> UserError:
    return UserError(f"Another process is writing to {directory}. Wait for it to exit, or change --out.")


@contextmanager
def _hold_lease(directory: Path) -> Iterator[None]:
    """Lock a bucket directory with an object that a thread renews. That of a killed process expires."""
    path, token, is_released = directory / ".lease", secrets.token_hex(), threading.Event()

    def renew_lease() -> None:
        write_json(path, {"token": token, "expiry": time.time() + _LEASE_SECONDS})

    def renew_until_released() -> None:
        while not is_released.wait(_LEASE_SECONDS / 4):
            with suppress(OSError):
                renew_lease()

    if path.exists() and read_json(path)["expiry"] > time.time():
        raise UserError(f"{_create_busy_error(directory)} A killed process's lock expires in {_LEASE_SECONDS} s.")
    renew_lease()
    if read_json(path)["token"] != token:
        raise _create_busy_error(directory)
    (thread := threading.Thread(target=renew_until_released, daemon=True)).start()
    try:
        yield
    finally:
        is_released.set()
        thread.join()
        path.unlink(missing_ok=True)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = _hold_lease(directory) if is_remote(directory) else filelock.FileLock(directory / ".lock").acquire(0)
    except filelock.Timeout as error:
        raise _create_busy_error(directory) from error
    with lock:
        yield


@contextmanager
def claim_directory(directory: Path, output_type: str) -> Iterator[None]:
    """Create and lock `directory`, which must be new, empty, or hold an earlier output of `output_type`."""
    marker_name = f".posejax-{output_type}"
    names = {entry.name for entry in directory.iterdir()} if directory.exists() else set()
    if names.isdisjoint([marker_name, _DIRECTORY_MANIFESTS.get(output_type)]) and any(x[0] != "." for x in names):
        raise UserError(
            f"{directory} is not empty and is not a {output_type} directory. Set --out to a new or empty directory."
        )
    with _lock_directory(directory):
        (directory / marker_name).touch()
        yield


def _find_unmarked_outputs(directory: Path) -> Iterator[str]:
    """Yield the names of the outputs that their contents identify, as in a copy without hidden files."""
    for name, key in (("poses.json", "frame"), ("metrics.json", "protocols")):
        with suppress(UserError, TypeError, KeyError):
            document = read_json(directory / name)
            if document[key] == "object to OpenCV camera":
                yield from (name, "overlays")
            elif key == "protocols" and document["format"] and document["benchmark"]:
                yield from (name, "report.html", "overlays", *["target_scores.npz"] * ("version" in document))
                if "step" in document:  # It is from `eval`, not from `score`.
                    yield from ("results.csv", *(path.name for path in directory.glob("posejax_*.csv")))


@contextmanager
def claim_files(directory: Path, names: Collection[str]) -> Iterator[None]:
    """Create and lock `directory`, in which each of `names` must be absent or an earlier output of posejax."""
    marker_path = directory / _OWNED_NAMES_FILE

    def check_owner() -> set[str]:
        owned_names = set(read_json(marker_path) if marker_path.exists() else _find_unmarked_outputs(directory))
        for name in names:
            check_file_owner(directory / name, lambda path: path.name in owned_names)
        return owned_names

    check_owner()  # A refusal leaves no lock file in another program's directory.
    with _lock_directory(directory):
        owned_names = check_owner()
        write_json(marker_path, sorted(owned_names.union(names)))
        try:
            yield
        finally:
            write_json(marker_path, sorted(x for x in owned_names.union(names) if (directory / x).exists()))


def delete_outputs(directory: Path, *patterns: str) -> None:
    """Delete the files in the claimed `directory` that posejax owns and whose names match any of `patterns`."""
    for name in read_json(directory / _OWNED_NAMES_FILE):
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            (directory / name).unlink(missing_ok=True)


def check_file_owner(path: Path, is_earlier_output: Callable[[Path], bool]) -> None:
    """Raise `UserError` if `path` exists and `is_earlier_output(path)` is false."""
    if path.exists() and not is_earlier_output(path):
        raise UserError(f"{path} exists and is not an earlier output of this command. Move it, or change --out.")
