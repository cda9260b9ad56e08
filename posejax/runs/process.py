"""Process-wide settings that reduce run time: the compilation cache and the allocator."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax
import platformdirs

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def enable_compilation_cache() -> None:
    """Store compilations in the user's cache directory, unless JAX's cache directory is already set."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    with suppress(OSError):  # Without a writable home directory, there is no cache.
        directory = platformdirs.user_cache_dir("posejax", ensure_exists=True)
        if os.access(directory, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", directory)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def configure_allocator() -> None:
    """Make glibc reuse large blocks. Call it before JAX starts its threads.

    On a CPU, XLA allocates its workspace for each call, and glibc otherwise maps and zeroes it each time.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def compile_quickly() -> Iterator[None]:
    """On a CPU, halve the compilation time. The programs run about three times slower."""
    previous_value = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", previous_value or jax.default_backend() == "cpu")
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", previous_value)


def speed_up() -> None:
    """Apply both settings. The commands call this. The Python API only enables the cache."""
    configure_allocator()
    enable_compilation_cache()
