"""cloudpickle, taught two of functools' wrappers that notebooks often hold."""

import functools
from collections import ChainMap
from io import BytesIO
from typing import Any

import cloudpickle


def _cached_property(wrapper: Any) -> tuple[Any, ...]:
    """Before Python 3.12 it holds a lock."""
    return functools.cached_property, (wrapper.func,), {"attrname": wrapper.attrname}


def _cached_function(wrapper: Any) -> tuple[Any, ...] | str:
    """It would go by its name, even one that exists only in the caller's __main__."""
    if wrapper.__module__ != "__main__" and "<locals>" not in wrapper.__qualname__:
        return str(wrapper.__qualname__)
    return _cached, (wrapper.__wrapped__, wrapper.cache_parameters())


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


#: For each of the types that need one, the function that takes a value apart.
REDUCERS: ChainMap[type, Any] = ChainMap(
    {functools.cached_property: _cached_property, type(functools.cache(id)): _cached_function},
    cloudpickle.Pickler.dispatch_table,
)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = REDUCERS


def dumps(value: object) -> bytes:
    _Pickler(file := BytesIO()).dump(value)
    return file.getvalue()
