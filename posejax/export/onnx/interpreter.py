"""The translation of a jaxpr to ONNX nodes, by one rule per primitive."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from posejax.export.onnx.graph import Graph, Tensor, Value

Rule = Callable[..., Value | Sequence[Value]]
"""`rule(graph, equation, *operands)` returns the equation's results."""

RULES: dict[str, Rule] = {}

# Broadcasting is deferred: a value may have size 1 along any axis of its variable, or be a scalar. The rules of these
# primitives accept such operands. The others get operands with their full shapes.
_BROADCASTING_PRIMITIVES: set[str] = set()


class UnsupportedPrimitiveError(Exception):
    """A primitive, or a combination of its parameters, has no rule. The message names it."""


def register_rule(*primitive_names: str, broadcasts: bool = False) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a rule. With `broadcasts`, its operands need not have their full shapes."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitive_names, rule))
        _BROADCASTING_PRIMITIVES.update(primitive_names if broadcasts else ())
        return rule

    return register


def _convert_constant(x: Any) -> Any:
    return x if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x)


def broadcast_values(graph: Graph, values: Sequence[Value], variables: Sequence[Any]) -> list[Value]:
    """Return each of `values` with the full shape of its jaxpr variable."""
    return [graph.broadcast(x, v.aval.shape) if x.shape != v.aval.shape else x for x, v in zip(values, variables)]


def _convert_equation(graph: Graph, equation: Any, operands: list[Value]) -> Sequence[Value]:
    name, output_types = equation.primitive.name, [variable.aval for variable in equation.outvars]
    if not any(math.prod(x.shape) for x in output_types):
        return [np.zeros(x.shape, x.dtype) for x in output_types]
    if name not in _BROADCASTING_PRIMITIVES:
        operands = broadcast_values(graph, operands, equation.invars)
    if name in RULES:
        results = RULES[name](graph, equation, *operands)
        return results if isinstance(results, Sequence) else [results]
    if any(isinstance(x, Tensor) for x in operands):
        raise UnsupportedPrimitiveError(name)
    # An equation of constants, such as the creation of a PRNG key, needs no rule.
    return list(map(_convert_constant, jax.tree.leaves(equation.primitive.bind(*operands, **equation.params))))


def convert_jaxpr(graph: Graph, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
    """Add the equations of the closed `jaxpr` to `graph`, and return its results, which may need broadcasting."""
    values = dict(zip(jaxpr.jaxpr.constvars, map(_convert_constant, jaxpr.consts), strict=True))
    values.update(zip(jaxpr.jaxpr.invars, arguments, strict=True))

    def get_value(atom: Any) -> Value:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _convert_equation(graph, equation, list(map(get_value, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(get_value, jaxpr.jaxpr.outvars))


def inline_function(graph: Graph, function: Callable[..., Any], *arguments: Value) -> list[Value]:
    """Trace `function` on `arguments`, add it to `graph`, and return the leaves of its result."""
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments))
    return broadcast_values(graph, convert_jaxpr(graph, jaxpr, arguments), jaxpr.jaxpr.outvars)
