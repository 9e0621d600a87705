"""Tell which values on the user's modules differ between the caller and a worker.

`assignments` carries plain constants over. What it cannot carry, such as a computed value or a
loaded model, is at least named.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

import xxhash

from gpushard.runner.workers.python.assignments import modules_in

_DEPTH = 4  # of containers and objects, below which only a value's type counts
_PLAIN = (type(None), bool, int, float, complex, str, bytes, PurePath, range)

#: By module and then by name, a digest of each value.
State = Mapping[str, Mapping[str, str]]


def of(files: Iterable[Path]) -> State:
    """Describe those of the files that this process has imported."""
    return {name: _of_module(module) for name, module, _ in modules_in(files)}


def differing(callers: State) -> list[str]:
    """Return the names whose values here are not the caller's, in modules that are imported."""
    names = []
    for module, theirs in callers.items():
        if module in sys.modules:
            ours = _of_module(sys.modules[module])
            names += [f"{module}.{name}" for name in theirs if ours.get(name) != theirs[name]]
    return names


def _of_module(module: ModuleType) -> dict[str, str]:
    state = {}
    for name, value in _variables(module, module.__name__, ""):
        with suppress(Exception):  # an object's own code decides what it raises
            state[name] = xxhash.xxh3_64_hexdigest(ascii(_summary(value, _DEPTH)).encode())
    return state


def _variables(owner: object, module: str, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield a module's variables, and those of the classes that it defines."""
    for name, value in list(vars(owner).items()):
        if name.startswith(("__", "_abc_")) or isinstance(value, ModuleType):
            continue
        yield prefix + name, value
        if not prefix and isinstance(value, type) and value.__module__ == module:
            yield from _variables(value, module, f"{name}.")


def _summary(value: Any, depth: int) -> object:
    """Return plain data that are the same in any process for an equal value."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, type | FunctionType):
        return value.__module__, value.__qualname__
    kind = type(value)
    if depth == 0:
        return kind.__qualname__
    if isinstance(value, dict):
        return [(_summary(key, 1), _summary(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_summary(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(ascii(_summary(item, depth - 1)) for item in value)
    if kind.__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
        return str(value.dtype), value.shape, xxhash.xxh3_64_hexdigest(value.tobytes())
    if kind.__module__ == "logging":  # whose handlers and caches belong to the process
        return kind.__qualname__
    return kind.__qualname__, _summary(getattr(value, "__dict__", None), depth - 1)
