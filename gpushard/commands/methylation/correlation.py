"""Compare the frequencies of sites with those from bisulphite sequencing."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpushard.base import InputError, console
from gpushard.formats import site_tables
from gpushard.formats.database import Database

_MIN_COVERAGES = (1, 2, 3, 4, 5, 10, 15, 20, 25, 30, 40, 50, 75, 100)
#: The number of steps along each axis of the picture of all sites.
_DENSITY_BINS = 25
#: modkit has a row for each kind of modification. m is 5mC, which is what bisulphite measures.
#: A motif may follow the code, as in m,CG,0.
_LOAD = """
    CREATE TEMP TABLE {table} AS SELECT * EXCLUDE (code) FROM incoming
    WHERE split_part(code, ',', 1) IN ('', 'm', 'C')
"""
_REPEATED_SITE = "SELECT chrom, pos FROM {table} GROUP BY ALL HAVING count(*) > 1 LIMIT 1"
#: Fractions that were read as percentages are at most 1%, and most amount to less than one read.
_HAS_FRACTIONS = """
    SELECT max(frequency) <= 0.01 AND bool_or(frequency > 0 AND frequency * coverage < 0.25)
    FROM {table}
"""
_SITES_ON_OTHER_CONTIGS = """
    SELECT count(*), min(chrom) FROM nanopore ANTI JOIN bisulfite USING (chrom)
"""
# A dot for the strand means either that a CpG's strands are combined, or that it is not known.
_SAME_SITE = """
    nanopore.chrom = bisulfite.chrom AND nanopore.pos = bisulfite.pos - {shift:d}
    AND (nanopore.strand = bisulfite.strand OR '.' IN (nanopore.strand, bisulfite.strand))
"""
_COUNT_SHARED = f"SELECT count(*) FROM nanopore JOIN bisulfite ON {_SAME_SITE}"
_PAIRS = f"""
    CREATE TEMP TABLE pairs AS
    SELECT nanopore.coverage, nanopore.frequency AS x, bisulfite.frequency AS y, count(*) AS sites
    FROM nanopore JOIN bisulfite ON {_SAME_SITE.format(shift=0)} GROUP BY ALL
"""
# A row of the table `apart` is the second C of a CpG if either table has a row just before it.
# This returns the number of such CpGs for which `other` has the first C and for which it has the
# second, and whether any of the first has a dot.
_SHARED_CPGS = """
    SELECT count(other_first.pos), count(other_second.pos), bool_or(other_first.strand = '.')
    FROM {apart} AS second
    LEFT JOIN {apart} AS first ON first.chrom = second.chrom AND first.pos = second.pos - 1
    LEFT JOIN {other} AS other_first
        ON other_first.chrom = second.chrom AND other_first.pos = second.pos - 1
    LEFT JOIN {other} AS other_second
        ON other_second.chrom = second.chrom AND other_second.pos = second.pos
    WHERE coalesce(other_first.strand, first.strand) != '-'
        AND other_second.strand IS DISTINCT FROM '+'
        AND (second.strand != '+' OR first.strand = '+')
"""
_OPPOSITE_STRANDS = """
    SELECT chrom, pos FROM nanopore JOIN bisulfite USING (chrom, pos)
    WHERE nanopore.strand || bisulfite.strand IN ('+-', '-+') LIMIT 1
"""
#: Positions count from 1 if shifting them multiplies the shared sites by more than this. A table
#: of combined strands fits one of separate strands about equally well either way.
_MIN_GAIN_FROM_SHIFT = 1.5
#: If this many CpGs all lack the same one of their two Cs, that is no accident.
_MIN_CPGS_TO_JUDGE_STRANDS = 10


@dataclass(frozen=True)
class CoverageRow:
    """One row of the output. A correlation is None if either side has only one value."""

    min_coverage: int
    sites: int
    pearson: float | None
    spearman: float | None
    #: The root of the mean squared difference between the frequencies, which are from 0 to 1.
    rmse: float


@dataclass(frozen=True)
class Correlation:
    """The outcome of the comparison."""

    rows: list[CoverageRow]
    #: The number of sites in each square of a grid. The first axis is the nanopore frequency.
    density: np.ndarray


def measure(
    database: Database, nanopore: Path, bisulfite: Path, min_bisulfite_coverage: int
) -> Correlation:
    """Read both tables, and compare the sites that they share."""
    _load(database, "nanopore", nanopore)
    _load(database, "bisulfite", bisulfite)
    _check_tables_fit(database, nanopore, bisulfite)
    database.rows("DELETE FROM bisulfite WHERE coverage < ?", [min_bisulfite_coverage])
    database.rows(_PAIRS)
    if not database.rows("SELECT 1 FROM pairs LIMIT 1"):
        raise InputError(
            f"No shared site has a coverage of at least {min_bisulfite_coverage} in {bisulfite}."
        )
    # Frequencies are ratios of small counts, so even a whole genome has few distinct pairs.
    batches = list(database.batches("SELECT coverage, x, y, sites FROM pairs"))
    coverage, x, y, sites = (
        np.concatenate([batch[name].to_numpy() for batch in batches])
        for name in ("coverage", "x", "y", "sites")
    )
    rows = []
    for min_coverage in _MIN_COVERAGES:
        kept = coverage >= min_coverage
        if kept.any():
            rows.append(_row(min_coverage, x[kept], y[kept], sites[kept]))
    density, _, _ = np.histogram2d(x, y, _DENSITY_BINS, [(0, 1), (0, 1)], weights=sites)
    return Correlation(rows, density)


def _load(database: Database, table: str, path: Path) -> None:
    database.consume(site_tables.read(path), site_tables.SCHEMA, _LOAD.format(table=table))
    if not database.rows(f"SELECT 1 FROM {table} LIMIT 1"):
        raise InputError(f"{path} has no site of 5mC with any coverage.")
    for chrom, position in database.rows(_REPEATED_SITE.format(table=table)):
        raise InputError(
            f"{path} has more than one row for {chrom} {position}. Give a table of one sample."
        )
    [(has_fractions,)] = database.rows(_HAS_FRACTIONS.format(table=table))
    if has_fractions:
        raise InputError(
            f"{path} seems to have fractions in column 11, where bedMethyl has percentages. "
            "Multiply that column by 100."
        )


def _check_tables_fit(database: Database, nanopore: Path, bisulfite: Path) -> None:
    """Raise InputError if the two tables name, number or combine their sites differently."""
    [(shared,)] = database.rows(_COUNT_SHARED.format(shift=0))
    for shift in (1, -1):
        [(shared_if_shifted,)] = database.rows(_COUNT_SHARED.format(shift=shift))
        if shared_if_shifted > _MIN_GAIN_FROM_SHIFT * shared:
            late = bisulfite if shift == 1 else nanopore
            raise InputError(
                f"The positions in {late} seem to count from 1: {shared:,} sites are in both "
                f"tables, but {shared_if_shifted:,} would be if they were one lower. Both tables "
                "must count from 0."
            )
    if _is_combined(database, "nanopore", "bisulfite", nanopore):
        raise InputError(
            f"{nanopore} seems to have the strands of each CpG combined, but {bisulfite} has "
            "them apart. Make the table of frequencies without --combine-strands. If it covers "
            "only one strand, remove the other strand from the bisulphite table."
        )
    if _is_combined(database, "bisulfite", "nanopore", bisulfite):
        raise InputError(
            f"{bisulfite} seems to have the strands of each CpG combined, but {nanopore} has "
            "them apart. Make that table with `frequency --combine-strands`."
        )
    for chrom, position in database.rows(_OPPOSITE_STRANDS):
        raise InputError(
            f"{nanopore} and {bisulfite} have {chrom} {position} on opposite strands. If a table's "
            "strands are not known, write a dot for them."
        )
    if not shared:
        [(ours,)] = database.rows("SELECT min(chrom) FROM nanopore")
        [(theirs,)] = database.rows("SELECT min(chrom) FROM bisulfite")
        raise InputError(
            f"{nanopore} and {bisulfite} have no site in common. They must be of the same "
            f"assembly, and name its contigs alike. Their first contigs are {ours} and {theirs}."
        )
    [(our_sites,)] = database.rows("SELECT count(*) FROM nanopore")
    [(their_sites,)] = database.rows("SELECT count(*) FROM bisulfite")
    console.info(
        f"The tables have {our_sites:,} and {their_sites:,} sites, and share {shared:,} of them."
    )
    [(unmatched, contig)] = database.rows(_SITES_ON_OTHER_CONTIGS)
    if unmatched > shared:
        console.warn(
            f"{unmatched:,} sites of {nanopore} are on contigs that {bisulfite} does not name, "
            f"such as {contig}. Check that the two tables spell their contigs alike."
        )


def _is_combined(database: Database, table: str, other_table: str, path: Path) -> bool:
    """Return whether `table` has one row for each CpG, where `other_table` has two.

    If there are too few CpGs to be sure, give a warning and return False.
    """
    query = _SHARED_CPGS.format(apart=other_table, other=table)
    [(first_count, second_count, has_dots)] = database.rows(query)
    if bool(first_count) == bool(second_count):
        return False
    if has_dots or first_count + second_count >= _MIN_CPGS_TO_JUDGE_STRANDS:
        return True
    console.warn(f"{path} may have the strands of each CpG combined, unlike the other table.")
    return False


def _row(min_coverage: int, x: np.ndarray, y: np.ndarray, sites: np.ndarray) -> CoverageRow:
    """Compare two frequencies. `sites` is the number of sites that have each pair of values."""
    return CoverageRow(
        min_coverage=min_coverage,
        sites=int(sites.sum()),
        pearson=_pearson(x, y, sites),
        spearman=_pearson(_mean_ranks(x, sites), _mean_ranks(y, sites), sites),
        rmse=math.sqrt(np.average((x - y) ** 2, weights=sites)),
    )


def _pearson(x: np.ndarray, y: np.ndarray, sites: np.ndarray) -> float | None:
    if not np.ptp(x) or not np.ptp(y):
        return None
    covariance = np.cov(x, y, fweights=sites)
    return float(covariance[0, 1] / math.sqrt(covariance[0, 0] * covariance[1, 1]))


def _mean_ranks(values: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Return the rank of each value among all sites. Equal values share the mean of their ranks."""
    _, groups = np.unique(values, return_inverse=True)
    sizes = np.bincount(groups, sites)
    ranks: np.ndarray = (np.cumsum(sizes) - sizes / 2)[groups]
    return ranks
