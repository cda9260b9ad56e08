"""ONNX exports in ONNX Runtime against the same pipelines in JAX: default settings, one object and random weights."""

from typing import Any

import jax
import numpy as np

from benchmarks.harness import Case
from data_pipelines.demo_objects import create_demo_objects
from posejax import methods
from posejax.config.overrides import resolve_config
from posejax.export.crop_function import create_crop_function, get_crop_inputs
from posejax.export.onnx.model import convert_function, load_function
from posejax.export.parity import render_crop
from posejax.pipeline.estimator import Estimator
from posejax.types import Objects


def create_random_estimator(objects: Objects, overrides: dict[str, Any]) -> Estimator:
    """Return an estimator with random weights. Unlike initial weights, none is 0, so every layer affects the pose."""
    model, rng = methods.build_model(resolve_config(overrides).model, len(objects)), np.random.default_rng(0)

    def sample_variable(path: Any, variable: jax.ShapeDtypeStruct) -> np.ndarray:
        mean = 1.0 if path[-1].key in ("scale", "var") else 0.0
        deviation = np.prod(variable.shape[:-1]) ** -0.5 if variable.ndim > 1 else 0.05
        return rng.normal(mean, deviation, variable.shape).astype(variable.dtype)

    return Estimator(model.pipeline, jax.tree.map_with_path(sample_variable, model.get_variable_shapes()), objects)


def build_inference_case(name: str, search: bool) -> Case:
    """Build the case that maps a crop in host memory to a pose. ONNX Runtime uses one thread."""
    objects = {1: create_demo_objects()[1]}
    estimator = create_random_estimator(objects, {"model.name": name, "model.search": search})
    serialized_model = convert_function(*create_crop_function(estimator)).SerializeToString()
    patch = render_crop(objects[1], *estimator.pipeline.input_spec.patch_spec, seed=0)
    function, inputs = load_function(serialized_model), get_crop_inputs(patch)
    baseline_name = f"posejax in JAX (the ONNX file has {len(serialized_model) / 1e6:.1f} MB)"
    return Case(lambda: function(inputs), lambda: estimator.estimate_poses([patch], use_batches=False), baseline_name)
