"""A disk cache for traced programs and derived arrays, beside JAX's cache of compilations.

Every key includes the source code and the library versions, and every entry has a checksum.
"""

import dataclasses
import hashlib
import inspect
import io
import os
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, wraps
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from posejax.files import open_atomic_writer

_Function = Callable[..., Any]

MAX_CACHE_BYTES = 4 << 30  # The least recently used entries are deleted beyond it.
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy")
_COMPILER_SETTINGS = re.compile("cache|most_optimizations")  # These do not affect a trace.
_SOURCE_PATHS = sorted(Path(__file__).parent.rglob("*.py"))
_PLAIN_TYPES = (str, bytes, int, float, type(None), np.generic, np.dtype)


def _compute_source_digest() -> str:
    digest = hashlib.sha256()
    for path in _SOURCE_PATHS:
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_SOURCE_DIGEST = _compute_source_digest()  # of the code that this process imports


class _UncacheableError(Exception):
    """A key refers to code outside posejax, whose changes the source digest would miss."""


def _describe_value(value: Any) -> Any:
    """Return nested lists of plain values that identify `value`."""
    if isinstance(value, _PLAIN_TYPES):
        return value
    if isinstance(value, np.ndarray):
        return [value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return _describe_value(list(value.items()))
    if isinstance(value, list | tuple):
        return list(map(_describe_value, value))
    if isinstance(value, FunctionType) and value.__module__.startswith("posejax.") and not value.__closure__:
        return [value.__module__, value.__qualname__, value.__code__.co_firstlineno]
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("posejax."):
        fields = [field.name for field in dataclasses.fields(value) if field.compare]
        return [repr(type(value)), *(_describe_value(getattr(value, name)) for name in fields)]
    raise _UncacheableError


@cache
def _get_library_versions() -> list[str]:
    return list(map(version, _LIBRARIES))


def _get_entry_path(key: Any) -> Path | None:
    """Return the file for `key`, or None if it is uncacheable, or JAX's cache is disabled or remote."""
    directory, is_enabled = map(jax.config.values.get, ("jax_compilation_cache_dir", "jax_enable_compilation_cache"))
    # After a change of the source, this process may run a mixture of two versions.
    if directory and is_enabled and "://" not in str(directory) and _compute_source_digest() == _SOURCE_DIGEST:
        with suppress(_UncacheableError):
            description = repr([_SOURCE_DIGEST, _get_library_versions(), _describe_value(key)])
            return Path(directory, "entries", hashlib.sha256(description.encode()).hexdigest())
    return None


def _evict_entries(directory: Path) -> None:
    total_bytes = 0
    for entry in sorted(os.scandir(directory), key=lambda entry: -entry.stat().st_mtime):
        if (total_bytes := total_bytes + entry.stat().st_size) > MAX_CACHE_BYTES:
            Path(entry).unlink()


def _read_or_create_entry(path: Path, create_content: Callable[[], bytes]) -> bytes:
    with suppress(OSError):
        stored = path.read_bytes()
        if (content := stored[4:]) and stored[:4] == zlib.crc32(content).to_bytes(4):
            path.touch()
            return content
    content = create_content()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic_writer(path) as file:
            file.write(zlib.crc32(content).to_bytes(4) + content)
        _evict_entries(path.parent)
    return content


def cache_arrays(key: Any, compute_arrays: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return `compute_arrays()`, a nested dictionary of host arrays that `key` must determine.

    A key consists of plain values, NumPy arrays, containers, and posejax's functions and dataclasses.
    Any other is not cached.
    """
    if (path := _get_entry_path(key)) is None:
        return compute_arrays()

    def serialize_arrays() -> bytes:
        np.savez(buffer := io.BytesIO(), allow_pickle=False, **flatten_dict(compute_arrays(), sep="|"))
        return buffer.getvalue()

    return unflatten_dict(dict(np.load(io.BytesIO(_read_or_create_entry(path, serialize_arrays)))), sep="|")


@cache
def _register_tuple_type(tuple_type: type) -> None:
    name = f"{tuple_type.__module__}.{tuple_type.__qualname__}"
    jax.export.register_namedtuple_serialization(tuple_type, serialized_name=name)


def cache_trace(function: _Function, key: Any, *output_types: type) -> _Function:
    """Return `function` for use directly under `jit`, with its StableHLO stored so that no later process traces it.

    `key` must determine `function`, as for `cache_arrays`. `output_types` are the named tuples that it returns.
    A computation over several devices is not cached.
    """
    for tuple_type in output_types:
        _register_tuple_type(tuple_type)

    @wraps(function)
    def call_cached(*arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        types, platform = list(map(jax.typeof, leaves)), jax.export.default_export_platform()
        shapes = [(x.shape, str(x.dtype), x.weak_type) for x in types]
        settings = repr([item for item in jax.config.values.items() if not _COMPILER_SETTINGS.search(item[0])])
        path = _get_entry_path([key, str(tree), shapes, platform, settings])
        if path is None or any(x.sharding.mesh.size > 1 for x in types) or jax.config.values["jax_default_device"]:
            return function(*arguments)

        def export_function() -> bytes:
            flat_function = jax.jit(lambda *flat: function(*jax.tree.unflatten(tree, flat)))
            specs = (jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types)
            return bytes(jax.export.export(flat_function)(*specs).serialize())

        return jax.export.deserialize(bytearray(_read_or_create_entry(path, export_function))).call(*leaves)

    return call_cached


def jit_cached(*output_types: type, static: Collection[str] = ()) -> Callable[[_Function], _Function]:
    """Return a decorator that is `jax.jit` with `cache_trace`. `static` names the static arguments.

    Inside another transformation the function is traced as usual, so it can still be batched and cross-compiled.
    """

    def decorate_function(function: _Function) -> _Function:
        @wraps(function)
        def call_traced(*arguments: Any, **keywords: Any) -> Any:
            values = inspect.signature(function).bind(*arguments, **keywords).arguments
            constants = {name: values.pop(name) for name in static if name in values}
            return cache_trace(lambda x: function(**x, **constants), [function, constants], *output_types)(values)

        nested_function, outer_function = (jax.jit(f, static_argnames=tuple(static)) for f in (function, call_traced))

        @wraps(function)
        def call_function(*arguments: Any, **keywords: Any) -> Any:
            is_nested = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((arguments, keywords)))
            return (nested_function if is_nested else outer_function)(*arguments, **keywords)

        return call_function

    return decorate_function
