"""Run a command that names {record} once for each record of a shard."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpushard.base import AttemptError, console, storage, storage_errors
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.source import Source
from gpushard.job import Outcome, ResultKind
from gpushard.job.result_details import RecordDetails
from gpushard.runner.messages import Progress
from gpushard.runner.workers.context import Context

_SUMMED = ("records_out", "starting_seconds", "waiting_seconds", "computing_seconds")


class _Word(Source):
    """A command that gets one record has seen no header, and owes no number of results."""

    default_expect = "any"

    def __init__(self, source: Source) -> None:
        super().__init__(source.job, source.plan)
        self._source = source

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        raise NotImplementedError("only a command gets this source")

    def output_name(self, index: int) -> str:
        return self._source.output_name(index)


def process(
    context: Context, index: int, result: Path, run: Callable[[Context, Path, str], Outcome]
) -> Outcome:
    """`run` makes the result of one record. Several are kept apart until the merge."""
    words, own = list(context.source.words(index)), replace(context, source=_Word(context.source))
    if len(words) == 1:
        return _one(run, own, result, words[0])
    parts: list[dict[str, Any]] = []
    with storage_errors(result.parent):
        result.mkdir()
        for number, word in enumerate(words):
            outcome = _one(run, own, result / str(number), word)
            size, checksum = storage.measure(result / str(number))
            parts.append(outcome.to_json() | {"size": size, "checksum": checksum})
            context.reply(Progress((number + 1) / len(words), number + 1, started=True))
    sums: dict[str, Any] = {name: sum(part[name] for part in parts) for name in _SUMMED}
    expect = context.worker.common.expect or _Word.default_expect
    return Outcome(ResultKind.RECORDS, expect, len(words), details=RecordDetails(parts), **sums)


def _one(
    run: Callable[[Context, Path, str], Outcome], context: Context, result: Path, word: str
) -> Outcome:
    try:
        return run(context, result, word)
    except AttemptError as error:
        error.args = (f"{error}. That was for the record {console.excerpt(word, 200)}",)
        raise
