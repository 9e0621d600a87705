"""The --python worker: import a user's function or class, and take its results."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from gpushard.base.errors import AttemptError, UsageError
from gpushard.interfaces.engine import (
    ArrayResults,
    BatchResults,
    Engine,
    TextResults,
    nan_error,
    refuse_nan,
    take_tile,
)
from gpushard.interfaces.source import Batch, Source
from gpushard.job.worker_spec import WorkerSpec, names_file


class Function(Engine):
    def __init__(self, worker: WorkerSpec, source: Source) -> None:
        self._worker = worker
        self._source = source
        self._call = _load(worker)

    def batches(self, index: int, size: int) -> Iterator[Batch]:
        return self._source.batches(index, size)

    def compute(self, batch: Batch, size: int) -> BatchResults:
        """Results are taken at once, as the function may reuse their buffer in its next call."""
        returned = self._call(batch.data if batch.fit else _copy(batch.data))
        if batch.fit:
            import numpy as np

            return take_tile(np.asarray(returned), batch, self._worker.allow_nan)
        if isinstance(returned, Mapping) or hasattr(returned, "__array__"):
            return self._arrays(returned, batch)
        if isinstance(returned, str | bytes | Set) or not isinstance(returned, Iterable):
            raise AttemptError(
                f"{self._worker.python} returned {type(returned).__name__}. It is called with a "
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
                f"{self._worker.python} returned arrays of shapes {shapes}; "
                "each must have one entry for each record along its first axis"
            )
        for array in () if self._worker.allow_nan else arrays.values():
            refuse_nan(array, batch)
        return ArrayResults(arrays, shapes[0][0])

    def _line(self, result: Any, batch: Batch, at: int) -> str:
        line = result if type(result) is str else "\t".join(self._cells(result, batch, at))
        if line.endswith("\n"):
            line = line[:-1]
        if "\n" in line and not self._source.multiline and self._worker.expect in (None, "rows"):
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
        elif value != value and not self._worker.allow_nan:
            raise nan_error(batch, at)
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
    target, _, name = (worker.python or "").rpartition(":")
    if names_file(target):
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
