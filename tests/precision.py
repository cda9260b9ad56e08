"""Helpers that run the library in float64, so that rounding does not change a ReLU input's sign or an argmax."""

from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np


@contextmanager
def use_float64():
    """Enable 64-bit types, also in the layers that accumulate in `jnp.float32`."""
    with jax.enable_x64(), mock.patch.object(jnp, "float32", jnp.float64):
        yield


def to_float64(arrays):
    """Convert the floating-point leaves of the pytree `arrays` to float64."""
    return jax.tree.map(lambda x: np.asarray(x, float) if jnp.issubdtype(x.dtype, jnp.floating) else x, arrays)
