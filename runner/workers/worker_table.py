"""The table of worker kinds, with the options of each. A new kind is a module and a row here.

The flags that select the present kinds say `changes_results=False`, because their modules put what
matters of them into the identity: a file's content, for example, and not its name.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Flag, Options, Value, flag
from gpushard.job import Job, WorkerSpec
from gpushard.job.result_details import TableForm
from gpushard.job.worker_spec import Saved, WorkerOptions
from gpushard.models import model_table
from gpushard.models.options import ColumnOptions
from gpushard.runner.scheduling.spans import AUTO
from gpushard.runner.workers.attempt import Context, Worker
from gpushard.runner.workers.discovery.words import Discovered
from gpushard.runner.workers.python import params


@dataclass(frozen=True)
class Description:
    """What can be told of a worker from its options alone."""

    arguments: dict[str, str] = field(default_factory=dict)  # for its identity
    looked_up: str | None = None  # the one of its files that is found through a search path
    gathers: bool = False  # whether each result is a folder of files
    header_declared: bool = False  # whether the user said how many header lines a result has
    needs_scratch: bool = False  # whether it asks for a copy of each shard
    shards_per_start: int | str | None = None  # as the user gave it
    may_span: bool = False  # whether nothing in its words ties it to single shards
    takes_words: bool = False  # whether it is started for each record
    reads_volume: bool = False  # whether it is told where a tile lies, and is not given it
    pairs_need: str | None = None  # what it lacks, if it would not get both halves of a pair
    text_form: TableForm | None = None  # what a result that is stored as text holds, if we know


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


def _command_line(flag: str, given: object) -> str | None:
    if isinstance(given, list | tuple):
        return shlex.join(map(str, given)) or None
    return flags.text(flag, given) or None


@dataclass(frozen=True)
class PythonOptions(Options):
    heading = "Worker"
    python: str | None = flag(
        Value("FILE.py:NAME", on_repeat=flags.OnRepeat.REFUSED),
        "A function or class to call with each batch.",
        changes_results=False,
    )
    params: tuple[str, ...] = flag(
        Value("NAME=VALUE", params.read, repeated=True),
        "A keyword argument for it, read as JSON where that parses. Repeat for more.",
        default=(),
        called="param",
    )
    interpreter: str | None = flag(
        Value("PYTHON", _command_line),
        "Another Python for it: an executable, an environment's folder, or a command line.",
    )
    explode: bool = flag(SWITCH, "It returns a list for each record. Make a row of each item.")

    def __post_init__(self) -> None:
        if self.python and not all(self.python.rpartition(":")):
            raise UsageError(f"--python takes FILE.py:NAME or MODULE:NAME, not {self.python!r}.")


def _words(_flag: str, given: Iterable[object]) -> tuple[str, ...]:
    if isinstance(given, str):
        raise UsageError("The command is run without a shell, so give it as a list of words.")
    return tuple(map(str, given))


def _auto_or_number(flag: str, given: object) -> int | str:
    if given == AUTO:
        return AUTO
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", str(given)):
        raise UsageError(f"{flag} takes auto or a whole number from 1, not {given!r}.")
    return int(str(given))


@dataclass(frozen=True)
class CommandOptions(Options):
    heading = "Command"
    command: tuple[str, ...] = flag(
        Value("COMMAND", _words, repeated=True),
        "What to run.",
        default=(),
        also=(flags.REST,),
        changes_results=False,
    )
    output_header: int | None = flag(
        flags.number(0), "Header lines that begin each of its outputs.", harmless=0
    )
    output_suffix: str | None = flag(
        Value("SUFFIX"), "The suffix of {output}; by default the input's."
    )
    keep_braces: bool = flag(
        SWITCH, "Leave {record} and {name} in the command as they are: they are its own syntax."
    )
    shards_per_start: int | str | None = flag(
        Value("auto|N", _auto_or_number),
        "Consecutive shards that one start takes. By default auto where that is safe, else 1.",
        changes_results=False,
        harmless=1,
    )

    def __post_init__(self) -> None:
        if self.output_suffix and os.sep in self.output_suffix:
            raise UsageError(f"--output-suffix is like .tsv, not {self.output_suffix!r}.")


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
    if stray := flags.foreign(worker.groups, (WorkerOptions, *found[0].options)):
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
