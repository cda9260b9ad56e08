"""The entries of `metrics.json` that identify the software and the hardware of an evaluation."""

import os
import platform
from typing import Any

import jax

import posejax


def describe_environment() -> dict[str, Any]:
    """Return posejax's `version`, JAX's, and the `hardware`."""
    hardware = {
        "device": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
        "host_count": jax.process_count(),
        "cpu_count": os.cpu_count(),
        "machine": platform.machine(),
    }
    return {"version": posejax.__version__, "jax_version": jax.__version__, "hardware": hardware}
