"""The flags for calling methylation from fast5 files."""

from dataclasses import dataclass

from gpushard.base import flags
from gpushard.base.flags import Options, Value, flag


@dataclass(frozen=True)
class ReadOptions(Options):
    """The options for extracting features from reads. deepsignal's spellings are accepted too."""

    heading = "Reads (fast5 files with a deepsignal checkpoint)"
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
    motifs: str | None = flag(flags.GROWING_LIST, "IUPAC motifs to call. The default is CG.")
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
        "Call only the sites in this file. Each line has a contig, a position and a strand.",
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
