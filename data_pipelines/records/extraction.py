"""Extraction of labeled patch records for training, and of the index that describes them."""

import enum
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from data_pipelines.silhouettes import compute_amodal_box
from posejax.geometry.depth_rendering import render_depth
from posejax.inputs.frames import check_shape, read_images, read_in_parallel
from posejax.inputs.patches import attach_depths, create_square_window, extract_patch, is_valid_box
from posejax.types import Dataset, Frame, Objects, Patch, UserError

MIN_PIXEL_COUNT = 16  # A mask with fewer pixels is treated as empty.
_MIN_VISIBLE_FRACTION = 0.1


class SkipReason(enum.IntEnum):
    """The reason to exclude an instance from training. Indexes store the values, and messages print the names."""

    NONE = 0
    WITHOUT_MEASURED_DEPTH = 1  # Applies only to methods that require depth.
    WITH_NO_MASK_ON_THE_POSED_MESH = 2
    UNDER_10_PERCENT_VISIBLE = 3
    OUTSIDE_THE_IMAGE = 4


INDEX_DTYPE = np.dtype(
    [(name, "<i4") for name in ("scene_id", "image_id", "object_id")]
    + [("rotation", "<f8", (3, 3)), ("translation", "<f8", 3), ("intrinsics", "<f8", (3, 3))]
    + [("visible_fraction", "<f8"), ("is_target", "?"), ("fault", "u1")]
)
"""A split's index has one row per instance, in record order. The `fault` field stores a `SkipReason` value."""


class Record(NamedTuple):
    """The `patch` of one instance. Every instance has a record, regardless of its `skip_reason`."""

    patch: Patch
    skip_reason: SkipReason


def extract_records(frame: Frame, objects: Objects, patch_size: int, patch_margin: float) -> list[Record]:
    """Return one record per instance of `frame`, with a square patch of `patch_size` pixels."""
    rgb, depth = read_images(frame, with_depth=frame.read_depth is not None)
    records = []
    for instance in frame.instances:
        mesh, pose = objects[instance.object_id].mesh, instance.pose
        if instance.read_mask is None or (depth is None and not len(mesh.faces)):
            raise UserError(
                f"{frame}: object {instance.object_id} requires either a mesh with faces, or a mask and a depth map."
            )
        mask, box = check_shape(frame, "mask", instance.read_mask(), rgb), compute_amodal_box(frame, pose, mesh)
        in_image = pose.translation[2] > 0 and is_valid_box(box, rgb.shape)
        box = box if in_image else np.array([0.0, 0, 1, 1])
        window = create_square_window(box, patch_size, patch_margin)
        patch = extract_patch(window, rgb, depth, mask, frame.intrinsics, box, instance.object_id)
        measured_depth = patch.depth * patch.depth_unit
        surface_depth = (
            render_depth(mesh, pose, patch.intrinsics, window.shape) if len(mesh.faces) else measured_depth * patch.mask
        )
        visible_fraction = 1 if instance.visible_fraction is None else instance.visible_fraction
        skip_conditions = {
            SkipReason.OUTSIDE_THE_IMAGE: not in_image,
            SkipReason.UNDER_10_PERCENT_VISIBLE: visible_fraction < _MIN_VISIBLE_FRACTION,
            SkipReason.WITH_NO_MASK_ON_THE_POSED_MESH: np.count_nonzero(surface_depth[patch.mask]) < MIN_PIXEL_COUNT,
            SkipReason.WITHOUT_MEASURED_DEPTH: np.count_nonzero(measured_depth[patch.mask]) < MIN_PIXEL_COUNT,
        }
        patch = attach_depths(patch, measured_depth, surface_depth)._replace(
            rotation=pose.rotation.astype(np.float32),
            translation=pose.translation.astype(np.float32),
            scene_id=np.int32(frame.scene_id),
            image_id=np.int32(frame.image_id),
        )
        records.append(Record(patch, next(filter(skip_conditions.get, skip_conditions), SkipReason.NONE)))
    return records


def format_skip_reasons(index: np.ndarray) -> str:
    """Format the row count and first occurrence of every skip reason in `index`. Return "" if no row is skipped."""
    summaries = []
    for reason, first_row, row_count in zip(*np.unique(index["fault"], return_index=True, return_counts=True)):
        location = f"scene {index['scene_id'][first_row]}, image {index['image_id'][first_row]}"
        description = SkipReason(reason).name.lower().replace("_", " ")
        summaries += [f"{row_count:,} {description} (first in {location})"] * bool(reason)
    return ", ".join(summaries)


def extract_split(dataset: Dataset, patch_size: int, patch_margin: float) -> tuple[np.ndarray, Iterator[Patch]]:
    """Return the index of `dataset` and a lazy iterator over its patches.

    The iterator writes the skip reasons to `index["fault"]`, which is complete only once the iterator is exhausted.
    """
    frames = [frame for frame in dataset.frames if frame.instances]
    rows = (
        (
            frame.scene_id,
            frame.image_id,
            instance.object_id,
            *instance.pose,
            frame.intrinsics,
            instance.visible_fraction,
            instance.is_target,
            0,
        )
        for frame in frames
        for instance in frame.instances
    )
    index = np.fromiter(rows, INDEX_DTYPE)

    def generate_patches() -> Iterator[Patch]:
        extract_frame = partial(
            extract_records, objects=dataset.objects, patch_size=patch_size, patch_margin=patch_margin
        )
        records_by_frame = read_in_parallel(extract_frame, frames, f"Reading {dataset.split}")
        records = (record for frame_records in records_by_frame for record in frame_records)
        for record_index, (patch, skip_reason) in enumerate(records):
            index["fault"][record_index] = skip_reason
            yield patch

    return index, generate_patches()
