"""The result for an input that --allow-empty has let through."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpushard.base import AttemptError, storage, storage_errors
from gpushard.job import Outcome, ResultKind, WorkerSpec
from gpushard.job.worker_spec import WorkerOptions
from gpushard.runner.messages import Request
from gpushard.runner.workers.context import Context, Worker


def process(context: Context, worker: Worker, request: Request, result: Path) -> Outcome:
    """Return an empty result, with the header or schema that the worker makes of the input's.

    Many tools fail on an input without records, and then the result is an empty file or folder.
    """
    if context.source.has_heading(request.shard):
        uncounted = WorkerSpec(context.worker.directory, (WorkerOptions(expect="any"),))
        lenient = replace(context, worker=context.worker.updated(uncounted))
        with suppress(AttemptError):
            outcome = worker.process(lenient, request, result)
            if not outcome.records_out:
                return outcome
        storage.remove(result)
    with storage_errors(result.parent):
        if worker.writes_folders:
            result.mkdir()
            return Outcome(ResultKind.FOLDER, "any", 0, 0)
        result.touch()
        return Outcome(ResultKind.TEXT, "any", 0, 0)
