"""What every kind of worker is given, and what it must offer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from gpushard.interfaces.source import Source
from gpushard.job import Outcome, ResultFolder, WorkerSpec
from gpushard.job.watching import Watch
from gpushard.runner.messages import Reply, Request, Setup


@dataclass(frozen=True)
class Context:
    """What stays the same for all of a worker's shards in one dataset."""

    setup: Setup
    worker: WorkerSpec
    source: Source
    results: ResultFolder
    watch: Watch
    owner: str
    scratch: Path
    reply: Callable[[Reply], None]
    touched_by_worker: set[str] = field(default_factory=set)  # files whose times it always sets
    first: int = 0  # for a sample, the number that its first shard has in the whole job


class Worker(Protocol):
    """A worker of any kind, once it has started."""

    note: str  # for the user, about how it computes
    writes_folders: bool  # whether each result is a folder of files

    def process(self, context: Context, request: Request, result: Path) -> Outcome:
        """Write a result that meets --expect, or raise.

        The context's source reads the request's whole span as one shard.
        """

    def probe(self, context: Context, request: Request, result: Path) -> None:
        """Find out whether it has itself changed the data files that differ, and mark those."""
