"""Writing prepared data, and opening its record stream. TensorFlow is imported only when records are accessed."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from etils import epath

from data_pipelines.layouts import prepared
from data_pipelines.records.extraction import extract_split
from data_pipelines.records.stores import RecordStore
from data_pipelines.sources.staging import download_file, stage_directory
from posejax.files import open_atomic_writer, write_json
from posejax.outputs import claim_directory
from posejax.paths import resolve_path
from posejax.runs.object_store import save_objects
from posejax.types import Dataset, UserError

_BUILDER_NAME = "pose_records"  # TFDS derives this directory name from the builder's class name.
_SPLIT_FIELDS = ("benchmark", "image_width", "has_target_list")  # of `Dataset`


def require_tensorflow() -> None:
    """Raise `UserError` if the packages that write and read records are missing. It does not import them."""
    if not all(map(find_spec, ("tensorflow", "tensorflow_datasets", "array_record"))):
        raise UserError(
            "Preparing and streaming records need TensorFlow and array-record, which are not installed. "
            "They are available for Python 3.14 on Linux: install posejax there."
        )


def write_prepared_data(
    datasets: Sequence[Dataset],
    output_directory: Path,
    patch_size: int,
    patch_margin: float,
    validate_data: Callable[[], None] = lambda: None,
) -> bool:
    """Extract the records of `datasets`, which share a root, and return True. Return False if they are up to date.

    `validate_data` runs before extraction. The manifest is written last, so an interrupted write is detectable.
    """
    require_tensorflow()
    source = resolve_path(datasets[0].root)
    objects = dict(sorted({key: model for dataset in datasets for key, model in dataset.objects.items()}.items()))
    with claim_directory(output_directory, "prepared"):
        manifest = {
            "format": prepared.FORMAT_VERSION,
            "source": str(source),
            "stamp": prepared.compute_fingerprint(source),
            "patch_size": patch_size,
            "patch_margin": patch_margin,
            "splits": {dataset.split: {name: getattr(dataset, name) for name in _SPLIT_FIELDS} for dataset in datasets},
        }
        if prepared.is_prepared(output_directory):
            stored = prepared.read_manifest(output_directory)
            if stored["source"] != str(source):
                raise UserError(
                    f"{output_directory} was prepared from {stored['source']}. Choose another --out, or delete it."
                )
            if manifest.items() <= stored.items() and [row["id"] for row in stored["objects"]] == list(objects):
                return False
        validate_data()
        from data_pipelines.tfds.builder import write_records

        (output_directory / prepared.MANIFEST_NAME).unlink(missing_ok=True)
        epath.Path(output_directory / _BUILDER_NAME).rmtree(missing_ok=True)
        splits = {dataset.split: extract_split(dataset, patch_size, patch_margin) for dataset in datasets}
        split_patches = {name: (len(index), patches) for name, (index, patches) in splits.items()}
        with stage_directory(output_directory) as local_directory:
            records_directory = write_records(local_directory, datasets[0].benchmark, split_patches, patch_size)
        for name, (index, _) in splits.items():
            with open_atomic_writer(output_directory / f"{name}.npy") as file:
                np.save(file, index)
        manifest["records"] = records_directory.relative_to(local_directory).as_posix()
        manifest["objects"] = save_objects(output_directory, objects)
        write_json(output_directory / prepared.MANIFEST_NAME, manifest)
    return True


def open_stream_store(root: Path, splits: Sequence[str]) -> RecordStore:
    """Return a store that streams `splits` of the prepared directory `root`."""
    require_tensorflow()
    from data_pipelines.tfds.stream import StreamStore

    manifest, shard_paths = prepared.read_manifest(root), list[Path]()
    for split in splits:
        if not (paths := sorted((root / manifest["records"]).glob(f"{_BUILDER_NAME}-{split}.array_record-*"))):
            raise UserError(f"{root} has no record files for {split}. Delete the directory and prepare it again.")
        shard_paths += map(download_file, paths)
    return StreamStore(shard_paths, [prepared.read_index(root, split) for split in splits], manifest["patch_size"])
