"""`frequency`: sum deepsignal's calls into a table of sites."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import UsageError, console
from gpushard.commands import output_names
from gpushard.commands.methylation import site_formats, tables
from gpushard.commands.methylation.options import FrequencyOptions, TableOutputOptions
from gpushard.commands.methylation.repeats import RepeatFinder
from gpushard.commands.methylation.site_formats import SiteFormat
from gpushard.formats import calls
from gpushard.formats.database import Database
from gpushard.merger import destination
from gpushard.splitter.datasets import finding
from gpushard.splitter.input_names import NamedInput

_COLUMNS = ["chrom", "pos", "strand", "pos_in_strand", "kmer", "prob_0", "prob_1", "label"]

# A site takes its strand and k-mer from its first call, and `n` numbers the calls in input order.
# DuckDB cannot spill an aggregate over strings to disk. So the first query also groups by the
# strand and the k-mer. The second query sums each site's groups, and takes the strand and the k-mer
# from the group that has the site's first call. `n` is null if a group has only ambiguous calls.
_VARIANTS = """
    CREATE TEMP TABLE variants AS
    SELECT chrom, pos, strand, pos_in_strand, kmer, min(n) FILTER (is_clear) AS n,
        sum(prob_0) FILTER (is_clear) AS p0, sum(prob_1) FILTER (is_clear) AS p1,
        sum(label) FILTER (is_clear)::BIGINT AS modified,
        count(*) FILTER (is_clear) AS coverage, count(*) AS calls
    FROM (SELECT *, abs(prob_0 - prob_1) >= ? AS is_clear FROM incoming) GROUP BY ALL
"""
_IS_CPG = "upper(substr(kmer, length(kmer) // 2 + 1, 2)) = 'CG' AND strand IN ('+', '-')"
#: On a circular contig, the other C of the first base's CpG is the last base. It is not combined.
_CAN_COMBINE = f"{_IS_CPG} AND NOT (strand = '-' AND pos = 0)"
_AS_CALLED = "CREATE TEMP VIEW placed AS SELECT *, false AS is_combined FROM variants"
# The C on the minus strand of a CpG is moved to the C on the plus strand. It counts as later than
# any call, so that the site takes its k-mer from the plus strand if that has a call.
_COMBINED = f"""
    CREATE TEMP VIEW placed AS
    SELECT * REPLACE (
        if(moves, pos - 1, pos) AS pos,
        if(moves, '+', strand) AS strand,
        if(moves AND pos_in_strand >= 0, pos - 1, pos_in_strand) AS pos_in_strand,
        if(moves, n + {2**62}, n) AS n
    )
    FROM (
        SELECT *, {_CAN_COMBINE} AS is_combined, is_combined AND strand = '-' AS moves FROM variants
    )
"""
_SITES = """
    SELECT {line} FROM (
        SELECT min(n) AS n, sum(p0) AS p0, sum(p1) AS p1, sum(modified)::BIGINT AS modified,
            sum(coverage)::BIGINT AS coverage, sum(calls - coverage)::BIGINT AS ambiguous
        FROM placed GROUP BY chrom, pos
    ) JOIN (SELECT n, chrom, pos, strand, pos_in_strand, kmer, is_combined FROM placed) USING (n)
    WHERE coverage >= {min_coverage:d} ORDER BY chrom, pos
"""


def write_sites(names: Sequence[str], options: FrequencyOptions, to: TableOutputOptions) -> None:
    """Read the named files of calls, and write their table of sites, or a table for each."""
    files = tables.resolve_files(names)
    files_by_output = _group_by_output(files, to.output, each=options.each)
    formats = {}
    for output in files_by_output:
        tables.check_name("frequency", output)
        formats[output] = site_formats.choose(output, options.requested_format)
    for output in files_by_output:
        if options.each:
            destination.resolve(output).parent.mkdir(parents=True, exist_ok=True)
        destination.check(None, list(map(str, files)), output, force=to.force, folder=False)
    for output, sample_files in files_by_output.items():
        with tables.open_database(output, to.scratch) as database:
            _load_calls(database, sample_files, options.prob_cf)
            lines = _lines(database, formats[output], options)
            tables.write(output, chain([formats[output].header], lines))


def _group_by_output(
    files: list[NamedInput], pattern: str, *, each: bool
) -> dict[str, list[NamedInput]]:
    """Return the files of calls for each output."""
    if not each:
        if output_names.has_name_placeholder(pattern):
            raise UsageError(
                f"-o contains {output_names.NAME}, but all of the calls would be pooled into one "
                "table. Add --each to get a table for each file, or give the output a plain name."
            )
        return {pattern: files}
    output_names.require_name_placeholder("-o", pattern)
    if any(named.kind == "pipe" for named in files):
        raise UsageError("--each names its outputs after files, so it cannot read a pipe.")
    samples = finding.name_samples([[named] for named in files])
    return {output_names.fill_in(pattern, sample.name): sample.inputs for sample in samples}


def _load_calls(database: Database, files: Sequence[NamedInput], prob_cf: float) -> None:
    """Fill the table `variants`."""
    repeats = RepeatFinder()
    unplaced_count = 0

    def numbered_batches() -> Iterator[pa.RecordBatch]:
        nonlocal unplaced_count
        calls_read = 0
        for named in files:
            for batch in calls.read(named.path):
                placed = calls.without_unplaced(batch)
                unplaced_count += len(batch) - len(placed)
                repeats.add(str(named), placed)
                numbers = np.arange(calls_read, calls_read + len(placed))
                yield placed.select(_COLUMNS).append_column("n", pa.array(numbers))
                calls_read += len(placed)

    schema = pa.schema([*map(calls.SCHEMA.field, _COLUMNS), ("n", pa.int64())])
    database.consume(numbered_batches(), schema, _VARIANTS, [prob_cf])
    repeats.warn()
    if unplaced_count:
        console.notice(
            f"Left out {console.count(unplaced_count, 'call')} with no position on a contig."
        )


def _lines(database: Database, format: SiteFormat, options: FrequencyOptions) -> Iterator[bytes]:
    """Yield the output's text, in chunks of whole lines."""
    if options.combine_strands or format.combines_strands:
        database.rows(_COMBINED)
        [(other_count,)] = database.rows("SELECT sum(calls) FROM placed WHERE NOT is_combined")
        if other_count:
            console.warn(
                f"the strands of {console.count(other_count, 'call')} were not combined, because "
                "the called base is not the C of a CpG. Their sites keep their own rows."
            )
    else:
        database.rows(_AS_CALLED)
    site_count = 0
    query = _SITES.format(line=format.line, min_coverage=options.min_coverage)
    for batch in database.batches(query):
        site_count += len(batch)
        # Arrow joins strings only within a list, so make one list of the batch's lines.
        lines = pa.ListArray.from_arrays([0, len(batch)], batch.column(0))
        yield pc.binary_join(lines, "")[0].as_buffer().to_pybytes()
    if not site_count:
        console.warn("the table has no sites. Check --min-coverage and --prob-cf.")
