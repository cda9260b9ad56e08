"""Detection of a data directory's layout, and reading and validating its splits."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from data_pipelines.layouts import bop, cdpn, linemod_original, linemod_preprocessed, prepared, ycb_video
from data_pipelines.layouts.base import Layout
from data_pipelines.silhouettes import render_visible_mask
from posejax.evaluation.bop_names import format_submission_name
from posejax.evaluation.targets import select_detection_task
from posejax.geometry.cameras import is_valid_intrinsics
from posejax.object_names import ObjectNames, resolve_object_ids
from posejax.paths import parse_path, resolve_path
from posejax.types import MAX_INSTANCE_COUNT, Dataset, Frame, Objects, UserError

LAYOUTS: Sequence[Layout] = (prepared, ycb_video, linemod_preprocessed, cdpn, linemod_original, bop)
TRAINING_SPLITS = ("train", "train_real", "train_pbr")
TEST_SPLITS = ("test", "val")
# The sensors that BOP evaluates: on T-LESS and HB, XYZ-IBD, ITODD-MV, and IPD.
_DEFAULT_SENSORS = ("primesense", "xyz", "3dlong", "photoneo")
_ORTHONORMALITY_TOLERANCE = 0.03  # In Occlusion LineMOD, R @ R.T differs from the identity by up to 0.0096.
_MIN_FOCAL_LENGTH = 10  # in pixels


def detect_layout(root: Path) -> tuple[Layout, list[str]]:
    """Return the reader for the directory `root`, and its split names."""
    if not root.is_dir():
        raise UserError(f"{root} is not a directory. Give --data the root directory of a data set.")
    for layout in LAYOUTS:
        if splits := layout.splits(root):
            return layout, splits
    raise UserError(
        f"{root} holds no data set in a known layout ({', '.join(layout.NAME for layout in LAYOUTS)}). "
        "A BOP directory, for example, has models/ and train/000000/scene_gt.json."
    )


def _match_split(splits: Sequence[str], candidates: Sequence[str]) -> str | None:
    """Return the first of `candidates` in `splits`. "test" also matches `test_<default sensor>` or a sole `test_*`."""
    names = [name + suffix for name in candidates for suffix in ("", *(f"_{sensor}" for sensor in _DEFAULT_SENSORS))]
    names.sort(key=lambda name: name == "train_primesense")  # It shows isolated objects, so train_pbr is preferred.
    for candidate in candidates:
        variants = [name for name in splits if name.startswith(f"{candidate}_")]
        names += variants if len(variants) == 1 else []
    return next((name for name in names if name in splits), None)


def find_split(root: Path, split: str | Sequence[str]) -> str | None:
    """Return the name of the split that `open_dataset` reads for `split`, or None if there is none."""
    layout, splits = detect_layout(root)
    if isinstance(split, str):
        return _match_split(splits, [split])
    unlabeled_splits = bop.list_unlabeled_splits(root) if layout is bop else []
    labeled_splits = [name for name in splits if name not in unlabeled_splits]
    return "all" if splits == ["all"] else _match_split(labeled_splits, split) or _match_split(splits, split)


def open_dataset(
    root: Path | str, split: str | Sequence[str] = TEST_SPLITS, objects: ObjectNames = "", all_instances: bool = False
) -> Dataset:
    """Read `split`, or the first with labels of several, or all frames of a directory without splits.

    `objects` selects by names or ids, as in "cat,8". `all_instances` ignores BOP's list of targets.
    """
    root = parse_path(root)
    layout, splits = detect_layout(root)
    if (split_name := find_split(root, split)) is None:
        raise UserError(
            f"{root} has no split {split if isinstance(split, str) else ' or '.join(split)}. Its splits are: "
            f"{', '.join(splits)}. Select one with --split, or for training with --set data.splits=NAME."
        )
    dataset = layout.read(root, split_name)
    for frame in dataset.frames:
        _check_labels(dataset, frame)
    frames = [_complete_instances(frame, dataset.objects, all_instances) for frame in dataset.frames]
    if split_name in TEST_SPLITS and layout is not prepared:  # A frame that a list repeats is scored once.
        frames = list({frame.key: frame for frame in frames}.values())
    submission_name = dataset.submission_name or format_submission_name(resolve_path(root).name, split_name)
    dataset = replace(dataset, frames=frames, submission_name=submission_name)
    if all_instances:
        dataset = replace(
            dataset, has_target_list=False, absent_targets=(), detection_images=frozenset(), is_detection_task=False
        )
    if not dataset.has_labels and not dataset.has_target_list:
        dataset = select_detection_task(dataset)
    return select_objects(dataset, resolve_object_ids(dataset.objects, objects) or dataset.objects)


def select_objects(dataset: Dataset, object_ids: Collection[int]) -> Dataset:
    """Return `dataset` restricted to `object_ids`."""
    objects = {object_id: model for object_id, model in dataset.objects.items() if object_id in object_ids}
    if len(objects) == len(dataset.objects):
        return dataset
    frames = [
        replace(
            frame,
            instances=tuple(instance for instance in frame.instances if instance.object_id in objects),
            target_counts=frame.target_counts and {key: n for key, n in frame.target_counts.items() if key in objects},
        )
        for frame in dataset.frames
    ]
    return replace(
        dataset,
        objects=objects,
        frames=frames,
        absent_targets=tuple(target for target in dataset.absent_targets if target.object_id in (None, *objects)),
        excluded_object_ids=dataset.excluded_object_ids.union(dataset.objects).difference(objects),
    )


def _check_labels(dataset: Dataset, frame: Frame) -> None:
    if (instance_count := len(frame.instances)) > MAX_INSTANCE_COUNT:
        raise UserError(
            f"{frame.label_file}, {frame}, has {instance_count:,} instances. The limit is {MAX_INSTANCE_COUNT:,}."
        )
    if not is_valid_intrinsics(frame.intrinsics) or frame.intrinsics.diagonal()[:2].min() < _MIN_FOCAL_LENGTH:
        raise UserError(
            f"{frame.camera_file}, {frame}: the intrinsics are {frame.intrinsics.ravel().tolist()}. "
            "Write them in pixels, row by row: fx, 0, cx, 0, fy, cy, 0, 0, 1."
        )
    rotations = np.reshape([instance.pose.rotation for instance in frame.instances], (-1, 3, 3))
    with np.errstate(all="ignore"):
        deviations, determinants = abs(rotations @ rotations.mT - np.eye(3)).max(axis=(1, 2)), np.linalg.det(rotations)
    for instance, deviation, determinant in zip(frame.instances, deviations, determinants):
        location = f"{frame.label_file or dataset.root}, {frame}, object {instance.object_id}"
        if instance.object_id not in dataset.objects:
            raise UserError(f"{location}: there is no mesh for this id, only for {sorted(dataset.objects)}.")
        if not deviation < _ORTHONORMALITY_TOLERANCE:
            raise UserError(
                f"{location}: the pose is not a rigid motion, because the rotation "
                f"{instance.pose.rotation.ravel().round(4).tolist()} (cam_R_m2c in BOP's layout) is not orthonormal. "
                "Apply any scale to the mesh, and omit unlabeled instances."
            )
        if determinant < 0:
            raise UserError(
                f"{location}: the rotation is mirrored, with a determinant of {determinant:.3g}. One axis is negated "
                "or two are swapped, as between left- and right-handed frames. Expected x right, y down and z forward."
            )
        if not np.isfinite(instance.pose.translation).all():
            raise UserError(
                f"{location}: the translation {instance.pose.translation} is not finite. Omit unlabeled instances."
            )


def _complete_instances(frame: Frame, objects: Objects, all_instances: bool) -> Frame:
    """Return `frame` with missing masks rendered from the poses and, with `all_instances`, only targets."""
    instances = []
    for instance in frame.instances:
        mesh = objects[instance.object_id].mesh
        if instance.read_mask is None and frame.read_rgb and len(mesh.faces):
            read_mask = partial(render_visible_mask, frame, instance.pose, mesh)
            instance = replace(instance, read_mask=read_mask, mask_is_derived=True)
        instances.append(replace(instance, is_target=True) if all_instances else instance)
    return replace(frame, instances=tuple(instances), target_counts=None if all_instances else frame.target_counts)
