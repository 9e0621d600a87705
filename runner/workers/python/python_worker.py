"""The worker kind for --python: find the files that a function or class needs, and load it.

`describe`, `files` and `start` implement `worker_table.WorkerModule`. In `--python TARGET:NAME`,
the target is a file, a module, or the digest of a function that is saved in the job folder.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.machinery import PathFinder
from pathlib import Path

from gpushard.base import UsageError
from gpushard.interfaces.engine import EngineFactory
from gpushard.job import WorkerSpec
from gpushard.job.dependencies import Dependency, Role
from gpushard.job.result_details import TableForm
from gpushard.job.watching import Watch
from gpushard.models.options import ColumnOptions
from gpushard.runner.workers import loaded_worker
from gpushard.runner.workers.context import Context, Worker
from gpushard.runner.workers.description import Description
from gpushard.runner.workers.discovery import command_files, imports
from gpushard.runner.workers.discovery.words import Discovered, path_candidates
from gpushard.runner.workers.guest import loading, writes
from gpushard.runner.workers.python import functions, interpreter, params
from gpushard.runner.workers.python.interpreter import OtherInterpreter
from gpushard.runner.workers.python.options import PythonOptions
from gpushard.runner.workers.python.python_engine import PythonEngine

#: The name of the dependency for the file that defines the worker.
_SCRIPT = "the script"


def describe(worker: WorkerSpec) -> Description:
    """Return the worker's description, whose identity entries depend on the kind of target."""
    target, name = _target_and_name(worker)
    has_other_interpreter = bool(worker.options(PythonOptions).interpreter)
    identity_arguments = {"the function": name}
    looked_up = None
    if digest := functions.digest_in(target):
        if has_other_interpreter:
            raise UsageError("With --interpreter, name the worker as FILE.py:NAME or MODULE:NAME.")
        identity_arguments["its code with what it captures"] = digest
    elif not loading.is_file(target):
        if has_other_interpreter:  # Only that interpreter can tell which file the module is.
            identity_arguments["the module"] = target
        else:
            looked_up = _SCRIPT
    return Description(identity_arguments, looked_up=looked_up, text_form=TableForm.LINES)


def files(worker: WorkerSpec, *, look_up: bool) -> Discovered:
    """Return the worker's source files, and the strings in its parameters that may be paths."""
    options = worker.options(PythonOptions)
    target, _ = _target_and_name(worker)
    dependencies: list[Dependency] = []
    words: list[str] = []
    for value in params.to_keywords(options.params).values():
        words += _possible_paths(value)
    if options.interpreter and look_up:
        launcher = _launcher_files(worker, options.interpreter)
        dependencies += launcher.files
        words += launcher.words
    if saved_path := _saved_function_path(worker):
        metadata = functions.read_metadata(saved_path)
        dependencies += imports.user_modules(map(Path, metadata["modules"]), worker)
        words += metadata.get("files", ())
    elif options.interpreter and not loading.is_file(target):
        sources = imports.source_files(target, imports.search_path(Path(worker.directory)))
        dependencies += imports.user_modules(sources, worker)
    elif look_up or not describe(worker).looked_up:
        script = _find_source_file(worker)
        dependencies.append(Dependency.from_paths(_SCRIPT, [script]))
        dependencies += imports.imported_by(script, worker)
    return Discovered(dependencies, words)


def start(context: Context) -> Worker:
    """Load the user's function or class, in this process or in the other interpreter."""
    loading.keep_freed_memory()
    notes: list[str] = []
    worker = loaded_worker.start(context, partial(_load, context.watch, notes))
    notes.append(worker.note)
    worker.note = "\n".join(note for note in notes if note)
    return worker


def _launcher_files(worker: WorkerSpec, command_line: str) -> Discovered:
    """Return the files that --interpreter names. They are watched, but are not in the identity."""
    launcher = command_files.find(worker, interpreter.command(worker, command_line), look_up=True)
    return Discovered([replace(file, role=Role.CODE) for file in launcher.files], launcher.words)


def _possible_paths(value: object) -> Iterator[str]:
    """Yield everything that could be a path in a parameter's value, at any depth."""
    if isinstance(value, str):
        yield from path_candidates(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _possible_paths(item)
    elif isinstance(value, dict):
        yield from _possible_paths(list(value.items()))


def _load(watch: Watch, notes: list[str], worker: WorkerSpec) -> EngineFactory:
    """Start observing the worker's writes, and load it. Add messages for the user to `notes`."""
    options = worker.options(PythonOptions)
    keywords = params.to_keywords(options.params)
    data_paths = [file.paths[0] for file in watch.expected.files if file.role is Role.DATA]
    watched_paths = [*data_paths, *watch.expected.absent.values()]

    @cache  # Each file needs to be marked only once.
    def on_write(path: str) -> None:
        watch.mark_written(watch.expected.names_of([path]))

    if not options.interpreter:
        writes.observe(watched_paths, on_write)
        return partial(PythonEngine, worker, _load_in_this_process(worker, keywords, notes))
    target, name = _target_and_name(worker)
    other_interpreter = OtherInterpreter(
        worker,
        options.interpreter,
        on_write,
        target=target,
        name=name,
        params=keywords,
        watched=watched_paths,
        watches_order=bool(worker.options(ColumnOptions).keep_columns),
    )
    return partial(PythonEngine, worker, other_interpreter)


def _load_in_this_process(
    worker: WorkerSpec, keywords: dict[str, object], notes: list[str]
) -> Callable[..., object]:
    """Import or unpickle the worker, and bind its parameters. Add any warning to `notes`."""
    target, name = _target_and_name(worker)
    saved_path = _saved_function_path(worker)
    try:
        if saved_path:
            function_or_class = functions.load(saved_path)
            notes.append(functions.state_warning(saved_path))
        else:
            function_or_class = loading.import_object(target, name, worker.directory)
        return loading.bind(function_or_class, name, keywords)
    except loading.MisnamedError as error:
        raise UsageError(str(error)) from None


def _saved_function_path(worker: WorkerSpec) -> Path | None:
    """Return the file in the job folder that holds a pickled worker, or None for other workers."""
    target, _ = _target_and_name(worker)
    digest = functions.digest_in(target)
    if digest and worker.job:
        return worker.job.function(digest)
    return None


def _find_source_file(worker: WorkerSpec) -> Path:
    """Return the file of a target that is a file or a module, without running any of its code."""
    target, _ = _target_and_name(worker)
    if loading.is_file(target):
        path = worker.path(target)
        if not path.is_file():
            raise UsageError(f"--python: the file {path} does not exist.")
        return path
    # The dotted name is resolved step by step, because importlib would run the parent packages.
    top_name, *inner_names = target.split(".")
    spec = PathFinder.find_spec(top_name, [worker.directory, *sys.path])
    if spec is None and top_name.isidentifier():
        spec = importlib.util.find_spec(top_name)
    for name in inner_names:
        if spec is None:
            break
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    if spec is None or not spec.has_location or not spec.origin:
        raise UsageError(
            f"--python: there is no module {target} in {worker.directory} or in the environment "
            "that gpushard is installed in. To name a file, use FILE.py:NAME."
        )
    return Path(spec.origin)


def _target_and_name(worker: WorkerSpec) -> tuple[str, str]:
    """Split the value of --python into its target, and the name of the function or class."""
    value = worker.options(PythonOptions).python or ""
    target, _, name = value.rpartition(":")
    return target, name
