"""The defaults that a run takes from the run that `init_from` names."""

from collections.abc import Collection, Mapping
from typing import Any

from posejax.config.flattening import flatten_config

_INHERITED_PREFIXES = ("model.", "optimiser.", "augment.", "renders.", "batch_size", "accumulate", "norm_batch_size")
_LEARNING_RATE_FACTOR = 0.3
_FINE_TUNING_RENDER_FRACTION = 0.5


def select_inherited_settings(config: Mapping[str, Any], prediction_settings: Collection[str]) -> dict[str, Any]:
    """Return the settings of `config` that describe its networks and their training, by dotted key."""
    excluded_keys = {f"model.{name}" for name in (*prediction_settings, "snapped_crops")}
    return {
        key: value
        for key, value in flatten_config(config).items()
        if key == "seed" or (key.startswith(_INHERITED_PREFIXES) and key not in excluded_keys)
    }


def derive_warm_start_defaults(
    config: Mapping[str, Any], prediction_settings: Collection[str], mesh_only: bool
) -> dict[str, Any]:
    """Return the defaults for continuing the run of `config`. `mesh_only` describes the new run."""
    defaults = select_inherited_settings(config, prediction_settings)
    defaults["seed"] = (config["seed"] + 1) % 2**31  # The same seed would repeat the examples.
    if not config["init_from"]:
        defaults["optimiser.learning_rate"] = float(f"{_LEARNING_RATE_FACTOR * config['optimiser']['learning_rate']:g}")
    if mesh_only:
        return defaults | {"renders.share": 1.0, "renders.all_views": False}
    if config["renders"]["share"] == 1:  # Renders preserve the views that a few real frames lack.
        return defaults | {"renders.share": _FINE_TUNING_RENDER_FRACTION, "renders.all_views": True}
    return defaults
