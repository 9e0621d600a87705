"""The --python worker: import a user's function or class, and take its results."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from gpushard.base import AttemptError, UsageError
from gpushard.interfaces import engine
from gpushard.interfaces.engine import ArrayResults, BatchResults, Engine, TextResults
from gpushard.interfaces.source import Batch, Source
from gpushard.job import WorkerSpec
from gpushard.runner.workers import resident
from gpushard.runner.workers.attempt import Context, Worker
from gpushard.runner.workers.files import WorkerFile
from gpushard.runner.workers.kinds import Description, PythonOptions

_SCRIPT = "the script"


def describe(worker: WorkerSpec) -> Description:
    target, name = _names(worker)
    return Description({"the function": name}, looked_up=None if _is_file(target) else _SCRIPT)


def files(worker: WorkerSpec, *, look_up: bool) -> Iterator[WorkerFile]:
    if look_up or not describe(worker).looked_up:
        yield WorkerFile.of(_SCRIPT, [_source_file(worker)], loaded_once=True)


def start(context: Context) -> Worker:
    return resident.start(context, Function)


class Function(Engine):
    def __init__(self, worker: WorkerSpec, source: Source) -> None:
        self._name = ":".join(_names(worker))
        self._options = worker.common
        self._source = source
        self._call = _load(worker)

    def batches(self, index: int, size: int) -> Iterator[Batch]:
        return self._source.batches(index, size)

    def compute(self, batch: Batch, size: int) -> BatchResults:
        """Results are taken at once, as the function may reuse their buffer in its next call."""
        returned = self._call(batch.data if batch.fit else _copy(batch.data))
        if batch.fit:
            import numpy as np

            return engine.take_tile(np.asarray(returned), batch, self._options.allow_nan)
        if isinstance(returned, Mapping) or hasattr(returned, "__array__"):
            return self._arrays(returned, batch)
        if isinstance(returned, str | bytes | Set) or not isinstance(returned, Iterable):
            raise AttemptError(
                f"{self._name} returned {type(returned).__name__}. It is called with a "
                "batch, and must return one result for each record, an array, or a dict of arrays"
            )
        lines = [self._line(result, batch, at) for at, result in enumerate(returned)]
        return TextResults("".join(lines).encode(errors="surrogateescape"), len(lines))

    def _arrays(self, returned: Any, batch: Batch) -> ArrayResults:
        import numpy as np

        is_table = isinstance(returned, Mapping) or hasattr(returned, "columns")  # a DataFrame
        named = returned if is_table else {"output": returned}
        arrays = {str(name): np.asarray(named[name]).copy() for name in named}
        shapes = [array.shape for array in arrays.values()]
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise AttemptError(
                f"{self._name} returned arrays of shapes {shapes}; "
                "each must have one entry for each record along its first axis"
            )
        for array in () if self._options.allow_nan else arrays.values():
            engine.refuse_nan(array, batch)
        return ArrayResults(arrays, shapes[0][0])

    def _line(self, result: Any, batch: Batch, at: int) -> str:
        line = result if type(result) is str else "\t".join(self._cells(result, batch, at))
        if line.endswith("\n"):
            line = line[:-1]
        if "\n" in line and not self._source.multiline and self._options.expect in (None, "rows"):
            raise AttemptError(
                f"the result for {batch.locate(min(at, batch.count - 1))} is several lines. "
                "If it is meant to be, say --expect nonempty or any"
            )
        return line + "\n"

    def _cells(self, value: Any, batch: Batch, at: int) -> Iterator[str]:
        if isinstance(value, str | bytes):
            yield value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
        elif value is None or isinstance(value, Mapping | Set):
            raise AttemptError(
                f"the result for {batch.locate(min(at, batch.count - 1))} holds "
                f"{type(value).__name__}; return a str, a number, or a sequence of them"
            )
        elif hasattr(value, "__array__") and not type(value).__module__.startswith("numpy"):
            yield from self._cells(value.__array__()[()], batch, at)  # a tensor
        elif isinstance(value, Iterable):
            for item in value.flat if hasattr(value, "flat") else value:
                yield from self._cells(item, batch, at)
        elif value != value and not self._options.allow_nan:
            raise engine.nan_error(batch, at)
        else:
            yield str(value)


def _copy(data: Any) -> Any:
    """The function may change its batch, then run out of memory and be called again with half."""
    return (
        {name: array.copy() for name, array in data.items()}
        if isinstance(data, dict)
        else data.copy()
    )


def _load(worker: WorkerSpec) -> Callable[[Any], Any]:
    target, name = _names(worker)
    if _is_file(target):
        module = _import_file(worker.path(target))
    else:
        sys.path.insert(0, worker.directory)
        module = importlib.import_module(target)
    if not hasattr(module, name):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise UsageError(
            f"--python: {target} has no {name}. It defines {', '.join(defined) or 'no function'}."
        )
    found = getattr(module, name)
    call: Callable[[Any], Any] = found() if isinstance(found, type) else found
    if not callable(call):
        raise UsageError(f"--python: {name} must be a function, or a class with __call__.")
    return call


def _import_file(path: Path) -> ModuleType:
    """As `python FILE` would run it, but not as __main__."""
    name = path.stem if path.stem not in sys.modules else f"worker_{path.stem}"
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv[:] = [str(path)]
    # Compiled afresh: cached bytecode misses an edit of the same length within one second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _source_file(worker: WorkerSpec) -> Path:
    """The source of a --python worker, found without running any of it."""
    target, _ = _names(worker)
    if _is_file(target):
        if not worker.path(target).is_file():
            raise UsageError(f"--python: the file {worker.path(target)} does not exist.")
        return worker.path(target)
    top, *inner = target.split(".")
    found = PathFinder.find_spec(top, [worker.directory, *sys.path])
    if found is None and top.isidentifier():
        found = importlib.util.find_spec(top)
    for name in inner:
        places = list(found.submodule_search_locations or ()) if found else []
        found = PathFinder.find_spec(name, places)
    if found is None or not found.has_location or not found.origin:
        raise UsageError(
            f"--python: there is no module {target} in {worker.directory} or in the environment "
            "that gpushard is installed in. For a file, write FILE.py:NAME."
        )
    return Path(found.origin)


def _names(worker: WorkerSpec) -> tuple[str, str]:
    """The file or module, and the function or class in it."""
    target, _, name = (worker.options(PythonOptions).python or "").rpartition(":")
    return target, name


def _is_file(target: str) -> bool:
    return target.endswith(".py") or os.sep in target
