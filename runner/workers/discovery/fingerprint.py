"""A digest of a function and all that it captures, which is the same in every process.

A pickle's bytes would not do. They hold a notebook cell's number, the order of sets, and ids.
"""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import xxhash

from gpushard.runner.workers.pickling import REDUCERS

_ATOMS = (type(None), bool, int, float, complex, str, type(...))
_CODE_NAMES = ("names", "varnames", "freevars", "cellvars")
_CODE_COUNTS = ("argcount", "posonlyargcount", "kwonlyargcount")
_INCIDENTAL = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}


class _Variable(str):
    """A variable's name. It counts in the digest as any text does, but it names no file."""


class Fingerprint:
    def __init__(self, value: object) -> None:
        self.modules: set[str] = set()  # which the worker will import by name
        self.imported: set[str] = set()  # which its code will import when it is called
        self.words: set[str] = set()  # texts and paths in it that may name files
        self._hasher = xxhash.xxh3_128()
        self._seen: dict[int, tuple[int, object]] = {}  # each is held, or its id could be reused
        waiting = [iter([value])]
        while waiting:  # no recursion, as a captured tree may be deep
            item = next(waiting[-1], waiting)
            if item is waiting:
                waiting.pop()
                self._add(b")")
            else:
                waiting.append(self._parts(item))
        self.digest = self._hasher.hexdigest()

    def _add(self, data: Any) -> None:
        self._hasher.update(xxhash.xxh3_128_digest(data))

    def _parts(self, value: Any) -> Iterator[Any]:
        """Take in what is the value's own, and give the values that it holds."""
        kind: type = str if type(value) is _Variable else type(value)
        self._add(kind.__name__.encode())
        if isinstance(value, str | PurePath) and type(value) is not _Variable:
            self.words.add(str(value))
        elif isinstance(value, CodeType):
            self.imported.update(_imported_names(value))
        else:
            self.words.update(_packed_texts(value))
        if kind in _ATOMS:
            self._add((hex(value) if kind is int else ascii(value)).encode())
        elif kind in (bytes, bytearray):
            self._add(value)
        elif kind is tuple:
            yield from value
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            yield _Variable(value.__name__)
        elif name := self._importable(value):
            yield _Variable(name)
        elif kind in (set, frozenset):
            members = list(map(Fingerprint, value))
            self.modules.update(*(member.modules for member in members))
            self.imported.update(*(member.imported for member in members))
            self.words.update(*(member.words for member in members))
            yield from sorted(member.digest for member in members)
        elif id(value) in self._seen:
            yield self._seen[id(value)][0]
        else:
            self._seen[id(value)] = len(self._seen), value
            yield from _contents(value)

    def _importable(self, value: Any) -> str | None:
        """The name of a function or class that is pickled by that name."""
        if not isinstance(value, type | FunctionType) or value.__module__ == "__main__":
            return None
        found: Any = sys.modules.get(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
        is_copied = (
            value.__module__.partition(".")[0] in cloudpickle.list_registry_pickle_by_value()
        )
        if (found is not value or is_copied) and value.__module__ != "builtins":
            return None
        self.modules.add(value.__module__)
        return f"{value.__module__}:{value.__qualname__}"


def _packed_texts(value: Any) -> Iterator[str]:
    """Yield the texts of a NumPy or Arrow array, as in a DataFrame, which pickle as bytes."""
    numpy, arrow = sys.modules.get("numpy"), sys.modules.get("pyarrow")
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind == "U":
        yield from filter(None, value.ravel().tolist())
    elif arrow and isinstance(value, arrow.Array) and "string" in str(value.type):
        yield from (text for text in value.to_pylist() if isinstance(text, str))


def _contents(value: Any) -> list[Any]:
    if type(value) in (list, dict):
        return list(value.items() if isinstance(value, dict) else value)
    if isinstance(value, CodeType):
        names = [tuple(map(_Variable, getattr(value, f"co_{name}"))) for name in _CODE_NAMES]
        counts = [getattr(value, f"co_{name}") for name in _CODE_COUNTS]
        return [value.co_code, value.co_consts, *names, value.co_exceptiontable, *counts]
    if isinstance(value, FunctionType):
        used = sorted(value.__globals__.keys() & set(_global_names(value.__code__)))
        own = [value.__code__, value.__defaults__, value.__kwdefaults__, *vars(value).items()]
        return [
            *own,
            *map(_held, value.__closure__ or ()),
            *((_Variable(name), value.__globals__[name]) for name in used),
        ]
    if isinstance(value, type):
        members = [pair for pair in vars(value).items() if pair[0] not in _INCIDENTAL]
        return [value.__name__, value.__bases__, *sorted(members, key=lambda pair: pair[0])]
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):  # whose pickle holds its address
        with suppress(RuntimeError, TypeError):
            flat = value.detach().cpu().contiguous().flatten().view(torch.uint8)
            return [str(value.dtype), tuple(value.shape), flat.numpy().tobytes()]
    special = REDUCERS.get(type(value))
    reduced = special(value) if special else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _held(cell: Any) -> object:
    try:
        return (cell.cell_contents,)
    except ValueError:  # it is empty
        return ()


def _imported_names(code: CodeType) -> Iterator[str]:
    module = ""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            yield (module := step.argval)
        elif step.opname == "IMPORT_FROM":
            yield f"{module}.{step.argval}"


def _global_names(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield step.argval
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()
