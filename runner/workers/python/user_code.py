"""Identify, find and load a user's Python function or class, which is a worker or a preparer.

In `TARGET:NAME`, the target is a file, a module, or the digest of a function that is saved in the
job folder.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from gpushard.base import UsageError
from gpushard.job import WorkerSpec
from gpushard.job.dependencies import Dependency, Role
from gpushard.job.watching import Watch
from gpushard.models.options import FeedingOptions
from gpushard.runner.workers import guest_process
from gpushard.runner.workers.description import Description
from gpushard.runner.workers.discovery import command_files, imports
from gpushard.runner.workers.discovery.words import Discovered, path_candidates
from gpushard.runner.workers.guest import loading
from gpushard.runner.workers.guest_process import GuestSpec
from gpushard.runner.workers.python import functions, params
from gpushard.runner.workers.python.options import CodeOptions, PythonOptions


@dataclass(frozen=True)
class Purpose:
    """What a function is for. The names are part of the identity, so they must never change."""

    flag: str
    #: The identity's entries for the function's name, its digest, and its module.
    name_key: str
    digest_key: str
    module_key: str
    #: The name of the dependency for the file that defines the function.
    script: str
    #: Added to the names of imported modules, as two scripts may each have their own utils.py.
    module_suffix: str


WORKER = Purpose(
    flag="--python",
    name_key="the function",
    digest_key="its code with what it captures",
    module_key="the module",
    script="the script",
    module_suffix="",
)
PREPARER = Purpose(
    flag="--prepare",
    name_key="the preparer",
    digest_key="the preparer's code with what it captures",
    module_key="the preparer's module",
    script="the preparer's script",
    module_suffix=" (which the preparer imports)",
)


@dataclass(frozen=True)
class UserFunction:
    """A function or class that a flag of the worker names."""

    worker: WorkerSpec
    purpose: Purpose
    target: str
    name: str

    @property
    def interpreter(self) -> str | None:
        """The value of --interpreter."""
        return self.worker.options(CodeOptions).interpreter

    @property
    def saved_path(self) -> Path | None:
        """The file in the job folder that holds a pickled function, or None for other targets."""
        digest = functions.digest_in(self.target)
        if digest and self.worker.job:
            return self.worker.job.function(digest)
        return None

    @property
    def is_module(self) -> bool:
        """Whether the target is a module, which is found through a search path."""
        return not functions.digest_in(self.target) and not loading.is_file(self.target)


def find(worker: WorkerSpec, purpose: Purpose) -> UserFunction | None:
    """Return the worker's function for the purpose, or None if the worker has none."""
    if purpose is WORKER:
        value = worker.options(PythonOptions).python
    else:
        value = worker.options(FeedingOptions).prepare
    if not value:
        return None
    target, _, name = value.rpartition(":")
    return UserFunction(worker, purpose, target, name)


def _find_all(worker: WorkerSpec) -> list[UserFunction]:
    found = (find(worker, purpose) for purpose in (WORKER, PREPARER))
    return [function for function in found if function]


def describe(worker: WorkerSpec) -> Description:
    """Return a description that has the identity's entries for the worker's Python functions."""
    from_sheet = params.names_from_sheet(worker.options(CodeOptions).params)
    if from_sheet and not find(worker, WORKER):
        raise UsageError(f"--param {from_sheet[0]} comes from the sheet, so it needs --python.")
    arguments = {}
    looked_up = []
    for function in _find_all(worker):
        purpose = function.purpose
        arguments[purpose.name_key] = function.name
        if digest := functions.digest_in(function.target):
            if function.interpreter:
                raise UsageError(
                    f"With --interpreter, give {purpose.flag} as FILE.py:NAME or MODULE:NAME."
                )
            arguments[purpose.digest_key] = digest
        elif function.is_module and function.interpreter:
            # Only that interpreter can tell which file the module is.
            arguments[purpose.module_key] = function.target
        elif function.is_module:
            looked_up.append(purpose.script)
    return Description(arguments, looked_up=tuple(looked_up))


def files(worker: WorkerSpec, *, look_up: bool) -> Discovered:
    """Return the functions' source files, and the strings that they use that may be paths."""
    options = worker.options(CodeOptions)
    dependencies: list[Dependency] = []
    words: list[str] = []
    for value in params.to_keywords(options.params).values():
        words += _possible_paths(value)
    if options.interpreter and look_up:
        launcher = _launcher_files(worker, options.interpreter)
        dependencies += launcher.files
        words += launcher.words
    for function in _find_all(worker):
        sources = _source_files(function, look_up=look_up)
        for file in sources.files:
            suffix = function.purpose.module_suffix if file.role is Role.CODE else ""
            dependencies.append(replace(file, name=file.name + suffix))
        words += sources.words
    return Discovered(dependencies, words)


def saved_functions(worker: WorkerSpec) -> list[Dependency]:
    """Return the pickles of the functions that were given as objects."""
    paths = (function.saved_path for function in _find_all(worker))
    return [Dependency.from_paths(path.name, [path]) for path in paths if path]


def guest_spec(function: UserFunction, watch: Watch) -> GuestSpec:
    """Describe a guest that loads the function."""
    worker = function.worker
    saved_path = function.saved_path
    settings = {
        "flag": function.purpose.flag,
        "target": function.target,
        "name": function.name,
        "saved": str(saved_path or ""),
        "saved_by": functions.__name__,
        "params": params.to_keywords(worker.options(CodeOptions).params),
        "params_from_sheet": params.names_from_sheet(worker.options(CodeOptions).params),
        "shares_params": shares_params(worker),
        "more_paths": preparer_paths(worker),
    }
    return GuestSpec(
        worker, function.interpreter, settings, watched_paths(watch), write_marker(watch)
    )


def preparer_spec(worker: WorkerSpec, watch: Watch) -> GuestSpec | None:
    """Describe a guest that loads the function of --prepare. Return None without that flag."""
    preparer = find(worker, PREPARER)
    return guest_spec(preparer, watch) if preparer else None


def shares_params(worker: WorkerSpec) -> bool:
    """Return whether --param is for two functions, each of which takes the names that it has."""
    return len(_find_all(worker)) > 1


def check_params_taken(worker: WorkerSpec, taken: Sequence[str]) -> None:
    """Raise UsageError for a parameter that neither the worker nor the preparer has taken."""
    for name in params.to_keywords(worker.options(CodeOptions).params):
        if name not in taken:
            names = " nor ".join(function.name for function in _find_all(worker))
            raise UsageError(f"--param {name}: neither {names} has a parameter of that name.")


def preparer_paths(worker: WorkerSpec) -> list[str]:
    """Return the folders that a worker needs on its import path to unpickle prepared records."""
    preparer = find(worker, PREPARER)
    if preparer is None or preparer.saved_path:
        return []
    if preparer.is_module:
        return [worker.directory]
    return [str(worker.path(preparer.target).resolve().parent)]


def watched_paths(watch: Watch) -> list[str]:
    """Return the paths whose writes by the user's code must be noticed."""
    data_paths = [file.paths[0] for file in watch.expected.files if file.role is Role.DATA]
    return [*data_paths, *watch.expected.absent.values()]


def write_marker(watch: Watch) -> Callable[[str], None]:
    """Return a function that records that the user's code writes the file at a path."""

    @cache  # Each file needs to be marked only once.
    def mark(path: str) -> None:
        watch.mark_written(watch.expected.names_of([path]))

    return mark


def _source_files(function: UserFunction, *, look_up: bool) -> Discovered:
    worker = function.worker
    if saved_path := function.saved_path:
        metadata = functions.read_metadata(saved_path)
        modules = imports.user_modules(map(Path, metadata["modules"]), worker)
        return Discovered(list(modules), metadata.get("files", ()))
    if function.is_module and function.interpreter:
        sources = imports.source_files(function.target, imports.search_path(Path(worker.directory)))
        return Discovered(list(imports.user_modules(sources, worker)))
    if function.is_module and not look_up:
        return Discovered([])
    script = _find_source_file(function)
    script_file = Dependency.from_paths(function.purpose.script, [script])
    return Discovered([script_file, *imports.imported_by(script, worker)])


def _launcher_files(worker: WorkerSpec, command_line: str) -> Discovered:
    """Return the files that --interpreter names. They are watched, but are not in the identity."""
    launcher = command_files.find(worker, guest_process.command(worker, command_line), look_up=True)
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


def _find_source_file(function: UserFunction) -> Path:
    """Return the file of a target that is a file or a module, without running any of its code."""
    worker = function.worker
    target = function.target
    flag = function.purpose.flag
    if loading.is_file(target):
        path = worker.path(target)
        if not path.is_file():
            raise UsageError(f"{flag}: the file {path} does not exist.")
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
            f"{flag}: there is no module {target} in {worker.directory} or in the environment "
            "that gpushard is installed in. To name a file, use FILE.py:NAME."
        )
    return Path(spec.origin)
