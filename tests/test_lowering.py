"""Lowering of every method for GPUs and TPUs, which requires neither device."""

import re
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from benchmarks.gpu_programs import DESCRIPTOR_OVERRIDES, create_pipeline_inputs
from data_pipelines.demo_objects import create_demo_objects
from posejax import methods
from posejax.config.overrides import resolve_config
from posejax.inputs.patches import create_blank_patch, stack_patches
from posejax.pipeline.objects import pack_objects
from posejax.training.step import StepInputs, initialize_state
from tests.batches import train_on_batch

PACKAGE_DIRECTORY = str(Path(methods.__file__).parents[1])
QUICK_METHODS = ("hybrid", "zero_shot")
# The network layers, descriptors and Muon may use reduced precision. All other products are geometry.
REDUCED_PRECISION_PATHS = (
    "/posejax/layers/",
    "/zero_shot/descriptors.py",
    "/ops/convolutions.py",
    "/ops/dense_convolution.py",
    "/ops/resizing.py",
    "/ops/winograd.py",
    "/ops/grouped.py",
    "/ops/attention.py",
    "/training/optimizers.py",
)


def iterate_products(jaxpr):
    """Yield the matrix product and convolution equations of `jaxpr`, recursively."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield equation
        for inner_jaxpr in jaxprs_in_params(equation.params):
            yield from iterate_products(inner_jaxpr)


def allows_reduced_precision(equation):
    """Return whether the innermost posejax stack frame of `equation` is in `REDUCED_PRECISION_PATHS`."""
    file_names = (frame.file_name for frame in equation.source_info.traceback.frames)
    file_name = next((name for name in file_names if name.startswith(PACKAGE_DIRECTORY)), "")
    return any(path in file_name for path in REDUCED_PRECISION_PATHS)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *(
            pytest.param(name, {}, marks=() if name in QUICK_METHODS else pytest.mark.slow, id=name)
            for name in methods.METHODS
        ),
        pytest.param("hybrid_rgb", DESCRIPTOR_OVERRIDES, marks=pytest.mark.slow, id="descriptors"),
    ],
)
def test_method_lowers_for_accelerators_with_full_precision_geometry(name, overrides):
    block_overrides = {"model.blocks": (1, 1, 1, 1)} if hasattr(methods.METHODS[name](1), "blocks") else {}
    dtype_overrides = {} if name == "zero_shot" else {"model.dtype": "bfloat16"}
    config = resolve_config({"model.name": name, "batch_size": 2} | block_overrides | dtype_overrides | overrides)
    model, objects = methods.build_model(config.model, 3), pack_objects(create_demo_objects())
    state = jax.eval_shape(partial(initialize_state, model, config), np.uint32(0))
    patches = stack_patches([create_blank_patch(config.data.patch_size)] * 2)
    step_inputs = StepInputs(np.uint32(0), step=np.int32(0), stage_step=np.int32(0), stage_step_count=np.int32(1))
    programs = [
        (partial(train_on_batch, stage, config), (state, patches, objects, step_inputs)) for stage in model.stages
    ]
    programs.append((model.pipeline.estimate_poses, (create_pipeline_inputs(model, patches),)))
    for function, arguments in programs:
        jitted_function = jax.jit(function)
        exported = jax.export.export(jitted_function, platforms=("tpu", "cuda"))(*arguments)
        assert "callback" not in "".join(re.findall(r"custom_call @\S+", exported.mlir_module()))
        products = list(iterate_products(jitted_function.trace(*arguments).jaxpr))
        geometry_products = [equation for equation in products if not allows_reduced_precision(equation)]
        assert geometry_products
        assert any(equation.invars[0].aval.dtype == "bfloat16" for equation in products) == bool(dtype_overrides)
        for equation in geometry_products:
            assert equation.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2, equation.source_info.traceback
            assert all(operand.aval.dtype != "bfloat16" for operand in equation.invars)
