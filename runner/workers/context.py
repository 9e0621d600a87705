"""The context that every kind of worker receives, and the protocol that it must implement."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from gpushard.interfaces.source import Source
from gpushard.job import Outcome, ResultFolder, WorkerSpec
from gpushard.job.watching import Watch
from gpushard.runner.messages import Reply, Request, Setup

#: The size and times of each dependency, by name.
Stamps = dict[str, str | None]


@dataclass(frozen=True)
class Context:
    """The state that a worker shares between all of its shards in one dataset."""

    setup: Setup
    worker: WorkerSpec
    source: Source
    results: ResultFolder
    #: Detects changes to the worker's dependencies.
    watch: Watch
    #: A unique name for the inner guardian process. It is part of the name of each result file.
    owner: str
    #: A private folder for a shard's {input}. It exists only while a shard is staged there.
    scratch: Path
    #: Sends a message to the run.
    reply: Callable[[Reply], None]
    #: The names of the dependencies that the worker itself touches during every shard.
    touched_by_worker: set[str] = field(default_factory=set)
    #: The stamps when the last attempt ended. At first, those of the code before it was loaded.
    last_stamps: Stamps = field(default_factory=dict)
    #: With --each, the number that the sample's first shard has in the whole job.
    first_shard: int = 0


class Worker(Protocol):
    """A started worker of any kind."""

    #: A message for the user about how the worker computes. It may be empty.
    note: str
    #: Whether each result is a folder of files.
    writes_folders: bool

    def process(self, context: Context, request: Request, result: Path) -> Outcome:
        """Write the requested shard's result to `result`. Raise if it does not meet --expect.

        The context's source reads the request's whole span as one shard.
        """

    def probe(self, context: Context, request: Request, result: Path) -> None:
        """Find out which changed data files the worker wrote itself, and mark them in the watch.

        `result` is a path that the worker may use for a throwaway result.
        """

    def close(self) -> None:
        """End any work in the background, because no further shard will come."""
