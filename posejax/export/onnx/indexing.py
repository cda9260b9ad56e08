"""Rules for gathers and scatters. ONNX rejects an index out of bounds, which JAX clamps, fills or drops."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posejax.export.onnx.graph import Graph, Shape, Value
from posejax.export.onnx.interpreter import inline_function, register_rule
from posejax.export.onnx.reductions import merge_axes

_SCATTER_REDUCTIONS = {"scatter": "none", "scatter-add": "add", "scatter-max": "max", "scatter-min": "min"}
_SCATTER_REDUCTIONS |= {"scatter-sub": "add"}


def _locate_windows(
    graph: Graph,
    indices: Value,
    shape: Shape,
    window_shape: Shape,
    axes: Sequence[int],
    indexed_axes: Sequence[int],
    batch_axes: dict[int, int],
) -> list[Value]:
    """Return the flat indices [..., W] of the elements of clamped windows, and whether each [..., 1] was in bounds.

    The indices are into the flattened `axes` of an array of `shape`. `indices` [..., I] are the windows' starts along
    `indexed_axes`, and `batch_axes` maps axes of the array to those of `indices`.
    """
    strides = {axis: math.prod(shape[later] for later in axes[i + 1 :]) for i, axis in enumerate(axes)}
    window_grid = np.ix_(*(np.arange(window_shape[axis]) * strides[axis] for axis in axes))
    batch_grid = np.indices((*indices.shape[:-1], 1), sparse=True)
    batch_offsets = sum(batch_grid[batch_axis] * strides[axis] for axis, batch_axis in batch_axes.items())
    offsets = np.int32(np.ravel(sum(window_grid)) + batch_offsets)

    def compute_indices(starts: Array) -> tuple[Array, Array]:
        terms, conditions = [], []
        for i, axis in enumerate(indexed_axes):
            start = lax.slice_in_dim(starts, i, i + 1, axis=starts.ndim - 1)
            clamped_start = lax.clamp(np.int32(0), start, np.int32(shape[axis] - window_shape[axis]))
            terms.append(clamped_start * strides[axis] if strides[axis] > 1 else clamped_start)
            conditions.append(start == clamped_start)
        flat_indices = reduce(jnp.add, terms)
        return flat_indices + offsets if offsets.any() else flat_indices, reduce(jnp.logical_and, conditions)

    return inline_function(graph, compute_indices, graph.cast(indices, np.int32))


@register_rule("gather")
def _convert_gather(graph: Graph, equation: Any, x: Value, indices: Value) -> Value:
    numbers, window_shape = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    batch_axes = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    axes = sorted([*numbers.start_index_map, *batch_axes])
    flat_indices, in_bounds = _locate_windows(
        graph, indices, x.shape, window_shape, axes, numbers.start_index_map, batch_axes
    )
    # The axes before the first indexed one stay in front, so that the operand is seldom transposed.
    leading_axes = range(axes[0])
    trailing_axes = [axis for axis in range(axes[0], len(x.shape)) if axis not in axes]
    x = graph.slice(x, [0] * len(x.shape), [(x.shape if i in axes else window_shape)[i] for i in range(len(x.shape))])
    result = graph.take(merge_axes(graph, x, leading_axes, axes, trailing_axes), flat_indices, axis=1)
    if equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill_value = np.array(equation.params["fill_value"], x.dtype)
        result = graph.select(graph.reshape(in_bounds, (*in_bounds.shape, 1)), result, fill_value)

    output_shape = equation.outvars[0].aval.shape
    window_axes = [axis for axis in range(len(x.shape)) if axis not in (*numbers.collapsed_slice_dims, *batch_axes)]
    output_axes = dict(zip(window_axes, numbers.offset_dims))
    order = [output_axes[axis] for axis in leading_axes if axis in output_axes]
    order += [axis for axis in range(len(output_shape)) if axis not in numbers.offset_dims]
    order += [output_axes[axis] for axis in (*axes, *trailing_axes) if axis in output_axes]
    return graph.transpose(graph.reshape(result, [output_shape[axis] for axis in order]), np.argsort(order).tolist())


@register_rule("dynamic_slice")
def _convert_dynamic_slice(graph: Graph, equation: Any, x: Value, *starts: Value) -> Value:
    for axis, (start, size) in enumerate(zip(starts, equation.params["slice_sizes"])):
        if size < x.shape[axis]:
            window = graph.reshape(start, [1]), [x.shape[axis]], [size], [0], [0]
            x = graph.take(x, _locate_windows(graph, *window, {})[0], axis)
    return x


@register_rule(*_SCATTER_REDUCTIONS)
def _convert_scatter(graph: Graph, equation: Any, x: Value, indices: Value, updates: Value) -> Value:
    numbers, axes, size = equation.params["dimension_numbers"], range(len(x.shape)), x.size
    batch_axes = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    window_axes = [axis for axis in axes if axis not in (*numbers.inserted_window_dims, *batch_axes)]
    window_sizes = dict(zip(window_axes, (updates.shape[axis] for axis in numbers.update_window_dims)))
    window_shape = [window_sizes.get(axis, 1) for axis in axes]
    flat_indices, in_bounds = _locate_windows(
        graph, indices, x.shape, window_shape, axes, numbers.scatter_dims_to_operand_dims, batch_axes
    )
    if equation.params["mode"] != lax.GatherScatterMode.CLIP:  # An appended element receives the dropped updates.
        flat_indices = graph.select(in_bounds, flat_indices, np.array(size, np.int32))
    scatter_axes = [axis for axis in range(len(updates.shape)) if axis not in numbers.update_window_dims]
    updates = merge_axes(graph, updates, [*scatter_axes, *numbers.update_window_dims])
    if equation.primitive.name == "scatter-sub":
        updates = graph.add_elementwise("Neg", updates)
    buffer = graph.concatenate([graph.reshape(x, [size]), np.zeros(1, x.dtype)], 0)
    inputs = buffer, graph.reshape(flat_indices, updates.shape), updates
    result = graph.add_node(
        "ScatterElements", inputs, [size + 1], reduction=_SCATTER_REDUCTIONS[equation.primitive.name]
    )
    return graph.reshape(graph.slice(result, [0], [size]), x.shape)
