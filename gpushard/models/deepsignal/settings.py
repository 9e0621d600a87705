"""Build the settings of the extraction from the worker's flags, and the files that they name."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpushard.base import InputError, UsageError
from gpushard.base.console import excerpt
from gpushard.formats import streams
from gpushard.formats.text import BOM, FramingError, Lines, check_text, record_blocks
from gpushard.job import WorkerSpec
from gpushard.models.deepsignal.extraction import Settings
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.deepsignal.rows import Shape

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
#: A line of --positions, such as `chr1 1000 +`. The fields may be quoted, and may be separated by
#: whitespace, commas or semicolons. Any further fields are ignored.
_POSITION_LINE = re.compile(
    rb"""
    "? (?P<contig>[^\s",;]+) "?      [\s,;]+
    "? (?P<position>[0-9]{1,18}) "?  [\s,;]+
    "? (?P<strand>[-+]) "?
    (?: [\s,;] .* )?
    """,
    re.DOTALL | re.VERBOSE,
)


def build_settings(worker: WorkerSpec, shape: Shape) -> Settings:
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
    contig_lengths = None
    if options.reference:
        contig_lengths = _read_contig_lengths(worker.path(options.reference))
    positions = None
    if options.positions:
        positions = _read_positions(worker.path(options.positions))
    return Settings(
        group=options.corrected_group or "RawGenomeCorrected_000",
        subgroup=options.basecall_subgroup or "BaseCalled_template",
        motifs=re.compile(f"(?={any_motif})".encode()),
        mod_loc=mod_loc,
        normalisation=options.normalize_method or "mad",
        bases=shape.bases,
        signals=shape.signals,
        contig_lengths=contig_lengths,
        positions=positions,
    )


def _motif_pattern(motif: str) -> str:
    """Convert an IUPAC motif to a regular expression. For example, CWG becomes [C][AT][G]."""
    return "".join(f"[{_IUPAC[letter]}]" for letter in motif)


def _read_contig_lengths(path: Path) -> dict[str, int]:
    """Return the length of each sequence in a FASTA file, keyed by the first word of its title."""
    lengths: dict[str, int] = {}
    name = None
    for block in _read_blocks(path):
        # The first part continues the previous sequence. Every other part begins with a title.
        for number, part in enumerate((b"\n" + block).split(b"\n>")):
            sequence = part
            if number > 0:
                title, _, sequence = part.partition(b"\n")
                title_words = title.split()
                name = title_words[0].decode(errors="replace") if title_words else ""
                lengths[name] = 0
            if base_count := len(sequence.translate(None, delete=b" \t\r\n")):
                if name is None:
                    raise InputError(f"--reference {path} is not FASTA: it does not begin with >.")
                lengths[name] += base_count
    return lengths


def _read_positions(path: Path) -> dict[tuple[str, str], np.ndarray]:
    """Return the sorted positions that a file lists for each contig and strand."""
    positions: dict[tuple[bytes, bytes], array[int]] = defaultdict(lambda: array("q"))
    lines = (line.strip() for block in _read_blocks(path) for line in Lines().split(block))
    for number, line in enumerate(lines, 1):
        if match := _POSITION_LINE.fullmatch(line):
            contig, position, strand = match.groups()
            positions[contig, strand].append(int(position))
            continue
        is_blank_or_comment = not line.strip(b",;") or line.startswith(b"#")
        is_header = not positions and not re.search(r"\b\d+\b", line.decode(errors="replace"))
        if not is_blank_or_comment and not is_header:
            raise InputError(
                f"--positions {path}, line {number:,}: {excerpt(line)} is not a contig, a position "
                "from 0, and + or -."
            )
    if not positions:
        raise InputError(
            f"--positions {path} holds no line with a contig, a position and a strand."
        )
    return {
        (contig.decode(errors="replace"), strand.decode()): np.sort(values)
        for (contig, strand), values in positions.items()
    }


def _read_blocks(path: Path) -> Iterator[bytes]:
    """Yield a plain or compressed text file in blocks of whole lines, without a byte order mark."""
    stream = streams.open_decompressed(path)
    check_text(stream.peek(), str(path))
    try:
        for number, block in enumerate(record_blocks(stream.read, Lines())):
            yield block.removeprefix(BOM) if number == 0 else block
    except FramingError as error:
        raise InputError(f"{path}, byte {error.offset:,}: {error}.") from None
