"""Rules for elementwise primitives."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posejax.export.onnx.graph import Graph, Value
from posejax.export.onnx.interpreter import UnsupportedPrimitiveError, inline_function, register_rule

_OPERATORS = {
    **{name: name.title() for name in ("abs", "add", "ceil", "cos", "erf", "exp", "floor", "log", "max", "min")},
    **{name: name.title() for name in ("mul", "neg", "pow", "sign", "sin", "sqrt", "sub", "tanh", "div")},
    **{"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"},
}


def _compute_log1p(x: Array) -> Array:
    """Correct for the rounding of 1 + `x` (Goldberg, 1991, theorem 4)."""
    y = 1 + x
    return jnp.where((y == 1) | (y == jnp.inf), x, jnp.log(y) * (x / (y - 1)))


def _shift_right_arithmetic(x: Array, count: Array) -> Array:
    sign_mask = -(x < 0).astype(x.dtype)
    return lax.shift_right_logical(x ^ sign_mask, count) ^ sign_mask


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "is_finite": lambda x: abs(x) < jnp.inf,
    "le_to": lambda x, y: (x <= y) | jnp.isnan(y),  # The total order of `searchsorted`, in which NaN is last.
    "lt_to": lambda x, y: ~((y <= x) | jnp.isnan(x)),
    "log1p": _compute_log1p,
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),  # ONNX Runtime's Sigmoid has a large relative error near 0.
    "polynomial": lambda x, *coefficients: reduce(lambda y, term: y * x + term, reversed(coefficients)),
    "shift_right_arithmetic": _shift_right_arithmetic,
}


def widen_value(graph: Graph, x: Value) -> Value:
    """Return `x` with at least 32 bits: ONNX Runtime lacks many kernels for narrower types."""
    return x if x.dtype.itemsize >= 4 else graph.cast(x, np.float32 if x.dtype.kind == "f" else np.int32)


@register_rule(*_OPERATORS, broadcasts=True)
def _convert_operator(graph: Graph, equation: Any, *operands: Value) -> Value:
    dtype, inputs = equation.outvars[0].aval.dtype, [widen_value(graph, x) for x in operands]
    is_comparison = equation.primitive.name in ("eq", "ge", "gt", "le", "lt")
    result = graph.add_elementwise(_OPERATORS[equation.primitive.name], *inputs, dtype=bool if is_comparison else None)
    return graph.cast(result, dtype)


@register_rule(*_DECOMPOSITIONS, broadcasts=True)
def _convert_decomposition(graph: Graph, equation: Any, *operands: Value) -> list[Value]:
    return inline_function(graph, _DECOMPOSITIONS[equation.primitive.name], *operands)


@register_rule("copy", "stop_gradient", broadcasts=True)
def _convert_identity(graph: Graph, equation: Any, x: Value) -> Value:
    return x


@register_rule("ne", broadcasts=True)
def _convert_not_equal(graph: Graph, equation: Any, *operands: Value) -> Value:
    is_equal = graph.add_elementwise("Equal", *(widen_value(graph, x) for x in operands), dtype=bool)
    return graph.add_elementwise("Not", is_equal)


@register_rule("clamp", broadcasts=True)
def _convert_clamp(graph: Graph, equation: Any, lower: Value, x: Value, upper: Value) -> Value:
    if lower.shape or upper.shape:
        return inline_function(graph, jnp.clip, x, lower, upper)[0]
    return graph.add_node("Clip", [x, lower, upper], x.shape)


@register_rule("rem", broadcasts=True)
def _convert_remainder(graph: Graph, equation: Any, *operands: Value) -> Value:
    return graph.add_elementwise("Mod", *operands, fmod=1)


@register_rule("rsqrt", broadcasts=True)
def _convert_rsqrt(graph: Graph, equation: Any, x: Value) -> Value:
    return graph.add_elementwise("Reciprocal", graph.add_elementwise("Sqrt", x))


@register_rule("round", broadcasts=True)
def _convert_round(graph: Graph, equation: Any, x: Value) -> Value:
    if equation.params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        raise UnsupportedPrimitiveError("round with RoundingMethod.AWAY_FROM_ZERO")
    return graph.add_elementwise("Round", x)


@register_rule("integer_pow", "square", broadcasts=True)
def _convert_integer_power(graph: Graph, equation: Any, x: Value) -> Value:
    exponent = equation.params.get("y", 2)
    result = x if exponent else np.ones((), x.dtype)
    for bit in f"{abs(exponent):b}"[1:]:
        result = graph.add_elementwise("Mul", result, result)
        result = graph.add_elementwise("Mul", result, x) if bit == "1" else result
    return graph.add_elementwise("Reciprocal", result) if exponent < 0 else result


@register_rule("and", "not", "or", "xor", broadcasts=True)
def _convert_bitwise(graph: Graph, equation: Any, *operands: Value) -> Value:
    prefix = "" if operands[0].dtype == bool else "Bitwise"
    return graph.add_elementwise(prefix + equation.primitive.name.title(), *operands)


@register_rule("shift_left", "shift_right_logical", broadcasts=True)
def _convert_shift(graph: Graph, equation: Any, x: Value, count: Value) -> Value:
    inputs = [graph.cast(graph.cast(value, f"u{x.dtype.itemsize}"), np.uint32) for value in (x, count)]
    direction = "LEFT" if equation.primitive.name == "shift_left" else "RIGHT"
    return graph.cast(graph.add_elementwise("BitShift", *inputs, direction=direction), x.dtype)


@register_rule("select_n", broadcasts=True)
def _convert_select(graph: Graph, equation: Any, index: Value, result: Value, *cases: Value) -> Value:
    for i, case in enumerate(cases, 1):
        is_selected = index if index.dtype == bool else inline_function(graph, partial(jnp.equal, i), index)[0]
        result = graph.select(is_selected, case, result)
    return result


def replace_nan(graph: Graph, x: Value, replacement: float) -> Value:
    """Return the float `x` with `replacement` instead of NaN."""
    return graph.select(graph.add_elementwise("IsNaN", x, dtype=bool), np.array(replacement, x.dtype), x)


@register_rule("convert_element_type", broadcasts=True)
def _convert_cast(graph: Graph, equation: Any, x: Value) -> Value:
    dtype = equation.params["new_dtype"]
    if x.dtype.kind == "f" and dtype.kind in "iu":  # XLA saturates and maps NaN to 0. ONNX leaves both undefined.
        limits = np.iinfo(dtype)
        bounds = [np.array(bound, np.float32) for bound in (limits.min, limits.max - (limits.max >> 24))]
        x = graph.add_node("Clip", [replace_nan(graph, widen_value(graph, x), 0), *bounds], x.shape)
    return graph.cast(x, dtype)
