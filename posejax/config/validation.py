"""Range checks on a flat config, and its comparison with a stored one."""

from collections.abc import Mapping
from typing import Any

from posejax.types import AXIS_NAMES, UserError

KEYS_MUTABLE_ON_RESUME = ("log.", "parallel", "data.stream")  # prefixes

_CHOICES = {
    "parallel": ("jit", "pmap"),
    "optimiser.scaling": ("sqrt", "linear", "none"),
    "model.dtype": ("float32", "bfloat16"),
    "optimiser.name": ("adamw", "lamb", "muon", "rmsprop"),
    "optimiser.schedule": ("cosine", "steps"),
    "renders.up": ("", *AXIS_NAMES),
}
_POSITIVE_KEYS = (
    "accumulate",
    "steps",
    "batch_size",
    "data.patch_size",
    "data.patch_margin",
    "renders.reuse",
    "log.points",
    "log.evaluations",
)


def validate_config(config: Mapping[str, Any]) -> None:
    """Raise `UserError` for the first value of the flat `config` that is out of range."""

    def check_value(key: str, is_valid: bool, requirement: str) -> None:
        if not is_valid:
            raise UserError(f"{key} must be {requirement}, got {config[key]!r}.")

    for key, value in config.items():
        if key in _CHOICES:
            check_value(key, value in _CHOICES[key], f"one of {', '.join(choice or '""' for choice in _CHOICES[key])}")
        elif key in _POSITIVE_KEYS:
            check_value(key, 0 < value < 2**31, "positive and below 2^31")
        elif isinstance(value, int | float):
            check_value(key, 0 <= value < 2**31, "in [0, 2^31)")
    check_value("data.holdout", config["data.holdout"] < 1, "in [0, 1)")
    for key in (
        "renders.share",
        "renders.appearance",
        "renders.upright_share",
        "augment.background",
        "augment.occlusion",
    ):
        check_value(key, config[key] <= 1, "in [0, 1]")
    check_value("backbone_weights", not (config["backbone_weights"] and config["init_from"]), "empty with init_from")
    weights = config["data.weights"]
    are_positive = all(isinstance(weight, int | float) and weight > 0 for weight in weights)
    has_valid_length = len(weights) in (0, len(config["data.splits"]))
    check_value("data.weights", are_positive and has_valid_length, "one positive number for each of data.splits")


def diff_configs(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> list[str]:
    """Describe each difference between two flat configs that affects training. Another model name comes alone."""
    keys = ["model.name"] if stored["model.name"] != requested["model.name"] else requested
    return [
        f"{key} was {stored.get(key)!r} and is now {requested[key]!r}"
        for key in keys
        if stored.get(key) != requested[key] and not key.startswith(KEYS_MUTABLE_ON_RESUME)
    ]
