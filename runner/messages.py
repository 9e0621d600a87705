"""The messages between a run and its workers. On a pipe, each message is one line of JSON."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpushard.base.json_types import JsonObject


@dataclass(frozen=True)
class Setup:
    """The first message to a worker."""

    job: str  # The path of the job folder.
    generation: int
    folder: int  # The number of the result folder.
    worker: JsonObject  # A `WorkerSpec`.
    dependencies: JsonObject  # A `Dependencies`, with the checksums that the files must have.
    scratch: str | None
    plan_version: int = 0
    sample: str = ""  # Set only when a trial computes one sample on its own.
    stall_timeout: float | None = None  # The value of --stall-timeout, which limits a preparer too.

    # The pool fills in the remaining fields for each worker.
    number: int = 0  # The number of the worker's slot.
    device: str = ""
    log: str = ""
    reloads: int = 0  # How many earlier workers of the slot have replied `Outdated`.


@dataclass(frozen=True)
class Launch:
    """The first message to a training process, sent instead of `Setup`.

    The process replaces itself with the program in `words`. Its guardians keep running, and
    clean up when that program ends.
    """

    words: Sequence[str]  # The program and its arguments.
    variables: dict[str, str | None]  # Environment variables for the program. None unsets one.
    directory: str
    number: int  # The number of the slot.
    log: str
    #: The ports that the program was told to use. If there are any, its connections are reported.
    ports: Sequence[int] = ()
    scratch: None = None  # Present so that a channel can treat `Setup` and `Launch` alike.


@dataclass(frozen=True)
class Request:
    """A request to compute a shard, or a span that begins at that shard."""

    shard: int  # The number of the first shard.
    log: str | None  # The log for a command's attempt. Other workers use the log of their `Setup`.
    shard_count: int = 1  # Above 1 only for a command, which can take several shards at once.
    #: The shard that a loaded worker will probably get next, and so may read ahead.
    upcoming: int | None = None
    #: The largest batch size or budget to use. Set after a worker has aborted for lack of memory.
    batch_limit: int | None = None

    @property
    def span(self) -> range:
        """The shards to compute."""
        return range(self.shard, self.shard + self.shard_count)


@dataclass(frozen=True)
class Ready:
    """The worker's reply once it has loaded."""

    note: str = ""  # A message for the user.


@dataclass(frozen=True)
class Libraries:
    """The versions of Python and of the packages that a worker has imported so far."""

    own: dict[str, str]  # In gpushard's environment.
    other: dict[str, str]  # In the environment of --interpreter.


@dataclass(frozen=True)
class Progress:
    """A sign of life during an attempt."""

    fraction: float = 0.0  # How much of the span is done.
    records: int = 0
    started: bool = False  # Whether the worker has produced any results yet.


@dataclass(frozen=True)
class BatchSize:
    """A report of the largest batch that the worker now computes at once."""

    size: int
    halved: bool  # Whether the worker has just halved the size after running out of memory.
    is_budget: bool = False  # Whether the size is a value of --batch-budget.


@dataclass(frozen=True)
class Alive:
    """A sign of life from a worker that waits for a preparer. The worker limits that wait."""


@dataclass(frozen=True)
class Done:
    """The worker's reply when the requested span is done."""

    receipt: JsonObject | None  # None if another run published a result first.


@dataclass(frozen=True)
class Failed:
    """The worker's reply when it has failed to load, or when an attempt has failed."""

    cause: str
    #: The name of the exception's class in base/errors.py, or None for any other exception.
    error: str | None = "AttemptError"
    log_tail: str = ""
    #: The signal that ended the command, if any.
    signal: int | None = None


@dataclass(frozen=True)
class Outdated:
    """The reply of a worker that must be replaced, because it may have loaded an edited file."""


@dataclass(frozen=True)
class Exited:
    """The channel's report that the worker, and every process that it started, has ended."""

    status: int  # The exit status, or a negated signal number.


@dataclass(frozen=True)
class Lost:
    """The channel's report that the worker's node is gone."""

    reason: str


@dataclass(frozen=True)
class GpuLoad:
    """One measurement of a worker's GPUs, which `gpu_meter` adds to the worker's replies.

    If the worker has several GPUs, the memory figures are for the fullest GPU.
    """

    busy: float | None  # The fraction of the time in which a kernel ran, if that is known.
    used_bytes: int = 0
    total_bytes: int = 0


@dataclass(frozen=True)
class Busy:
    """The channel's report that the worker's processes have recently used a CPU."""


@dataclass(frozen=True)
class Connected:
    """The channel's report of the TCP connections of a training process."""

    ends: Sequence[tuple[str, str]]  # The local and the remote ADDRESS:PORT of each connection.


Reply = (
    Ready
    | Libraries
    | Progress
    | BatchSize
    | Alive
    | Done
    | Failed
    | Outdated
    | Exited
    | Lost
    | GpuLoad
    | Busy
    | Connected
)

#: The classes of the messages that are sent through pipes, by name.
_CLASSES = {
    message_class.__name__: message_class
    for message_class in (
        Setup,
        Launch,
        Request,
        Ready,
        Libraries,
        Progress,
        BatchSize,
        Alive,
        Done,
        Failed,
        Outdated,
    )
}


def encode(message: object) -> bytes:
    """Return a message as one line of JSON."""
    return json.dumps([type(message).__name__, vars(message)]).encode() + b"\n"


def decode(line: bytes) -> Any:
    """Parse a line from `encode`. The caller knows which classes of message to expect."""
    class_name, fields = json.loads(line)
    return _CLASSES[class_name](**fields)
