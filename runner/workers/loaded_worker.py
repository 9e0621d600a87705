"""Feed batches to a loaded worker: a model or a Python worker, which loads only once."""

import gc
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from gpushard.base import AttemptError, Error, UsageError, storage_errors
from gpushard.base.console import count
from gpushard.interfaces.batch import DEFAULT_BATCH_BYTES, Batch
from gpushard.interfaces.engine import Engine, EngineFactory
from gpushard.interfaces.source import Source
from gpushard.job import Outcome, WorkerSpec, datasets, input_warnings, skipped
from gpushard.models.runtimes import faults
from gpushard.runner.messages import BatchSize, Progress, Request
from gpushard.runner.workers import own_writes
from gpushard.runner.workers.context import Context
from gpushard.runner.workers.feeding import pipeline
from gpushard.runner.workers.feeding.bad_records import LEFT_OUT, BadRecordFinder
from gpushard.runner.workers.results.writer import ResultWriter

#: If every record so far has failed, one record is tried from each of up to this many shards.
_OTHER_SHARDS = 16
#: How many characters of a runtime's out-of-memory message are shown.
_MESSAGE_LENGTH = 300


def start(context: Context, load: Callable[[WorkerSpec], EngineFactory]) -> "LoadedWorker":
    """Load a worker with `load`, and check that its files are the ones that the run identified."""
    try:
        return LoadedWorker(context, load(context.worker))
    finally:
        own_writes.note_open_files(context.watch)
        context.watch.check(is_loading=True)


@dataclass
class _ShardTotals:
    """The counts and the waiting time for the part of a shard that has been read."""

    records: int = 0
    blank_lines: int = 0
    #: The time that the main thread spent waiting for the next batch.
    waiting_seconds: float = 0.0


class LoadedWorker:
    """A worker that stays loaded, and computes each shard in batches.

    Reading, computing and writing overlap in three threads. The batch size is halved whenever the
    device runs out of memory.
    """

    writes_folders = False
    # `_switch_to` sets these three for each dataset.
    _engine: Engine
    _finder: BadRecordFinder
    _batch_size: int

    def __init__(self, context: Context, loaded: EngineFactory) -> None:
        self.note = ""
        self._context = context
        self._make_engine = loaded
        self._source: Source | None = None  # The source that the current engine reads.
        self._expect = context.worker.common.expect or "rows"
        self._batch_limit = context.setup.batch_limit  # Set after running out of memory.
        self._reading_thread = ThreadPoolExecutor(1)
        self._writing_thread = ThreadPoolExecutor(1)
        self._computing_seconds = 0.0
        self._largest_batch = 0  # The most records in any call so far.
        self._max_skipped = context.worker.common.skip_bad
        self._quota = skipped.SkipQuota(
            self._max_skipped, datasets.list_datasets(context.source.job, context.source.plan)
        )
        self._names_records = False
        try:
            if not context.source.plan.shards[0].is_empty:
                first_source, _ = context.source.dataset_of(0)
                self._switch_to(first_source)
        except UsageError:
            # With --each, an unsuitable first sample must not stop the others. The same error is
            # raised again when that sample is computed.
            if not context.source.plan.has_samples:
                raise

    def _switch_to(self, source: Source) -> None:
        """Make the engine and choose the batch size for another dataset."""
        requested_size = self._context.worker.common.batch_size
        source.isolates_bad_records = self._max_skipped > 0
        if not requested_size:
            source.batch_bytes = DEFAULT_BATCH_BYTES
        self._engine = self._make_engine(source)
        self._source = source
        self.note = self._engine.note
        self._batch_size = requested_size or self._engine.default_batch_size
        if self._batch_limit:
            self._batch_size = min(self._batch_size, self._batch_limit)
        self._finder = BadRecordFinder(self._call_engine, self._max_skipped)

    def process(self, context: Context, request: Request, result: Path) -> Outcome:
        """Compute a shard in batches, and write its result. Raise if it does not meet --expect."""
        self._context = context
        shard = request.shard
        if context.source.plan.shards[shard].is_empty:
            return self._process_empty_shard(shard, result)
        if context.source is not self._source:
            self._switch_to(context.source)
        self._computing_seconds = 0.0
        self._finder.begin_shard()
        with closing(ResultWriter(result)) as writer:
            totals = self._run_pipeline(shard, writer)
        with storage_errors(result.parent):
            warning_counts = input_warnings.save(
                context.results, shard, self._engine.input_warnings()
            )
            self._finder.finish_shard(self._records_of_other_shards(shard))
            skips = self._finder.skips
            self._quota.take(context.results, shard, skips)
        if self._expect == "nonempty" and not writer.count and not skips:
            raise AttemptError(
                f"the worker gave 0 results for {count(totals.records, 'record')}. If it is normal "
                "for a shard to have no results, use --expect any"
            )
        return Outcome(
            writer.kind,
            self._expect,
            totals.records,
            writer.count,
            blank_lines=totals.blank_lines,
            waiting_seconds=totals.waiting_seconds,
            computing_seconds=self._computing_seconds,
            remarks=warning_counts,
            details=writer.details,
            skipped=[list(skip) for skip in skips],
            names_records=bool(skips) and self._names_records,
        )

    def probe(self, context: Context, request: Request, result: Path) -> None:
        """Do nothing, because a loaded worker's writes are observed while it runs."""

    def _run_pipeline(self, shard: int, writer: ResultWriter) -> _ShardTotals:
        """Read, compute and write a shard's batches. Stop early if too many records are bad."""
        totals = _ShardTotals()
        batches = pipeline.prefetch(self._read(shard), self._reading_thread)
        with (
            pipeline.background_calls(self._writing_thread) as call_in_background,
            closing(batches),
        ):
            wait_start = time.perf_counter()
            for batch in batches:
                totals.waiting_seconds += time.perf_counter() - wait_start
                for part, computed in self._compute(batch, totals.records):
                    if computed is not LEFT_OUT:
                        call_in_background(self._write, writer, part, computed)
                    totals.records += part.count
                    self._context.reply(Progress(batch.progress, totals.records, started=True))
                totals.blank_lines += batch.blank_lines
                wait_start = time.perf_counter()
                if self._finder.is_over_limit:
                    break
        return totals

    def _process_empty_shard(self, shard: int, result: Path) -> Outcome:
        """Call the worker with a batch of no rows, so that the empty result has its columns."""
        if not self._context.source.is_columnar:
            raise AttemptError("an empty input has columns only if it is a typed table")
        with closing(ResultWriter(result)) as writer:
            try:
                engine = self._make_engine(self._context.source)
                for batch in engine.batches(shard, 1):
                    writer.write(engine.finish(batch, engine.compute(batch, 1)))
            except Exception as error:
                raise AttemptError(f"the worker failed on an empty batch: {error}") from error
        return Outcome(writer.kind, "any", 0, writer.count, details=writer.details)

    def _records_of_other_shards(self, shard: int) -> Iterator[Batch[object]]:
        """Yield the first records of several other shards, spread evenly over the dataset."""
        shard_count = len(self._context.source.plan.shards)
        spread = {shard_count * step // _OTHER_SHARDS for step in range(_OTHER_SHARDS)}
        for other_shard in sorted(spread - {shard}):
            for first_batch in islice(self._engine.batches(other_shard, 1), 1):
                yield first_batch.part(0, 1)

    def _call_engine(self, batch: Batch[object]) -> object:
        """Compute a batch.

        With --skip-bad, also run the engine's `finish` step now rather than in the writing thread,
        because that step can show that a record is bad.
        """
        computed = self._engine.compute(batch, self._batch_size)
        if self._max_skipped:
            computed = self._engine.finish(batch, computed)
            self._names_records = self._engine.names_records(batch, computed)
        return computed

    def _read(self, shard: int) -> Iterator[Batch[object]]:
        with storage_errors(self._context.source.plan.place(shard)):
            yield from self._engine.batches(shard, self._batch_size)

    def _compute(
        self, batch: Batch[object], position: int
    ) -> Iterator[tuple[Batch[object], object]]:
        """Compute a batch, and yield (part, results) pairs. A skipped part has `LEFT_OUT`.

        There are several parts only if the batch has a bad record or is too large for one call.
        `position` is the index of the batch's first record in its shard.
        """
        if batch.fault:
            yield from self._finder.bisect(batch, position, batch.fault)
            return
        start = 0
        while start < batch.count and not self._finder.is_over_limit:
            part = batch.part(start, self._batch_size)
            # The size is reported before the call, because too large a call may abort the process.
            if part.count > self._largest_batch:
                self._largest_batch = part.count
                self._context.reply(BatchSize(min(part.count, self._batch_size), halved=False))
            call_start = time.perf_counter()
            try:
                computed = self._call_engine(part)
            except Exception as error:
                failure = error
            else:
                self._computing_seconds += time.perf_counter() - call_start
                self._finder.note_success(part)
                start += part.count
                yield part, computed
                continue
            if self._finder.may_blame_a_record(failure):
                yield from self._finder.bisect(part, position + start, failure)
                start += part.count
                continue
            self._raise_unless_smaller_may_fit(part, failure)
            del failure  # The traceback keeps the failed call's tensors in memory.
            gc.collect()
            self._halve_batch_size(part.count)

    def _halve_batch_size(self, failed_size: int) -> None:
        """Use half of `failed_size` from now on, in this dataset and all later ones."""
        self._batch_size = max(1, min(self._batch_size, failed_size) // 2)
        self._batch_limit = self._batch_size
        self._context.reply(BatchSize(self._batch_size, halved=True))

    def _raise_unless_smaller_may_fit(self, part: Batch[object], error: Exception) -> None:
        """Raise, unless `error` means "out of memory" and a smaller batch can still be tried."""
        message = f"{type(error).__name__}: {error}"
        if isinstance(error, Error) or not faults.is_out_of_memory(message):
            raise error
        smallest_size = part.part(0, 1).count  # Above 1 only for a group, which cannot be cut.
        is_smallest = part.count == smallest_size and (self._batch_size == 1 or smallest_size > 1)
        if not is_smallest:
            return
        if part.fit:
            unit = "a single tile (split again with a smaller --tile)"
        elif smallest_size == 1:
            unit = "a single record"
        else:
            unit = "a single --group-by group"
        raise AttemptError(
            f"out of memory even with {unit}, at {part.locate(0)}: {message[:_MESSAGE_LENGTH]}"
        ) from error

    def _write(self, writer: ResultWriter, batch: Batch[object], computed: Any) -> None:
        """Finish a batch's results, unless `_call_engine` has done so, and write them."""
        results = computed if self._max_skipped else self._engine.finish(batch, computed)
        writer.write(results)
