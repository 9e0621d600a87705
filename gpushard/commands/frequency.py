"""`frequency`: deepsignal's calls to a table of sites. DuckDB aggregates, and spills to disk."""

import errno
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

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
from gpushard.splitter.input_names import Named

_MEMORY = "1500MB"  # DuckDB's own count; the process takes somewhat more

# A site takes its strand and k-mer from its first call. They are keys here and looked up after,
# because an aggregate over strings cannot spill to disk.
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
_TABLE = """printf('%s\t%d\t%s\t%s\t%.3f\t%.3f\t%d\t%d\t%d\t%.4f\t%s\n', chrom, pos, strand,
    coalesce(pos_in_strand::TEXT, '.'), p0, p1, modified, coverage - modified, coverage,
    modified / coverage, kmer)"""
_BED = """printf('%s\t%d\t%d\t.\t%d\t%s\t%d\t%d\t0,0,0\t%d\t%d\n', chrom, pos, pos + 1,
    least(coverage, 1000), strand, pos, pos + 1, coverage,
    round_even(modified / coverage * 100, 0)::INTEGER)"""


def write_sites(names: Sequence[str], options: FrequencyOptions) -> None:
    files = input_names.locate(names)
    if folder := next((named for named in files if named.kind == "folder"), None):
        raise UsageError(f"{folder} is a folder. Name its files, as in {folder.path.name}/*.tsv.")
    names = list(map(str, files))
    path = destination.check(None, names, options.output, force=options.force, folder=False)
    format, compression = writer_table.formats_of(Path(options.output).name)
    if not format.framing or format.json_rows or format.delimiter != "\t" or format.text_test:
        raise UsageError(
            f"{options.output}: `frequency` writes tab-separated text. Name it .tsv or .bed."
        )
    if ".bed" in Path(options.output.lower()).suffixes and not options.bed:
        console.warn(
            f"{options.output} is named like BED, but without --bed it gets deepsignal's table."
        )
    scratch = Path(options.scratch or (path.parent if path else Path.cwd()))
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
            with destination.writing(path) as draft:
                text.write_chunks(lines, draft)
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        reason = f"{str(error).splitlines()[0]} (--scratch names another folder to spill into)"
        raise OSError(errno.ENOSPC, reason, str(scratch)) from error


def _lines(files: Sequence[Named], line: str, prob_cf: float, spill: Path) -> Iterator[bytes]:
    failures: list[BaseException] = []
    stopping, left_out = threading.Event(), [0]

    def batches() -> Iterator[Any]:
        done = 0
        try:
            for batch in (batch for named in files for batch in calls.read(named.path, left_out)):
                if stopping.is_set():
                    return
                yield batch.append_column("n", pa.array(np.arange(done, done + len(batch))))
                done += len(batch)
        except Exception as error:  # DuckDB would turn it into one of its own
            failures.append(error)

    config: dict[str, Any] = {
        "memory_limit": _MEMORY,
        "temp_directory": str(spill),
        "threads": min(4, parallel.cores()),  # each needs its share of the memory
    }
    with duckdb.connect(config=config) as database, ThreadPoolExecutor(1) as thread:

        def stoppable(work: Callable[[], Any]) -> Any:
            """DuckDB works on another thread, so that this one can take a signal and stop it."""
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
        schema = pa.schema({**calls.USED, "n": pa.int64()})
        database.register("calls", pa.RecordBatchReader.from_batches(schema, batches()))
        stoppable(lambda: database.execute(_VARIANTS, [prob_cf]))
        if failures:
            raise failures[0]
        if left_out[0]:
            console.info(
                f"Left out {console.count(left_out[0], 'call')} with no place on a contig."
            )
        sites = stoppable(lambda: database.sql(_SITES.format(line=line)).to_arrow_reader(100_000))
        while (batch := stoppable(lambda: next(sites, None))) is not None:
            whole = pa.ListArray.from_arrays([0, len(batch)], batch.column(0))
            yield pc.binary_join(whole, "")[0].as_buffer().to_pybytes()
