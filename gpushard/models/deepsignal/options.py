"""The flags for calling fast5 files. Each is also taken as deepsignal spells it."""

from dataclasses import dataclass

from gpushard.base import flags
from gpushard.base.flags import Options, Value, flag


@dataclass(frozen=True)
class ReadOptions(Options):
    heading = "Reads (fast5 files with a deepsignal checkpoint)"
    corrected_group: str | None = flag(
        Value("NAME"), "Tombo's; by default RawGenomeCorrected_000.", also=("--corrected_group",)
    )
    basecall_subgroup: str | None = flag(
        Value("NAME"), "By default BaseCalled_template.", also=("--basecall_subgroup",)
    )
    motifs: str | None = flag(flags.GROWING_LIST, "IUPAC motifs to call, by default CG.")
    mod_loc: int | None = flag(
        flags.number(0), "The called base's place in the motif, from 0.", also=("--mod_loc",)
    )
    normalize_method: str | None = flag(
        flags.choice("NAME", "mad", "zscore"),
        "mad (default) or zscore.",
        also=("--normalize_method",),
    )
    reference: str | None = flag(
        flags.one_path("FASTA", names_files=True),
        "Gives pos_in_strand.",
        also=("--reference_path",),
    )
    positions: str | None = flag(
        flags.one_path("FILE", names_files=True),
        "Call only these: lines of contig, position and strand.",
    )
    kmer_len: int | None = flag(
        flags.number(1), "By default from the checkpoint's name, or 17.", also=("--kmer_len",)
    )
    cent_signals_len: int | None = flag(
        flags.number(1),
        "By default from the checkpoint's name, or 360.",
        also=("--cent_signals_len",),
    )
