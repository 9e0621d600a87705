"""The one routine for a shard, whatever the worker and wherever it runs: make, check, publish."""

import secrets
import socket
import time
from dataclasses import replace
from pathlib import Path

from gpushard.base import InputError, UsageError, storage, storage_errors
from gpushard.base.errors import UnexplainedChangeError
from gpushard.job import Outcome, Receipt, ResultFolder, generations, plan
from gpushard.runner.messages import Request
from gpushard.runner.workers import empty_shards, own_writes
from gpushard.runner.workers.context import Context, Worker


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
        if isinstance(error, UnexplainedChangeError):
            raise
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
    """Make the result from dependencies that stood still.

    A file whose time has changed, though its content is right, may have been edited and restored
    while the worker read it. So the result is made again, unless the worker always does that.
    """
    before = context.watch.stamps()
    outcome = _process_once(context, worker, request, result)
    touched = _touched(context, before) - context.touched_by_worker
    if not touched:
        return outcome
    storage.remove(result)
    before = context.watch.stamps()
    outcome = _process_once(context, worker, request, result)
    context.touched_by_worker.update(touched & _touched(context, before))
    return outcome


def _touched(context: Context, before: dict[str, str | None]) -> set[str]:
    return {name for name, stamp in context.watch.stamps().items() if stamp != before[name]}


def _process_once(context: Context, worker: Worker, request: Request, result: Path) -> Outcome:
    is_empty = context.source.plan.shards[request.shard].is_empty
    try:
        if is_empty:
            outcome = empty_shards.process(context, worker, request, result)
        else:
            outcome = worker.process(context, request, result)
    except Exception:
        _check_dependencies(context, worker, request, result)  # a change explains the failure
        raise
    _check_dependencies(context, worker, request, result)
    return outcome


def _check_dependencies(context: Context, worker: Worker, request: Request, result: Path) -> None:
    own_writes.note_open_files(context.watch)
    if context.watch.changed_data():
        _check_unchanged(context, request.shard)
        worker.probe(context, request, result.with_name(f"{result.name}.probe"))
    context.watch.check()


def _check_unchanged(context: Context, shard: int) -> None:
    _check_job(context)
    context.source.check_untouched(shard)


def _check_job(context: Context) -> None:
    generations.check_current(context.results.job, context.setup.generation)
    context.watch.check_code()
