"""Extend cloudpickle to the two caching decorators of functools, which notebooks often use."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable
from io import BytesIO
from typing import Any

import cloudpickle

#: What `__reduce__` returns: a global name, or a callable with its arguments and further state.
Reduced = str | tuple[object, ...]


def _reduce_cached_property(wrapper: functools.cached_property[object]) -> Reduced:
    """Reduce a cached property. Before Python 3.12 it holds a lock, which cannot be pickled."""
    return functools.cached_property, (wrapper.func,), {"attrname": wrapper.attrname}


def _reduce_cached_function(wrapper: Any) -> Reduced:
    """Reduce an `lru_cache` wrapper to its name, or to its function if it cannot be imported.

    By default the wrapper is always pickled by name, even if it exists only in `__main__`.
    """
    if wrapper.__module__ != "__main__" and "<locals>" not in wrapper.__qualname__:
        return str(wrapper.__qualname__)
    return _cached, (wrapper.__wrapped__, wrapper.cache_parameters())


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    """Rebuild an `lru_cache` wrapper. Saved pickles and fingerprints hold this function's name."""
    return functools.lru_cache(**parameters)(function)


_CACHED_FUNCTION_TYPE = type(functools.cache(id))  # The class has no public name.

#: The function that reduces a value, for each type that needs special treatment.
REDUCERS: ChainMap[type, Callable[..., Reduced]] = ChainMap(
    {
        functools.cached_property: _reduce_cached_property,
        _CACHED_FUNCTION_TYPE: _reduce_cached_function,
    },
    cloudpickle.Pickler.dispatch_table,
)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that uses `REDUCERS`."""

    dispatch_table = REDUCERS


def dumps(value: object) -> bytes:
    """Return the pickle of `value`."""
    buffer = BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
