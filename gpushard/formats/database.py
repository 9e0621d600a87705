"""Run SQL on Arrow batches with DuckDB, which spills to disk if the data do not fit in memory."""

import errno
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa

from gpushard.base import parallel, storage

T = TypeVar("T")

_MEMORY_LIMIT = "1500MB"  # as DuckDB counts it; the process takes somewhat more
_MAX_THREADS = 4  # each thread needs its share of the memory limit
_BATCH_ROWS = 100_000


class Database:
    """A temporary database, whose queries a signal can interrupt."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, thread: ThreadPoolExecutor) -> None:
        self._connection = connection
        self._thread = thread
        self._stopping = threading.Event()

    def consume(
        self,
        batches: Iterable[pa.RecordBatch],
        schema: pa.Schema,
        sql: str,
        parameters: Sequence[object] = (),
    ) -> None:
        """Execute a statement that reads the batches once, as the table `incoming`."""
        failures: list[Exception] = []

        def until_stopped() -> Iterator[pa.RecordBatch]:
            try:
                for batch in batches:
                    if self._stopping.is_set():
                        return
                    yield batch
            except Exception as error:  # saved for later, as DuckDB would replace it by its own
                failures.append(error)

        reader = pa.RecordBatchReader.from_batches(schema, until_stopped())
        self._connection.register("incoming", reader)
        self.rows(sql, parameters)
        if failures:
            raise failures[0]

    def rows(self, sql: str, parameters: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        """Execute a statement, and return all rows of its result."""
        return self._interruptible(lambda: self._connection.execute(sql, parameters).fetchall())

    def batches(self, sql: str) -> Iterator[pa.RecordBatch]:
        """Yield the result of a query in batches."""
        reader = self._interruptible(lambda: self._connection.sql(sql).to_arrow_reader(_BATCH_ROWS))
        while (batch := self._interruptible(lambda: next(reader, None))) is not None:
            yield batch

    def _interruptible(self, work: Callable[[], T]) -> T:
        """Call `work` on another thread, so that a signal to this thread can interrupt it."""
        future = self._thread.submit(work)
        try:
            return future.result()
        except BaseException:
            self._stopping.set()
            while not future.done():
                self._connection.interrupt()
                wait([future], 0.05)
            raise


@contextmanager
def temporary(scratch: Path, advice: str = "") -> Iterator[Database]:
    """Provide a database that spills into the folder `scratch`.

    If there is no room to spill, raise an OSError whose message ends with `advice`.
    """
    storage.sweep(scratch)
    try:
        with storage.drafting(scratch) as spill:
            spill.mkdir()
            config: dict[str, str | bool | int | float | list[str]] = {
                "memory_limit": _MEMORY_LIMIT,
                "temp_directory": str(spill),
                "threads": min(_MAX_THREADS, parallel.cores()),
            }
            with duckdb.connect(config=config) as connection, ThreadPoolExecutor(1) as thread:
                connection.execute("SET enable_progress_bar = false")
                yield Database(connection, thread)
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        reason = f"{str(error).splitlines()[0]} {advice}".strip()
        raise OSError(errno.ENOSPC, reason, str(scratch)) from error
