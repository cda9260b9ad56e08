"""Point cloud searches and platform-optimized convolutions."""

from posejax.ops.convolutions import convolve
from posejax.ops.points import ball_query, farthest_point_sample, find_nearest_neighbors

__all__ = ["ball_query", "convolve", "farthest_point_sample", "find_nearest_neighbors"]
