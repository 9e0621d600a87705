"""The --python worker: import a user's function or class, and name the files that it needs."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gpushard.base import UsageError
from gpushard.interfaces.engine import Loaded
from gpushard.job import WorkerSpec
from gpushard.job.result_details import TableForm
from gpushard.models.options import ColumnOptions
from gpushard.runner.workers import command_words, functions, imports, interpreter, params, resident
from gpushard.runner.workers.attempt import Context, Worker
from gpushard.runner.workers.files import WorkerFile
from gpushard.runner.workers.guest import loading
from gpushard.runner.workers.interpreter import Guest
from gpushard.runner.workers.kinds import Description, PythonOptions
from gpushard.runner.workers.python_engine import PythonEngine

_SCRIPT = "the script"


def describe(worker: WorkerSpec) -> Description:
    return replace(_identifying(worker), text_form=TableForm.LINES)


def _identifying(worker: WorkerSpec) -> Description:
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
        return partial(PythonEngine, worker, _load(worker, arguments))
    has_kept = bool(worker.options(ColumnOptions).keep_columns)
    guest = Guest(
        worker, own.interpreter, target=target, name=name, params=arguments, watches_order=has_kept
    )
    return partial(PythonEngine, worker, guest)


def _load(worker: WorkerSpec, arguments: dict[str, Any]) -> Callable[[Any], Any]:
    (target, name), saved = _names(worker), _saved(worker)
    try:
        found = functions.load(saved) if saved else loading.find(target, name, worker.directory)
        return loading.ready(found, name, arguments)
    except loading.MisnamedError as error:
        raise UsageError(str(error)) from None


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
