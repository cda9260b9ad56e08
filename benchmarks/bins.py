"""Rendered bins of touching copies of a colorless part, and `zero_shot`'s recall on them.

Run `python -m benchmarks.bins [MESH]`. The default part is a bracket.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

import posejax
from posejax.geometry import get_symmetry_transforms, render_mesh
from posejax.geometry.depth_rendering import cast_to_float32, render_depth, transfer_mesh
from posejax.geometry.meshes import compute_bounds
from posejax.inputs.sensor import simulate_camera, simulate_depth_sensor
from posejax.runs.process import speed_up
from posejax.types import Mesh, ObjectModel, Pose, Prediction

SIZE = 512
INTRINSICS = np.array([[700.0, 0, 255.5], [0, 700, 255.5], [0, 0, 1]])
_FLOOR_DISTANCE, _BIN_WIDTH = 5.0, 2.5  # in diameters
_TRIAL_COUNT = 12  # Each part takes the lowest of this many random placements.
_FAR_DISTANCE = 100.0  # in diameters, for height maps that are nearly orthographic


class Bin(NamedTuple):
    rgb: np.ndarray
    depth: np.ndarray
    poses: list[Pose]
    visible_fractions: np.ndarray


def write_bracket(path: Path) -> Path:
    """Write an asymmetric angle bracket with a boss, 90 mm across, as an STL file in millimeters."""
    boxes = [((0, 0, 0), (70, 40, 8)), ((0, 0, 8), (8, 40, 40)), ((8, 0, 8), (28, 6, 24))]
    boss = trimesh.creation.cylinder(8, 14, sections=24).apply_translation([54, 27, 15])
    trimesh.util.concatenate([*(trimesh.creation.box(bounds=bounds) for bounds in boxes), boss]).export(path)
    return path


def _drop_parts(model: ObjectModel, count: int, rng: np.random.Generator) -> list[Pose]:
    """Move parts along the optical axis, one at a time, until they touch the floor or an earlier part."""
    diameter, center = model.diameter, compute_bounds(model.mesh).mean(axis=0)
    distance, focal_length = _FAR_DISTANCE * diameter, 96 * _FAR_DISTANCE / _BIN_WIDTH
    camera = np.array([[focal_length, 0, 47.5], [0, focal_length, 47.5], [0, 0, 1]]), (96, 96)
    pile_depth, poses = np.full(camera[1], _FLOOR_DISTANCE * diameter), []
    for _ in range(count):
        trials = []
        for rotation in Rotation.random(_TRIAL_COUNT, rng=rng).as_matrix():
            translation = [*diameter * (_BIN_WIDTH - 1) * (rng.random(2) - 0.5), 0] - rotation @ center
            front, back = (
                render_depth(model.mesh, Pose(flip * rotation, flip[:, 0] * translation + [0, 0, distance]), *camera)
                for flip in (np.array([[1], [1], [1]]), np.array([[1], [1], [-1]]))
            )
            z = np.min((pile_depth + back - distance)[back > 0])
            trials.append(
                (
                    z,
                    Pose(rotation, translation + np.array([0, 0, z])),
                    np.where(front > 0, front - distance + z, np.inf),
                )
            )
        _, pose, part_depth = max(trials, key=lambda trial: trial[0])
        pile_depth = np.minimum(pile_depth, part_depth)
        poses.append(pose)
    return poses


def _create_bin_mesh(diameter: float) -> Mesh:
    half_width, floor = _BIN_WIDTH / 2, _FLOOR_DISTANCE
    bounds = [((-3, -3, floor), (3, 3, floor + 0.1))]
    for offset in (-half_width - 0.05, half_width):
        bounds.append(((offset, -half_width, floor - 0.8), (offset + 0.05, half_width, floor)))
        bounds.append(((-half_width, offset, floor - 0.8), (half_width, offset + 0.05, floor)))
    mesh = trimesh.util.concatenate([trimesh.creation.box(bounds=box) for box in bounds])
    return Mesh(diameter * mesh.vertices, mesh.faces.astype(np.int32), np.ones(mesh.vertices.shape))


def render_bin(model: ObjectModel, seed: int, count: int = 10) -> Bin:
    """Render `count` copies of `model`, all in one color, with the noise of a camera and a depth sensor."""
    rng = np.random.default_rng(seed)
    poses, light = _drop_parts(model, count, rng), rng.normal(size=3) / 2 - [0, 0, 1]
    bin_color, part_color = 0.2 + 0.6 * rng.random(3), rng.uniform(0.4, 0.8) + 0.15 * rng.random(3)
    layers = [(model.mesh, pose, part_color) for pose in poses]
    layers.append((_create_bin_mesh(model.diameter), Pose(np.eye(3), np.zeros(3)), bin_color))
    depths, colors = [], []
    for mesh, pose, color in layers:
        vertices, faces = transfer_mesh(mesh)
        albedo, pose, intrinsics, light = cast_to_float32(
            (np.broadcast_to(color, vertices.shape), pose, INTRINSICS, light)
        )
        rendering = render_mesh(vertices, faces, albedo, pose, intrinsics, (SIZE, SIZE), light, 0.4)
        depths.append(np.where(rendering.mask, rendering.depth, np.inf))
        colors.append(rendering.color)
    layer_map, keys = np.argmin(depths, axis=0), jax.random.split(jax.random.key(seed))
    color = np.take_along_axis(np.array(colors), layer_map[None, ..., None], axis=0)[0]
    depth = np.min(depths, axis=0)
    cosines = 1 / np.sqrt(1 + np.square(np.hypot(*np.gradient(depth)) * INTRINSICS[0, 0] / depth))
    return Bin(
        np.asarray(jax.jit(simulate_camera)(keys[0], color.transpose(2, 0, 1))),
        np.asarray(jax.jit(simulate_depth_sensor)(keys[1], depth, cosines, model.diameter)),
        poses,
        np.bincount(layer_map.ravel(), minlength=count)[:count] / np.isfinite(depths).sum(axis=(1, 2))[:count],
    )


def compute_errors(model: ObjectModel, predictions: list[Prediction], poses: list[Pose]) -> np.ndarray:
    """Return MSSD [prediction, pose] in diameters."""
    vertices = np.pad(model.mesh.vertices[:: len(model.mesh.vertices) // 200 + 1], ((0, 0), (0, 1)), constant_values=1)
    estimated = np.reshape([prediction.pose.get_matrix() for prediction in predictions], (-1, 1, 1, 4, 4))
    expected = np.array([pose.get_matrix() for pose in poses])[:, None] @ get_symmetry_transforms(model)
    return np.linalg.norm((estimated - expected) @ vertices.T, axis=-2).max(axis=-1).min(axis=-1) / model.diameter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", nargs="?", type=Path, help="a mesh without colors, in millimeters")
    parser.add_argument("--bins", type=int, default=10)
    arguments = parser.parse_args()
    speed_up()
    with tempfile.TemporaryDirectory() as directory:
        mesh_path = arguments.mesh or write_bracket(Path(directory, "bracket.stl"))
        estimator = posejax.onboard_meshes(Path(directory, "run"), meshes=mesh_path)
    (model,), is_found, is_correct = estimator.objects.values(), [], []
    for seed in range(arguments.bins):
        rgb, depth, poses, visible_fractions = render_bin(model, seed)
        errors = compute_errors(model, estimator.predict(rgb, INTRINSICS, depth), poses)
        is_found += list(errors.min(axis=0, initial=np.inf)[visible_fractions >= 0.5] < 0.1)
        is_correct += list(errors.min(axis=1) < 0.1)
    print(f"Found {sum(is_found)} of {len(is_found)} half-visible instances, with MSSD under 0.1 diameters.")
    print(f"{sum(is_correct)} of {len(is_correct)} returned poses are correct.")


if __name__ == "__main__":
    main()
