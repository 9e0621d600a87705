"""Make the result for an empty input, which --allow-empty accepts."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpushard.base import AttemptError, storage, storage_errors
from gpushard.job import Outcome, ResultKind, WorkerSpec
from gpushard.job.worker_spec import WorkerOptions
from gpushard.runner.messages import Request
from gpushard.runner.workers.context import Context, Worker


def process(context: Context, worker: Worker, request: Request, result: Path) -> Outcome:
    """Write a result without records, and return its outcome.

    If the input has a header or a schema, run the worker so that the result gets one too. The
    result is an empty file or folder if the input has neither, or if the worker fails or gives
    results. Many tools fail on an input without records.
    """
    if context.source.has_header_or_schema(request.shard):
        expect_any = WorkerSpec(context.worker.directory, (WorkerOptions(expect="any"),))
        lenient_context = replace(context, worker=context.worker.updated(expect_any))
        with suppress(AttemptError):
            outcome = worker.process(lenient_context, request, result)
            if not outcome.records_out:
                return outcome
        storage.remove(result)
    with storage_errors(result.parent):
        if worker.writes_folders:
            result.mkdir()
            return Outcome(ResultKind.FOLDER, "any", records_in=0, records_out=0)
        result.touch()
        return Outcome(ResultKind.TEXT, "any", records_in=0, records_out=0)
