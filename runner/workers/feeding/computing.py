"""Call a loaded worker with batches, and deal with bad records and with running out of memory."""

import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from gpushard.base import AttemptError, Error
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import BatchResults
from gpushard.job import WorkerSpec
from gpushard.models.options import FeedingOptions
from gpushard.models.runtimes import faults
from gpushard.runner.messages import BatchSize, Reply
from gpushard.runner.workers.feeding.bad_records import BadRecordFinder, explained_error
from gpushard.runner.workers.feeding.batch_size import BatchSizer
from gpushard.runner.workers.feeding.feed import Feed

#: How many characters of a runtime's out-of-memory message are shown.
_MESSAGE_LENGTH = 300


class BatchComputer:
    """The main thread's part of computing one dataset.

    Attributes:
        finder: The search for bad records, which also has the current shard's skipped records.
        seconds: The time that the current shard's successful calls have taken.
        names_records: With --skip-bad, whether every result so far identifies its record.
    """

    def __init__(
        self, worker: WorkerSpec, feed: Feed, sizer: BatchSizer, reply: Callable[[Reply], None]
    ) -> None:
        self._feed = feed
        self._sizer = sizer
        self._reply = reply
        self._max_skipped = worker.common.skip_bad
        self._has_budget = bool(worker.options(FeedingOptions).batch_budget)
        self._reported_size = 0
        self.finder = BadRecordFinder(self._call_unpadded, self._max_skipped)
        self.seconds = 0.0
        self.names_records = False

    def begin_shard(self, size_limit: int | None) -> None:
        """Begin a shard. `size_limit` is set if larger batches have aborted an earlier worker."""
        self._sizer.set_usual(min(self._feed.size, size_limit or self._feed.size))
        self.seconds = 0.0
        self.finder.begin_shard()

    def compute(self, batch: Batch[Any]) -> Iterator[tuple[Batch[Any], object]]:
        """Compute a batch, and yield (part, value for `finish`). A skipped part has `LEFT_OUT`.

        There are several parts only if the batch has a bad record or is too large for one call.
        """
        if error := batch.fault or batch.preparer_error:
            if batch.preparer_error and not self.finder.may_blame_a_record(error):
                raise explained_error(error, f"That was for {batch.locate(0)}")
            yield from self.finder.bisect(batch, error)
            return
        staged = batch.staged
        if staged is not None:
            batch = replace(batch, staged=None)
        start = 0
        while start < batch.count and not self.finder.is_over_limit:
            part = batch.part_within(start, self._sizer.size)
            uses_staged = staged is not None and part is batch
            self._report_size(part)
            call_start = time.perf_counter()
            try:
                computed = self._call(
                    replace(part, staged=staged) if uses_staged else part, self._rows_for(part)
                )
            except Exception as error:
                failure = error
            else:
                self.seconds += time.perf_counter() - call_start
                self._sizer.succeeded(part.cost)
                self.finder.note_success(part)
                start += part.count
                yield part, computed
                continue
            finally:
                staged = None
            if self.finder.may_blame_a_record(failure):
                yield from self.finder.bisect(part, failure)
                start += part.count
                continue
            if isinstance(failure, Error) or not faults.is_out_of_memory(
                faults.error_text(failure)
            ):
                raise failure
            del failure  # The traceback keeps the failed call's tensors in memory.
            gc.collect()
            self._sizer.failed(part.cost)
            self._reported_size = self._sizer.size
            self._reply(BatchSize(self._sizer.size, halved=True, is_budget=self._has_budget))

    def finish(self, batch: Batch[Any], computed: Any) -> BatchResults:
        """Return the results for a value that `compute` yielded. Any thread may call this."""
        if self._max_skipped:
            results: BatchResults = computed  # `_call` has finished it.
            return results
        return self._feed.engine.finish(batch, computed)

    def _rows_for(self, part: Batch[Any]) -> int:
        """Return the number of rows to which the engine may pad a batch."""
        return part.count if self._has_budget else self._sizer.size

    def _report_size(self, part: Batch[Any]) -> None:
        """Report a size before its first call, because too large a call may abort the process."""
        size = min(part.cost, self._sizer.size)
        if size > self._reported_size:
            self._reported_size = size
            self._reply(BatchSize(size, halved=False, is_budget=self._has_budget))

    def _call_unpadded(self, batch: Batch[Any]) -> object:
        return self._call(batch, min(batch.count, self._rows_for(batch)))

    def _call(self, batch: Batch[Any], rows: int) -> object:
        """Compute a batch, which the engine may pad to `rows` rows.

        With --skip-bad, also run the engine's `finish` step now rather than in the writing thread,
        because that step can show that a record is bad.
        """
        engine = self._feed.engine
        batch = self._feed.prepare_now(batch)
        try:
            computed = engine.compute(batch, rows)
            if self._max_skipped:
                computed = engine.finish(batch, computed)
                self.names_records = engine.names_records(batch, computed)
        except Error:
            raise
        except Exception as error:
            message = faults.error_text(error)
            if faults.is_out_of_memory(message) and _cannot_shrink(batch, rows):
                raise _too_large_error(batch, message, skips=bool(self._max_skipped)) from error
            raise
        return computed


def _cannot_shrink(batch: Batch[Any], rows: int) -> bool:
    """Return whether a batch is one group, or one record that is not padded to several rows."""
    smallest_size = batch.part(0, 1).count  # Above 1 only for a group, which cannot be cut.
    return batch.count == smallest_size and (rows == 1 or smallest_size > 1)


def _too_large_error(batch: Batch[Any], message: str, *, skips: bool) -> AttemptError:
    """Return the error for a batch that runs out of memory and cannot be made smaller."""
    advice = ""
    if not skips and not batch.fit:
        advice = ". If only a few records are too large, use --skip-bad N to leave them out"
    if batch.fit:
        unit = "a single tile (split again with a smaller --tile)"
    elif batch.count == 1:
        unit = "a single record"
    else:
        unit = "a single --group-by group"
    message = message[:_MESSAGE_LENGTH].rstrip(". ")
    return AttemptError(f"out of memory even with {unit}, at {batch.locate(0)}: {message}{advice}")
