"""The --python worker: import a user's function or class, and take its results."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from gpushard.base import AttemptError, UsageError
from gpushard.interfaces import engine
from gpushard.interfaces.columns import Columns, Kept
from gpushard.interfaces.engine import ArrayResults, BatchResults, Engine, NoResults
from gpushard.interfaces.source import Batch, Rows, Source
from gpushard.job import WorkerSpec
from gpushard.models.options import ColumnOptions
from gpushard.runner.workers import imports, resident
from gpushard.runner.workers.attempt import Context, Worker
from gpushard.runner.workers.files import WorkerFile
from gpushard.runner.workers.kinds import Description, PythonOptions
from gpushard.runner.workers.returned_rows import RowTaker

_SCRIPT = "the script"
_COLUMN_BATCH = 4096  # a row of numbers is small, and each call has its cost


def describe(worker: WorkerSpec) -> Description:
    target, name = _names(worker)
    return Description({"the function": name}, looked_up=None if _is_file(target) else _SCRIPT)


def files(worker: WorkerSpec, *, look_up: bool) -> Iterator[WorkerFile]:
    if look_up or not describe(worker).looked_up:
        script = _source_file(worker)
        yield WorkerFile.of(_SCRIPT, [script])
        yield from imports.watched(script, worker)


def start(context: Context) -> Worker:
    _keep_freed_memory()
    return resident.start(context, Function)


def _keep_freed_memory() -> None:
    """Spare NumPy's temporary arrays a page fault for each 4 kB in every batch.

    Once glibc has freed a block, it reuses memory for blocks up to that size, and no longer gives
    it back to the kernel each time. See M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(16 << 20)


class Function(Engine):
    def __init__(self, worker: WorkerSpec, source: Source) -> None:
        self._name = ":".join(_names(worker))
        self._allow_nan = worker.common.allow_nan
        self._rows = RowTaker(source, worker.common.expect in (None, "rows"), self._allow_nan)
        self._read: Callable[[int, int], Iterator[Batch]] = source.batches
        self._kept: list[str] = []
        self._columns = _columns(worker, source)
        if columns := self._columns:
            options = worker.options(ColumnOptions)
            self._kept = columns.select(options.keep_columns, "--keep-columns")
            given = columns.select(options.columns, "--columns") or list(columns.shown)
            self._read = partial(columns.typed, given=given, kept=self._kept)
            self.default_batch_size = _COLUMN_BATCH
        self._call = _load(worker)

    def batches(self, index: int, size: int) -> Iterator[Batch]:
        return self._read(index, size)

    def compute(self, batch: Batch, size: int) -> BatchResults:
        """Results are taken at once, as the function may reuse their buffer in its next call."""
        returned = self._call(batch.data if batch.fit else _copy(batch.data))
        if batch.fit:
            import numpy as np

            return engine.take_tile(np.asarray(returned), batch, self._allow_nan)
        if (
            isinstance(returned, Mapping)
            or hasattr(returned, "__array__")
            or hasattr(returned, "columns")
        ):
            from gpushard.runner.workers import returned_columns

            return self._with_kept(returned_columns.of_table(returned), batch)
        if isinstance(returned, str | bytes | Set) or not isinstance(returned, Iterable):
            raise AttemptError(
                f"{self._name} returned {type(returned).__name__}. It is called with a batch, and "
                "must return one result for each record, an array, a dict of arrays, or a table"
            )
        # A generator may yield one list again and again, so each is copied as it comes.
        results = returned if isinstance(returned, list) else list(map(_snapshot, returned))
        filled = [result for result in results if result is not None]
        are_dicts = bool(filled) and all(isinstance(result, Mapping) for result in filled)
        if not (are_dicts or (self._kept and results)):
            return self._rows.take(results, batch) if filled else NoResults(len(results))
        from gpushard.runner.workers import returned_columns

        if not filled:
            return self._with_kept(ArrayResults({}, len(results)), batch)
        take = returned_columns.of_dicts if are_dicts else returned_columns.of_rows
        return self._with_kept(take(results), batch)

    def _with_kept(self, results: ArrayResults, batch: Batch) -> ArrayResults:
        for column in () if self._allow_nan else results.columns.values():
            engine.refuse_nan(column, batch)
        if not self._columns:
            return results
        if self._kept and results.count != batch.count:
            raise AttemptError(
                f"{self._name} gave {results.count:,} results for {batch.count:,} records, from "
                f"{batch.locate(0)}. With --keep-columns it must give one for each, or None"
            )
        kept = {
            f"input_{name}" if name in results.columns else name: batch.data[Kept(name)]
            for name in self._kept
        }
        header = self._columns.has_header or (results.header and not self._kept)
        return ArrayResults(kept | results.columns, results.count, header, as_table=True)


def _columns(worker: WorkerSpec, source: Source) -> Columns | None:
    """None if the worker is to get the records as they are."""
    options = worker.options(ColumnOptions)
    if not (options.columns or options.keep_columns or source.is_columnar):
        return None
    if not (columns := source.as_columns(allow_nan=True)):
        raise UsageError("--columns and --keep-columns need an input that is a table, or arrays.")
    if not options.columns and isinstance(source, Rows):
        raise UsageError(
            "--keep-columns needs --columns here, to say which the worker gets in place of the "
            "lines. For all of them, say --columns 1-."
        )
    return columns


def _copy(data: Any) -> Any:
    """The function may change its batch, then run out of memory and be called again with half."""
    if not isinstance(data, dict):
        return data.copy()
    return {name: array.copy() for name, array in data.items() if not isinstance(name, Kept)}


def _snapshot(result: Any) -> Any:
    return result.copy() if hasattr(result, "copy") else result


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
