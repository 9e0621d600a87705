"""The --python worker: import a user's function or class, and name the files that it needs."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gpushard.base import UsageError
from gpushard.interfaces.engine import Loaded
from gpushard.job import WorkerSpec
from gpushard.job.dependencies import Dependency, Role
from gpushard.job.result_details import TableForm
from gpushard.job.watching import Watch
from gpushard.models.options import ColumnOptions
from gpushard.runner.workers import resident
from gpushard.runner.workers.context import Context, Worker
from gpushard.runner.workers.description import Description
from gpushard.runner.workers.discovery import command_files, imports
from gpushard.runner.workers.discovery.words import Discovered, parts
from gpushard.runner.workers.guest import loading, writes
from gpushard.runner.workers.python import functions, interpreter, params
from gpushard.runner.workers.python.interpreter import Guest
from gpushard.runner.workers.python.options import PythonOptions
from gpushard.runner.workers.python.python_engine import PythonEngine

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


def files(worker: WorkerSpec, *, look_up: bool) -> Discovered:
    options, target = worker.options(PythonOptions), _names(worker)[0]
    found: list[Dependency] = []
    words = list(_texts_in(list(params.values(options.params).values())))
    if options.interpreter and look_up:
        launcher = _launcher_files(worker, options.interpreter)
        found += launcher.files
        words += launcher.words
    if saved := _saved(worker):
        about = functions.about(saved)
        found += imports.own_files(map(Path, about["modules"]), worker)
        words += about.get("files", ())
    elif options.interpreter and not loading.is_file(target):
        sources = imports.source_of(target, imports.search_path(worker.path("")))
        found += imports.own_files(sources, worker)
    elif look_up or not describe(worker).looked_up:
        script = _source_file(worker)
        found += [Dependency.of(_SCRIPT, [script]), *imports.watched(script, worker)]
    return Discovered(found, words)


def _launcher_files(worker: WorkerSpec, named: str) -> Discovered:
    """Return what the command line of --interpreter names. None of it is part of the identity."""
    launcher = command_files.find(worker, interpreter.command(worker, named), look_up=True)
    return Discovered([replace(file, role=Role.CODE) for file in launcher.files], launcher.words)


def _texts_in(value: object) -> Iterator[str]:
    """Yield every text in a parameter's value, at any depth."""
    if isinstance(value, str):
        yield from parts(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        yield from _texts_in(list(value.items()))


def start(context: Context) -> Worker:
    loading.keep_freed_memory()
    notes: list[str] = []
    worker = resident.start(context, partial(_loaded, context.watch, notes))
    worker.note = "\n".join(filter(None, [*notes, worker.note]))
    return worker


def _loaded(watch: Watch, notes: list[str], worker: WorkerSpec) -> Loaded:
    own = worker.options(PythonOptions)
    (target, name), arguments = _names(worker), params.values(own.params)
    data = [file.paths[0] for file in watch.expected.files if file.role is Role.DATA]
    watched = [*data, *watch.expected.absent.values()]

    @cache
    def on_write(path: str) -> None:
        watch.mark_written(watch.expected.names_of([path]))

    if not own.interpreter:
        writes.observe(watched, on_write)
        return partial(PythonEngine, worker, _load(worker, arguments, notes))
    guest = Guest(
        worker,
        own.interpreter,
        on_write,
        target=target,
        name=name,
        params=arguments,
        watched=watched,
        watches_order=bool(worker.options(ColumnOptions).keep_columns),
    )
    return partial(PythonEngine, worker, guest)


def _load(worker: WorkerSpec, arguments: dict[str, Any], notes: list[str]) -> Callable[[Any], Any]:
    """Messages for the user are added to `notes`."""
    (target, name), saved = _names(worker), _saved(worker)
    try:
        if saved:
            found = functions.load(saved)
            notes.append(functions.state_warning(saved))
        else:
            found = loading.find(target, name, worker.directory)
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
