"""Sort a window of records by length, and cut it into batches for --batch-budget."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from gpushard.base import UsageError
from gpushard.interfaces.batch import Batch
from gpushard.models import records
from gpushard.runner.workers.guest.preparing import length_of

#: The most records that are sorted together.
WINDOW_RECORDS = 4096
#: Batches are made smaller than the budget allows, until they need no more padding than this
#: fraction of the records' total length.
_MAX_PADDING = 0.08
#: A preparer may return None for some records. This many without a length show that none has one.
_MIN_EVIDENCE = 1000


def sort_into_batches(window: Batch[Any], budget: int, max_records: int | None) -> list[Batch[Any]]:
    """Return the window's records in batches, beginning with the longest records.

    `max_records` is the value of --batch-size.
    """
    lengths = _lengths_of(window)
    order = sorted(range(window.count), key=lengths.__getitem__, reverse=True)
    sorted_lengths = [lengths[row] for row in order]
    sorted_window = replace(window.take(order), lengths=sorted_lengths)
    bounds = [0, *plan_batches(sorted_lengths, budget, max_records)]
    return [sorted_window.part(start, end - start) for start, end in pairwise(bounds)]


def plan_batches(lengths: Sequence[int], budget: int, max_records: int | None) -> list[int]:
    """Return the end of each batch, given lengths that are positive and in descending order."""
    allowed_padding = _MAX_PADDING * sum(lengths)
    batch_padding = budget
    while True:
        ends, padding = _fill_batches(lengths, budget, max_records or len(lengths), batch_padding)
        if padding <= allowed_padding:
            return ends
        batch_padding = min(batch_padding, padding) * 3 // 4


def _fill_batches(
    lengths: Sequence[int], budget: int, max_records: int, max_batch_padding: int
) -> tuple[list[int], int]:
    """Fill each batch until it reaches a limit. Return the batches' ends and the total padding."""
    ends = []
    total_padding = 0
    start = 0
    while start < len(lengths):
        longest = lengths[start]
        last_end = min(len(lengths), start + max_records, start + budget // longest)
        end = start + 1  # A record that exceeds the budget is a batch by itself.
        padding = 0
        while end < last_end and padding + longest - lengths[end] <= max_batch_padding:
            padding += longest - lengths[end]
            end += 1
        ends.append(end)
        total_padding += padding
        start = end
    return ends, total_padding


def _lengths_of(window: Batch[Any]) -> list[int]:
    """Return the length of each record. An empty record counts as 1, since it too takes a row."""
    if window.prepared is None:
        lengths = list(map(length_of, records.records_of(window)))
        advice = "Give the worker a column of texts or lists, or use --prepare."
    else:
        lengths = [record.length for record in window.prepared]
        advice = "Make the preparer return a text, a list or an array, or a dict that has one."
    if all(length is None for length in lengths) and not _may_be_missing(window):
        raise UsageError(f"--batch-budget: {window.locate(0)} has no length. {advice}")
    return [length or 1 for length in lengths]


def _may_be_missing(window: Batch[Any]) -> bool:
    """Return whether a window without lengths may merely be a stretch of missing values."""
    if window.prepared is not None:
        return window.count < _MIN_EVIDENCE
    return isinstance(window.data, dict) and any(
        column.dtype.hasobject for column in window.data.values()
    )
