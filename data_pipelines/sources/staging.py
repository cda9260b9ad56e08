"""Local copies of record shards in a bucket, where each random read would cost a request."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

from posejax.files import open_atomic_writer
from posejax.paths import get_size_and_mtime, is_remote


def download_file(path: Path) -> Path:
    """Return `path` if it is local, and otherwise its copy in the user's cache directory."""
    if not is_remote(path):
        return path
    key = hashlib.sha256(repr((str(path), get_size_and_mtime(path))).encode()).hexdigest()[:32]
    if not (local_path := platformdirs.user_cache_path("posejax") / "downloads" / key).exists():
        local_path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("rb") as source, open_atomic_writer(local_path) as destination:
            shutil.copyfileobj(source, destination)
    return local_path


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield `directory` if it is local, and otherwise a temporary one whose files are uploaded to it on exit."""
    if not is_remote(directory):
        yield directory
        return
    with TemporaryDirectory(dir=platformdirs.user_cache_dir("posejax", ensure_exists=True)) as name:
        yield Path(name)
        for path in filter(Path.is_file, Path(name).rglob("*")):
            (destination := directory / path.relative_to(name).as_posix()).parent.mkdir(parents=True, exist_ok=True)
            destination.write_bytes(path.read_bytes())
