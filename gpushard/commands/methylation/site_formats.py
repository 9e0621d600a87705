"""The table of the formats that `frequency` writes. A new format is a row."""

from dataclasses import dataclass
from pathlib import PurePath

from gpushard.base import UsageError
from gpushard.merger import writer_table


@dataclass(frozen=True)
class SiteFormat:
    """One row of the table."""

    #: The value of --format.
    name: str
    #: The SQL expression for one line, in terms of the columns that `frequency` has for a site.
    line: str
    #: The suffixes that promise this format. A suffix selects the first format that lists it.
    suffixes: tuple[str, ...] = ()
    header: bytes = b""
    #: Whether the format is defined with the two strands of a CpG combined.
    combines_strands: bool = False


FORMATS = (
    SiteFormat(
        "deepsignal",
        """printf('%s\t%d\t%s\t%s\t%.3f\t%.3f\t%d\t%d\t%d\t%.4f\t%s\n', chrom, pos, strand,
            coalesce(pos_in_strand::TEXT, '.'), p0, p1, modified, coverage - modified, coverage,
            modified / coverage, kmer)""",
    ),
    SiteFormat(
        "bedmethyl",
        """printf('%s\t%d\t%d\t.\t%d\t%s\t%d\t%d\t0,0,0\t%d\t%d\n', chrom, pos, pos + 1,
            least(coverage, 1000), if(is_combined, '.', strand), pos, pos + 1, coverage,
            round_even(modified / coverage * 100, 0)::INTEGER)""",
        suffixes=(".bed", ".bedmethyl"),
    ),
    # The code is m for 5mC and a for 6mA. Any other base's own letter means "some modification".
    SiteFormat(
        "modkit",
        """printf('%s\t%d\t%d\t%s\t%d\t%s\t%d\t%d\t255,0,0\t%d\t%.2f\t%d\t%d\t0\t0\t%d\t0\t0\n',
            chrom, pos, pos + 1, translate(upper(kmer[length(kmer) // 2 + 1]), 'CA', 'ma'),
            coverage, if(is_combined, '.', strand), pos, pos + 1, coverage,
            modified / coverage * 100, modified, coverage - modified, ambiguous)""",
        suffixes=(".bed", ".bedmethyl"),
    ),
    SiteFormat(
        "bedgraph",
        "printf('%s\t%d\t%d\t%.2f\n', chrom, pos, pos + 1, modified / coverage * 100)",
        suffixes=(".bedgraph", ".bdg", ".bg", ".bed"),
    ),
    SiteFormat(
        "dss",
        "printf('%s\t%d\t%d\t%d\n', chrom, pos + 1, coverage, modified)",
        suffixes=(".dss",),
        header=b"chr\tpos\tN\tX\n",
        combines_strands=True,
    ),
)
#: The suffixes of other formats for genomic sites, which `frequency` does not write.
_UNWRITTEN_SUFFIXES = (
    *(".wig", ".wiggle", ".bb", ".bigbed", ".bedpe", ".bedrmod", ".narrowpeak", ".broadpeak"),
    *(".gff", ".gff3", ".gtf", ".cov", ".cgmap", ".methylkit", ".allc", ".tdf", ".igv", ".seg"),
)


def choose(output: str, requested: str | None) -> SiteFormat:
    """Return the requested format, or else the one that the output's name promises."""
    path = PurePath(output)
    _, compression = writer_table.format_and_compression(path.name)
    suffix = PurePath(path.stem if compression else path.name).suffix.lower()
    if suffix in _UNWRITTEN_SUFFIXES:
        raise UsageError(
            f"{output}: `frequency` does not write {suffix} files. Name the output .tsv, .bed, "
            ".bedgraph or .dss, and convert that."
        )
    promised = [format for format in FORMATS if suffix in format.suffixes]
    for format in promised or FORMATS:
        if requested in (None, format.name):
            return format
    raise UsageError(
        f"{output} is named like a {promised[0].name} file, but the format {requested} was asked "
        "for. Change one or the other."
    )
