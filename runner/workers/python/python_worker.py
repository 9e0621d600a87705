"""The worker kind for --python, which calls a user's function or class with each batch.

`describe`, `files` and `start` implement `worker_table.WorkerModule`.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpushard.base import UsageError
from gpushard.job import WorkerSpec
from gpushard.job.result_details import TableForm
from gpushard.job.watching import Watch
from gpushard.models.options import ColumnOptions, FeedingOptions
from gpushard.runner.workers import loaded_worker
from gpushard.runner.workers.context import Context, Worker
from gpushard.runner.workers.description import Description
from gpushard.runner.workers.discovery.words import Discovered
from gpushard.runner.workers.feeding.preparers import start_preparers
from gpushard.runner.workers.guest import loading, writes
from gpushard.runner.workers.python import functions, params, user_code
from gpushard.runner.workers.python.interpreter import OtherInterpreter
from gpushard.runner.workers.python.options import CodeOptions, PythonOptions
from gpushard.runner.workers.python.python_engine import PythonEngine
from gpushard.runner.workers.python.user_code import UserFunction


@dataclass(frozen=True)
class _LoadedFunction:
    """The user's worker, ready to be called with batches."""

    call: Callable[..., object] | OtherInterpreter
    #: The names of the parameters that the worker took.
    param_names: Sequence[str]
    #: A warning for the user, or an empty string.
    note: str = ""


def describe(worker: WorkerSpec) -> Description:
    """Return the worker's description."""
    could_prepare = user_code.find(worker, user_code.PREPARER) is None
    returns_files = worker.options(PythonOptions).files
    if returns_files and worker.options(ColumnOptions).keep_columns:
        raise UsageError("--files makes no table, so it cannot be used with --keep-columns.")
    return replace(
        user_code.describe(worker),
        could_prepare=could_prepare,
        text_form=TableForm.FILES if returns_files else TableForm.LINES,
        writes_folders=returns_files,
    )


def files(worker: WorkerSpec, *, look_up: bool) -> Discovered:
    """Return the worker's source files, and the strings in its parameters that may be paths."""
    return user_code.files(worker, look_up=look_up)


def start(context: Context) -> Worker:
    """Load the user's function or class, in this process or in the other interpreter."""
    loading.keep_freed_memory()
    spec = context.worker
    preparer = user_code.preparer_spec(spec, context.watch)
    with (
        loaded_worker.checking_files(context),
        start_preparers(context, preparer, as_arrays=False) as preparers,
    ):
        function = _load(spec, context.watch)
        if preparers:
            taken = [*function.param_names, *preparers.wait_until_loaded()]
            user_code.check_params_taken(spec, taken)
        make_engine = partial(PythonEngine, spec, function.call)
        return loaded_worker.LoadedWorker(context, make_engine, preparers, function.note)


def _load(worker: WorkerSpec, watch: Watch) -> _LoadedFunction:
    """Start observing the worker's writes, and load the worker."""
    function = user_code.find(worker, user_code.WORKER)
    assert function
    if not function.interpreter:
        writes.observe(user_code.watched_paths(watch), user_code.write_marker(watch))
        try:
            return _load_in_this_process(function)
        except loading.MisnamedError as error:
            raise UsageError(str(error)) from None
    needs_order = (
        worker.options(ColumnOptions).keep_columns
        or worker.options(FeedingOptions).batch_budget
        or worker.options(PythonOptions).files
    )
    other_interpreter = OtherInterpreter(
        user_code.guest_spec(function, watch), watches_order=bool(needs_order)
    )
    return _LoadedFunction(other_interpreter, other_interpreter.param_names)


def _load_in_this_process(function: UserFunction) -> _LoadedFunction:
    """Import or unpickle the worker, and bind its parameters."""
    worker = function.worker
    flag = function.purpose.flag
    note = ""
    if function.saved_path:
        loaded = functions.load(function.saved_path)
        note = functions.state_warning(function.saved_path)
    else:
        loaded = loading.import_object(flag, function.target, function.name, worker.directory)
    sys.path += user_code.preparer_paths(worker)
    keywords = params.to_keywords(worker.options(CodeOptions).params)
    if user_code.shares_params(worker):
        keywords = loading.accepted_params(loaded, keywords)
    per_call = params.names_from_sheet(worker.options(CodeOptions).params)
    bound = loading.bind(flag, loaded, function.name, keywords, per_call)
    return _LoadedFunction(bound, list(keywords), note)
