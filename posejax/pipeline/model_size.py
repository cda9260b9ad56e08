"""Parameter and multiply-accumulate counts."""

import math
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from posejax.caching import cache_arrays
from posejax.inputs.patches import create_blank_patch, stack_patches
from posejax.pipeline.composition import Pipeline
from posejax.pipeline.objects import ObjectArrays
from posejax.pipeline.protocols import Collections, PipelineInputs, Variables


def count_parameters(collections: Collections) -> int:
    """Return the number of optimized values in one network."""
    return sum(array.size for array in jax.tree.leaves(collections["params"]))


def _count_in_jaxpr(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            contracting_axes = params["dimension_numbers"][0][0]
            total += equation.outvars[0].aval.size * math.prod(
                equation.invars[0].aval.shape[i] for i in contracting_axes
            )
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            fan_in = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            total += equation.outvars[0].aval.size * fan_in
        else:  # Only one branch of a conditional runs.
            total += max(map(_count_in_jaxpr, jaxprs_in_params(params)), default=0) * params.get("length", 1)
    return total


def count_multiply_accumulates(pipeline: Pipeline, variables: Variables, objects: ObjectArrays, patch_size: int) -> int:
    """Return the count for the convolutions and matrix products that `pipeline` computes on one patch."""
    objects = objects if pipeline.input_spec.needs_surfaces else objects._replace(surfaces=None)
    inputs = PipelineInputs(variables, stack_patches([create_blank_patch(patch_size)]), objects)
    key = [count_multiply_accumulates, pipeline, [leaf.shape for leaf in jax.tree.leaves(inputs)]]
    arrays = cache_arrays(
        key, lambda: {"count": _count_in_jaxpr(jax.make_jaxpr(pipeline.estimate_poses)(inputs).jaxpr)}
    )
    return int(arrays["count"])
