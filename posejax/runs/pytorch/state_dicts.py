"""Convert PyTorch state dicts to Flax variables whose dot-joined layer names match the state-dict keys."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from posejax.types import UserError

_TORCH_LEAF_NAMES = dict.fromkeys(("kernel", "taps", "spread", "scale", "slope"), "weight") | {
    "mean": "running_mean",
    "var": "running_var",
}


def get_torch_key(path: tuple[str, ...]) -> str:
    """Return the state-dict key of the variable at `path`, whose first element is the collection name.

    The leaves "kernel:0", "kernel:1", ... of a layer map to the same key.
    """
    *layer_names, leaf_name = ".".join(path[1:]).split(":")[0].split(".")
    return ".".join([*layer_names, _TORCH_LEAF_NAMES.get(leaf_name, leaf_name)])


def _get_axis_permutation(leaf_name: str, rank: int) -> list[int]:
    """Return the permutation from PyTorch's (out, in, height, width) axes to those of the variable `leaf_name`."""
    if leaf_name.endswith("spread"):  # PyTorch stores a transposed convolution as (in, out, height, width).
        return [2, 3, 0, 1]
    if leaf_name == "taps":
        return [1, 2, 3, 0]
    return [*range(2, rank), 1, 0] if leaf_name.startswith("kernel") else list(range(rank))


def _convert_tensor(
    tensor: np.ndarray, shapes_by_path: Mapping[tuple[str, ...], tuple[int, ...]], tensor_label: str
) -> dict[Any, np.ndarray]:
    """Convert `tensor` to the variables in `shapes_by_path`, splitting its input axis if there are several."""
    first_path, first_shape = next(iter(shapes_by_path.items()))
    row_counts = [shape[0] for shape in shapes_by_path.values() if shape]
    axes = _get_axis_permutation(first_path[-1], len(first_shape))
    concatenated_shape = (sum(row_counts), *first_shape[1:]) if row_counts else ()
    expected_shape = tuple(concatenated_shape[axes.index(axis)] for axis in range(len(axes)))
    # Unlike a linear layer, a pointwise convolution has trailing axes of length 1.
    if tensor.shape[: len(axes)] != expected_shape or set(tensor.shape[len(axes) :]) - {1}:
        raise UserError(
            f"{tensor_label} has shape {tensor.shape}, and the model needs {expected_shape}. "
            "If this is an output layer, the object count differs: check --objects."
        )
    if not np.isfinite(tensor).all():
        raise UserError(f"{tensor_label} contains NaN or infinity, expected finite values. Use an earlier checkpoint.")
    converted = np.array(tensor.reshape(expected_shape).transpose(axes), np.float32, order="C")
    return dict(zip(shapes_by_path, np.split(converted, np.cumsum(row_counts)[:-1]) if row_counts else [converted]))


def convert_state_dict(
    state_dict: Mapping[str, np.ndarray], template: Mapping[str, Any], source_name: str = "weights"
) -> dict[str, Any]:
    """Convert `state_dict` to one network's variable collections, with the structure and shapes of `template`.

    Raise a `UserError` that names `source_name` for a missing key, an extra key or a shape mismatch.
    """
    expected_shapes: dict[str, dict[tuple[str, ...], tuple[int, ...]]] = defaultdict(dict)
    for path, leaf in sorted(flatten_dict(dict(template)).items()):
        expected_shapes[get_torch_key(path)][path] = leaf.shape
    missing_keys = [key for key in expected_shapes if key not in state_dict]
    extra_keys = [key for key in state_dict if key not in expected_shapes and not key.endswith("num_batches_tracked")]
    key_errors = [
        f"{description} {keys[0]!r}" + (f" and {len(keys) - 1} more" if keys[1:] else "")
        for description, keys in (("lacks the key", missing_keys), ("has the extra key", extra_keys))
        if keys
    ]
    if key_errors:
        raise UserError(f"{source_name} {', and '.join(key_errors)}. Check --model and the model.* config values.")
    flat_variables: dict[Any, np.ndarray] = {}
    for key, shapes_by_path in expected_shapes.items():
        flat_variables |= _convert_tensor(state_dict[key], shapes_by_path, f"{source_name}: {key!r}")
    return unflatten_dict(flat_variables)
