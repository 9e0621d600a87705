"""Compute, check and publish one shard. Every kind of worker uses this routine, on any host."""

import secrets
import socket
import time
from dataclasses import replace
from pathlib import Path

from gpushard.base import InputError, UsageError, storage, storage_errors
from gpushard.base.errors import UnexplainedChangeError
from gpushard.job import Outcome, Receipt, ResultFolder, generations, plan
from gpushard.job.dependencies import Role
from gpushard.runner.messages import Request
from gpushard.runner.workers import empty_shards, own_writes, worker_table
from gpushard.runner.workers.command import scratch
from gpushard.runner.workers.context import Context, Stamps, Worker
from gpushard.runner.workers.failures import OutdatedError, WorkerError

#: How often one slot's worker is replaced, at no cost in retries, because a file was touched.
_MAX_RELOADS = 3


def attempt(context: Context, worker: Worker, request: Request) -> Receipt | None:
    """Compute a shard's result, publish it and return its receipt.

    Return None if another run published the shard first.
    """
    if context.source.plan.has_samples:
        return _attempt_in_sample(context, worker, request)
    return _attempt_in_dataset(context, worker, request)


def _attempt_in_sample(context: Context, worker: Worker, request: Request) -> Receipt | None:
    """Attempt a shard of a job with --each, in the folder of the sample that holds the shard.

    The request and the returned receipt number the shard within the whole job. The sample's own
    folder numbers its shards from 0.
    """
    try:
        with storage_errors(context.results.job.root):
            source, first_shard = context.source.dataset_of(request.shard)
            results = ResultFolder(source.job, context.results.number)
            results.path.mkdir(parents=True, exist_ok=True)
        sample_context = replace(context, source=source, results=results, first_shard=first_shard)
        sample_request = replace(request, shard=request.shard - first_shard)
        receipt = _attempt_in_dataset(sample_context, worker, sample_request)
    except UsageError as error:
        # A change to the job itself must stop the whole run. Any other error is turned into an
        # InputError, which stops only this sample.
        _check_job_unchanged(context)
        if isinstance(error, UnexplainedChangeError):
            raise
        raise InputError(str(error)) from None
    if receipt is None:
        return None
    return replace(receipt, shard=request.shard)


def _attempt_in_dataset(context: Context, worker: Worker, request: Request) -> Receipt | None:
    """Attempt a shard of one dataset. Return None if another run published the shard first."""
    results = context.results
    span = request.span
    context = replace(context, source=context.source.for_span(span))
    start_time = time.perf_counter()
    attempt_name = f"{context.owner}-{secrets.token_hex(4)}"
    result = results.job.result(results.number, span, attempt_name)
    try:
        outcome = _compute_from_stable_files(context, worker, request, result)
        with storage_errors(results.path):
            scratch.note_downloads_named(context, result)
            storage.sync_contents(result)
            size, checksum = storage.measure(result)
            _check_job_and_input_unchanged(context, request.shard)
            receipt = Receipt(
                shard=request.shard,
                shards=len(span),
                generation=context.setup.generation,
                file=result.name,
                size=size,
                checksum=checksum,
                device=context.setup.device,
                host=socket.gethostname(),
                seconds=time.perf_counter() - start_time,
                **vars(outcome),
            )
            if receipt.format > 1:
                plan.upgrade_format(results.job, receipt.format)
            if results.publish(receipt):
                return receipt
    except BaseException:
        results.remove_unless_published(span, result)
        # If something has changed, the failure is likely a symptom, so report the change instead.
        _check_job_and_input_unchanged(context, request.shard)
        if results.has(span):
            return None
        raise
    finally:
        context.source.release(request.shard)
    storage.remove(result)
    return None


def _compute_from_stable_files(
    context: Context, worker: Worker, request: Request, result: Path
) -> Outcome:
    """Compute the result, and compute it a second time if a dependency was touched meanwhile.

    A file with the right content but a new modification time may have been edited and restored
    while the worker read it. If the file is touched during the second computation too, the worker
    is assumed to touch it every time, and the file causes no further repeats. Otherwise someone
    else touched the file. A loaded worker may still hold the edited content, and must be replaced.
    """
    stays_loaded = worker_table.kind_of(context.worker).stays_loaded
    stamps = context.watch.stamps()
    if stays_loaded:  # Its preparers may have read a file since the last attempt.
        stamps |= context.last_stamps
    outcome = _compute(context, worker, request, result)
    later_stamps = context.watch.stamps()
    touched = _differing(stamps, later_stamps) - context.touched_by_worker
    if touched:
        storage.remove(result)
        outcome = _compute(context, worker, request, result)
        stamps = later_stamps
        later_stamps = context.watch.stamps()
        context.touched_by_worker.update(touched & _differing(stamps, later_stamps))
        if stays_loaded:
            _check_not_outdated(context, touched - context.touched_by_worker)
    context.last_stamps.update(later_stamps)
    return outcome


def _differing(old_stamps: Stamps, new_stamps: Stamps) -> set[str]:
    """Return the names of the dependencies whose size or times have changed."""
    return {name for name, stamp in new_stamps.items() if stamp != old_stamps[name]}


def _check_not_outdated(context: Context, touched: set[str]) -> None:
    """Raise if a loaded worker must be replaced, because these dependencies have been touched."""
    if not touched:
        return
    if context.setup.reloads < _MAX_RELOADS:
        raise OutdatedError
    # A data file that is touched this often is probably touched by each worker as it starts.
    for file in context.watch.expected.files:
        if file.name in touched and file.role is not Role.DATA:
            raise WorkerError(f"{file.name} keeps being touched while the worker may be reading it")


def _compute(context: Context, worker: Worker, request: Request, result: Path) -> Outcome:
    """Compute the result once, and then check that no dependency has changed."""
    is_empty = context.source.plan.shards[request.shard].is_empty
    try:
        if is_empty:
            outcome = empty_shards.process(context, worker, request, result)
        else:
            outcome = worker.process(context, request, result)
    except Exception:
        # A changed dependency would explain the failure, so it is reported instead.
        _check_dependencies(context, worker, request, result)
        raise
    _check_dependencies(context, worker, request, result)
    return outcome


def _check_dependencies(context: Context, worker: Worker, request: Request, result: Path) -> None:
    """Raise if a dependency has changed, unless the worker turns out to write that file itself."""
    own_writes.note_open_files(context.watch)
    if context.watch.changed_data():
        _check_job_and_input_unchanged(context, request.shard)
        worker.probe(context, request, result.with_name(f"{result.name}.probe"))
    context.watch.check()


def _check_job_and_input_unchanged(context: Context, shard: int) -> None:
    _check_job_unchanged(context)
    context.source.check_untouched(shard)


def _check_job_unchanged(context: Context) -> None:
    """Raise if a new generation has begun, or if the worker's code has changed."""
    generations.check_current(context.results.job, context.setup.generation)
    context.watch.check_code()
