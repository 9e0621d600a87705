"""A worker's preparers: CPU processes that apply a function to each record, ahead of the GPU.

Records are sent to the preparers in chunks. Each preparer is served by a thread of the worker.
"""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from gpushard.base import parallel
from gpushard.interfaces.batch import PreparedRecord
from gpushard.runner.gpus import visibility
from gpushard.runner.messages import Alive
from gpushard.runner.workers.context import Context
from gpushard.runner.workers.failures import PreparerError
from gpushard.runner.workers.feeding.pipeline import Stopwatch
from gpushard.runner.workers.feeding.preparer_process import (
    Prepared,
    PreparerProcess,
    PreparerSpec,
    ProcessLostError,
)
from gpushard.runner.workers.guest_process import GuestSpec

#: The time that a chunk should take. That is long enough to make up for the cost of the messages.
_CHUNK_SECONDS = 0.05
_MAX_CHUNK_RECORDS = 1024
#: A chunk has at most this many times the records of the last chunk that was measured.
_MAX_CHUNK_GROWTH = 4
#: The number of chunks that are in flight for each preparer.
_CHUNKS_IN_FLIGHT = 2
#: The limit on the prepared records in flight, and the range of each chunk's share of that limit.
_BYTES_IN_FLIGHT = 256 << 20
_MIN_CHUNK_BYTES = 1 << 20
_MAX_CHUNK_BYTES = 8 << 20
#: Without --stall-timeout, a preparer counts as hung after this long on one record.
_DEFAULT_TIME_LIMIT = 3600.0


@dataclass(frozen=True)
class Consumer:
    """The state that the preparers share with the code that takes their results."""

    #: Set when the results are no longer wanted.
    abandoned: threading.Event = field(default_factory=threading.Event)
    #: Runs while the consumer waits for a preparer.
    waiting: Stopwatch = field(default_factory=Stopwatch)


@dataclass
class _Chunk:
    records: list[object]
    #: Whether the chunk is a single record from a chunk on which a preparer crashed or hung.
    is_suspect: bool = False
    future: Future[list[Prepared]] | None = None  # None until the chunk is given out.


@contextmanager
def start_preparers(
    context: Context, guest: GuestSpec | None, *, as_arrays: bool
) -> Iterator["Preparers | None"]:
    """Start the preparers of --prepare, if there are any. End them if the block raises."""
    if guest is None:
        yield None
        return
    count = context.worker.common.prepare_workers or parallel.worker_cores()
    preparers = Preparers(context, guest, count, as_arrays=as_arrays)
    try:
        yield preparers
    except BaseException:
        preparers.close()
        raise


class Preparers:
    """A pool of preparers, which begin to load as soon as the pool is made.

    Attributes:
        note: A warning for the user, or an empty string. `wait_until_loaded` sets it.
    """

    def __init__(self, context: Context, guest: GuestSpec, count: int, *, as_arrays: bool) -> None:
        self.note = ""
        self._max_chunks = _CHUNKS_IN_FLIGHT * count
        share = _BYTES_IN_FLIGHT // self._max_chunks
        self._chunk_bytes = max(_MIN_CHUNK_BYTES, min(_MAX_CHUNK_BYTES, share))
        self._chunk_records = 1
        timeout = context.setup.stall_timeout
        spec = PreparerSpec(
            guest,
            visibility.preparer_variables(threads=max(1, parallel.worker_cores() // count)),
            as_arrays,
            self._chunk_bytes,
            time_limit=_DEFAULT_TIME_LIMIT if timeout is None else timeout or math.inf,
            report_alive=lambda: context.reply(Alive()),
        )
        self._processes = [PreparerProcess(spec) for _ in range(count)]
        self._idle: queue.SimpleQueue[PreparerProcess] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count)
        self._loading = [self._threads.submit(self._load, process) for process in self._processes]

    def wait_until_loaded(self) -> list[str]:
        """Raise if a preparer fails to load. Return the names of the parameters that they took."""
        (param_names, self.note), *_ = [loading.result() for loading in self._loading]
        return param_names

    def map(self, records: Iterable[object], consumer: Consumer) -> Generator[Prepared, None, None]:
        """Yield the outcome of each record in order, while the following records are prepared.

        If a preparer crashes or hangs, each record of its chunk is tried alone in a new process.
        """
        remaining = iter(records)
        chunks: deque[_Chunk] = deque()
        try:
            while self._give_out(chunks, remaining, consumer):
                chunk = chunks.popleft()
                assert chunk.future
                try:
                    with consumer.waiting:
                        outcomes = chunk.future.result()
                except ProcessLostError as error:
                    if consumer.abandoned.is_set():
                        raise
                    if chunk.is_suspect:
                        yield PreparerError(str(error))
                    else:
                        suspects = [_Chunk([record], is_suspect=True) for record in chunk.records]
                        chunks.extendleft(reversed(suspects))
                    continue
                chunks.extendleft(reversed(self._cut(chunk.records[len(outcomes) :])))
                # Keep the preparers busy, even if the consumer now takes a long time.
                self._give_out(chunks, remaining, consumer)
                yield from outcomes
        finally:
            for chunk in chunks:
                if chunk.future:
                    chunk.future.cancel()

    def close(self) -> None:
        """End every preparer. An idle preparer may exit by itself."""
        idle = []
        while not self._idle.empty():
            idle.append(self._idle.get())
        for process in self._processes:
            if process not in idle:
                process.kill()
        for process in idle:
            process.close()
            process.kill()
            self._idle.put(process)
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.close()

    def _load(self, process: PreparerProcess) -> tuple[list[str], str]:
        try:
            return process.start()
        finally:
            self._idle.put(process)

    def _give_out(
        self, chunks: deque[_Chunk], remaining: Iterator[object], consumer: Consumer
    ) -> bool:
        """Add chunks, and give the first few to the preparers. Return whether any chunk is left."""
        while len(chunks) < self._max_chunks:
            records = list(islice(remaining, self._chunk_records))
            if not records:
                break
            chunks.append(_Chunk(records))
        for chunk in islice(chunks, self._max_chunks):
            if chunk.future is None:
                chunk.future = self._threads.submit(self._prepare, chunk.records, consumer)
        return bool(chunks)

    def _cut(self, records: list[object]) -> list[_Chunk]:
        size = self._chunk_records
        return [_Chunk(records[start : start + size]) for start in range(0, len(records), size)]

    def _prepare(self, records: list[object], consumer: Consumer) -> list[Prepared]:
        """Prepare a chunk on an idle preparer, and learn from it how large a chunk should be."""
        if consumer.abandoned.is_set():
            raise ProcessLostError("the preparer's records are no longer needed")
        process = self._idle.get()
        start_time = time.perf_counter()
        try:
            outcomes = process.prepare(records, consumer.abandoned)
        finally:
            self._idle.put(process)
        seconds = time.perf_counter() - start_time
        size = sum(outcome.size for outcome in outcomes if isinstance(outcome, PreparedRecord))
        growth = min(_CHUNK_SECONDS / seconds, self._chunk_bytes / max(1, size))
        fitting = int(len(outcomes) * growth)
        # The last chunk of a shard may be short, which is no reason to shrink the next chunks.
        most = max(self._chunk_records, _MAX_CHUNK_GROWTH * len(outcomes))
        self._chunk_records = max(1, min(fitting, most, _MAX_CHUNK_RECORDS))
        return outcomes
