"""Attach prepared records to their batches. A batch is cut at a failure, or if it is too large."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from gpushard.interfaces.batch import Batch, PreparedRecord
from gpushard.models import records
from gpushard.runner.workers.failures import PreparerError
from gpushard.runner.workers.feeding.preparer_process import Prepared

#: Yields the outcome of each record, in order. It reads some records ahead.
PrepareAll = Callable[[Iterable[object]], Generator[Prepared, None, None]]


def prepare(
    batches: Iterable[Batch[Any]], prepare_all: PrepareAll, max_bytes: float
) -> Iterator[Batch[Any]]:
    """Yield the batches with their `prepared` records, in parts of at most `max_bytes`.

    A record or group on which the preparer failed becomes a batch with a `preparer_error`.
    """
    unanswered: deque[Batch[Any]] = deque()  # The batches whose records have been given out.

    def all_records() -> Iterator[object]:
        for batch in batches:
            unanswered.append(batch)
            if not batch.fault:
                yield from records.records_of(batch)

    with closing(prepare_all(all_records())) as outcomes:
        for first in outcomes:
            while unanswered[0].fault or not unanswered[0].count:
                yield unanswered.popleft()
            batch = unanswered.popleft()
            yield from _cut(batch, chain([first], outcomes), max_bytes)
    yield from unanswered


def _cut(batch: Batch[Any], outcomes: Iterator[Prepared], max_bytes: float) -> Iterator[Batch[Any]]:
    """Take an outcome for each of the batch's records, and yield the batch in one or more parts."""
    start = 0  # The first record that has not been yielded.
    ready: list[PreparedRecord] = []  # The prepared records from `start` onwards.
    ready_bytes = 0

    def take_part(count: int) -> Batch[Any]:
        nonlocal start, ready_bytes
        part = replace(batch.part(start, count), prepared=ready[:count])
        ready_bytes -= sum(record.size for record in ready[:count])
        del ready[:count]
        start += count
        return part

    # Without --group-by, each record is a group of its own.
    for group_end in batch.group_ends or range(1, batch.count + 1):
        group = list(islice(outcomes, group_end - start - len(ready)))
        prepared = [outcome for outcome in group if not isinstance(outcome, PreparerError)]
        if len(prepared) < len(group):
            if ready:
                yield take_part(len(ready))
            error = next(outcome for outcome in group if isinstance(outcome, PreparerError))
            yield replace(batch.part(start, len(group)), preparer_error=error)
            start = group_end
            continue
        group_bytes = sum(record.size for record in prepared)
        while ready and ready_bytes + group_bytes > max_bytes:
            # A power of two divides the default batch sizes, so that the parts have equal sizes.
            yield take_part(len(ready) if batch.group_ends else _power_of_two_below(len(ready)))
        ready += prepared
        ready_bytes += group_bytes
    if ready:
        yield take_part(len(ready))


def _power_of_two_below(number: int) -> int:
    """Return the greatest power of two that does not exceed a positive number."""
    return 1 << (number.bit_length() - 1)
