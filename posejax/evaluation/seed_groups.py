"""The columns of a comparison: evaluations that differ only in their seed, and the settings that distinguish them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from posejax.config.flattening import flatten_config
from posejax.config.validation import KEYS_MUTABLE_ON_RESUME

Metrics = Mapping[str, Any]

_SETUP_KEYS = (
    *("benchmark", "data", "split", "targets_digest", "task", "vsd_delta_mm"),
    *("regions", "quirks", "symmetric_objects"),
)


def get_settings(metrics: Metrics) -> dict[str, Any]:
    """Return everything but the seed that determines an evaluated run. It is empty if `metrics` records no config."""
    if "config" not in metrics:
        return {}
    config = flatten_config(metrics["config"])
    settings = {key: value for key, value in config.items() if not key.startswith(("seed", *KEYS_MUTABLE_ON_RESUME))}
    checkpoint = "last" if metrics["step"] == metrics["total_steps"] else f"step {metrics['step']}"
    return settings | {
        "training data": metrics["training_fingerprint"][:8],
        "checkpoint": checkpoint,
        "version": metrics["version"],
    }


def _get_group_key(metrics: Metrics) -> Any:
    return get_settings(metrics), [metrics.get(key) for key in _SETUP_KEYS], list(metrics["protocols"])


def _name_group(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    stem = re.sub(r"[-_/. ]+(seed|s)?[-_=]?\d+$", "", names[0])
    return f"{stem}, {len(names)} seeds"


def group_by_seed(evaluations: Mapping[str, Metrics]) -> dict[str, list[str]]:
    """Return the names of `evaluations` by column name. A repeated seed starts another column."""
    groups: list[list[str]] = []

    def can_join(metrics: Metrics, group: Sequence[str]) -> bool:
        is_same = "config" in metrics and _get_group_key(metrics) == _get_group_key(evaluations[group[0]])
        return is_same and all(evaluations[name]["seed"] != metrics["seed"] for name in group)

    for name, metrics in evaluations.items():
        if group := next((group for group in groups if can_join(metrics, group)), None):
            group.append(name)
        else:
            groups.append([name])
    names = [_name_group(group) for group in groups]
    return {name if names.count(name) == 1 else " + ".join(group): group for name, group in zip(names, groups)}


def _format_setting(value: Any) -> str:
    return (",".join(map(str, value)) if isinstance(value, tuple) else str(value)) or "none"


def build_setting_rows(columns: Sequence[Metrics]) -> Iterator[list[str]]:
    """Yield a row for each setting that differs. Between different methods, only their common budget and data count."""
    settings = list(map(get_settings, columns))
    known = list(filter(None, settings))
    for key in dict.fromkeys(key for values in known for key in values):
        is_per_method = key.startswith(("model.", "optimiser.", "augment.", "renders.", "data.patch", "norm_batch"))
        is_per_method &= key != "model.name"
        pairs = [(a, b) for a in known for b in known if not is_per_method or a["model.name"] == b["model.name"]]
        if any(a.get(key) != b.get(key) for a, b in pairs):
            yield [key, *(_format_setting(values[key]) if key in values else "-" for values in settings)]
