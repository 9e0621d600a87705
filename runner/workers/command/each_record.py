"""Run a command that has the {record} placeholder once for each record of a shard."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Never

from gpushard.base import AttemptError, console, storage, storage_errors
from gpushard.base.json_types import JsonObject
from gpushard.interfaces.source import Source
from gpushard.job import Outcome, ResultKind
from gpushard.job.result_details import RecordDetails
from gpushard.runner.messages import Progress
from gpushard.runner.workers.context import Context

#: Runs the command for one record. The arguments are a context, the result's path and the record.
RecordRunner = Callable[[Context, Path, str], Outcome]

#: The fields of a shard's outcome that are sums over its records.
_SUMMED_FIELDS = ("records_out", "starting_seconds", "waiting_seconds", "computing_seconds")
#: How many characters of a record an error message shows.
_EXCERPT_LENGTH = 200


class _SingleRecordSource(Source):
    """The source against which the output for a single record is checked.

    The command has not seen the input's header, and may write any number of results.
    """

    default_expect = "any"

    def __init__(self, source: Source) -> None:
        super().__init__(source.job, source.plan)
        self._source = source

    def batches(self, index: int, size: int) -> Iterator[Never]:
        raise NotImplementedError("only a command gets this source")

    def output_name(self, index: int) -> str:
        return self._source.output_name(index)


def process(context: Context, shard: int, result: Path, run: RecordRunner) -> Outcome:
    """Call `run` for each record of a shard, and return the combined outcome.

    If there are several records, `result` becomes a folder that holds each record's output under
    the record's number. The outputs are joined only by the merge.
    """
    records = list(context.source.record_arguments(shard))
    record_context = replace(context, source=_SingleRecordSource(context.source))
    if len(records) == 1:
        return _run_record(run, record_context, result, records[0])
    parts: list[JsonObject] = []
    with storage_errors(result.parent):
        result.mkdir()
        for number, record in enumerate(records):
            record_result = result / str(number)
            outcome = _run_record(run, record_context, record_result, record)
            size, checksum = storage.measure(record_result)
            parts.append(outcome.to_json() | {"size": size, "checksum": checksum})
            done = number + 1
            context.reply(Progress(done / len(records), done, started=True))
    sums: JsonObject = {name: sum(part[name] for part in parts) for name in _SUMMED_FIELDS}
    expect = context.worker.common.expect or _SingleRecordSource.default_expect
    return Outcome(ResultKind.RECORDS, expect, len(records), details=RecordDetails(parts), **sums)


def _run_record(run: RecordRunner, context: Context, result: Path, record: str) -> Outcome:
    """Call `run`. If the attempt fails, add the record to the error's message."""
    try:
        return run(context, result, record)
    except AttemptError as error:
        excerpt = console.excerpt(record, _EXCERPT_LENGTH)
        error.args = (f"{error}. That was for the record {excerpt}",)
        raise
