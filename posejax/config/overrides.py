"""Reading overrides, and applying them to the defaults."""

import ast
import difflib
import runpy
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from posejax import methods
from posejax.config.defaults import COMMON_DEFAULTS, MESH_ONLY_DEFAULTS
from posejax.config.flattening import flatten_config
from posejax.config.validation import validate_config
from posejax.types import UserError


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the overrides from a Python file's `get_config()`, on top of those of the file that "base" names."""
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"{path} is not a config file. Expected a Python file that defines get_config().")
    try:
        overrides = flatten_config(ConfigDict(runpy.run_path(str(path))["get_config"]()))
    except Exception as error:
        raise UserError(f"{path}: calling get_config() failed with {error!r}.") from error
    base = overrides.pop("base", None)
    return (read_config_file(path.parent / base) if base else {}) | overrides


def _parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def _convert_value(key: str, value: Any, default: Any) -> Any:
    """Convert `value` to the type of `default`."""
    if isinstance(value, np.generic | PurePath):
        value = value.item() if isinstance(value, np.generic) else str(value)
    if isinstance(value, str) and isinstance(default, tuple):
        return tuple(_parse_literal(part.strip()) for part in value.strip("()[]").split(",") if part.strip())
    if isinstance(value, str) and not isinstance(default, str):
        value = _parse_literal(value)
    if type(value) is int and type(default) is float:
        return float(value)
    if type(value) is not type(default):
        raise UserError(f"{key} must have type {type(default).__name__}, like {default!r}, got {value!r}.")
    return value


def _apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    defaults = flatten_config(config)
    for key, value in overrides.items():
        if key not in defaults:
            matches = difflib.get_close_matches(key, defaults, n=3, cutoff=0.4)
            suggestion = f"{'The nearest' if matches else 'The settings'} are: {', '.join(matches or defaults)}"
            raise UserError(f"There is no setting {key!r}. {suggestion}.")
        config.update_from_flattened_dict({key: _convert_value(key, value, defaults[key])})


def resolve_config(
    overrides: Mapping[str, Any], mesh_only: bool = False, method_class: methods.MethodClass | None = None
) -> ConfigDict:
    """Return the complete, validated config for `overrides` by dotted key.

    "model.name" selects the method, unless `method_class` is given. `mesh_only` selects the defaults for meshes.
    """
    name = overrides.get("model.name", methods.select_default_method(has_depth=True))
    method_class = method_class or methods.get_method_class(name)
    config = ConfigDict({**COMMON_DEFAULTS, "model": {"name": name, **methods.get_model_defaults(method_class)}})
    _apply_overrides(config, {key: value for key, value in overrides.items() if key.startswith("model.")})
    method = methods.build_model(config.model, 1, method_class).method
    if patch_spec := method.pipeline.input_spec.patch_spec:  # Training and prediction extract the same patches.
        config.data.patch_size, config.data.patch_margin = patch_spec.size, round(patch_spec.margin, 3)
    method_defaults = method.get_defaults(mesh_only)
    _apply_overrides(config, {**method_defaults, **(MESH_ONLY_DEFAULTS if mesh_only else {}), **overrides})
    validate_config(flatten_config(config))
    if config.renders.up and not (mesh_only or config.renders.all_views):
        raise UserError("renders.up requires --mesh or renders.all_views. Otherwise the data's viewpoints apply.")
    return config.lock()
