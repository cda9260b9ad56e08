"""Host-side depth rendering of a `Mesh` to a NumPy image."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array

from posejax.caching import jit_cached
from posejax.geometry.meshes import pad_mesh
from posejax.geometry.rasterizer import rasterise
from posejax.types import Mesh, Pose


@jit_cached(static=["shape"])
def _rasterize_depth(vertices: Array, faces: Array, pose: Pose, intrinsics: Array, shape: tuple[int, int]) -> Array:
    return rasterise(vertices, faces, pose, intrinsics, shape)[0]


@lru_cache(maxsize=64)
def transfer_mesh(mesh: Mesh) -> tuple[Array, Array]:
    """Return the padded vertices and faces of `mesh` on the device. The result is cached."""
    return jax.device_put((pad_mesh(mesh.vertices).astype(np.float32), pad_mesh(mesh.faces)))


def cast_to_float32(tree: Any) -> Any:
    """Convert the leaves of `tree` to float32 host arrays, so that equal shapes reuse one compiled program."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), tree)


def render_depth(mesh: Mesh, pose: Pose, intrinsics: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the depth image [H, W] of `mesh` at `pose`, with 0 at background pixels."""
    return np.asarray(_rasterize_depth(*transfer_mesh(mesh), *cast_to_float32((pose, intrinsics)), shape=shape))
