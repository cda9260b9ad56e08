"""Benchmarks of the point cloud queries against eager PyTorch, and of the rasterizer against NumPy."""

from functools import partial

import jax
import numpy as np
import torch
import trimesh

from benchmarks.baselines import rgbd
from benchmarks.harness import Case
from benchmarks.torch_device import add_synchronization, use_jax_device
from posejax import ops
from posejax.geometry.rasterizer import rasterise
from posejax.types import Pose

_INTRINSICS = np.float32([[572, 0, 320], [0, 572, 240], [0, 0, 1]])
_IMAGE_SHAPE = (480, 640)


def _generate_point_clouds() -> tuple[jax.Array, torch.Tensor]:
    use_jax_device()
    clouds = np.random.default_rng(0).uniform(-0.1, 0.1, (16, 500, 3)).astype(np.float32)
    return jax.device_put(clouds), torch.tensor(clouds.mT.copy())


def build_farthest_point_case() -> Case:
    """Build the case that samples 128 of 500 points, in 16 point clouds."""
    clouds, torch_clouds = _generate_point_clouds()
    run_posejax = jax.jit(jax.vmap(partial(ops.farthest_point_sample, count=128)))
    return Case(
        lambda: run_posejax(clouds),
        add_synchronization(lambda: rgbd.sample_farthest_points(torch_clouds, 128)),
        "eager PyTorch",
    )


def build_ball_query_case() -> Case:
    """Build the case that queries the 16 nearest points within 5 cm of 128 centers, in 16 clouds of 500 points."""
    clouds, torch_clouds = _generate_point_clouds()
    run_posejax = jax.jit(jax.vmap(lambda cloud: ops.ball_query(cloud[:128], cloud, 0.05, 16)))
    run_baseline = add_synchronization(lambda: rgbd.ball_query(torch_clouds[..., :128], torch_clouds, 0.05, 16))
    return Case(lambda: run_posejax(clouds), run_baseline, "eager PyTorch")


def render_depth_with_numpy(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Render the depth map of camera-frame `vertices`, testing all pixels in the bounding boxes of `faces` at once."""
    corners = (vertices @ _INTRINSICS.T / vertices[:, 2:])[faces][..., :2]
    box_origins = np.ceil(corners.min(axis=1)).astype(int)
    box_sizes = np.maximum(np.floor(corners.max(axis=1)).astype(int) - box_origins + 1, 0)
    pixel_counts = box_sizes.prod(axis=1)
    face_indices = np.repeat(np.arange(len(faces)), pixel_counts)
    local_indices = np.arange(len(face_indices)) - (np.cumsum(pixel_counts) - pixel_counts)[face_indices]
    rows, columns = np.divmod(local_indices, box_sizes[face_indices, 0])
    pixels = box_origins[face_indices] + np.column_stack([columns, rows])
    corner_offsets = corners[face_indices] - pixels[:, None]
    next_offsets, previous_offsets = corner_offsets[:, [1, 2, 0]], corner_offsets[:, [2, 0, 1]]
    areas = next_offsets[..., 0] * previous_offsets[..., 1] - next_offsets[..., 1] * previous_offsets[..., 0]
    barycentrics = areas / areas.sum(axis=1, keepdims=True)
    coverage_mask, inverse_depth = (barycentrics >= 0).all(axis=1), np.zeros(_IMAGE_SHAPE[0] * _IMAGE_SHAPE[1])
    np.maximum.at(
        inverse_depth,
        pixels[coverage_mask] @ [1, _IMAGE_SHAPE[1]],
        (barycentrics / vertices[faces[face_indices], 2]).sum(axis=1)[coverage_mask],
    )
    return np.divide(1, inverse_depth, out=inverse_depth, where=inverse_depth > 0).reshape(_IMAGE_SHAPE)


def build_rasterizer_case() -> Case:
    """Build the case that renders the depth of a sphere (20,480 faces, 115 pixels wide) in a 640 x 480 image."""
    sphere, pose = trimesh.creation.icosphere(5, 0.08), Pose(np.eye(3, dtype="f4"), np.float32([0.01, 0.02, 0.8]))
    vertices, faces = np.asarray(sphere.vertices, "f4"), np.asarray(sphere.faces, "i4")
    run_posejax = jax.jit(partial(rasterise, shape=_IMAGE_SHAPE))
    arguments = jax.device_put((vertices, faces, pose, _INTRINSICS))
    run_baseline = partial(render_depth_with_numpy, vertices + pose.translation, faces)
    mismatch_fraction = np.mean(abs(run_posejax(*arguments)[0] - run_baseline()) > 1e-4)
    assert mismatch_fraction < 1e-4, (
        f"The depth maps differ by more than 1e-4 m at a fraction {mismatch_fraction} of the pixels, expected < 1e-4."
    )
    return Case(lambda: run_posejax(*arguments), run_baseline, "vectorised NumPy")
