"""Rendered RGB-D sequences: meshes move in front of a textured wall, and an occluder passes them once."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from posejax.files import open_atomic_writer
from posejax.geometry import Texture, render_mesh
from posejax.geometry.cameras import compute_window_intrinsics
from posejax.geometry.depth_rendering import cast_to_float32, transfer_mesh
from posejax.geometry.meshes import compute_bounds, pad_mesh
from posejax.inputs.sensor import simulate_camera, simulate_depth_sensor
from posejax.inputs.textures import generate_textures
from posejax.types import ObjectModel, Objects, Pose

HEIGHT, WIDTH = 480, 640
INTRINSICS = np.array([[600.0, 0, 319.5], [0, 600, 239.5], [0, 0, 1]])
MAX_TRANSLATION, MAX_ROTATION = 0.02, np.deg2rad(8)  # between consecutive frames
_WINDOW_SIZE = 256  # in pixels: each mesh is rendered in a window around its center
_TILE_SIZE, _TILE_MARGIN = 160, 8
_DISTANCE, _SPACING = 0.9, 0.26  # of the objects' mean positions, in meters
_OCCLUDER_DEPTH, _OCCLUDER_WIDTH, _OCCLUDER_SPEED = 0.55, 300, 22  # meters, pixels, and pixels per frame


class RenderedFrame(NamedTuple):
    rgb: np.ndarray
    depth: np.ndarray  # uint16 millimeters
    poses: np.ndarray  # [object, 4, 4]
    visible_fractions: np.ndarray  # [object]


def create_trajectory(
    model: ObjectModel, position: Sequence[float], frame_count: int, rng: np.random.Generator
) -> list[Pose]:
    """Return a random smooth motion with jitter around `position`, whose largest steps equal the two limits."""
    times, periods = np.arange(frame_count)[:, None], rng.uniform(30, 60, 3)
    offsets = np.sin(2 * np.pi * (times / periods + rng.random(3))) * periods / 45 * [0.05, 0.12, 0.08]
    offsets += rng.normal(0, 0.001, offsets.shape)
    offsets *= MAX_TRANSLATION / np.linalg.norm(np.diff(offsets, axis=0), axis=1).max()
    steps = gaussian_filter1d(rng.normal(size=offsets.shape), 6, axis=0) + rng.normal(0, 0.04, offsets.shape)
    rotation, center, poses = Rotation.random(rng=rng), compute_bounds(model.mesh).mean(axis=0), []
    for offset, step in zip(offsets, steps * MAX_ROTATION / np.linalg.norm(steps, axis=1).max()):
        rotation = Rotation.from_rotvec(step) * rotation
        poses.append(Pose(rotation.as_matrix(), position + offset - rotation.apply(center)))
    return poses


@jax.jit
def _simulate_tile(key: jax.Array, color: jax.Array, depth: jax.Array) -> tuple[jax.Array, jax.Array]:
    color_key, depth_key = jax.random.split(key)
    cosines = 1 / jnp.hypot(1, jnp.hypot(*jnp.gradient(depth)) * INTRINSICS[0, 0] / depth)
    return simulate_camera(color_key, color.transpose(2, 0, 1)), simulate_depth_sensor(depth_key, depth, cosines, 0.2)


def _simulate_sensors(key: jax.Array, color: np.ndarray, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 colors and uint16 millimeters. The sensor models take square images, so they run on tiles."""
    rgb, counts = np.empty(color.shape, np.uint8), np.empty(depth.shape, np.uint16)
    padded_images = [np.pad(x, [(_TILE_MARGIN,) * 2] * 2 + [(0, 0)] * (x.ndim - 2), "edge") for x in (color, depth)]
    interior, size = (slice(_TILE_MARGIN, -_TILE_MARGIN),) * 2, _TILE_SIZE + 2 * _TILE_MARGIN
    for y, x in product(range(0, HEIGHT, _TILE_SIZE), range(0, WIDTH, _TILE_SIZE)):
        tiles = jax.device_get(_simulate_tile(key, *(image[y : y + size, x : x + size] for image in padded_images)))
        target = np.s_[y : y + _TILE_SIZE, x : x + _TILE_SIZE]
        rgb[target], counts[target] = tiles[0][interior], np.rint(1000 * tiles[1][interior])
    return rgb, counts


def _render_window(
    model: ObjectModel, pose: Pose, light: np.ndarray
) -> tuple[tuple[slice, ...], np.ndarray, np.ndarray]:
    """Return the slices of a window around `model` at `pose`, and its depth and color."""
    mesh, (x, y, z) = model.mesh, INTRINSICS @ pose.translation
    corner = np.clip(np.array([x, y]) / z - _WINDOW_SIZE / 2, 0, [WIDTH - _WINDOW_SIZE, HEIGHT - _WINDOW_SIZE]).astype(
        int
    )
    colors, pose, intrinsics, light = cast_to_float32(
        (pad_mesh(mesh.colors), pose, compute_window_intrinsics(INTRINSICS, corner), light)
    )
    texture = None if mesh.uv is None else Texture(cast_to_float32(pad_mesh(mesh.uv)), mesh.texture)
    rendering = render_mesh(*transfer_mesh(mesh), colors, pose, intrinsics, (_WINDOW_SIZE,) * 2, light, 0.5, texture)
    slices = tuple(slice(start, start + _WINDOW_SIZE) for start in corner[::-1])
    return slices, np.asarray(rendering.depth), np.asarray(rendering.color)


def render_sequence(models: Sequence[ObjectModel], frame_count: int, seed: int) -> Iterator[RenderedFrame]:
    """Yield frames of up to three `models`, with the noise of a camera and of a depth sensor."""
    rng, grid = np.random.default_rng(seed), np.indices((HEIGHT, WIDTH))
    positions = [(_SPACING * (index - (len(models) - 1) / 2), 0, _DISTANCE) for index in range(len(models))]
    trajectories = [create_trajectory(model, position, frame_count, rng) for model, position in zip(models, positions)]
    light, textures = rng.normal(size=3) / 2 - [0, 0, 1], rng.choice(generate_textures(), 2, replace=False)
    wall_color, occluder_color = (
        np.float32(np.stack([texture >> shift & 255 for shift in (0, 8, 16)], -1) / 255)[*grid * len(texture) // WIDTH]
        for texture in textures
    )
    wall_depth = np.float32(1.35 / (1 + 0.15 * grid[0] / WIDTH))
    for index, poses in enumerate(zip(*trajectories)):
        color, depth = wall_color.copy(), wall_depth.copy()
        left = (WIDTH - _OCCLUDER_WIDTH) // 2 + _OCCLUDER_SPEED * (index - frame_count // 2)
        start, stop = np.clip([left, left + _OCCLUDER_WIDTH], 0, WIDTH)
        color[:, start:stop], depth[:, start:stop] = occluder_color[:, start - left : stop - left], _OCCLUDER_DEPTH
        windows = [_render_window(model, pose, light) for model, pose in zip(models, poses)]
        for slices, object_depth, object_color in windows:
            is_nearest = (object_depth > 0) & (object_depth < depth[slices])
            depth[slices][is_nearest], color[slices][is_nearest] = object_depth[is_nearest], object_color[is_nearest]
        fractions = [np.mean((depth[slices] == values)[values > 0]) for slices, values, _ in windows]
        images = _simulate_sensors(jax.random.key(seed * frame_count + index), color, depth)
        yield RenderedFrame(*images, np.array([pose.get_matrix() for pose in poses]), np.array(fractions))


def load_sequence(
    directory: Path, objects: Objects, index: int, frame_count: int = 300
) -> tuple[list[int], list[RenderedFrame]]:
    """Return the object ids and the frames of sequence `index`, which is rendered into `directory` unless it is there.

    Each object is in one of the first `count_sequences(objects)` sequences.
    """
    object_ids = sorted(objects)[index % count_sequences(objects) :: count_sequences(objects)]
    path = directory / f"sequence_{index}_{frame_count}_{'-'.join(map(str, object_ids))}.npz"
    if not path.exists():
        frames = render_sequence([objects[object_id] for object_id in object_ids], frame_count, index)
        with open_atomic_writer(path) as file:
            np.savez(file, *zip(*frames))
    with np.load(path) as arrays:
        return object_ids, list(map(RenderedFrame, *arrays.values()))


def count_sequences(objects: Objects) -> int:
    """Return the number of sequences that show each of `objects` once."""
    return math.ceil(len(objects) / 3)
