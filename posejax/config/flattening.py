"""Settings by dotted key. This module imports no library, so that `compare` starts quickly."""

from typing import Any


def flatten_config(config: Any, prefix: str = "") -> dict[str, Any]:
    """Return the settings of a nested mapping or `ConfigDict` by dotted key, with lists as tuples."""
    values: dict[str, Any] = {}
    for key, value in config.items():
        if hasattr(value, "items"):
            values |= flatten_config(value, f"{prefix}{key}.")
        else:
            values[f"{prefix}{key}"] = tuple(value) if isinstance(value, list) else value
    return values
