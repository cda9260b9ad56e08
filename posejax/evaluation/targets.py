"""The targets of BOP's localization and detection tasks."""

from dataclasses import replace

from posejax.types import AbsentTarget, Dataset, Frame, Instance, UserError

MAX_ESTIMATES_PER_IMAGE = 100  # in the detection task
_MIN_VISIBLE_FRACTION = 0.1


def is_visible(instance: Instance) -> bool:
    """Return whether enough of `instance` is visible for BOP to score it."""
    return instance.visible_fraction is None or instance.visible_fraction >= _MIN_VISIBLE_FRACTION


def check_targets(dataset: Dataset) -> None:
    """Raise `UserError` if a list names a target that `dataset` lacks, which would shrink the denominator."""
    if dataset.absent_targets:
        raise UserError(
            f"{dataset.absent_targets[0].message}. Entries of the list that split {dataset.split} lacks: "
            f"{len(dataset.absent_targets):,}. Add the missing data, or give --all-instances to score only the labels "
            "that are present."
        )


def select_detection_task(dataset: Dataset) -> Dataset:
    """Return `dataset` with the targets of the detection task: all visible instances in its `detection_images`.

    The `target_counts` of those frames request every object, so they reveal nothing about the labels.
    """
    image_keys = dataset.detection_images or frozenset(
        frame.key for frame in dataset.frames if not dataset.has_target_list or frame.count_targets()
    )
    requested_counts = dict.fromkeys(dataset.objects, MAX_ESTIMATES_PER_IMAGE)

    def mark_targets(frame: Frame) -> Frame:
        is_listed = frame.key in image_keys
        instances = (replace(instance, is_target=is_listed and is_visible(instance)) for instance in frame.instances)
        return replace(frame, instances=tuple(instances), target_counts=requested_counts if is_listed else {})

    absent_targets = tuple(
        AbsentTarget(
            None, f"The target list of {dataset.root} has scene {scene_id}, image {image_id}, which is missing"
        )
        for scene_id, image_id in sorted(image_keys - {frame.key for frame in dataset.frames})
    )
    return replace(
        dataset,
        frames=list(map(mark_targets, dataset.frames)),
        detection_images=image_keys,
        absent_targets=absent_targets
        if dataset.detection_images and dataset.has_target_list
        else dataset.absent_targets,
        is_detection_task=True,
    )
