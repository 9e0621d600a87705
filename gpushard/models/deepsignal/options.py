"""The flags for extracting features from fast5 files, whether to call or to write them."""

from dataclasses import dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, Value, flag


def _read_label(flag: str, value: object) -> int:
    if not isinstance(value, int) or value not in (0, 1):
        raise UsageError(f"{flag} takes 0 (unmodified) or 1 (modified), not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class ExtractOptions(Options):
    """The options of the worker that the `extract` command uses."""

    heading = "Labels"
    # Only the command sets this switch. It is neither a flag nor a keyword of any command.
    extract: bool = flag(SWITCH, "", changes_results=False)
    label: int | None = flag(
        Value("0|1", _read_label, int, choices=("0", "1")),
        "The label of every site: 1 (default) if modified, and 0 if not. Leave it out if "
        "--positions has a label as the fourth field of each line.",
        also=("--methy_label",),
    )


@dataclass(frozen=True)
class ReadOptions(Options):
    """The options for extracting features from reads. deepsignal's spellings are accepted too."""

    heading = "Reads (fast5 files, for deepsignal)"
    corrected_group: str | None = flag(
        Value("NAME"),
        "The group that holds Tombo's results. The default is RawGenomeCorrected_000.",
        also=("--corrected_group",),
    )
    basecall_subgroup: str | None = flag(
        Value("NAME"),
        "The subgroup of Tombo's results to read. The default is BaseCalled_template.",
        also=("--basecall_subgroup",),
    )
    motifs: str | None = flag(flags.GROWING_LIST, "IUPAC motifs to look for. The default is CG.")
    mod_loc: int | None = flag(
        flags.number(0),
        "Position of the called base within the motif, counted from 0.",
        also=("--mod_loc",),
    )
    normalize_method: str | None = flag(
        flags.choice("NAME", "mad", "zscore"),
        "How to normalise each read's signal: mad (default) or zscore.",
        also=("--normalize_method",),
    )
    reference: str | None = flag(
        flags.one_path("FASTA", names_files=True),
        "The reference genome, which is needed for the pos_in_strand column.",
        also=("--reference_path",),
    )
    positions: str | None = flag(
        flags.one_path("FILE", names_files=True),
        "Use only the sites in this file. Each line has a contig, a position from 0 and a strand.",
    )
    kmer_len: int | None = flag(
        flags.number(1),
        "Number of bases around each site. The default is from the checkpoint's name, or 17.",
        also=("--kmer_len",),
    )
    cent_signals_len: int | None = flag(
        flags.number(1),
        "Length of the signal around each site. The default is from the checkpoint's name, or 360.",
        also=("--cent_signals_len",),
    )

    @property
    def advice_if_empty(self) -> str:
        """A sentence for the case that no read gives a row, or "" if no flag explains that."""
        if not self.positions:
            return f"The reads have no site of --motifs {self.motifs}." if self.motifs else ""
        return (
            f"No site in the reads is among --positions {self.positions}. That file must name the "
            "contigs as the reads do, count positions from 0, and agree with --motifs."
        )
