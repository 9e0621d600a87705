"""The one routine for a shard, whatever the worker and wherever it runs: make, check, publish."""

import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from gpushard.base import InputError, UsageError, storage, storage_errors
from gpushard.interfaces.source import Source
from gpushard.job import Outcome, Receipt, ResultFolder, WorkerSpec, generations, plan, watched
from gpushard.runner.messages import Reply, Request, Setup
from gpushard.runner.workers import empty_shards
from gpushard.runner.workers.files import WorkerFile


@dataclass(frozen=True)
class Context:
    """What stays the same for all of a worker's shards in one dataset."""

    setup: Setup
    worker: WorkerSpec
    source: Source
    results: ResultFolder
    files: Sequence[WorkerFile]
    owner: str
    scratch: Path
    reply: Callable[[Reply], None]
    changed_while_running: Counter[str] = field(default_factory=Counter)  # by the file's name
    first: int = 0  # for a sample, the number that its first shard has in the whole job


class Worker(Protocol):
    """A worker of any kind, once it has started."""

    note: str  # for the user, about how it computes
    gathers: bool  # whether each result is a folder of files

    def process(self, context: Context, request: Request, result: Path) -> Outcome:
        """Write a result that meets --expect, or raise.

        The context's source reads the request's whole span as one shard.
        """


def attempt(context: Context, worker: Worker, request: Request) -> Receipt | None:
    """Make a shard's result and publish it. None if another run published the shard first."""
    if not context.source.plan.has_samples:
        return _attempt(context, worker, request)
    try:
        with storage_errors(context.results.job.root):
            source, first = context.source.dataset_of(request.shard)
            results = ResultFolder(source.job, context.results.number)
            results.path.mkdir(parents=True, exist_ok=True)
        own = replace(context, source=source, results=results, first=first)
        receipt = _attempt(own, worker, replace(request, shard=request.shard - first))
    except UsageError as error:  # it stops only its sample, unless the job itself has changed
        _check_job(context)
        for file in _changed_data(context):
            file.check()
        raise InputError(str(error)) from None
    return receipt and replace(receipt, shard=request.shard)


def _attempt(context: Context, worker: Worker, request: Request) -> Receipt | None:
    results, shard, span = context.results, request.shard, request.span
    context = replace(context, source=context.source.over(span))
    began = time.perf_counter()
    result = results.job.result(results.number, span, f"{context.owner}-{secrets.token_hex(4)}")
    try:
        outcome = _process(context, worker, request, result)
        with storage_errors(results.path):
            storage.sync_contents(result)
            size, checksum = storage.measure(result)
            _check_unchanged(context, shard)
            for file in _changed_data(context):
                file.check()
            receipt = Receipt(
                shard=shard,
                shards=len(span),
                generation=context.setup.generation,
                file=result.name,
                size=size,
                checksum=checksum,
                device=context.setup.device,
                host=socket.gethostname(),
                seconds=time.perf_counter() - began,
                **vars(outcome),
            )
            if receipt.format > 1:
                plan.raise_format(results.job, receipt.format)
            if results.publish(receipt):
                return receipt
    except BaseException:
        results.remove_unless_published(span, result)
        _check_unchanged(context, shard)  # a change explains a failure better than its symptom
        if results.has(span):
            return None
        raise
    storage.remove(result)
    return None


def _process(context: Context, worker: Worker, request: Request, result: Path) -> Outcome:
    """Make the result. If a file that the command names has changed, make it a second time.

    That shows whether the command writes the file itself, as it would a log. If it does not, then
    someone else has changed it, and the check before publishing stops the run.
    """
    if context.source.plan.shards[request.shard].is_empty:
        return empty_shards.process(context, worker, request, result)
    for last_round in (False, True):
        stamps = {file.name: file.stamp_now() for file in context.files if file.role == "data"}
        try:
            outcome = worker.process(context, request, result)
        finally:
            for file in context.files:
                if (
                    file.name in stamps
                    and stamps[file.name] != file.stamp_now()
                    and not file.is_same()
                ):
                    context.changed_while_running[file.name] += 1
                    if context.changed_while_running[file.name] == 2:
                        watched.mark_written(context.results.job, file.name)
        if last_round or not _changed_data(context):
            break
        _check_unchanged(context, request.shard)
        storage.remove(result)
    return outcome


def _changed_data(context: Context) -> list[WorkerFile]:
    touched = (
        file for file in context.files if file.role == "data" and file.stamp_now() != file.stamp
    )
    return [
        f
        for f in touched
        if not watched.is_written(context.results.job, f.name) and not f.is_same()
    ]


def _check_unchanged(context: Context, shard: int) -> None:
    _check_job(context)
    context.source.check_untouched(shard)


def _check_job(context: Context) -> None:
    generations.check_current(context.results.job, context.setup.generation)
    for file in context.files:
        if not file.loaded_once and file.role != "data":
            file.check()
