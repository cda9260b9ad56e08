"""Rules for calls and loops."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from posejax.export.onnx.graph import Graph, Tensor, Value
from posejax.export.onnx.interpreter import (
    UnsupportedPrimitiveError,
    broadcast_values,
    convert_jaxpr,
    inline_function,
    register_rule,
)


def _call_jaxpr(graph: Graph, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
    return broadcast_values(graph, convert_jaxpr(graph, jaxpr, arguments), jaxpr.jaxpr.outvars)


@register_rule("jit", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", broadcasts=True)
def _convert_call(graph: Graph, equation: Any, *operands: Value) -> list[Value]:
    (jaxpr,) = jaxprs_in_params(equation.params)
    return convert_jaxpr(graph, jaxpr, operands)


@register_rule("call_hi_primitive")
def _convert_composite(graph: Graph, equation: Any, *operands: Value) -> list[Value]:
    primitive = equation.params["_prim"]
    return inline_function(graph, lambda *x: primitive.expand(*jax.tree.unflatten(primitive.in_tree, x)), *operands)


@register_rule("cond", broadcasts=True)
def _convert_platform_dependent(graph: Graph, equation: Any, _: Value, *operands: Value) -> list[Value]:
    """Convert the default branch, since the CPU's works around XLA. Only a `while` loop keeps its CPU chunk size."""
    if "branches_platforms" not in equation.params:
        raise UnsupportedPrimitiveError("cond")
    branches = dict(zip(equation.params["branches_platforms"], equation.params["branches"]))
    has_loop = any(inner_equation.primitive.name == "while" for inner_equation in branches[None].eqns)
    return convert_jaxpr(graph, branches.get(("cpu",) if has_loop else None, branches[None]), operands)


@register_rule("platform_index")
def _convert_platform_index(graph: Graph, equation: Any) -> Value:
    return np.zeros((), np.int32)  # `_convert_platform_dependent` ignores it.


@register_rule("scan")
def _convert_scan(graph: Graph, equation: Any, *operands: Value) -> list[Tensor]:
    if equation.params["reverse"]:
        raise UnsupportedPrimitiveError("scan with reverse=True")
    constants, carries, sequences = map(list, equation.params["ft_in"].update(operands).unpack())

    def build_body(body: Graph, index: Tensor, carries: list[Tensor]) -> list[Value]:
        elements = [body.take(sequence, index) for sequence in sequences]
        return [np.array(True), *_call_jaxpr(body, equation.params["jaxpr"], [*constants, *carries, *elements])]

    return graph.add_loop(equation.params["length"], np.array(True), carries, build_body)


@register_rule("while")
def _convert_while(graph: Graph, equation: Any, *operands: Value) -> list[Tensor]:
    params = equation.params
    body_start, carry_start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def compute_predicate(graph: Graph, carries: Sequence[Value]) -> Value:
        """Return one boolean, or one per example under `vmap`."""
        return _call_jaxpr(graph, params["cond_jaxpr"], [*operands[:body_start], *carries])[0]

    def compute_condition(graph: Graph, carries: Sequence[Value]) -> Value:
        return inline_function(graph, jnp.any, compute_predicate(graph, carries))[0]

    def build_body(body: Graph, _: Tensor, carries: list[Tensor]) -> list[Value]:
        results = _call_jaxpr(body, params["body_jaxpr"], [*operands[body_start:carry_start], *carries])
        if (predicate := compute_predicate(body, carries)).size > 1:  # Finished examples keep their carries.
            masks = (body.reshape(predicate, (predicate.shape + (1,) * len(x.shape))[: len(x.shape)]) for x in carries)
            results = list(map(body.select, masks, results, carries))
        return [compute_condition(body, results), *results]

    carries = operands[carry_start:]
    return graph.add_loop(np.iinfo(np.int64).max, compute_condition(graph, carries), carries, build_body)
