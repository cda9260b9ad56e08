"""Rules for primitives that rearrange elements by static indices."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from posejax.export.onnx.graph import Graph, Value
from posejax.export.onnx.interpreter import UnsupportedPrimitiveError, register_rule


def _slice_axis(graph: Graph, x: Value, axis: int, start: int, limit: int) -> Value:
    starts, limits = [0] * len(x.shape), list(x.shape)
    starts[axis], limits[axis] = start, limit
    return graph.slice(x, starts, limits)


@register_rule("broadcast_in_dim", broadcasts=True)
def _convert_broadcast(graph: Graph, equation: Any, x: Value) -> Value:
    sizes = dict(zip(equation.params["broadcast_dimensions"], x.shape))
    return graph.reshape(x, [sizes.get(axis, 1) for axis in range(len(equation.params["shape"]))] if sizes else [])


@register_rule("iota")
def _convert_iota(graph: Graph, equation: Any) -> Value:
    shape, dtype = equation.params["shape"], equation.params["dtype"]
    return np.indices(shape, dtype, sparse=True)[equation.params["dimension"]]


@register_rule("reshape", "squeeze")
def _convert_reshape(graph: Graph, equation: Any, x: Value) -> Value:
    if equation.primitive.name == "reshape" and equation.params["dimensions"]:
        x = graph.transpose(x, equation.params["dimensions"])
    return graph.reshape(x, equation.outvars[0].aval.shape)


@register_rule("transpose", broadcasts=True)
def _convert_transpose(graph: Graph, equation: Any, x: Value) -> Value:
    return graph.transpose(x, equation.params["permutation"]) if x.shape else x


@register_rule("slice")
def _convert_slice(graph: Graph, equation: Any, x: Value) -> Value:
    return graph.slice(x, *(equation.params[name] for name in ("start_indices", "limit_indices", "strides")))


@register_rule("rev")
def _convert_reverse(graph: Graph, equation: Any, x: Value) -> Value:
    axes = equation.params["dimensions"]
    bounds = [(-1, -size - 1, -1) if axis in axes else (0, size, 1) for axis, size in enumerate(x.shape)]
    return graph.slice(x, *zip(*bounds))


@register_rule("concatenate")
def _convert_concatenate(graph: Graph, equation: Any, *operands: Value) -> Value:
    return graph.concatenate(operands, equation.params["dimension"])


@register_rule("stack")
def _convert_stack(graph: Graph, equation: Any, *operands: Value) -> Value:
    axis = equation.params["axis"]
    return graph.concatenate([graph.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in operands], axis)


@register_rule("split", "unstack")
def _convert_split(graph: Graph, equation: Any, x: Value) -> list[Value]:
    axis = equation.params["axis"]
    bounds = pairwise(accumulate(equation.params.get("sizes", [1] * x.shape[axis]), initial=0))
    parts = [_slice_axis(graph, x, axis, start, limit) for start, limit in bounds]
    return [graph.reshape(part, variable.aval.shape) for part, variable in zip(parts, equation.outvars)]


@register_rule("tile")
def _convert_tile(graph: Graph, equation: Any, x: Value) -> Value:
    return graph.add_node("Tile", [x, np.array(equation.params["reps"], np.int64)], equation.outvars[0].aval.shape)


@register_rule("pad")
def _convert_pad(graph: Graph, equation: Any, x: Value, padding_value: Value) -> Value:
    low, high, interior = np.array(equation.params["padding_config"], np.int64).T
    if interior.any():
        raise UnsupportedPrimitiveError("pad with interior padding")
    return graph.add_node("Pad", [x, np.concatenate([low, high]), padding_value], equation.outvars[0].aval.shape)
