"""`frequency`: deepsignal's calls to a table of sites. DuckDB aggregates, and spills to disk."""

import errno
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpushard.base import InputError, UsageError, parallel, storage
from gpushard.commands.options import FrequencyOptions
from gpushard.formats import kinds as formats, streams
from gpushard.formats.text import check_text
from gpushard.merger import destination, text
from gpushard.splitter import input_names
from gpushard.splitter.input_names import Named

_MEMORY = "1500MB"  # DuckDB's own count; the process takes somewhat more
_COLUMNS = {
    "chrom": pa.string(),
    "pos": pa.int64(),
    "strand": pa.string(),
    "pos_in_strand": pa.int64(),
    "read": None,
    "read_strand": None,
    "p0": pa.float64(),
    "p1": pa.float64(),
    "label": pa.int8(),
    "kmer": pa.string(),
}
_USED = {name: kind for name, kind in _COLUMNS.items() if kind}

# A site takes its strand and k-mer from its first call. They are keys here and looked up after,
# because an aggregate over strings cannot spill to disk.
_VARIANTS = """
    CREATE TEMP TABLE variants AS
    SELECT chrom, pos, strand, pos_in_strand, kmer, min(n) AS n, sum(p0) AS p0, sum(p1) AS p1,
        sum(label)::BIGINT AS modified, count(*) AS coverage
    FROM calls WHERE abs(p0 - p1) >= ? GROUP BY ALL
"""
_SITES = """
    SELECT {line} FROM (
        SELECT min(n) AS n, sum(p0) AS p0, sum(p1) AS p1,
            sum(modified)::BIGINT AS modified, sum(coverage)::BIGINT AS coverage
        FROM variants GROUP BY chrom, pos
    ) JOIN (SELECT n, chrom, pos, strand, pos_in_strand, kmer FROM variants) USING (n)
    ORDER BY chrom, pos
"""
_TABLE = """printf('%s\t%d\t%s\t%d\t%.3f\t%.3f\t%d\t%d\t%d\t%.4f\t%s\n', chrom, pos, strand,
    pos_in_strand, p0, p1, modified, coverage - modified, coverage, modified / coverage, kmer)"""
_BED = """printf('%s\t%d\t%d\t.\t%d\t%s\t%d\t%d\t0,0,0\t%d\t%d\n', chrom, pos, pos + 1, coverage,
    strand, pos, pos + 1, coverage, round_even(modified / coverage * 100, 0)::INTEGER)"""


def write_sites(calls: Sequence[str], options: FrequencyOptions) -> None:
    files = input_names.locate(calls)
    if folder := next((named for named in files if named.kind == "folder"), None):
        raise UsageError(f"{folder} is a folder. Name its files, as in {folder.path.name}/*.tsv.")
    names = list(map(str, files))
    path = destination.check(None, names, options.output, force=options.force, folder=False)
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
            compression = formats.for_name(path.name).compression
            with destination.writing(path) as draft:
                text.write_chunks(compression().compressed(lines) if compression else lines, draft)
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        reason = f"{str(error).splitlines()[0]} (--scratch names another folder to spill into)"
        raise OSError(errno.ENOSPC, reason, str(scratch)) from error


def _lines(files: Sequence[Named], line: str, prob_cf: float, spill: Path) -> Iterator[bytes]:
    failures: list[BaseException] = []

    def batches() -> Iterator[Any]:
        done = 0
        try:
            for batch in (batch for named in files for batch in _calls(named)):
                yield batch.append_column("n", pa.array(np.arange(done, done + len(batch))))
                done += len(batch)
        except Exception as error:  # DuckDB would turn it into one of its own
            failures.append(error)

    config: dict[str, Any] = {
        "memory_limit": _MEMORY,
        "temp_directory": str(spill),
        "threads": min(4, parallel.cores()),  # each needs its share of the memory
    }
    with duckdb.connect(config=config) as database:
        database.execute("SET enable_progress_bar = false")
        schema = pa.schema({**_USED, "n": pa.int64()})
        database.register("calls", pa.RecordBatchReader.from_batches(schema, batches()))
        database.execute(_VARIANTS, [prob_cf])
        if failures:
            raise failures[0]
        for batch in database.sql(_SITES.format(line=line)).to_arrow_reader(100_000):
            whole = pa.ListArray.from_arrays([0, len(batch)], batch.column(0))
            yield pc.binary_join(whole, "")[0].as_buffer().to_pybytes()


def _calls(named: Named) -> Iterator[Any]:
    stream = streams.opened(named.path)
    head = stream.peek()
    check_text(head, str(named))
    if not head.strip():
        raise InputError(f"{named} is empty: it holds no calls.")
    done = 0
    plain = named.kind == "file" and not formats.of_file(named.path)
    try:
        for batch in pyarrow.csv.open_csv(
            pa.OSFile(str(named.path)) if plain else stream,
            pyarrow.csv.ReadOptions(
                column_names=list(_COLUMNS), use_threads=False, block_size=1 << 22
            ),
            pyarrow.csv.ParseOptions(delimiter="\t"),
            pyarrow.csv.ConvertOptions(
                column_types=_USED, include_columns=list(_USED), null_values=[]
            ),
        ):
            p0, p1, label = (batch[name].to_numpy() for name in ("p0", "p1", "label"))
            sound = (np.abs(p0 - 0.5) <= 0.5) & (np.abs(p1 - 0.5) <= 0.5) & (label >> 1 == 0)
            if not sound.all():
                raise InputError(
                    f"{named}, row {done + sound.argmin() + 1:,}: the probabilities must be from "
                    "0 to 1, and the label 0 or 1."
                )
            done += len(batch)
            yield batch
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{named} is cut off, or does not hold deepsignal's 10 tab-separated columns of calls "
            f"without a header: {str(error)[:200]}"
        ) from None
