"""Detection of training instances that are also in the test split."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from data_pipelines.layouts import TEST_SPLITS, find_split, open_dataset
from posejax.types import Dataset, Frame, Instance, UserError


def _compute_label_key(instance: Instance) -> tuple[int, bytes]:
    return instance.object_id, (np.append(*instance.pose).round(5) + 0.0).tobytes()


def _compute_image_key(frame: Frame) -> object:
    return hashlib.sha256(frame.read_rgb().tobytes()).digest() if frame.read_rgb else frame.key


def check_split_leakage(root: Path, training_datasets: Sequence[Dataset]) -> None:
    """Raise `UserError` if an instance of `training_datasets` has the pose and image of a test instance in `root`.

    The check is skipped if `root` has no test split.
    """
    if not training_datasets or (test_split := find_split(root, TEST_SPLITS)) in (None, "all"):
        return
    test_dataset, test_frames = open_dataset(root, str(test_split)), defaultdict(list)
    for frame in test_dataset.frames:
        for instance in frame.instances:
            test_frames[_compute_label_key(instance)].append(frame)
    get_image_key = cache(_compute_image_key)
    for dataset in training_datasets:
        candidates = (
            (frame, instance, test_frame)
            for frame in dataset.frames
            for instance in frame.instances
            for test_frame in test_frames.get(_compute_label_key(instance), ())
        )
        for frame, instance, test_frame in candidates:
            if get_image_key(frame) == get_image_key(test_frame):
                raise UserError(
                    f"{dataset.root}: object {instance.object_id} in {frame} of split {dataset.split} is also in "
                    f"split {test_dataset.split}, as {test_frame}. Training on it would bias the test metrics. "
                    "Remove it from one of the two splits."
                )
