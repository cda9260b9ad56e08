"""`check_dataset` and `prepare_dataset`, the functions behind `posejax check` and `posejax prepare`."""

import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_pipelines.layouts import detect_layout
from data_pipelines.records.extraction import extract_split, format_skip_reasons
from data_pipelines.sources import open_data_source
from data_pipelines.sources.preparation import require_tensorflow, write_prepared_data
from data_pipelines.sources.protocols import DataSource
from data_pipelines.validation.diagnosis import diagnose_labels, log_dataset_warnings, validate_labels
from data_pipelines.validation.leakage import check_split_leakage
from data_pipelines.validation.overlays import draw_diagnostic
from posejax.api.arguments import to_tuple
from posejax.evaluation.targets import check_targets
from posejax.files import write_image
from posejax.inputs.frames import read_images, read_in_parallel
from posejax.object_names import ObjectNames
from posejax.outputs import claim_directory
from posejax.paths import parse_path
from posejax.runs.process import enable_compilation_cache
from posejax.types import PATCH_MARGIN, PATCH_SIZE, Dataset, PathLike, UserError

logger = logging.getLogger(__name__)


class DatasetReport(NamedTuple):
    """The result of `check_dataset`."""

    summary: list[str]  # lines of text about each split
    errors: list[str]  # empty if the data is valid


def _count_instances(dataset: Dataset) -> int:
    return sum(len(frame.instances) for frame in dataset.frames)


def _read_splits(source: DataSource, splits: str | Iterable[str], objects: ObjectNames) -> list[Dataset]:
    """Read `splits`, by default all. At least one must have an instance of `objects`."""
    names = dict.fromkeys(to_tuple(splits) or detect_layout(source.root)[1])
    datasets = [source.read_split(name, objects) for name in names]
    for dataset in datasets:
        check_targets(dataset)
    if not any(_count_instances(dataset) or not dataset.has_labels for dataset in datasets):
        raise UserError(f"{source.root} has no labeled instance of the selected objects in the selected splits.")
    return datasets


def _check_training_leakage(source: DataSource, datasets: Sequence[Dataset]) -> None:
    check_split_leakage(source.root, [dataset for dataset in datasets if dataset.split.startswith("train")])


def _check_split(dataset: Dataset, output_directory: Path, errors: dict[str, str]) -> Iterator[str]:
    """Yield the summary of `dataset`, write its overlays, and add its label errors to `errors` with their images."""
    yield f"{dataset.split}: {_count_instances(dataset):,} instances in {len(dataset.frames):,} frames."
    if not dataset.has_labels:
        frames = [frame for frame in dataset.frames if frame.read_rgb]
        deque(read_in_parallel(lambda frame: read_images(frame, bool(frame.read_depth)), frames, "Reading"), maxlen=0)
        yield "  It has no labels, so only its cameras and images were read."
    if not _count_instances(dataset):
        return
    if not any(frame.read_rgb for frame in dataset.frames):
        yield "  It has no images, so only its labels were read."
        return
    agreements = []
    for diagnostic in diagnose_labels(dataset):
        image_path = output_directory / (re.sub(r"\W+", "_", diagnostic.group_name) + ".jpg")
        write_image(image_path, draw_diagnostic(diagnostic))
        if np.isfinite(diagnostic.agreement):
            agreements.append(diagnostic.agreement)
        if diagnostic.message:
            errors.setdefault(diagnostic.message, f" See {image_path}.")
    if agreements:
        yield f"  In the worst sample, {min(agreements):.0%} of the posed surface agrees with the masks and depths."
    else:
        yield "  It has no masks or depths to compare the poses with. Inspect the overlays."
    index, patches = extract_split(dataset, 64, PATCH_MARGIN)
    deque(patches, maxlen=0)  # Extraction reads every file, and fills in the skip reasons.
    if reasons := format_skip_reasons(index):
        yield f"  Training would skip {reasons}."


def check_dataset(
    data: PathLike, output_directory: PathLike, *, splits: str | Iterable[str] = (), objects: ObjectNames = ""
) -> DatasetReport:
    """Read every file of `data`, compare the labels with the images, and write overlays into `output_directory`."""
    enable_compilation_cache()
    source, directory = open_data_source(data).image_source, parse_path(output_directory)
    datasets = _read_splits(source, splits, objects)
    with claim_directory(directory, "check"):
        for stale_path in (*directory.glob("*_scene_*.jpg"), *directory.glob("*_object_*.jpg")):
            stale_path.unlink()
        return _check_splits(source, datasets, directory)


def _check_splits(source: DataSource, datasets: Sequence[Dataset], directory: Path) -> DatasetReport:
    log_dataset_warnings(datasets)
    summary, errors = list[str](), dict[str, str]()

    @contextmanager
    def collect_error() -> Iterator[None]:
        try:
            yield
        except UserError as error:
            errors.setdefault(str(error), "")

    with collect_error():
        _check_training_leakage(source, datasets)
    for dataset in datasets:
        with collect_error():
            summary.extend(_check_split(dataset, directory, errors))
    return DatasetReport(summary, list(map("".join, errors.items())))


def prepare_dataset(
    data: PathLike,
    output_directory: PathLike,
    *,
    splits: str | Iterable[str] = (),
    objects: ObjectNames = "",
    patch_size: int = PATCH_SIZE,
    patch_margin: float = PATCH_MARGIN,
    check_labels: bool = True,
) -> dict[str, int]:
    """Extract `data` into TFDS records, unless they are up to date, and return the record count of each split."""
    require_tensorflow()
    if not (16 <= patch_size <= 1024 and 1 <= patch_margin <= 8):
        raise UserError(
            f"patch_size must be in [16, 1024] and patch_margin in [1, 8], got {patch_size} and {patch_margin}."
        )
    enable_compilation_cache()
    if not (source := open_data_source(data)).has_images:
        raise UserError(f"{data} is prepared already. Give --data the directory with the images.")
    if not (datasets := list(filter(_count_instances, _read_splits(source, splits, objects)))):
        raise UserError(f"{data} has no labels in the selected splits, so there are no records to extract.")

    def validate_data() -> None:
        _check_training_leakage(source, datasets)
        if check_labels:
            validate_labels(datasets, True)

    directory = parse_path(output_directory)
    if not write_prepared_data(datasets, directory, patch_size, float(patch_margin), validate_data):
        logger.info(f"{output_directory} is up to date.")
    record_counts = {dataset.split: _count_instances(dataset) for dataset in datasets}
    description = ", ".join(f"{count:,} in {split}" for split, count in record_counts.items())
    logger.info(f"Records: {description}. Train with --data {output_directory}")
    return record_counts
