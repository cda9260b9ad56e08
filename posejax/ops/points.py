"""Sampling and neighbor search in one point cloud. Indices have no gradient."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.platforms import is_sharded, materialize_array

_MAX_PAIRS_PER_BATCH = 1 << 22
# The tournament takes about a second to compile, and its unrolled code grows with the point count.
_MIN_TOURNAMENT_PAIR_COUNT, _TOURNAMENT_POINT_COUNTS = 30_000, range(128, 2049)


def compute_squared_distances(queries: Array, points: Array) -> Array:
    """Return the squared distances [M, N] between `queries` [M, 3] and `points` [N, 3].

    Coordinates are subtracted before squaring, so float32 remains accurate far from the origin.
    """
    if queries.shape[1:] != (3,) or points.shape[1:] != (3,):
        raise ValueError(f"queries and points must have shape [N, 3], got {queries.shape} and {points.shape}.")
    x, y, z = (jnp.square(queries[:, i, None] - points[:, i]) for i in range(3))
    return x + y + z


@jax.jit(static_argnames="count")
def farthest_point_sample(points: Array, count: int) -> Array:
    """Return `count` indices of `points`, starting with 0. Every point is the farthest from the preceding ones."""
    points = jax.lax.stop_gradient(points)

    def select_farthest_point(min_squared_distances: Array, _: None) -> tuple[Array, Array]:
        index = jnp.argmax(min_squared_distances)
        squared_distances = compute_squared_distances(points[index][None], points)[0]
        return jnp.minimum(min_squared_distances, squared_distances), index

    return jax.lax.scan(select_farthest_point, jnp.full(len(points), jnp.inf), length=count)[1]


def _compute_top_k(rows: Array, count: int) -> tuple[Array, Array]:
    """Return `lax.top_k` of the matrix `rows`. It remains 2D under `vmap`: with more axes, XLA's CPU backend sorts."""
    if is_sharded(rows):  # XLA cannot partition a top-k, and would gather the entire batch on every device.
        indices = jnp.argsort(-rows, axis=1)[:, :count]
        return jnp.take_along_axis(rows, indices, axis=1), indices

    @jax.custom_batching.custom_vmap
    def select_top_k(rows: Array) -> tuple[Array, ...]:
        return tuple(jax.lax.top_k(rows, count))

    @select_top_k.def_vmap
    def select_top_k_batched(
        batch_size: int, is_batched: list[bool], rows: Array
    ) -> tuple[tuple[Array, ...], tuple[bool, bool]]:
        outputs = select_top_k(rows.reshape(-1, rows.shape[-1]))
        return tuple(output.reshape(batch_size, -1, count) for output in outputs), (True, True)

    return select_top_k(rows)


def _compute_minimum(rows: Array) -> Array:
    """Return the minimum over the first axis of `rows`. Unlike a reduction, the unrolled form is vectorized."""
    return materialize_array(reduce(jnp.minimum, jnp.unstack(rows)))


def _find_first_row(mask: Array) -> Array:
    """Return the index of the first True in each column of `mask`, or its last row index if there is none."""
    return _compute_minimum(jnp.where(mask, jnp.arange(len(mask))[:, None], len(mask) - 1))


def _select_by_tournament(keys: Array, count: int) -> tuple[Array, Array]:
    """Return the `count` smallest `keys` [N, M] of each column and their row indices, both [M, count].

    The rows form about sqrt(N) groups. An iteration compares the groups' minima and rescans only the winning group,
    for all columns at once and without branches. `keys` must be nonnegative. Ties resolve to the lowest index.
    """
    group_size, column_count = math.isqrt(len(keys) // 2), keys.shape[1]
    keys = materialize_array(jnp.pad(keys, [(0, -len(keys) % group_size), (0, 0)], constant_values=jnp.inf))
    offsets = jnp.arange(group_size)[:, None]

    def extract_minimum(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        minima, previous_key, previous_index = state
        key = _compute_minimum(minima)
        group = _find_first_row(minima == key)
        indices = group * group_size + offsets
        group_keys = keys.ravel().at[indices * column_count + jnp.arange(column_count)]
        group_keys = materialize_array(group_keys.get(mode="promise_in_bounds", wrap_negative_indices=False))
        # Keys are extracted in (key, index) order, so those after the last extracted pair remain.
        is_remaining = (key > previous_key) | (indices > previous_index)
        index = group * group_size + _find_first_row((group_keys == key) & is_remaining)
        is_remaining = (group_keys > key) | ((group_keys == key) & (indices > index))
        next_key = _compute_minimum(jnp.where(is_remaining, group_keys, jnp.inf))
        return (jnp.where(jnp.arange(len(minima))[:, None] == group, next_key, minima), key, index), (key, index)

    minima = _compute_minimum(keys.reshape(-1, group_size, column_count).swapaxes(0, 1))
    initial_state: tuple[Array, ...] = minima, jnp.full(column_count, -1, keys.dtype), jnp.zeros(column_count, int)
    top_keys, indices = jax.lax.scan(extract_minimum, initial_state, length=count)[1]
    return top_keys.T, indices.T.astype(jnp.int32)


@jax.jit(static_argnames=("count", "nearest"))
def ball_query(centres: Array, points: Array, radius: float, count: int, nearest: bool = True) -> Array:
    """Return the indices [M, count] of `points` strictly within `radius` of `centres` [M, 3].

    Select the nearest points, sorted by distance. With `nearest=False`, select the lowest indices, as in PointNet++
    and ASSANet. Unfilled slots repeat the first index, and an empty ball yields index 0.
    """
    centres, points = jax.lax.stop_gradient((centres, points))
    top_count = min(count, len(points))

    def compute_sort_keys(squared_distances: Array, point_axis: int) -> Array:
        point_indices = jax.lax.broadcasted_iota(squared_distances.dtype, squared_distances.shape, point_axis)
        return jnp.where(squared_distances < radius**2, squared_distances if nearest else point_indices, jnp.inf)

    def select_by_top_k() -> tuple[Array, Array]:
        scores, indices = _compute_top_k(-compute_sort_keys(compute_squared_distances(centres, points), 1), top_count)
        return -scores, indices

    def select_by_tournament() -> tuple[Array, Array]:
        squared_distances = compute_squared_distances(points, materialize_array(centres.T).T)
        return _select_by_tournament(compute_sort_keys(squared_distances, 0), top_count)

    is_amortized = len(centres) * len(points) >= _MIN_TOURNAMENT_PAIR_COUNT
    if is_amortized and len(points) in _TOURNAMENT_POINT_COUNTS and not is_sharded((centres, points)):
        top_keys, indices = jax.lax.platform_dependent(cpu=select_by_tournament, default=select_by_top_k)
    else:
        top_keys, indices = select_by_top_k()
    # Slicing out the first index would prevent XLA from matching the top-k pattern, and it would sort entire rows.
    first_index = jnp.sum(indices * (jnp.arange(indices.shape[1]) == 0), axis=1, keepdims=True)
    indices = jnp.where(top_keys < jnp.inf, indices, first_index)
    return jnp.concatenate([indices, jnp.tile(first_index, count - indices.shape[1])], axis=1)


@jax.jit
def find_nearest_neighbors(queries: Array, points: Array) -> Array:
    """Return the index of the nearest of `points` [N, 3] for all `queries` [M, 3], using bounded memory.

    Ties resolve to the lowest index.
    """
    queries, points = jax.lax.stop_gradient((queries, points))
    return jax.lax.map(
        lambda query: jnp.argmin(compute_squared_distances(query[None], points)[0]),
        queries,
        batch_size=max(1, min(len(queries), _MAX_PAIRS_PER_BATCH // len(points))),
    )
