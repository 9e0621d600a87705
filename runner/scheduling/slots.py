"""The state of one worker's place in the pool."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpushard.base import processes
from gpushard.runner.messages import Launch, Progress, Reply, Setup
from gpushard.runner.scheduling.channel import Channel

#: Starts a worker, given its set-up and where to deliver its replies.
Launcher = Callable[[Setup | Launch, Callable[[Reply], None]], Channel]


@dataclass
class Attempt:
    """An attempt at a shard, or at a span of them, that is in flight."""

    span: range
    log: Path
    log_start: int  # the log's size when the attempt began
    log_size: int  # and when it was last looked at
    began_at: float
    active_at: float  # the time of the last sign of life
    busy_at: float = -math.inf  # and when it last used a CPU or GPU
    warned: bool = False  # whether the user has been told of its silence
    progress: Progress = field(default_factory=Progress)
    verdict: str | None = None  # why the pool ended it

    @property
    def shard(self) -> int:
        return self.span.start


@dataclass
class Process:
    """A worker that has been started. It may serve many shards."""

    channel: Channel
    log: Path
    launched_at: float
    ready: bool = False  # it has loaded
    has_results: bool = False  # it has finished a batch
    closing: bool = False
    batch_size: int | None = None


@dataclass(eq=False)
class Slot:
    """A place on one device. When its worker ends, another is started there for the next shard."""

    number: int
    host: str
    device: str
    launch: Launcher
    process: Process | None = None
    attempt: Attempt | None = None
    given_up: bool = False  # as its device had no room for one more worker
    address: Callable[[], str] = (
        processes.free_address
    )  # gives HOST:PORT, for a process to listen on

    @property
    def free(self) -> bool:
        return self.attempt is None and not (self.process and self.process.closing)

    def close(self, *, at_once: bool) -> None:
        if self.process and not self.process.closing:
            self.process.closing = True
            self.process.channel.close(at_once=at_once)
