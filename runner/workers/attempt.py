"""The one routine for a shard, whatever the worker and wherever it runs: make, check, publish."""

import secrets
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gpushard.base import storage, storage_errors
from gpushard.interfaces.source import Source
from gpushard.job import Outcome, Receipt, ResultFolder, WorkerSpec, generations
from gpushard.runner.messages import Reply, Request, Setup
from gpushard.runner.workers.files import WorkerFile


@dataclass(frozen=True)
class Context:
    """What stays the same for all of a worker's shards."""

    setup: Setup
    worker: WorkerSpec
    source: Source
    results: ResultFolder
    files: Sequence[WorkerFile]
    owner: str
    scratch: Path
    reply: Callable[[Reply], None]


class Worker(Protocol):
    """A worker of any kind, once it has started."""

    def process(self, request: Request, result: Path) -> Outcome:
        """Write a result that meets --expect, or raise."""


def attempt(context: Context, worker: Worker, request: Request) -> Receipt | None:
    """Make a shard's result and publish it. None if another run published the shard first."""
    results, shard = context.results, request.shard
    began = time.perf_counter()
    result = results.job.result(results.number, shard, f"{context.owner}-{secrets.token_hex(4)}")
    try:
        outcome = worker.process(request, result)
        with storage_errors(results.path):
            storage.sync_contents(result)
            size, checksum = storage.measure(result)
            _check_unchanged(context, shard)
            receipt = Receipt(
                shard=shard,
                generation=context.setup.generation,
                file=result.name,
                size=size,
                checksum=checksum,
                device=context.setup.device,
                host=socket.gethostname(),
                seconds=time.perf_counter() - began,
                **vars(outcome),
            )
            if results.publish(receipt):
                return receipt
    except BaseException:
        results.remove_unless_published(shard, result)
        _check_unchanged(context, shard)  # a change explains a failure better than its symptom
        if results.has(shard):
            return None
        raise
    storage.remove(result)
    return None


def _check_unchanged(context: Context, shard: int) -> None:
    generations.check_current(context.results.job, context.setup.generation)
    context.source.check_untouched(shard)
    for file in context.files:
        if not file.loaded_once:
            file.check()
