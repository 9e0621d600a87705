"""The worker kinds that load once and are then called with batches: --model and --python."""

import gc
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from gpushard.base import AttemptError, Error, storage_errors
from gpushard.base.console import count
from gpushard.interfaces.engine import Engine
from gpushard.interfaces.source import Batch, Source
from gpushard.job import Outcome, WorkerSpec, skipped
from gpushard.models.runtimes import faults
from gpushard.runner.messages import BatchSize, Progress, Request
from gpushard.runner.workers import pipeline
from gpushard.runner.workers.attempt import Context
from gpushard.runner.workers.result_writer import ResultWriter


def start(context: Context, load: Callable[[WorkerSpec, Source], Engine]) -> "Resident":
    try:
        return Resident(context, load(context.worker, context.source))
    finally:
        for file in context.files:  # what was loaded must be what the run identified
            file.check()


class Resident:
    def __init__(self, context: Context, engine: Engine) -> None:
        self._context = context
        self._engine = engine
        self.note = engine.note
        self._expect = context.worker.common.expect or "rows"
        self._size = context.worker.common.batch_size or engine.default_batch_size
        self._size = min(self._size, context.setup.batch_limit or self._size)
        self._reading = ThreadPoolExecutor(1)
        self._writing = ThreadPoolExecutor(1)
        self._computing = 0.0
        self._largest = 0

    def process(self, request: Request, result: Path) -> Outcome:
        records = blank_lines = 0
        waiting = self._computing = 0.0
        batches = pipeline.ahead(self._read(request.shard), self._reading)
        with (
            closing(ResultWriter(result)) as writer,
            pipeline.behind(self._writing) as later,
            closing(batches),
        ):
            asked = time.perf_counter()
            for batch in batches:
                waiting += time.perf_counter() - asked
                for part, computed in self._compute(batch):
                    later(self._write, writer, part, computed)
                    records += part.count
                    self._context.reply(Progress(batch.progress, records, started=True))
                blank_lines += batch.blank_lines
                asked = time.perf_counter()
        if self._expect == "nonempty" and not writer.count:
            raise AttemptError(
                f"the worker gave 0 results for {count(records, 'record')}. "
                "If a shard may rightly give nothing, say --expect any"
            )
        with storage_errors(result.parent):
            counts = skipped.save(self._context.results, request.shard, self._engine.remarks())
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
        )

    def _read(self, index: int) -> Iterator[Batch]:
        with storage_errors(self._context.source.plan.place(index)):
            yield from self._engine.batches(index, self._size)

    def _compute(self, batch: Batch) -> Iterator[tuple[Batch, Any]]:
        """The batch whole, or in parts if it is too large for the GPU's memory."""
        start = 0
        while start < batch.count:
            part = batch.part(start, self._size)
            if part.count > self._largest:  # said first, as this call may abort the process
                self._largest = part.count
                self._context.reply(BatchSize(min(part.count, self._size), halved=False))
            began = time.perf_counter()
            try:
                computed = self._engine.compute(part, self._size)
            except Exception as error:
                text = f"{type(error).__name__}: {error}"
                if isinstance(error, Error) or not faults.is_out_of_memory(text):
                    raise
                smallest = batch.part(start, 1).count
                if part.count == smallest and (self._size == 1 or smallest > 1):
                    what = "a single record" if smallest == 1 else "a single --group-by group"
                    what = "a single tile, so split with a smaller --tile" if part.fit else what
                    raise AttemptError(
                        f"out of memory even with {what}, at {part.locate(0)}: {text[:300]}"
                    ) from error
            else:
                self._computing += time.perf_counter() - began
                start += part.count
                yield part, computed
                continue
            gc.collect()  # the traceback held the failed call's tensors
            self._size = max(1, min(self._size, part.count) // 2)
            self._context.reply(BatchSize(self._size, halved=True))

    def _write(self, writer: ResultWriter, batch: Batch, computed: Any) -> None:
        results = self._engine.finish(batch, computed)
        if results.count != batch.count and self._expect == "rows":
            raise AttemptError(
                f"the worker gave {count(results.count, 'result')} for a batch of "
                f"{count(batch.count, 'record')}, from {batch.locate(0)}. If it does not give one "
                "result for each record, say --expect nonempty or any"
            )
        writer.write(results)
