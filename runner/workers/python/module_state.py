"""Find the variables of the user's modules whose values differ between the caller and a worker.

`assignments` copies plain constants to the workers. It cannot copy a computed value or a loaded
model, so this module finds such variables for a warning.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

import xxhash

from gpushard.runner.workers.python.assignments import imported_modules

#: How many levels of containers and objects are compared. Below that, only the types are compared.
_MAX_DEPTH = 4
#: The types whose repr is the same in every process.
_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, PurePath, range)

#: A digest of each variable's value, by module name and then by variable name.
State = Mapping[str, Mapping[str, str]]


def snapshot(files: Iterable[Path]) -> State:
    """Return the state of the modules that this process has imported from these files."""
    return {name: _digest_variables(module) for name, module, _ in imported_modules(files)}


def find_differences(caller_state: State) -> list[str]:
    """Return the dotted name of each variable that has another value here than in the caller.

    Modules that this process has not imported are ignored.
    """
    names = []
    for module_name, caller_digests in caller_state.items():
        if module_name not in sys.modules:
            continue
        digests = _digest_variables(sys.modules[module_name])
        for name, caller_digest in caller_digests.items():
            if digests.get(name) != caller_digest:
                names.append(f"{module_name}.{name}")
    return names


def _digest_variables(module: ModuleType) -> dict[str, str]:
    digests = {}
    for name, value in _module_variables(module):
        with suppress(Exception):  # An object's own code may raise anything.
            digests[name] = xxhash.xxh3_64_hexdigest(ascii(_summary(value, _MAX_DEPTH)).encode())
    return digests


def _module_variables(module: ModuleType) -> Iterator[tuple[str, object]]:
    """Yield the name and value of a module's variables, and of the variables of its own classes."""
    for name, value in _variables(module):
        yield name, value
        if isinstance(value, type) and value.__module__ == module.__name__:
            for attribute, attribute_value in _variables(value):
                yield f"{name}.{attribute}", attribute_value


def _variables(owner: object) -> Iterator[tuple[str, object]]:
    """Yield an object's attributes, except for modules and Python's internal attributes."""
    for name, value in list(vars(owner).items()):
        if not name.startswith(("__", "_abc_")) and not isinstance(value, ModuleType):
            yield name, value


def _summary(value: Any, depth: int) -> object:
    """Return plain data that describe a value, and are the same in every process."""
    if isinstance(value, _PLAIN_TYPES):
        return repr(value)
    if isinstance(value, type | FunctionType):
        return value.__module__, value.__qualname__
    value_type = type(value)
    if depth == 0:
        return value_type.__qualname__
    if isinstance(value, dict):
        return [(_summary(key, 1), _summary(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_summary(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(ascii(_summary(item, depth - 1)) for item in value)
    if value_type.__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
        return str(value.dtype), value.shape, xxhash.xxh3_64_hexdigest(value.tobytes())
    if value_type.__module__ == "logging":  # A logger's handlers and caches differ by process.
        return value_type.__qualname__
    return value_type.__qualname__, _summary(getattr(value, "__dict__", None), depth - 1)
