"""`frequency`: sum deepsignal's calls into a table of sites.

DuckDB does the aggregation, and spills to disk if the sites do not fit in memory.
"""

import errno
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpushard.base import UsageError, console, parallel, storage
from gpushard.commands.options import FrequencyOptions
from gpushard.formats import calls
from gpushard.merger import destination, text, writer_table
from gpushard.splitter import input_names
from gpushard.splitter.input_names import NamedInput

T = TypeVar("T")

_MEMORY_LIMIT = "1500MB"  # as DuckDB counts it; the process takes somewhat more
_MAX_THREADS = 4  # each thread needs its share of the memory limit
_OUTPUT_BATCH_ROWS = 100_000

# A site takes its strand and k-mer from its first call, and `n` numbers the calls in input order.
# DuckDB cannot spill an aggregate over strings to disk. So the first query also groups by the
# strand and the k-mer. The second query sums each site's groups, and takes the strand and the k-mer
# from the group that has the site's first call.
_VARIANTS = """
    CREATE TEMP TABLE variants AS
    SELECT chrom, pos, strand, pos_in_strand, kmer, min(n) AS n,
        sum(prob_0) AS p0, sum(prob_1) AS p1, sum(label)::BIGINT AS modified, count(*) AS coverage
    FROM calls WHERE abs(prob_0 - prob_1) >= ? GROUP BY ALL
"""
_SITES = """
    SELECT {line} FROM (
        SELECT min(n) AS n, sum(p0) AS p0, sum(p1) AS p1,
            sum(modified)::BIGINT AS modified, sum(coverage)::BIGINT AS coverage
        FROM variants GROUP BY chrom, pos
    ) JOIN (SELECT n, chrom, pos, strand, pos_in_strand, kmer FROM variants) USING (n)
    ORDER BY chrom, pos
"""
# The SQL expressions for one line of deepsignal's table, and for one line of bedMethyl.
_TABLE = """printf('%s\t%d\t%s\t%s\t%.3f\t%.3f\t%d\t%d\t%d\t%.4f\t%s\n', chrom, pos, strand,
    coalesce(pos_in_strand::TEXT, '.'), p0, p1, modified, coverage - modified, coverage,
    modified / coverage, kmer)"""
_BED = """printf('%s\t%d\t%d\t.\t%d\t%s\t%d\t%d\t0,0,0\t%d\t%d\n', chrom, pos, pos + 1,
    least(coverage, 1000), strand, pos, pos + 1, coverage,
    round_even(modified / coverage * 100, 0)::INTEGER)"""


def write_sites(names: Sequence[str], options: FrequencyOptions) -> None:
    """Read the named files of calls, and write the table of sites."""
    files = input_names.resolve_inputs(names)
    for named in files:
        if named.kind == "folder":
            raise UsageError(f"{named} is a folder. Name its files, as in {named.path.name}/*.tsv.")
    names = list(map(str, files))
    path = destination.check(None, names, options.output, force=options.force, folder=False)
    format, compression = writer_table.format_and_compression(Path(options.output).name)
    if not format.framing or format.json_rows or format.delimiter != "\t" or format.text_test:
        raise UsageError(
            f"{options.output}: `frequency` writes tab-separated text. Name it .tsv or .bed."
        )
    if ".bed" in Path(options.output.lower()).suffixes and not options.bed:
        console.warn(
            f"{options.output} is named like a BED file, but without --bed it will contain "
            "deepsignal's table."
        )
    if options.scratch:
        scratch = Path(options.scratch)
    elif path:
        scratch = path.parent
    else:
        scratch = Path.cwd()
    storage.sweep(scratch)
    try:
        with storage.drafting(scratch) as spill:
            spill.mkdir()
            lines = _lines(files, _BED if options.bed else _TABLE, options.prob_cf, spill)
            if path is None:
                sys.stdout.buffer.writelines(lines)
                sys.stdout.buffer.flush()
                return
            if compression and compression.compression:
                lines = compression.compression().compressed(lines)
            with destination.writing_output(path) as draft:
                text.write_chunks(lines, draft)
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        reason = f"{str(error).splitlines()[0]} (use --scratch to spill into another folder)"
        raise OSError(errno.ENOSPC, reason, str(scratch)) from error


def _lines(
    files: Sequence[NamedInput], line_sql: str, prob_cf: float, spill: Path
) -> Iterator[bytes]:
    """Yield the output's text, in chunks of whole lines. `spill` is DuckDB's temporary folder."""
    failures: list[BaseException] = []
    stopping = threading.Event()
    left_out = [0]  # `calls.read` adds the number of calls without a position to this counter

    def batches() -> Iterator[pa.RecordBatch]:
        calls_read = 0
        try:
            for named in files:
                for batch in calls.read(named.path, left_out):
                    if stopping.is_set():
                        return
                    numbers = np.arange(calls_read, calls_read + len(batch))
                    yield batch.append_column("n", pa.array(numbers))
                    calls_read += len(batch)
        except Exception as error:  # saved for later, as DuckDB would replace it by its own error
            failures.append(error)

    config: dict[str, str | bool | int | float | list[str]] = {
        "memory_limit": _MEMORY_LIMIT,
        "temp_directory": str(spill),
        "threads": min(_MAX_THREADS, parallel.cores()),
    }
    with duckdb.connect(config=config) as database, ThreadPoolExecutor(1) as thread:

        def stoppable(work: Callable[[], T]) -> T:
            """Call `work` on another thread, so that a signal to this thread can interrupt it."""
            future = thread.submit(work)
            try:
                return future.result()
            except BaseException:
                stopping.set()
                while not future.done():
                    database.interrupt()
                    wait([future], 0.05)
                raise

        database.execute("SET enable_progress_bar = false")
        schema = pa.schema({**calls.USED_COLUMNS, "n": pa.int64()})
        database.register("calls", pa.RecordBatchReader.from_batches(schema, batches()))
        stoppable(lambda: database.execute(_VARIANTS, [prob_cf]))
        if failures:
            raise failures[0]
        if left_out[0]:
            console.notice(
                f"Left out {console.count(left_out[0], 'call')} with no position on a contig."
            )
        sites = stoppable(
            lambda: database.sql(_SITES.format(line=line_sql)).to_arrow_reader(_OUTPUT_BATCH_ROWS)
        )
        while (batch := stoppable(lambda: next(sites, None))) is not None:
            # Arrow joins strings only within a list, so make one list of the batch's lines.
            lines = pa.ListArray.from_arrays([0, len(batch)], batch.column(0))
            yield pc.binary_join(lines, "")[0].as_buffer().to_pybytes()
