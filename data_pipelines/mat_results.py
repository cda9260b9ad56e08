"""Reader for the per-frame MATLAB results that PoseCNN and DenseFusion write for YCB-Video."""

import logging
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from data_pipelines.layouts import detect_layout, ycb_video
from posejax.files import translate_read_errors
from posejax.types import Dataset, Frame, Pose, Result, UserError

logger = logging.getLogger(f"posejax.{__name__}")


def _read_frame_results(path: Path, frame: Frame, pose_key: str) -> list[Result]:
    expected_content = f"{pose_key}, with a quaternion w x y z and a translation in meters for each row of rois"
    with translate_read_errors(path, expected_content, MatReadError), path.open("rb") as file:
        variables = loadmat(file, variable_names=(pose_key, "rois"))
        if "rois" in variables:
            object_ids = [int(row[1]) for row in variables["rois"] if len(row)]
        elif frame.read_stored_regions:
            object_ids = [region.object_id for region in frame.read_stored_regions()]
        else:
            raise UserError(
                f"{path} has no rois, so its object ids are those of PoseCNN's detections. "
                f"Put {ycb_video.POSECNN_DIRECTORY_NAME} into the data directory."
            )
        rows = variables[pose_key].astype(float)
        if rows.shape != (len(object_ids), 7) and (rows.size or object_ids):
            raise ValueError(f"{pose_key} has shape {rows.shape}, and there are {len(object_ids)} detections")
        return [
            Result(*frame.key, object_id, 1.0, Pose.from_quaternion(row[:4], row[4:], order="wxyz"))
            for object_id, row in zip(object_ids, rows)
            if row[:4].any() and np.isfinite(row).all()  # A row of zeros marks a failed estimate.
        ]


def read_mat_results(directory: Path, dataset: Dataset, use_icp: bool = False) -> list[Result]:
    """Return the estimates in `directory`, whose files are named after the line index in `keyframe.txt`.

    `use_icp` selects PoseCNN's `poses_icp` instead of `poses`.
    """
    paths = {int(path.stem): path for path in directory.glob("*.mat") if path.stem.isdigit()}
    if not paths:
        raise UserError(
            f"{directory} has no files such as 0000.mat. Give a results CSV file, or a directory of .mat files."
        )
    if detect_layout(dataset.root)[0] is not ycb_video or dataset.split != "test":
        raise UserError(
            f"{directory} has results for the keyframes and model frames of the original YCB_Video_Dataset. "
            f"Score them on its split test, not on {dataset.root}, split {dataset.split}."
        )
    frame_count = len(dataset.frames)
    if max(paths) >= frame_count:
        raise UserError(
            f"{paths[max(paths)]} is for line {max(paths) + 1:,} of keyframe.txt, which has {frame_count:,} lines. "
            "Use the list that the results were computed with."
        )
    if len(paths) < frame_count:
        logger.warning(f"{directory} has {len(paths):,} of {frame_count:,} frames. The others count as misses.")
    pose_key = "poses_icp" if use_icp else "poses"
    return [
        row for index in sorted(paths) for row in _read_frame_results(paths[index], dataset.frames[index], pose_key)
    ]
