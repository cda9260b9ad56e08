"""ASSANet's anisotropic separable set abstraction."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from posejax.layers.basic import Mode, apply_dense_norm
from posejax.ops.points import ball_query, farthest_point_sample


class ASSA(nn.Module):
    """Map `positions` [B, N, 3] and `features` [B, N, C] to the positions and features of M centers.

    `widths` holds the two pre-convolution widths and the output width. `centers` is the number of centers to sample,
    a tuple of their indices, or None for all points. `nearest=False` selects ASSANet's ball query, which returns the
    first `neighbors` points within `radius` instead of the nearest.
    """

    widths: tuple[int, int, int]
    centers: int | tuple[int, ...] | None
    radius: float
    neighbors: int
    nearest: bool = True

    def _build_aggregation_matrix(self, positions: Array) -> tuple[Array, Array]:
        """Return the center indices [M] and a matrix [M, 4, N] that applies the reduction and the skip connection.

        A dense matrix product replaces a gather of [M, k, C] features and the much slower scatter in its gradient.
        """
        point_indices = jnp.arange(len(positions))
        if isinstance(self.centers, int):
            center_indices = farthest_point_sample(positions, self.centers)
        else:
            center_indices = point_indices if self.centers is None else jnp.array(self.centers)
        centers = positions[center_indices]
        neighbor_indices = ball_query(centers, positions, self.radius, self.neighbors, self.nearest)
        zeros = jnp.zeros((len(center_indices), len(positions)))
        multiplicities = zeros.at[jnp.arange(len(center_indices))[:, None], neighbor_indices].add(1)
        offsets = (positions.T - centers[:, :, None]) * multiplicities[:, None] / (self.radius * self.neighbors)
        is_center = center_indices[:, None] == point_indices
        return center_indices, jnp.concatenate([offsets, is_center[:, None]], axis=1)

    @nn.compact
    def __call__(self, positions: Array, features: Array, mode: Mode) -> tuple[Array, Array]:
        hidden_width, reduced_width, output_width = self.widths
        axis_width = math.ceil(reduced_width / 3)
        x = nn.relu(apply_dense_norm(features, hidden_width, mode, "pre_conv.0", "pre_conv.1"))
        x = nn.relu(apply_dense_norm(x, axis_width, mode, "pre_conv.3", "pre_conv.4"))
        center_indices, aggregation_matrix = jax.vmap(self._build_aggregation_matrix)(positions)
        batch_size, center_count = center_indices.shape
        flat_matrix = aggregation_matrix.reshape(batch_size, 4 * center_count, -1).astype(x.dtype)
        aggregated = (flat_matrix @ x).reshape(batch_size, center_count, -1)
        reduced, skip = aggregated[..., : 3 * axis_width], aggregated[..., 3 * axis_width :]
        if axis_width != output_width:
            skip = apply_dense_norm(skip, output_width, mode, "post_short_cut.0", "post_short_cut.1")
        x = nn.relu(apply_dense_norm(reduced, output_width, mode, "post_conv.0", "post_conv.1") + skip)
        return jnp.take_along_axis(positions, center_indices[..., None], axis=1), x
