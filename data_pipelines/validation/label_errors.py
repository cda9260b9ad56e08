"""Common label errors in pose datasets, and the corrections that invert them."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from data_pipelines.validation.agreement import LabeledSample, Labels, compute_depth_ratio
from posejax.geometry.cameras import compute_window_intrinsics
from posejax.types import Pose

_IDENTITY = np.eye(3)
_OPENGL_TO_OPENCV = np.diag([1.0, -1, -1])
_UNIT_FACTORS = (1000, 100, 25.4, 10, 0.1, 0.01, 0.001)


class LabelError(NamedTuple):
    """A candidate error in the file at `path`. `cause` and `fix` are message text, and `correct_labels` inverts it."""

    path: Path | None
    cause: str
    fix: str
    correct_labels: Callable[[Labels], Labels]


def _transform_pose(
    labels: Labels,
    camera_transform: np.ndarray = _IDENTITY,
    model_transform: np.ndarray = _IDENTITY,
    translation_transform: np.ndarray = _IDENTITY,
) -> Labels:
    rotation = camera_transform @ labels.pose.rotation @ model_transform
    return labels._replace(pose=Pose(rotation, translation_transform @ labels.pose.translation))


def _transpose_rotation(labels: Labels, invert_pose: bool = False) -> Labels:
    rotation, translation = labels.pose.rotation.T, labels.pose.translation
    return labels._replace(pose=Pose(rotation, -rotation @ translation if invert_pose else translation))


def _generate_pose_errors(label_path: Path | None) -> Iterator[LabelError]:
    yield LabelError(
        label_path, "the rotations are transposed", "Write the matrices in row-major order.", _transpose_rotation
    )
    yield LabelError(
        label_path,
        "the poses are camera-to-object transforms, expected object-to-camera",
        "Invert them.",
        partial(_transpose_rotation, invert_pose=True),
    )
    yield LabelError(
        label_path,
        "the poses are in OpenGL's or Blender's camera axes",
        "Negate the second and third rows of every rotation and translation.",
        partial(_transform_pose, camera_transform=_OPENGL_TO_OPENCV, translation_transform=_OPENGL_TO_OPENCV),
    )
    yield LabelError(
        label_path,
        "the rotations are in OpenGL's or Blender's camera axes",
        "Negate the second and third rows of every rotation.",
        partial(_transform_pose, camera_transform=_OPENGL_TO_OPENCV),
    )
    for axis, reflection in zip("xyz", _IDENTITY - 2 * _IDENTITY[:, None] * _IDENTITY):
        yield LabelError(
            label_path,
            f"the poses are mirrored in {axis}, as in a left-handed coordinate system such as Unity's",
            f"Negate the {axis} row and {axis} column of every rotation, and the {axis} element of every translation.",
            partial(
                _transform_pose,
                camera_transform=reflection,
                model_transform=reflection,
                translation_transform=reflection,
            ),
        )
    for factor in _UNIT_FACTORS:
        yield LabelError(
            label_path,
            "the translations have an incorrect length unit",
            f"Multiply them by {factor:g}.",
            partial(_transform_pose, translation_transform=factor * _IDENTITY),
        )


def _generate_mesh_errors(mesh_path: Path | None) -> Iterator[LabelError]:
    for factor in _UNIT_FACTORS:
        yield LabelError(
            mesh_path,
            "the mesh and the poses have different length units",
            f"Multiply the mesh vertices by {factor:g}.",
            partial(_transform_pose, model_transform=factor * _IDENTITY),
        )
    for rotation in np.rint(Rotation.create_group("O").as_matrix()):
        axes = ", ".join("-" * int(row.sum() < 0) + "xyz"[np.argmax(abs(row))] for row in rotation)
        yield LabelError(
            mesh_path,
            "the mesh and the poses have different axis conventions",
            f"Replace every vertex (x, y, z) by ({axes}). Exporters often rotate a mesh to y-up.",
            partial(_transform_pose, model_transform=rotation),
        )


def _generate_camera_errors(samples: Sequence[LabeledSample]) -> Iterator[LabelError]:
    camera_path, image_size = samples[0].frame.camera_file, np.array(samples[0].rgb.shape[1::-1])
    # Assume that the principal point is near the image center and that resolution ratios have small denominators.
    estimated_scales = np.clip(2 * samples[0].labels.intrinsics[:2, 2] / image_size, 1 / 16, 16)
    for max_denominator in (4, 16):
        scales = np.array([Fraction(max(x, 1 / x)).limit_denominator(max_denominator) for x in estimated_scales], float)
        scales **= np.sign(estimated_scales - 1)
        if abs(scales - 1).max() > 0.1:
            yield LabelError(
                camera_path,
                "the intrinsics are for an image size of about {:.0f} x {:.0f}, expected {} x {}".format(
                    *image_size * scales, *image_size
                ),
                "Multiply fx and cx by {:.4g}, and fy and cy by {:.4g}.".format(*1 / scales),
                partial(_rescale_intrinsics, scales=scales),
            )
    depth_ratios = [ratio for ratio in map(compute_depth_ratio, samples) if np.isfinite(ratio)]
    if depth_ratios and abs(np.log(median_ratio := float(np.median(depth_ratios)))) > 0.15:
        # Round to 1 significant digit if the relative error is at most 1%, and to 3 digits otherwise.
        rounded_ratio = min(
            (float(f"{median_ratio:.1g}"), float(f"{median_ratio:.3g}")), key=lambda x: abs(x / median_ratio - 1) > 0.01
        )
        yield LabelError(
            camera_path,
            f"the measured depths are {rounded_ratio:g} times the labeled depths",
            f"Divide depth_scale by {rounded_ratio:g}, unless both the mesh and the poses have an incorrect unit.",
            lambda labels: labels._replace(depth_factor=1 / rounded_ratio),
        )


def _rescale_intrinsics(labels: Labels, scales: np.ndarray) -> Labels:
    """Convert the intrinsics in `labels` to an image whose (width, height) is divided by `scales`."""
    return labels._replace(intrinsics=compute_window_intrinsics(labels.intrinsics, 0, scales))


def list_candidate_errors(samples: Sequence[LabeledSample]) -> list[LabelError]:
    """Return the candidate label errors for `samples`, in descending order of how commonly they occur."""
    return [
        *_generate_camera_errors(samples),
        *_generate_pose_errors(samples[0].frame.label_file),
        *_generate_mesh_errors(samples[0].model.file),
    ]
