"""What a run and its workers tell each other. On a pipe, each is one line of JSON."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Setup:
    """The first message to a worker. The pool fills in the last four fields."""

    job: str
    generation: int
    folder: int  # the number of the result folder
    worker: dict[str, Any]  # a WorkerSpec
    dependencies: dict[str, Any]  # a Dependencies, with the content that the files must have
    scratch: str | None
    plan_version: int = 0
    sample: str = ""  # only where a trial computes one sample by itself
    number: int = 0
    device: str = ""
    log: str = ""
    batch_limit: int | None = None  # lower than asked for, after running out of memory


@dataclass(frozen=True)
class Launch:
    """In place of `Setup`: the guarded process is to become this program, as for training."""

    words: Sequence[str]
    variables: dict[str, str]
    directory: str
    number: int
    log: str
    scratch: None = None


@dataclass(frozen=True)
class Request:
    shard: int
    log: str | None  # for a command; other workers write to their own
    shards: int = 1  # from `shard` on, for a command to take at once

    @property
    def span(self) -> range:
        return range(self.shard, self.shard + self.shards)


@dataclass(frozen=True)
class Ready:
    """The model is loaded."""

    note: str = ""  # for the user


@dataclass(frozen=True)
class Progress:
    """A sign of life."""

    fraction: float = 0.0
    records: int = 0
    started: bool = False  # whether there are results yet


@dataclass(frozen=True)
class BatchSize:
    """The largest batch that the worker now computes at once."""

    size: int
    halved: bool


@dataclass(frozen=True)
class Done:
    receipt: dict[str, Any] | None  # None if another run was first


@dataclass(frozen=True)
class Failed:
    cause: str
    error: str | None = "AttemptError"  # its class in base/errors; None for a foreign exception
    log_tail: str = ""
    signal: int | None = None  # that ended the command


@dataclass(frozen=True)
class Exited:
    """From the channel itself: the worker and all that it started are gone."""

    status: int


@dataclass(frozen=True)
class Lost:
    """From the channel itself: the worker's node is gone."""

    reason: str


@dataclass(frozen=True)
class GpuLoad:
    """From beside the channel: one sample of the worker's GPUs. Of several, the fullest counts."""

    busy: float | None  # the share of the time in which a kernel ran
    used_bytes: int = 0
    total_bytes: int = 0


@dataclass(frozen=True)
class Busy:
    """From beside the channel: the worker's processes have lately used a CPU."""


Reply = Ready | Progress | BatchSize | Done | Failed | Exited | Lost | GpuLoad | Busy
_KINDS = {
    kind.__name__: kind
    for kind in (Setup, Launch, Request, Ready, Progress, BatchSize, Done, Failed)
}


def encode(message: object) -> bytes:
    return json.dumps([type(message).__name__, vars(message)]).encode() + b"\n"


def decode(line: bytes) -> Any:
    kind, fields = json.loads(line)
    return _KINDS[kind](**fields)
