"""Conversion between input arrays with arbitrary leading axes and a flat batch of problems."""

import jax.numpy as jnp
from jax import Array

from posejax.pnp.cost import Problem
from posejax.types import AnyArray, Pose


class Batch:
    """The leading axes that `points`, `pixels` and `intrinsics` broadcast to. Flattened, they have size B."""

    def __init__(self, points: AnyArray, pixels: AnyArray, intrinsics: AnyArray) -> None:
        if jnp.shape(points)[-1:] != (3,) or jnp.shape(pixels)[-2:] != (*jnp.shape(points)[-2:-1], 2):
            raise ValueError(
                f"points has shape {points.shape} and pixels has shape {pixels.shape}, "
                "expected [..., N, 3] and [..., N, 2] with the same N."
            )
        self.shape = jnp.broadcast_shapes(points.shape[:-2], pixels.shape[:-2], intrinsics.shape[:-2])
        self.point_count = points.shape[-2]
        self._arrays = points, pixels, intrinsics

    def flatten_array(self, array: AnyArray, *item_shape: int) -> Array:
        """Broadcast `array` to the leading axes and reshape it to [B, *item_shape]."""
        return jnp.broadcast_to(jnp.asarray(array, float), (*self.shape, *item_shape)).reshape(-1, *item_shape)

    def flatten_pose(self, pose: Pose) -> Pose:
        """Broadcast `pose` to one pose per batch item."""
        return Pose(self.flatten_array(pose.rotation, 3, 3), self.flatten_array(pose.translation, 3))

    def build_problems(self, weights: AnyArray, delta: AnyArray) -> Problem:
        """Return one problem per batch item, with `weights` and `delta` broadcast to the leading axes."""
        points, pixels, intrinsics = self._arrays
        return Problem(
            points=self.flatten_array(points, self.point_count, 3).mT,
            pixels=self.flatten_array(pixels, self.point_count, 2).mT,
            weights=self.flatten_array(weights, self.point_count, 2).mT,
            intrinsics=self.flatten_array(intrinsics, 3, 3),
            delta=self.flatten_array(delta),
        )

    def unflatten_array(self, array: Array) -> Array:
        """Reshape `array` [B, ...] to the original leading axes."""
        return array.reshape((*self.shape, *array.shape[1:]))
