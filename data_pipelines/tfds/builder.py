"""The TFDS dataset builder for patch records."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from array_record.python.array_record_module import ArrayRecordWriter

from data_pipelines.tfds.tensorflow_setup import tfds
from posejax.inputs.patches import create_blank_patch
from posejax.types import Patch

_SHARD_BYTES = 256 << 20
_BENCHMARKS = {"linemod": "LineMOD", "occlusion": "Occlusion LineMOD", "ycbv": "YCB-Video", "custom": "Other data"}


class _ZstdWriter:
    """A TFDS example writer that compresses with Zstandard.

    The TFDS default, Brotli, is several times slower to compress and to decompress. Readers detect either codec.
    """

    file_format = tfds.core.FileFormat.ARRAY_RECORD

    def write(self, path: Any, examples: Iterable[tuple[Any, bytes]]) -> None:
        writer = ArrayRecordWriter(str(path), "group_size:1,zstd:1")
        for _, example in examples:
            writer.write(example)
        writer.close()


class PoseRecords(tfds.core.dataset_builder.ShardBasedBuilder):
    """One unaugmented patch per labeled instance, in frame order."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS: ClassVar = [
        tfds.core.BuilderConfig(name=name, description=description) for name, description in _BENCHMARKS.items()
    ]

    def __init__(self, *, splits: Mapping[str, tuple[int, Iterator[Patch]]], patch_size: int, **options: Any) -> None:
        """Configure `splits`, which maps a split name to its record count and its `patch_size`-pixel patches."""
        self._splits, self._template_patch = splits, create_blank_patch(patch_size)
        super().__init__(file_format="array_record", **options)

    def _info(self) -> Any:
        features = {
            name: tfds.features.Tensor(shape=field.shape, dtype=field.dtype.type, encoding=tfds.features.Encoding.BYTES)
            for name, field in self._template_patch._asdict().items()
        }
        return tfds.core.DatasetInfo(
            builder=self, description=self.__doc__, features=tfds.features.FeaturesDict(features)
        )

    def _example_writer(self) -> Any:
        return _ZstdWriter()

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        def iterate_shard(patches: Iterator[Patch], max_record_count: int) -> Iterator[tuple[int, dict[str, Any]]]:
            return enumerate(patch._asdict() for patch in islice(patches, max_record_count))

        records_per_shard = max(1, _SHARD_BYTES // sum(field.nbytes for field in self._template_patch))
        return {
            split: [partial(iterate_shard, patches, records_per_shard)] * -(-record_count // records_per_shard)
            for split, (record_count, patches) in self._splits.items()
        }


def write_records(
    output_directory: Path, benchmark: str, splits: Mapping[str, tuple[int, Iterator[Patch]]], patch_size: int
) -> Path:
    """Write the records of `splits` under `output_directory`, and return the path for `tfds.builder_from_directory`."""
    builder = PoseRecords(splits=splits, patch_size=patch_size, data_dir=str(output_directory), config=benchmark)
    with redirect_stdout(None):  # TFDS prints a download message although nothing is downloaded.
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return Path(builder.data_dir)
