"""The pool's state for each worker: the slot, the process in the slot, and the running attempt."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpushard.base import processes
from gpushard.base.json_types import JsonObject
from gpushard.runner.messages import BatchSize, Launch, Progress, Reply, Setup
from gpushard.runner.scheduling.channel import Channel

#: Starts a worker, given the worker's first message and a function that receives its replies.
Launcher = Callable[[Setup | Launch, Callable[[Reply], None]], Channel]


@dataclass
class Attempt:
    """A running attempt at one shard or span. Times are readings of the pool's clock."""

    span: range
    log: Path
    log_start: int  # The size of the log when the attempt began.
    log_size: int  # The size of the log when it was last checked.
    began_at: float
    active_at: float  # When the worker last gave a sign of life.
    busy_at: float = -math.inf  # When the worker last used a CPU or GPU.
    warned: bool = False  # Whether the user has been warned that the worker is silent.
    progress: Progress = field(default_factory=Progress)
    verdict: str | None = None  # Why the pool is ending the attempt, if the attempt has stalled.
    #: `began_at` by the host's monotonic clock, which unlike the pool's clock counts a suspension.
    sent_at: float = field(default_factory=time.monotonic)

    @property
    def shard(self) -> int:
        """The first shard of the span."""
        return self.span.start


@dataclass
class Process:
    """A worker process that has been started. One process may compute many shards."""

    channel: Channel
    log: Path
    launched_at: float
    ready: bool = False  # Whether the worker has loaded.
    has_results: bool = False  # Whether the worker has finished a batch.
    closing: bool = False  # Whether the worker has been told to end.
    batch_size: BatchSize | None = None  # The batch size that the worker last reported.


@dataclass(eq=False)
class Slot:
    """A place for one worker on one device.

    If the worker ends, the pool starts another worker in the same slot for the next shard.
    """

    number: int
    host: str
    device: str
    launch: Launcher
    process: Process | None = None
    attempt: Attempt | None = None
    #: The shard that the worker was told to read ahead. The shard is not claimed yet.
    upcoming: int | None = None
    #: How many of the slot's workers have been replaced because they were outdated.
    reloads: int = 0
    #: Whether the slot is no longer used, because its device had no room for one more worker.
    given_up: bool = False
    #: Returns a HOST:PORT on the slot's host that a process can listen on.
    address: Callable[[], str] = processes.free_address
    #: The value of the worker's CUDA_VISIBLE_DEVICES.
    gpus: str = ""
    #: A name that differs for each node of a cluster, even if the nodes' host names do not.
    node: str = ""
    #: A description of each of the slot's GPUs, if NVML knows them.
    cards: Sequence[JsonObject] = ()

    @property
    def free(self) -> bool:
        """Whether the slot has no attempt, and is not waiting for a worker to end."""
        is_closing = self.process is not None and self.process.closing
        return self.attempt is None and not is_closing

    def close(self, *, at_once: bool) -> None:
        """Begin to end the slot's worker, if there is one. See `Channel.close`."""
        if self.process and not self.process.closing:
            self.process.closing = True
            self.process.channel.close(at_once=at_once)
