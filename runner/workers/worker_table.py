"""The table of worker kinds, with the options of each. A new kind is a module and a row here.

The flags that select the present kinds say `changes_results=False`, because their modules put what
matters of them into the identity: a file's content, for example, and not its name.
"""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from gpushard.base import UsageError, flags
from gpushard.base.flags import Flag, Options
from gpushard.job import Job, WorkerSpec
from gpushard.job.worker_spec import Saved, WorkerOptions
from gpushard.models import model_table
from gpushard.models.options import ColumnOptions
from gpushard.runner.workers.command.options import CommandOptions
from gpushard.runner.workers.context import Context, Worker
from gpushard.runner.workers.description import Description
from gpushard.runner.workers.discovery.words import Discovered
from gpushard.runner.workers.python.options import PythonOptions


class WorkerModule(Protocol):
    def describe(self, worker: WorkerSpec) -> Description: ...

    def files(self, worker: WorkerSpec, *, look_up: bool) -> Discovered:
        """The files that decide its results. A worker that cannot start is refused here.

        Without `look_up`, the file that `Description.looked_up` names is left out.
        """

    def start(self, context: Context) -> Worker:
        """Load it, in the worker's own process."""


@dataclass(frozen=True)
class WorkerKind:
    title: str  # for messages. It is part of every identity too, so it must never change.
    options: tuple[type[Options], ...]  # the first flag of the first group selects the kind
    module: Callable[[], WorkerModule]
    stays_loaded: bool = True  # if not, it starts afresh for each shard, with a log of its own
    variables: Mapping[str, str] = field(default_factory=dict)  # unless the user has set them

    @property
    def selector(self) -> Flag:
        return flags.declared(self.options[0])[0]

    def selected_by(self, worker: WorkerSpec) -> Any:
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


KINDS = (
    # Keras opens HDF5 with locks, which some shared file systems refuse and no reader needs.
    WorkerKind(
        "--model", model_table.OPTIONS, _model, variables={"HDF5_USE_FILE_LOCKING": "FALSE"}
    ),
    WorkerKind("--python", (PythonOptions, ColumnOptions), _python),
    WorkerKind("a command", (CommandOptions,), _command, stays_loaded=False),
)
#: Every group of options that belongs to a worker.
OPTIONS: tuple[type[Options], ...] = (
    *dict.fromkeys(group for kind in KINDS for group in kind.options),
    WorkerOptions,
)


def is_named(worker: WorkerSpec) -> bool:
    return any(kind.selected_by(worker) != kind.selector.default for kind in KINDS)


def kind_of(worker: WorkerSpec) -> WorkerKind:
    """Refuses a worker of no kind or several, and one that has another kind's flags."""
    found = [kind for kind in KINDS if kind.selected_by(worker) not in (kind.selector.default, "")]
    if len(found) != 1:
        *ways, last = (f"{kind.selector.spelled} {kind.selector.value.metavar}" for kind in KINDS)
        raise UsageError(f"Name exactly one worker: {', '.join(ways)}, or {last}.")
    if stray := flags.find_inapplicable(worker.groups, (WorkerOptions, *found[0].options)):
        takers = " or ".join(kind.title for kind in KINDS if stray[1] in kind.options)
        raise UsageError(f"{stray[0].spelled} applies only to {takers}.")
    if worker.common.skip_bad and not found[0].stays_loaded:
        raise UsageError("--skip-bad applies only to --model or --python.")
    return found[0]


def describe(worker: WorkerSpec) -> Description:
    return kind_of(worker).module().describe(worker)


def label(worker: WorkerSpec) -> str:
    """The words that name the worker on a command line."""
    kind = kind_of(worker)
    value = kind.selected_by(worker)
    return shlex.join(
        [kind.selector.spelled, *(value if isinstance(value, tuple) else [str(value)])]
    )


def restore(saved: Saved, job: Job | None = None) -> WorkerSpec:
    return replace(WorkerSpec.from_json(saved, OPTIONS), job=job)
