"""The conversion of a whole function to an ONNX model, and its execution in ONNX Runtime."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from posejax import __version__
from posejax.export.onnx import control_flow, elementwise, indexing, layout, reductions  # noqa: F401  They add rules.
from posejax.export.onnx.graph import Graph
from posejax.export.onnx.interpreter import inline_function

OPSET_VERSION = 18  # the first with bitwise operators and a scatter by maximum
_PRODUCER_NAME = "posejax"


def convert_function(function: Callable[..., Mapping[str, Any]], inputs: Mapping[str, Any]) -> onnx.ModelProto:
    """Return `function(*inputs.values())` as a model, for the names, shapes and dtypes of `inputs`.

    The outputs are named by the keys of its result, in their order.
    """
    graph, output_names = Graph(), list[str]()
    tensors = [graph.create_tensor(x.shape, x.dtype, name) for name, x in inputs.items()]

    def compute_outputs(*arguments: jax.Array) -> list[Any]:
        outputs = function(*arguments)
        output_names.extend(outputs)
        return list(outputs.values())

    results = inline_function(graph, compute_outputs, *tensors)
    return onnx.helper.make_model_gen_version(
        graph.build(tensors, dict(zip(output_names, results))),
        opset_imports=[onnx.helper.make_opsetid("", OPSET_VERSION)],
        producer_name=_PRODUCER_NAME,
        producer_version=__version__,
    )


def load_function(serialized_model: bytes) -> Callable[[Mapping[str, Any]], dict[str, np.ndarray]]:
    """Return a function from named inputs to named outputs that runs the model in ONNX Runtime, on one CPU core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # The nodes are small, and idle threads would spin.
    session = onnxruntime.InferenceSession(serialized_model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, {name: np.asarray(x) for name, x in inputs.items()})))


def is_onnx_export(path: Path) -> bool:
    """Return whether `convert_function` produced the file `path`."""
    try:
        return onnx.load_model_from_string(path.read_bytes()).producer_name == _PRODUCER_NAME
    except (OSError, DecodeError):
        return False
