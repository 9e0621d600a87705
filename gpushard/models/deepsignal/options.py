"""The flags for calling fast5 files. Each is also taken as deepsignal spells it."""

from dataclasses import dataclass
from typing import Any

from gpushard.base import flags
from gpushard.base.flags import Options, Value, flag


def _both(name: str, value: Value, help: str) -> Any:
    return flag(value, help, spellings=(flags.spelling(name), f"--{name}"))


@dataclass(frozen=True)
class ReadOptions(Options):
    heading = "Reads (fast5 files with a deepsignal checkpoint)"
    corrected_group: str | None = _both(
        "corrected_group", Value("NAME"), "Tombo's; by default RawGenomeCorrected_000."
    )
    basecall_subgroup: str | None = _both(
        "basecall_subgroup", Value("NAME"), "By default BaseCalled_template."
    )
    motifs: str | None = flag(flags.LIST, "IUPAC motifs to call, by default CG.")
    mod_loc: int | None = _both(
        "mod_loc", flags.number(0), "The called base's place in the motif, from 0."
    )
    normalize_method: str | None = _both(
        "normalize_method", flags.choice("NAME", "mad", "zscore"), "mad (default) or zscore."
    )
    reference: str | None = flag(
        Value("FASTA", names_files=True),
        "Gives pos_in_strand.",
        spellings=("--reference", "--reference_path"),
    )
    positions: str | None = flag(
        Value("FILE", names_files=True), "Call only these: lines of contig, position and strand."
    )
    kmer_len: int | None = _both(
        "kmer_len", flags.number(1), "By default from the checkpoint's name, or 17."
    )
    cent_signals_len: int | None = _both(
        "cent_signals_len", flags.number(1), "By default from the checkpoint's name, or 360."
    )
