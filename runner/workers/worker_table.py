"""The table of worker kinds and their options. To add a kind, write a module and add a row here.

The flags that select the existing kinds are declared with `changes_results=False`. Each kind's
module instead adds what really matters to the identity, such as a file's content but not its name.
"""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from gpushard.base import UsageError, flags
from gpushard.base.flags import Flag, Options
from gpushard.base.json_types import JsonObject
from gpushard.job import Job, WorkerSpec
from gpushard.job.worker_spec import WorkerOptions
from gpushard.models import model_table
from gpushard.models.deepsignal.options import ExtractOptions, ReadOptions
from gpushard.models.options import ColumnOptions, FeedingOptions
from gpushard.runner.workers.command.options import CommandOptions
from gpushard.runner.workers.context import Context, Worker
from gpushard.runner.workers.description import Description
from gpushard.runner.workers.discovery.words import Discovered
from gpushard.runner.workers.python.options import CodeOptions, PythonOptions


class WorkerModule(Protocol):
    """The functions that the module of a worker kind must define."""

    def describe(self, worker: WorkerSpec) -> Description:
        """Return the facts that follow from the worker's options alone."""

    def files(self, worker: WorkerSpec, *, look_up: bool) -> Discovered:
        """Return the files that the worker's results depend on. Raise if the worker cannot start.

        If `look_up` is False, leave out the files that `Description.looked_up` names.
        """

    def start(self, context: Context) -> Worker:
        """Load the worker. This function is called in the worker's own process."""


@dataclass(frozen=True)
class WorkerKind:
    """One row of the table of worker kinds."""

    #: The kind's name in messages. It is part of every identity too, so it must never change.
    title: str
    #: The kind's groups of options. The first flag of the first group selects the kind.
    options: tuple[type[Options], ...]
    #: Imports and returns the kind's module.
    module: Callable[[], WorkerModule]
    #: If False, the worker is started again for each shard, and each start has its own log.
    stays_loaded: bool = True
    #: Environment variables to set in the worker's process, unless the user has set them.
    default_environment: Mapping[str, str] = field(default_factory=dict)
    #: True if a command of its own selects the kind, so that `run` does not offer the flag.
    has_own_command: bool = False

    @property
    def selector(self) -> Flag:
        """The flag that selects this kind, such as --model."""
        return flags.declared(self.options[0])[0]

    def selector_value(self, worker: WorkerSpec) -> object:
        """Return the value that the selecting flag has in `worker`."""
        return getattr(worker.options(self.options[0]), self.selector.name)


def _model() -> WorkerModule:
    from gpushard.runner.workers import model_worker

    return model_worker


def _python() -> WorkerModule:
    from gpushard.runner.workers.python import python_worker

    return python_worker


def _command() -> WorkerModule:
    from gpushard.runner.workers.command import command_worker

    return command_worker


def _extract() -> WorkerModule:
    from gpushard.runner.workers import extract_worker

    return extract_worker


KINDS = (
    WorkerKind(
        "--model",
        (*model_table.OPTIONS, CodeOptions),
        _model,
        # Keras locks HDF5 files. Some shared file systems reject that, and no reader needs it.
        default_environment={"HDF5_USE_FILE_LOCKING": "FALSE"},
    ),
    WorkerKind("--python", (PythonOptions, CodeOptions, ColumnOptions, FeedingOptions), _python),
    WorkerKind("a command", (CommandOptions,), _command, stays_loaded=False),
    WorkerKind("`extract`", (ExtractOptions, ReadOptions), _extract, has_own_command=True),
)
#: Every group of options that belongs to a worker, each listed once.
OPTIONS: tuple[type[Options], ...] = (
    *dict.fromkeys(group for kind in KINDS for group in kind.options),
    WorkerOptions,
)


def is_selected(worker: WorkerSpec) -> bool:
    """Return whether the user gave any flag that selects a kind of worker."""
    return any(kind.selector_value(worker) != kind.selector.default for kind in KINDS)


def kind_of(worker: WorkerSpec) -> WorkerKind:
    """Return the worker's kind.

    Raise UsageError if the flags select no kind or several, or if a flag belongs to another kind.
    """
    selected = [
        kind for kind in KINDS if kind.selector_value(worker) not in (kind.selector.default, "")
    ]
    if len(selected) != 1:
        selectors = [kind.selector for kind in KINDS if not kind.has_own_command]
        usages = [f"{selector.spelled} {selector.value.metavar}" for selector in selectors]
        raise UsageError(f"Name exactly one worker: {', '.join(usages[:-1])}, or {usages[-1]}.")
    kind = selected[0]
    if inapplicable := flags.find_inapplicable(worker.groups, (WorkerOptions, *kind.options)):
        flag, group = inapplicable
        titles = " or ".join(other.title for other in KINDS if group in other.options)
        if group is CodeOptions:
            titles = "--python or --prepare"
        raise UsageError(f"{flag.spelled} applies only to {titles}.")
    if worker.common.skip_bad and not kind.stays_loaded:
        raise UsageError("--skip-bad applies only to --model or --python.")
    if worker.common.prepare_workers and not kind.stays_loaded:
        raise UsageError("--prepare-workers applies only to --model or --python.")
    return kind


def describe(worker: WorkerSpec) -> Description:
    """Return the facts that follow from the worker's options alone."""
    return kind_of(worker).module().describe(worker)


def label(worker: WorkerSpec) -> str:
    """Return the arguments that name the worker on a command line, such as "--model net.onnx"."""
    kind = kind_of(worker)
    if kind.has_own_command:
        return kind.selector.name
    value = kind.selector_value(worker)
    arguments = value if isinstance(value, tuple) else [str(value)]
    return shlex.join([kind.selector.spelled, *arguments])


def restore(saved: JsonObject, job: Job | None = None) -> WorkerSpec:
    """Rebuild a worker from its saved JSON. A pickled function is looked for in `job`'s folder."""
    return replace(WorkerSpec.from_json(saved, OPTIONS), job=job)
