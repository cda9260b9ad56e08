"""The file that marks a BOP scene as model-labeled, and its effect on a data set that is read."""

from dataclasses import replace
from pathlib import Path

from posejax.types import Dataset, Frame

SCENE_RECORD_NAME = "scene_labeling.json"


def _find_model_labeled_files(dataset: Dataset) -> set[Path]:
    label_files = {frame.label_file for frame in dataset.frames}
    return {path for path in label_files if path and (path.parent / SCENE_RECORD_NAME).exists()}


def mark_model_labels(dataset: Dataset) -> Dataset:
    """Return `dataset` with a note if it has model-labeled scenes, and with their masks marked as derived."""
    if not (label_files := _find_model_labeled_files(dataset)):
        return dataset

    def mark_masks(frame: Frame) -> Frame:
        return replace(frame, instances=tuple(replace(instance, mask_is_derived=True) for instance in frame.instances))

    frames = [mark_masks(frame) if frame.label_file in label_files else frame for frame in dataset.frames]
    note = f"{dataset.root}, split {dataset.split}, has model-labeled poses, which are not ground truth."
    return replace(dataset, frames=frames, notes=(*dataset.notes, note))


def exclude_model_labels(dataset: Dataset) -> Dataset:
    """Return `dataset` without its model-labeled frames, whose background may show undetected instances."""
    label_files = _find_model_labeled_files(dataset)
    return replace(dataset, frames=[frame for frame in dataset.frames if frame.label_file not in label_files])
