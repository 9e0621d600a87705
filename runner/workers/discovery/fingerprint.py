"""Compute a digest of a function and all that it captures. Every process gets the same digest.

A checksum of the pickle would not be stable. A pickle contains the number of a notebook cell, the
order of each set, and object ids.

Saved jobs hold these digests, so what is hashed, and in which order, must not change.
"""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import xxhash

from gpushard.runner.workers.pickling import REDUCERS

#: The types whose values are hashed as text.
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, type(...))
#: Attributes that Python adds to a class, and that say nothing about the class's behaviour.
_IGNORED_CLASS_ATTRIBUTES = {
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "__firstlineno__",
    "_abc_impl",
}
_PICKLE_PROTOCOL = 4
#: What `next` returns for an exhausted iterator. No captured value can be this object.
_EXHAUSTED = object()


class _Identifier(str):
    """The name of a variable or module. It is hashed like any string, but is never a file name."""


class Fingerprint:
    """The digest of a value, with the modules and possible file names that the value refers to.

    Attributes:
        digest: The digest, in hexadecimal.
        modules: The modules that the worker imports when it unpickles the value.
        imported: The modules that the value's code imports when it is called.
        words: The strings and paths in the value, any of which may name a file.
    """

    def __init__(self, value: object) -> None:
        self.modules: set[str] = set()
        self.imported: set[str] = set()
        self.words: set[str] = set()
        self._hasher = xxhash.xxh3_128()
        # Maps an object's id to its serial number and the object. Keeping the object alive stops
        # its id from being reused.
        self._visited: dict[int, tuple[int, object]] = {}
        # An explicit stack replaces recursion, because a captured tree may be very deep.
        stack = [iter([value])]
        while stack:
            item = next(stack[-1], _EXHAUSTED)
            if item is _EXHAUSTED:
                stack.pop()
                self._hash(b")")
            else:
                stack.append(self._visit(item))
        self.digest = self._hasher.hexdigest()

    def _hash(self, data: bytes) -> None:
        self._hasher.update(xxhash.xxh3_128_digest(data))

    def _visit(self, value: Any) -> Iterator[object]:
        """Hash a value's type and its own data, and yield the values that it contains."""
        value_type: type = str if type(value) is _Identifier else type(value)
        self._hash(value_type.__name__.encode())
        self._collect_references(value)
        if value_type in _SCALAR_TYPES:
            text = hex(value) if value_type is int else ascii(value)
            self._hash(text.encode())
        elif value_type in (bytes, bytearray):
            self._hash(value)
        elif value_type is tuple:
            yield from value
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            yield _Identifier(value.__name__)
        elif _is_pickled_by_name(value):
            self.modules.add(value.__module__)
            yield _Identifier(f"{value.__module__}:{value.__qualname__}")
        elif value_type in (set, frozenset):
            yield from self._sorted_digests(value)
        elif id(value) in self._visited:
            serial_number, _ = self._visited[id(value)]
            yield serial_number
        else:
            self._visited[id(value)] = (len(self._visited), value)
            yield from _contents(value)

    def _collect_references(self, value: object) -> None:
        """Add the value's possible file names to `words`, and its imports to `imported`."""
        if isinstance(value, str | PurePath) and type(value) is not _Identifier:
            self.words.add(str(value))
        elif isinstance(value, CodeType):
            self.imported.update(_imported_names(value))
        else:
            self.words.update(_strings_in_array(value))

    def _sorted_digests(self, members: set[object] | frozenset[object]) -> list[str]:
        """Fingerprint each member of a set separately, so that their order does not matter."""
        digests = []
        for member in members:
            fingerprint = Fingerprint(member)
            self.modules |= fingerprint.modules
            self.imported |= fingerprint.imported
            self.words |= fingerprint.words
            digests.append(fingerprint.digest)
        return sorted(digests)


def _is_pickled_by_name(value: object) -> bool:
    """Return whether a value is a function or class that the worker imports instead of copying."""
    if not isinstance(value, type | FunctionType) or value.__module__ == "__main__":
        return False
    if value.__module__ == "builtins":
        return True
    importable: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        importable = getattr(importable, name, None)
    package = value.__module__.partition(".")[0]
    return importable is value and package not in cloudpickle.list_registry_pickle_by_value()


def _strings_in_array(value: object) -> Iterator[str]:
    """Yield the strings of a NumPy or Arrow array, such as a column of a DataFrame.

    Such an array is pickled as raw bytes, so its strings would not be found otherwise.
    """
    numpy = sys.modules.get("numpy")
    arrow = sys.modules.get("pyarrow")
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind == "U":
        yield from filter(None, value.ravel().tolist())
    elif arrow and isinstance(value, arrow.Array) and "string" in str(value.type):
        yield from (text for text in value.to_pylist() if isinstance(text, str))


def _contents(value: object) -> list[object]:
    """Return the values that define a container, a function, a class or any other object."""
    if type(value) is list:
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, CodeType):
        return _code_contents(value)
    if isinstance(value, FunctionType):
        return _function_contents(value)
    if isinstance(value, type):
        names = sorted(vars(value).keys() - _IGNORED_CLASS_ATTRIBUTES)
        attributes = [(name, vars(value)[name]) for name in names]
        return [value.__name__, value.__bases__, *attributes]
    # The pickle of a PyTorch tensor contains its address, so the tensor's bytes are used instead.
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        with suppress(RuntimeError, TypeError):
            flat = value.detach().cpu().contiguous().flatten().view(torch.uint8)
            return [str(value.dtype), tuple(value.shape), flat.numpy().tobytes()]
    reducer = REDUCERS.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduced, str):  # The value is pickled by this name.
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _code_contents(code: CodeType) -> list[object]:
    """Return the parts of a code object, without its file name and line numbers."""
    name_groups = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return [
        code.co_code,
        code.co_consts,
        *(tuple(map(_Identifier, names)) for names in name_groups),
        code.co_exceptiontable,
        code.co_argcount,
        code.co_posonlyargcount,
        code.co_kwonlyargcount,
    ]


def _function_contents(function: FunctionType) -> list[object]:
    """Return a function's code, defaults, attributes, closure and the globals that it uses."""
    used_globals = sorted(function.__globals__.keys() & set(_global_names(function.__code__)))
    return [
        function.__code__,
        function.__defaults__,
        function.__kwdefaults__,
        *vars(function).items(),
        *map(_cell_contents, function.__closure__ or ()),
        *((_Identifier(name), function.__globals__[name]) for name in used_globals),
    ]


def _cell_contents(cell: CellType) -> tuple[object, ...]:
    """Return a tuple with the value of a closure's cell, or an empty tuple for an empty cell."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _imported_names(code: CodeType) -> Iterator[str]:
    """Yield the names that the code imports: "a" and "a.b" for `from a import b`."""
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
            yield module
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"


def _global_names(code: CodeType) -> Iterator[str]:
    """Yield the global names that the code reads, including those in nested functions."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
