"""Build the settings of the extraction from the worker's flags, and the files that they name."""

import re
from dataclasses import replace

from gpushard.base import UsageError
from gpushard.job import WorkerSpec
from gpushard.models.deepsignal import positions, reference
from gpushard.models.deepsignal.extraction import Settings
from gpushard.models.deepsignal.options import ExtractOptions, ReadOptions
from gpushard.models.deepsignal.positions import LabelUse
from gpushard.models.deepsignal.rows import Shape

#: The label that deepsignal gives every site by default.
_DEFAULT_LABEL = 1
#: The bases that each IUPAC letter stands for.
_IUPAC = {
    "A": "A",
    "C": "C",
    "G": "G",
    "T": "T",
    "U": "T",
    "R": "AG",
    "Y": "CT",
    "S": "CG",
    "W": "AT",
    "K": "GT",
    "M": "AC",
    "B": "CGT",
    "D": "AGT",
    "H": "ACT",
    "V": "ACG",
    "N": "ACGT",
}


def for_extracting(worker: WorkerSpec, shape: Shape) -> Settings:
    """Return the settings for `extract`, which gives every site a label."""
    label = worker.options(ExtractOptions).label
    label_use = LabelUse.OPTIONAL if label is None else LabelUse.IGNORED
    settings = build_settings(worker, shape, label_use)
    listed_labels = settings.positions.distinct_labels if settings.positions else set()
    if label is None:
        return settings if listed_labels else replace(settings, label=_DEFAULT_LABEL)
    if listed_labels - {label}:
        raise UsageError(
            f"--label {label} contradicts the labels in the fourth field of --positions. To use "
            "those labels, leave out --label. Otherwise remove that field from the file."
        )
    return replace(settings, label=label)


def build_settings(
    worker: WorkerSpec, shape: Shape, label_use: LabelUse = LabelUse.IGNORED
) -> Settings:
    """Validate the worker's flags, read the files that they name, and return the settings."""
    options = worker.options(ReadOptions)
    motifs = [motif.strip().upper() for motif in (options.motifs or "CG").split(",")]
    mod_loc = options.mod_loc or 0
    if not all(motif and set(motif) <= _IUPAC.keys() for motif in motifs):
        raise UsageError(
            f"--motifs takes IUPAC letters such as GATC,CCWGG, not {options.motifs!r}."
        )
    if mod_loc >= min(map(len, motifs)):
        raise UsageError(f"--mod-loc {mod_loc} lies beyond a motif. Positions count from 0.")
    if shape.bases % 2 == 0:
        raise UsageError(
            f"--kmer-len must be odd so that there is a middle base, but it is {shape.bases}."
        )
    any_motif = "|".join(_motif_pattern(motif) for motif in motifs)
    genome = None
    if options.reference:
        genome = reference.load(worker.path(options.reference))
    listed = None
    if options.positions:
        listed = positions.load(worker.path(options.positions), label_use)
    return Settings(
        group=options.corrected_group or "RawGenomeCorrected_000",
        subgroup=options.basecall_subgroup or "BaseCalled_template",
        motifs=re.compile(f"(?={any_motif})".encode()),
        mod_loc=mod_loc,
        normalisation=options.normalize_method or "mad",
        bases=shape.bases,
        signals=shape.signals,
        reference=genome,
        positions=listed,
    )


def _motif_pattern(motif: str) -> str:
    """Convert an IUPAC motif to a regular expression. For example, CWG becomes [C][AT][G]."""
    return "".join(f"[{_IUPAC[letter]}]" for letter in motif)
