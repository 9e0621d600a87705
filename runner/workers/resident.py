"""The worker kinds that load once and are then called with batches: --model and --python."""

import gc
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from gpushard.base import AttemptError, Error, UsageError, storage_errors
from gpushard.base.console import count
from gpushard.interfaces.batch import DEFAULT_BATCH_BYTES, Batch
from gpushard.interfaces.engine import Engine, Loaded
from gpushard.interfaces.source import Source
from gpushard.job import Outcome, WorkerSpec, datasets, input_warnings, skipped
from gpushard.models.runtimes import faults
from gpushard.runner.messages import BatchSize, Progress, Request
from gpushard.runner.workers import own_writes
from gpushard.runner.workers.context import Context
from gpushard.runner.workers.feeding import pipeline
from gpushard.runner.workers.feeding.bad_records import LEFT_OUT, BadRecordFinder
from gpushard.runner.workers.results.writer import ResultWriter

_OTHER_SHARDS = 16


def start(context: Context, load: Callable[[WorkerSpec], Loaded]) -> "Resident":
    try:
        return Resident(context, load(context.worker))
    finally:
        own_writes.note_open_files(context.watch)
        context.watch.check(is_loading=True)  # what was loaded must be what the run identified


class Resident:
    writes_folders = False
    _engine: Engine
    _finder: BadRecordFinder
    _size: int

    def __init__(self, context: Context, loaded: Loaded) -> None:
        self.note = ""
        self._context = context
        self._loaded = loaded
        self._source: Source | None = None
        self._expect = context.worker.common.expect or "rows"
        self._limit = context.setup.batch_limit
        self._reading = ThreadPoolExecutor(1)
        self._writing = ThreadPoolExecutor(1)
        self._computing = 0.0
        self._largest = 0
        self._most_skipped = context.worker.common.skip_bad
        self._quota = skipped.SkipQuota(
            self._most_skipped, datasets.of(context.source.job, context.source.plan)
        )
        self._names_records = False
        # A sample that does not suit the worker fails when its turn comes, and fails alone.
        try:
            if not context.source.plan.shards[0].is_empty:
                self._turn_to(context.source.dataset_of(0)[0])
        except UsageError:
            if not context.source.plan.has_samples:
                raise

    def _turn_to(self, source: Source) -> None:
        source.isolates_bad_records = self._most_skipped > 0
        if not self._context.worker.common.batch_size:
            source.batch_bytes = DEFAULT_BATCH_BYTES
        self._engine, self._source = self._loaded(source), source
        self.note = self._engine.note
        self._size = self._context.worker.common.batch_size or self._engine.default_batch_size
        self._size = min(self._size, self._limit or self._size)
        self._finder = BadRecordFinder(self._call, self._most_skipped)

    def process(self, context: Context, request: Request, result: Path) -> Outcome:
        self._context = context
        if context.source.plan.shards[request.shard].is_empty:
            return self._of_no_records(request.shard, result)
        if context.source is not self._source:
            self._turn_to(context.source)
        records = blank_lines = 0
        waiting = self._computing = 0.0
        self._finder.begin()
        batches = pipeline.ahead(self._read(request.shard), self._reading)
        with (
            closing(ResultWriter(result)) as writer,
            pipeline.behind(self._writing) as later,
            closing(batches),
        ):
            asked = time.perf_counter()
            for batch in batches:
                waiting += time.perf_counter() - asked
                for part, computed in self._compute(batch, records):
                    if computed is not LEFT_OUT:
                        later(self._write, writer, part, computed)
                    records += part.count
                    context.reply(Progress(batch.progress, records, started=True))
                blank_lines += batch.blank_lines
                asked = time.perf_counter()
                if self._finder.is_full:
                    break
        with storage_errors(result.parent):
            counts = input_warnings.save(context.results, request.shard, self._engine.remarks())
            self._finder.finish(self._elsewhere(request.shard))
            self._quota.take(context.results, request.shard, skips := self._finder.skips)
        if self._expect == "nonempty" and not writer.count and not skips:
            raise AttemptError(
                f"the worker gave 0 results for {count(records, 'record')}. "
                "If a shard may rightly give nothing, say --expect any"
            )
        return Outcome(
            writer.kind,
            self._expect,
            records,
            writer.count,
            blank_lines=blank_lines,
            waiting_seconds=waiting,
            computing_seconds=self._computing,
            remarks=counts,
            details=writer.details,
            skipped=[list(skip) for skip in skips],
            names_records=bool(skips) and self._names_records,
        )

    def probe(self, context: Context, request: Request, result: Path) -> None:
        """A loaded worker needs no probe, as its writes are seen while it runs."""

    def _of_no_records(self, index: int, result: Path) -> Outcome:
        """A typed table gives a batch without rows, which shows the results' columns."""
        if not self._context.source.is_columnar:
            raise AttemptError("only a typed table has columns without having rows")
        with closing(ResultWriter(result)) as writer:
            try:
                engine = self._loaded(self._context.source)
                for batch in engine.batches(index, 1):
                    writer.write(engine.finish(batch, engine.compute(batch, 1)))
            except Exception as error:
                raise AttemptError(f"the worker takes no empty batch: {error}") from error
        return Outcome(writer.kind, "any", 0, writer.count, details=writer.details)

    def _elsewhere(self, index: int) -> Iterator[Batch[Any]]:
        """The first record of some other shards."""
        shards = len(self._context.source.plan.shards)
        for other in sorted(
            {shards * step // _OTHER_SHARDS for step in range(_OTHER_SHARDS)} - {index}
        ):
            yield from (batch.part(0, 1) for batch in islice(self._engine.batches(other, 1), 1))

    def _call(self, batch: Batch[Any]) -> Any:
        """With --skip-bad the results are finished at once, as that may show a record to be bad."""
        computed = self._engine.compute(batch, self._size)
        if self._most_skipped:
            computed = self._engine.finish(batch, computed)
            self._names_records = self._engine.names_records(batch, computed)
        return computed

    def _read(self, index: int) -> Iterator[Batch[Any]]:
        with storage_errors(self._context.source.plan.place(index)):
            yield from self._engine.batches(index, self._size)

    def _compute(self, batch: Batch[Any], position: int) -> Iterator[tuple[Batch[Any], Any]]:
        """The batch whole, or in parts if it has a bad record or is too large for the GPU."""
        if batch.fault:
            yield from self._finder.sift(batch, position, batch.fault)
            return
        start = 0
        while start < batch.count and not self._finder.is_full:
            part = batch.part(start, self._size)
            if part.count > self._largest:  # said first, as this call may abort the process
                self._largest = part.count
                self._context.reply(BatchSize(min(part.count, self._size), halved=False))
            began = time.perf_counter()
            try:
                computed = self._call(part)
            except Exception as error:
                failure = error
            else:
                self._computing += time.perf_counter() - began
                self._finder.worked(part)
                start += part.count
                yield part, computed
                continue
            if self._finder.may_blame_a_record(failure):
                yield from self._finder.sift(part, position + start, failure)
                start += part.count
                continue
            self._check_smaller_may_fit(part, failure)
            del failure  # its traceback holds the failed call's tensors
            gc.collect()
            self._size = self._limit = max(1, min(self._size, part.count) // 2)
            self._context.reply(BatchSize(self._size, halved=True))

    def _check_smaller_may_fit(self, part: Batch[Any], error: Exception) -> None:
        text = f"{type(error).__name__}: {error}"
        if isinstance(error, Error) or not faults.is_out_of_memory(text):
            raise error
        smallest = part.part(0, 1).count
        if part.count == smallest and (self._size == 1 or smallest > 1):
            what = "a single record" if smallest == 1 else "a single --group-by group"
            what = "a single tile, so split with a smaller --tile" if part.fit else what
            raise AttemptError(
                f"out of memory even with {what}, at {part.locate(0)}: {text[:300]}"
            ) from error

    def _write(self, writer: ResultWriter, batch: Batch[Any], computed: Any) -> None:
        results = computed if self._most_skipped else self._engine.finish(batch, computed)
        writer.write(results)
