"""Detection of a run's training records in the split that it is evaluated on."""

import logging

import numpy as np

from data_pipelines.records.extraction import extract_records
from posejax.inputs.patches import stack_patches
from posejax.runs.directory import Run
from posejax.runs.training_records import (
    RecordSummary,
    are_similar,
    compute_label_keys,
    compute_signatures,
    load_all_record_summaries,
)
from posejax.types import Dataset, UserError

logger = logging.getLogger(f"posejax.{__name__}")

_MAX_COMPARISON_COUNT = 64


def _count_summary_instances(run: Run, summary: RecordSummary, dataset: Dataset) -> int:
    """Return the number of instances in `dataset` with the object and pose of a record in `summary`.

    It is 0 if a sample of them shows that their images differ from the records'.
    """
    instances = [(frame, index, x) for frame in dataset.frames for index, x in enumerate(frame.instances)]
    keys = compute_label_keys((instance.object_id, instance.pose) for *_, instance in instances)
    sampled_keys, data_config = summary.label_keys[summary.sampled_rows], run.config["data"]

    def has_training_image(row: int) -> bool:
        frame, index, _ = instances[row]
        if not frame.read_rgb:
            return True
        records = extract_records(frame, dataset.objects, data_config["patch_size"], data_config["patch_margin"])
        (signature,) = compute_signatures(stack_patches([records[index].patch]))
        return any(are_similar(signature, stored) for stored in summary.signatures[sampled_keys == keys[row]])

    rows = np.flatnonzero(np.isin(keys, sampled_keys))
    if len(rows) and not any(map(has_training_image, rows[:: len(rows) // _MAX_COMPARISON_COUNT + 1])):
        return 0
    return int(np.isin(keys, summary.label_keys).sum())


def count_training_instances(run: Run, dataset: Dataset) -> int:
    """Return the number of instances in `dataset` that `run`, or one run that it descends from, was trained on."""
    summaries = load_all_record_summaries(run.path)
    return max((_count_summary_instances(run, summary, dataset) for summary in summaries), default=0)


def check_training_overlap(run: Run, dataset: Dataset, is_split_explicit: bool) -> int:
    """Return `count_training_instances`. Unless a training split was requested by name, any is a `UserError`."""
    if count := count_training_instances(run, dataset):
        total = sum(len(frame.instances) for frame in dataset.frames)
        message = f"{run.path} was trained on {count:,} of the {total:,} instances in split {dataset.split}"
        is_training_split = dataset.split in map(str, run.config["data"]["splits"]) or "train" in dataset.split
        if not (is_split_explicit and is_training_split):
            raise UserError(f"{message} of {dataset.root}, which would bias the metrics. Remove them from the split.")
        logger.warning(f"{message}, so these are not test metrics.")
    return count
