"""The --python worker: import a user's function or class, and take its results."""

import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gpushard.base import AttemptError, UsageError
from gpushard.interfaces import engine
from gpushard.interfaces.columns import Columns, Kept, without_kept
from gpushard.interfaces.engine import ArrayResults, BatchResults, Engine, Loaded, NoResults
from gpushard.interfaces.source import Batch, Rows, Source
from gpushard.job import WorkerSpec
from gpushard.models.options import ColumnOptions
from gpushard.runner.workers import command_words, functions, imports, interpreter, params, resident
from gpushard.runner.workers.attempt import Context, Worker
from gpushard.runner.workers.files import WorkerFile
from gpushard.runner.workers.guest import loading
from gpushard.runner.workers.interpreter import Guest
from gpushard.runner.workers.kinds import Description, PythonOptions
from gpushard.runner.workers.naming import Naming
from gpushard.runner.workers.returned_rows import RowTaker

_SCRIPT = "the script"
_COLUMN_BATCH = 4096  # a row of numbers is small, and each call has its cost


def describe(worker: WorkerSpec) -> Description:
    (target, name), guest = _names(worker), worker.options(PythonOptions).interpreter
    if digest := functions.digest_in(target):
        if guest:
            raise UsageError("With --interpreter, name the worker as FILE.py:NAME or MODULE:NAME.")
        return Description({"the function": name, "its code with what it captures": digest})
    if loading.is_file(target):
        return Description({"the function": name})
    if guest:
        return Description({"the function": name, "the module": target})
    return Description({"the function": name}, looked_up=_SCRIPT)


def files(worker: WorkerSpec, *, look_up: bool) -> Iterator[WorkerFile]:
    options = worker.options(PythonOptions)
    if options.interpreter and look_up:
        interpreter.command(worker, options.interpreter)
    if saved := _saved(worker):
        about = functions.about(saved)
        yield from imports.own_files(map(Path, about["modules"]), worker)
        for word in about.get("files", ()):
            yield from command_words.data_files(word, worker)
    elif options.interpreter and not loading.is_file(_names(worker)[0]):
        yield from imports.own_files(
            imports.source_of(_names(worker)[0], [worker.path("")]), worker
        )
    elif look_up or not describe(worker).looked_up:
        script = _source_file(worker)
        yield WorkerFile.of(_SCRIPT, [script])
        yield from imports.watched(script, worker)
    for value in params.values(options.params).values():
        for word in value if isinstance(value, list) else [value]:
            yield from command_words.data_files(word, worker) if isinstance(word, str) else ()


def start(context: Context) -> Worker:
    loading.keep_freed_memory()
    return resident.start(context, _loaded)


def _loaded(worker: WorkerSpec) -> Loaded:
    own = worker.options(PythonOptions)
    (target, name), arguments = _names(worker), params.values(own.params)
    if not own.interpreter:
        return partial(Function, worker, _load(worker, arguments), None)
    guest = Guest(worker, own.interpreter, target=target, name=name, params=arguments)
    return partial(Function, worker, guest.call, guest)


class Function(Engine):
    def __init__(
        self, worker: WorkerSpec, call: Callable[[Batch], Any], guest: Guest | None, source: Source
    ) -> None:
        self._call = call
        self._guest = guest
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
        self._naming = Naming()

    def batches(self, index: int, size: int) -> Iterator[Batch]:
        batches = self._read(index, size)
        return self._guest.expecting(batches, size) if self._guest else batches

    def compute(self, batch: Batch, size: int) -> BatchResults:
        """Results are taken at once, as the function may reuse their buffer in its next call."""
        returned = self._call(batch)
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

    def names_records(self, batch: Batch, results: BatchResults) -> bool:
        return self._naming.seen(batch, results)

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


def _copy(batch: Batch) -> Any:
    """The function may change its batch, then fail and be called again with half."""
    data = without_kept(batch.data)
    if batch.fit:
        return data
    return (
        {name: one.copy() for name, one in data.items()} if isinstance(data, dict) else data.copy()
    )


def _snapshot(result: Any) -> Any:
    return result.copy() if hasattr(result, "copy") else result


def _load(worker: WorkerSpec, arguments: dict[str, Any]) -> Callable[[Batch], Any]:
    (target, name), saved = _names(worker), _saved(worker)
    try:
        found = functions.load(saved) if saved else loading.find(target, name, worker.directory)
        function = loading.ready(found, name, arguments)
    except loading.MisnamedError as error:
        raise UsageError(str(error)) from None
    return lambda batch: function(_copy(batch))


def _saved(worker: WorkerSpec) -> Path | None:
    """Where the job keeps a worker that was given as an object."""
    digest = functions.digest_in(_names(worker)[0])
    return worker.job.function(digest) if digest and worker.job else None


def _source_file(worker: WorkerSpec) -> Path:
    """The source of a --python worker, found without running any of it."""
    target, _ = _names(worker)
    if loading.is_file(target):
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
