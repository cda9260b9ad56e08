"""Data sources: image directories, prepared records and meshes, behind the protocols in `protocols.py`."""

from data_pipelines.layouts.prepared import find_source_directory, is_prepared
from data_pipelines.sources.directory import DirectorySource
from data_pipelines.sources.prepared import PreparedSource
from data_pipelines.sources.protocols import DataSource
from posejax.paths import parse_path
from posejax.types import PathLike


def open_data_source(path: PathLike) -> DataSource:
    """Return the source for the directory `path`. Prepared data whose origin has changed raises `UserError`."""
    if not is_prepared(root := parse_path(path)):
        return DirectorySource(root)
    origin = find_source_directory(root)
    return PreparedSource(root, DirectorySource(origin) if origin else None)
