"""Benchmarks of the pose errors against NumPy and SciPy baselines that follow the BOP toolkit. Times are per pose."""

from functools import cache

import numpy as np
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from benchmarks.harness import Case
from posejax.evaluation import batched_errors
from posejax.evaluation.batched_errors import PosePairs
from posejax.evaluation.vsd import MISALIGNMENT_TOLERANCES, compute_vsd
from posejax.geometry import get_symmetry_transforms
from posejax.geometry.depth_rendering import render_depth
from posejax.types import Mesh, ObjectModel, Pose

INTRINSICS = np.array([[572.0, 0, 325], [0, 573, 242], [0, 0, 1]])


@cache
def _build_model() -> ObjectModel:
    """Return a prolate spheroid with 630 symmetries, with about the size and mesh resolution of a LineMOD object."""
    sphere = trimesh.creation.uv_sphere(count=(52, 52))
    mesh = Mesh(np.array(sphere.vertices) * [0.04, 0.04, 0.08], np.int32(sphere.faces), np.ones(sphere.vertices.shape))
    return ObjectModel(
        1, "spindle", mesh, mesh, 0.16, True, np.diag([1.0, -1, -1, 1])[None], np.array([[[0.0, 0, 1], [0, 0, 0]]])
    )


def _generate_pose_pairs(pair_count: int) -> tuple[PosePairs, list[PosePairs]]:
    """Return `pair_count` pose pairs with errors of about 5 degrees and 1 cm, as a batch and as a list."""
    rng = np.random.default_rng(0)
    rotations, translations = Rotation.random(pair_count, rng=rng), rng.normal([0, 0, 0.9], 0.08, (pair_count, 3))
    rotation_errors = Rotation.from_rotvec(rng.normal(0, 0.05, (pair_count, 3)))
    estimates = Pose((rotation_errors * rotations).as_matrix(), translations + rng.normal(0, 0.006, (pair_count, 3)))
    batch = PosePairs(estimates, Pose(rotations.as_matrix(), translations), np.tile(INTRINSICS, (pair_count, 1, 1)))
    return batch, [batch.select_pairs(i) for i in range(pair_count)]


def _transform_vertices(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    return (rotation @ _build_model().mesh.vertices.T + translation[:, None]).T


def build_add_s_case() -> Case:
    """Build the ADD-S case, with 64 poses."""
    batch, pairs = _generate_pose_pairs(64)

    def run_baseline() -> list[float]:
        return [
            KDTree(_transform_vertices(*estimate)).query(_transform_vertices(*ground_truth))[0].mean()
            for estimate, ground_truth, _ in pairs
        ]

    return Case(
        lambda: batched_errors.compute_add_s(_build_model(), batch),
        run_baseline,
        "a SciPy KD-tree for each pose",
        len(pairs),
    )


def build_mssd_case() -> Case:
    """Build the MSSD case, with 16 poses."""
    (batch, pairs), symmetries = _generate_pose_pairs(16), get_symmetry_transforms(_build_model())

    def compute_baseline_error(estimate: Pose, ground_truth: Pose) -> float:
        estimated_vertices = _transform_vertices(*estimate)
        rotation, translation = ground_truth
        symmetric_vertices = (
            _transform_vertices(rotation @ symmetry[:3, :3], rotation @ symmetry[:3, 3] + translation)
            for symmetry in symmetries
        )
        return min(np.linalg.norm(estimated_vertices - vertices, axis=1).max() for vertices in symmetric_vertices)

    return Case(
        lambda: batched_errors.compute_mssd(_build_model(), batch),
        lambda: [compute_baseline_error(*pair[:2]) for pair in pairs],
        "a NumPy loop",
        len(pairs),
    )


def build_vsd_case() -> Case:
    """Build the VSD case. The baseline's time excludes its two renderings, for which the BOP toolkit uses OpenGL."""
    model, (_, pairs) = _build_model(), _generate_pose_pairs(16)
    renderings = [[render_depth(model.mesh, pose, INTRINSICS, (480, 640)) for pose in pair[:2]] for pair in pairs]
    measured_depths = [np.where(target_depth > 0, target_depth, np.float32(1.2)) for _, target_depth in renderings]
    x, y = (np.mgrid[:480, :640][::-1] - INTRINSICS[:2, 2, None, None]) / np.diag(INTRINSICS)[:2, None, None]

    def compute_baseline_errors(*depths: np.ndarray) -> list[float]:
        # Convert the depth maps to distances from the camera center.
        estimate, target, measured = (np.sqrt((x * z) ** 2 + (y * z) ** 2 + z.astype(float) ** 2) for z in depths)
        target_mask = (target > 0) & ((target - measured <= 0.015) | (measured == 0))
        estimate_mask = (estimate > 0) & ((estimate - measured <= 0.015) | (measured == 0) | target_mask)
        intersection_mask, union_count = target_mask & estimate_mask, np.sum(target_mask | estimate_mask)
        relative_errors = np.abs(target[intersection_mask] - estimate[intersection_mask]) / model.diameter
        return [1 - np.sum(relative_errors < tau) / union_count for tau in MISALIGNMENT_TOLERANCES]

    return Case(
        lambda: [compute_vsd(model, *pair, depth) for pair, depth in zip(pairs, measured_depths)],
        lambda: [compute_baseline_errors(*rendered, depth) for rendered, depth in zip(renderings, measured_depths)],
        "NumPy, without the rendering",
        len(pairs),
    )
