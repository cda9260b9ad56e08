"""Rules for reductions, sorting, matrix products and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from posejax.export.onnx.elementwise import replace_nan, widen_value
from posejax.export.onnx.graph import Graph, Tensor, Value
from posejax.export.onnx.interpreter import UnsupportedPrimitiveError, register_rule

_REDUCTIONS = {
    "reduce_and": "ReduceMin",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_sum": "ReduceSum",
}


def _create_sort_keys(graph: Graph, x: Value, nan_replacement: float) -> Value:
    """Return `x` in a type that ONNX Runtime can compare, and without NaN, whose order it leaves undefined."""
    x = widen_value(graph, x)
    return replace_nan(graph, x, nan_replacement) if x.dtype.kind == "f" else x


@register_rule(*_REDUCTIONS)
def _convert_reduction(graph: Graph, equation: Any, x: Value) -> Value:
    shape, axes = equation.outvars[0].aval.shape, np.array(equation.params["axes"], np.int64)
    if math.prod(shape) == x.size:
        return graph.reshape(x, shape)
    result = graph.add_node(_REDUCTIONS[equation.primitive.name], [widen_value(graph, x), axes], shape, keepdims=0)
    return graph.cast(result, x.dtype)


@register_rule("argmax", "argmin")
def _convert_arg_reduction(graph: Graph, equation: Any, x: Value) -> Value:
    operator, nan_replacement = ("ArgMax", np.inf) if equation.primitive.name == "argmax" else ("ArgMin", -np.inf)
    output_type, axis = equation.outvars[0].aval, int(equation.params["axes"][0])
    keys = _create_sort_keys(graph, x, nan_replacement)
    return graph.cast(
        graph.add_node(operator, [keys], output_type.shape, np.int64, axis=axis, keepdims=0), output_type.dtype
    )


@register_rule("cumsum")
def _convert_cumsum(graph: Graph, equation: Any, x: Value) -> Value:
    axis = np.array(equation.params["axis"], np.int64)
    # ONNX Runtime adds sequentially, which in float32 accumulates more rounding error than XLA's tree of sums.
    terms = graph.cast(x, np.float64) if x.dtype.kind == "f" else x
    return graph.cast(
        graph.add_node("CumSum", [terms, axis], x.shape, reverse=int(equation.params["reverse"])), x.dtype
    )


def _sort_values(graph: Graph, values: Sequence[Value], axis: int, count: int, is_descending: bool) -> list[Tensor]:
    """Return the first `count` elements of `values` in the stable order of `values[0]`, NaN last, and their indices.

    -0.0 equals 0.0, as in `jnp.sort`. XLA's `top_k` ranks it lower.
    """
    keys = _create_sort_keys(graph, values[0], -np.inf if is_descending else np.inf)
    shape, axis = (*keys.shape[:axis], count, *keys.shape[axis + 1 :]), int(axis)
    inputs, output_types = [keys, np.array([count], np.int64)], [(shape, keys.dtype), (shape, np.int64)]
    _, indices = graph.add_multi_output_node("TopK", inputs, output_types, axis=axis, largest=int(is_descending))
    return [*(graph.add_node("GatherElements", [x, indices], shape, axis=axis) for x in values), indices]


@register_rule("sort")
def _convert_sort(graph: Graph, equation: Any, *operands: Value) -> list[Tensor]:
    if equation.params["num_keys"] > 1:
        raise UnsupportedPrimitiveError("sort with num_keys > 1")
    axis = equation.params["dimension"]
    return _sort_values(graph, operands, axis, operands[0].shape[axis], is_descending=False)[:-1]


@register_rule("top_k")
def _convert_top_k(graph: Graph, equation: Any, x: Value) -> list[Value]:
    values, indices = _sort_values(graph, [x], equation.params["axis"], equation.params["k"], is_descending=True)
    return [values, graph.cast(indices, np.int32)]


def merge_axes(graph: Graph, x: Value, *groups: Sequence[int]) -> Value:
    """Return `x` with one axis for each of `groups`, which partition its axes."""
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return graph.reshape(graph.transpose(x, [axis for group in groups for axis in group]), shape)


@register_rule("dot_general")
def _convert_dot(graph: Graph, equation: Any, *operands: Value) -> Value:
    output_type, matrices = equation.outvars[0].aval, list[Value]()
    for x, contracted_axes, batch_axes in zip(operands, *equation.params["dimension_numbers"]):
        free_axes = [axis for axis in range(len(x.shape)) if axis not in (*contracted_axes, *batch_axes)]
        x = widen_value(graph, graph.cast(x, output_type.dtype))
        matrix_axes = (contracted_axes, free_axes) if matrices else (free_axes, contracted_axes)
        x = merge_axes(graph, x, batch_axes, *matrix_axes)
        matrices.append(graph.reshape(x, x.shape[1:]) if x.shape[0] == 1 else x)
    product = graph.add_node("MatMul", matrices, (*matrices[0].shape[:-1], matrices[1].shape[-1]))
    return graph.cast(graph.reshape(product, output_type.shape), output_type.dtype)


@register_rule("conv_general_dilated")
def _convert_convolution(graph: Graph, equation: Any, x: Value, kernel: Value) -> Value:
    params, (input_axes, kernel_axes, output_axes) = equation.params, equation.params["dimension_numbers"]
    if max(params["batch_group_count"], *params["lhs_dilation"]) > 1:
        raise UnsupportedPrimitiveError("conv_general_dilated with lhs_dilation or batch_group_count")
    result = graph.add_node(
        "Conv",
        [graph.transpose(x, input_axes), graph.transpose(kernel, kernel_axes)],
        [equation.outvars[0].aval.shape[axis] for axis in output_axes],
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(output_axes).tolist())
