"""Compute shards with a loaded worker: a model or a Python worker, which loads only once."""

import pickle
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from gpushard.base import AttemptError, UsageError, parallel, redaction, storage_errors
from gpushard.base.console import count
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import EngineFactory, PreparingEngine
from gpushard.interfaces.source import Source
from gpushard.job import Outcome, datasets, input_warnings, skipped
from gpushard.models.runtimes import has_gpu
from gpushard.runner.messages import Progress, Request
from gpushard.runner.workers import own_writes
from gpushard.runner.workers.context import Context, Stamps
from gpushard.runner.workers.feeding import input_order, pipeline
from gpushard.runner.workers.feeding.bad_records import LEFT_OUT
from gpushard.runner.workers.feeding.batch_size import BatchSizer
from gpushard.runner.workers.feeding.computing import BatchComputer
from gpushard.runner.workers.feeding.feed import Feed, Window
from gpushard.runner.workers.feeding.preparers import Consumer, Preparers
from gpushard.runner.workers.guest_process import GuestSpec
from gpushard.runner.workers.results.writer import ResultWriter

#: If every record so far has failed, one record is tried from each of up to this many shards.
_OTHER_SHARDS = 16
#: On the CPU, a model needs processes for its built-in preparer only from this many cores upwards.
_MIN_CORES_FOR_PREPARERS = 8


@contextmanager
def checking_files(context: Context) -> Iterator[None]:
    """When the block that loads a worker ends, check that the worker's files have not changed."""
    try:
        yield
    finally:
        own_writes.note_open_files(context.watch)
        context.watch.check(is_loading=True)


@dataclass
class _ShardTotals:
    """The counts and times for the part of a shard that has been read."""

    records: int = 0
    blank_lines: int = 0
    #: The time that the main thread spent waiting for the preparers.
    preparing_seconds: float = 0.0
    #: The rest of the time that the main thread spent waiting for the next batch.
    waiting_seconds: float = 0.0


@dataclass(frozen=True)
class _OpenShard:
    """A shard that is being read, or that will be read once the reading thread is free."""

    feed: Feed
    shard: int
    consumer: Consumer
    windows: pipeline.ReadAhead[Window]
    #: The stamps of the worker's dependencies from before the shard was read.
    stamps: Stamps

    def close(self) -> None:
        self.consumer.abandoned.set()
        self.windows.close()


class LoadedWorker:
    """A worker that stays loaded, and computes each shard in batches.

    Reading, computing and writing overlap in three threads. When the reading thread reaches the end
    of a shard, it goes on to the shard that the run expects to send next.

    Args:
        context: The context of the whole job.
        make_engine: The loaded worker.
        preparers: The preparers of --prepare, which this object will close.
        note: A message for the user about the loading.
    """

    writes_folders = False
    # `_switch_to` sets these two for each dataset.
    _feed: Feed
    _computer: BatchComputer

    def __init__(
        self,
        context: Context,
        make_engine: EngineFactory,
        preparers: Preparers | None,
        note: str = "",
    ) -> None:
        self._job_context = context
        self._make_engine = make_engine
        self._preparers = preparers
        self._source: Source | None = None  # The source that `_feed` reads.
        self._upcoming: _OpenShard | None = None
        self._expect = context.worker.common.expect or "rows"
        self._sizer = BatchSizer()
        self._reading_thread = ThreadPoolExecutor(1)
        self._writing_thread = ThreadPoolExecutor(1)
        self._quota = skipped.SkipQuota(
            context.worker.common.skip_bad,
            datasets.list_datasets(context.source.job, context.source.plan),
        )
        notes = [note, preparers.note if preparers else ""]
        try:
            if not context.source.plan.shards[0].is_empty:
                first_source, _ = context.source.dataset_of(0)
                self._switch_to(self._make_feed(first_source))
                notes.append(self._feed.engine.note)
        except UsageError:
            # With --each, an unsuitable first sample must not stop the others. The same error is
            # raised again when that sample is computed.
            if not context.source.plan.has_samples:
                raise
        self.note = "\n".join(dict.fromkeys(note for note in notes if note))

    def process(self, context: Context, request: Request, result: Path) -> Outcome:
        """Compute a shard in batches, and write its result. Raise if it does not meet --expect."""
        shard = request.shard
        if context.source.plan.shards[shard].is_empty:
            self._discard_upcoming()
            return self._process_empty_shard(context.source, shard, result)
        with (
            closing(self._open(context, shard)) as current,
            closing(ResultWriter(result)) as writer,
        ):
            current.windows.start()
            self._computer.begin_shard(request.batch_limit)
            self._read_ahead(current, request.upcoming)
            totals = self._run_pipeline(current, writer)
        finder = self._computer.finder
        with storage_errors(result.parent):
            warnings = self._feed.engine.input_warnings(shard)
            warning_counts = input_warnings.save(context.results, shard, warnings)
            finder.finish_shard(self._records_of_other_shards(shard))
            secrets = redaction.known_secrets() if finder.skips else []
            skips = [
                skip._replace(cause=redaction.mask(skip.cause, secrets))
                for skip in sorted(finder.skips)
            ]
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
            preparing_seconds=totals.preparing_seconds,
            waiting_seconds=totals.waiting_seconds,
            computing_seconds=self._computer.seconds,
            remarks=warning_counts,
            details=writer.details,
            skipped=[list(skip) for skip in skips],
            names_records=bool(skips) and self._computer.names_records,
        )

    def probe(self, context: Context, request: Request, result: Path) -> None:
        """Do nothing, because a loaded worker's writes are observed while it runs."""

    def close(self) -> None:
        """Stop reading ahead, and end the preparers."""
        if self._upcoming:
            self._upcoming.consumer.abandoned.set()
        if self._preparers:
            self._preparers.close()
        self._discard_upcoming()

    def _make_feed(self, source: Source) -> Feed:
        feed = Feed(self._job_context.worker, source, self._make_engine, self._preparers)
        if isinstance(feed.engine, PreparingEngine) and self._preparers is None:
            self._preparers = _start_built_in_preparers(self._job_context, feed.engine)
            feed.preparers = self._preparers
        return feed

    def _switch_to(self, feed: Feed) -> None:
        context = self._job_context
        self._feed = feed
        self._source = feed.source
        self._computer = BatchComputer(context.worker, feed, self._sizer, context.reply)

    def _open(self, context: Context, shard: int) -> _OpenShard:
        """Switch to the shard's dataset. Return the shard, as far as it has been read ahead."""
        upcoming = self._upcoming
        if context.source is not self._source:
            if upcoming and upcoming.feed.source is context.source:
                self._switch_to(upcoming.feed)
            else:
                self._discard_upcoming()
                self._switch_to(self._make_feed(context.source))
        if upcoming and upcoming.feed is self._feed and upcoming.shard == shard:
            # A preparer may have read a file that was edited and then restored.
            stamps = context.watch.stamps()
            touched = {name for name in stamps if stamps[name] != upcoming.stamps[name]}
            if touched <= context.touched_by_worker:
                self._upcoming = None
                return upcoming
        self._discard_upcoming()
        return self._new_open_shard(self._feed, shard)

    def _new_open_shard(self, feed: Feed, shard: int) -> _OpenShard:
        consumer = Consumer()
        windows = pipeline.ReadAhead(feed.windows(shard, consumer), self._reading_thread)
        return _OpenShard(feed, shard, consumer, windows, self._job_context.watch.stamps())

    def _read_ahead(self, current: _OpenShard, job_shard: int | None) -> None:
        """Arrange for a shard, given by its number in the whole job, to be read after `current`."""
        job_source = self._job_context.source
        if job_shard is None or job_source.plan.shards[job_shard].is_empty:
            return
        # Any error is raised again if the shard really is sent to this worker.
        with suppress(Exception):
            source, first_shard = job_source.dataset_of(job_shard)
            feed = self._feed if source is self._source else self._make_feed(source)
            source.announce(job_shard - first_shard)
            self._upcoming = self._new_open_shard(feed, job_shard - first_shard)
            current.windows.follow_with(self._upcoming.windows)

    def _discard_upcoming(self) -> None:
        if self._upcoming:
            self._upcoming.close()
            self._upcoming = None

    def _run_pipeline(self, current: _OpenShard, writer: ResultWriter) -> _ShardTotals:
        """Compute and write a shard's batches. Stop early if too many records are bad."""
        totals = _ShardTotals()
        with pipeline.background_calls(self._writing_thread) as call_in_background:
            for window in _timing_waits(current, totals):
                sorted_parts = []
                for part, computed in self._compute_window(window, totals):
                    if window.is_sorted:
                        sorted_parts.append((part, computed))
                    else:
                        call_in_background(self._write, writer, part, computed)
                if self._computer.finder.is_over_limit:
                    break
                if sorted_parts:
                    call_in_background(self._write_in_input_order, writer, sorted_parts)
        return totals

    def _compute_window(
        self, window: Window, totals: _ShardTotals
    ) -> Iterator[tuple[Batch[Any], object]]:
        """Yield each part of a window with its computed value, apart from any skipped parts."""
        for batch in window.batches:
            for part, computed in self._computer.compute(batch):
                if computed is not LEFT_OUT:
                    yield part, computed
                totals.records += part.count
                self._job_context.reply(Progress(batch.progress, totals.records, started=True))
        totals.blank_lines += window.blank_lines

    def _write(self, writer: ResultWriter, batch: Batch[Any], computed: object) -> None:
        writer.write(self._computer.finish(batch, computed))

    def _write_in_input_order(
        self, writer: ResultWriter, parts: Sequence[tuple[Batch[Any], object]]
    ) -> None:
        finished = [
            (batch.positions or (), self._computer.finish(batch, computed))
            for batch, computed in parts
        ]
        for results in input_order.restore(finished):
            writer.write(results)

    def _process_empty_shard(self, source: Source, shard: int, result: Path) -> Outcome:
        """Call the worker with a batch of no rows, so that the empty result has its columns."""
        if not source.is_columnar:
            raise AttemptError("an empty input has columns only if it is a typed table")
        with closing(ResultWriter(result)) as writer:
            try:
                feed = self._make_feed(source)
                engine = feed.engine
                for batch in map(feed.prepare_now, engine.batches(shard, 1)):
                    writer.write(engine.finish(batch, engine.compute(batch, 1)))
            except Exception as error:
                raise AttemptError(f"the worker failed on an empty batch: {error}") from error
        return Outcome(writer.kind, "any", 0, writer.count, details=writer.details)

    def _records_of_other_shards(self, shard: int) -> Iterator[Batch[object]]:
        """Yield the first records of several other shards, spread evenly over the dataset."""
        self._discard_upcoming()  # An engine reads from only one thread at a time.
        shard_count = len(self._feed.source.plan.shards)
        spread = {shard_count * step // _OTHER_SHARDS for step in range(_OTHER_SHARDS)}
        for other_shard in sorted(spread - {shard}):
            for first_batch in islice(self._feed.engine.batches(other_shard, 1), 1):
                yield first_batch.part(0, 1)


def _timing_waits(current: _OpenShard, totals: _ShardTotals) -> Iterator[Window]:
    """Yield a shard's windows, and add the time spent waiting for each to `totals`."""
    preparers_clock = current.consumer.waiting
    windows = iter(current.windows)
    while True:
        start_time = time.perf_counter()
        preparing_before = preparers_clock.seconds
        window = next(windows, None)
        preparing = preparers_clock.seconds - preparing_before
        totals.preparing_seconds += preparing
        totals.waiting_seconds += max(0.0, time.perf_counter() - start_time - preparing)
        if window is None:
            return
        yield window


def _start_built_in_preparers(context: Context, engine: PreparingEngine) -> Preparers | None:
    """Start an engine's own preparers. Return None if the reading thread is enough."""
    count = context.worker.common.prepare_workers
    if count is None:
        count = parallel.worker_threads()
        if count == 1 or (not has_gpu() and count < _MIN_CORES_FOR_PREPARERS):
            return None
    guest = GuestSpec(context.worker, settings={"built_in": pickle.dumps(engine.preparer)})
    return Preparers(context, guest, count, as_arrays=False)
