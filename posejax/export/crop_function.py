"""A pipeline's compiled components as one function that embeds its weights and objects."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.inputs.patches import attach_depths, create_square_window, extract_patch
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.protocols import PipelineInputs
from posejax.types import Patch, UserError


def get_crop_inputs(patch: Patch) -> dict[str, Any]:
    """Return the arguments of an export for `patch`, by name and in order."""
    images = {"rgb": patch.rgb, "depth": patch.depth * patch.depth_unit, "mask": patch.mask}
    return images | {"intrinsics": patch.intrinsics, "box": patch.box, "object_id": patch.object_id}


def create_crop_function(estimator: Estimator) -> tuple[Callable[..., dict[str, Array]], dict[str, Any]]:
    """Return the function from one crop to a pose, and blank inputs for it.

    Its outputs are "rotation", "translation", "score", "found" and, if the pipeline has one, "covariance".
    """
    if (patch_spec := estimator.pipeline.input_spec.patch_spec) is None:
        raise UserError("This run's crops have no fixed size, so it cannot be exported.")
    unit_box = np.array([0.0, 0, 2, 2])
    window = create_square_window(unit_box, *patch_spec)
    template = extract_patch(window, np.zeros((3, 3, 3), np.uint8), None, None, np.eye(3), unit_box, 0)
    constants = estimator.variables, estimator.object_arrays  # Surface models cannot be built during tracing.

    def estimate_pose(
        rgb: Array, depth: Array, mask: Array, intrinsics: Array, box: Array, object_id: Array
    ) -> dict[str, Array]:
        patch = template._replace(rgb=rgb, mask=mask, intrinsics=intrinsics, box=box, object_id=object_id)
        patches = jax.tree.map(lambda x: jnp.asarray(x)[None], attach_depths(patch, depth, jnp.zeros_like(depth)))
        variables, objects = jax.tree.map(jnp.asarray, constants)
        estimates = estimator.pipeline.estimate_poses(PipelineInputs(variables, patches, objects))
        (rotation, translation), score, found, covariance, _ = jax.tree.map(lambda x: x[0], estimates)
        found &= jnp.any(object_id == objects.ids)
        outputs = {"rotation": rotation, "translation": translation, "score": score * found, "found": found}
        return outputs if covariance is None else outputs | {"covariance": covariance}

    return estimate_pose, get_crop_inputs(template)


def export_estimator(estimator: Estimator) -> jax.export.Exported:
    """Return the function of `create_crop_function` in JAX's format."""
    function, inputs = create_crop_function(estimator)
    return jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*inputs.values())
