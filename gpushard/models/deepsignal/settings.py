"""The extraction's settings, from the worker's flags and the files that they name."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.base import InputError, UsageError
from gpushard.base.console import excerpt
from gpushard.formats import streams
from gpushard.formats.text import BOM, FramingError, Lines, blocks, check_text
from gpushard.job import WorkerSpec
from gpushard.models.deepsignal.extraction import Settings
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.deepsignal.rows import Shape

_IUPAC = dict(
    zip("ACGTURYSWKMBDHVN", "A C G T T AG CT CG AT GT AC CGT AGT ACT ACG ACGT".split(), strict=True)  # noqa: SIM905
)
_POSITION = re.compile(
    rb'"?([^\s",;]+)"?[\s,;]+"?([0-9]{1,18})"?[\s,;]+"?([-+])"?(?:[\s,;].*)?', re.DOTALL
)


def of(worker: WorkerSpec, shape: Shape) -> Settings:
    options = worker.options(ReadOptions)
    motifs = [motif.strip().upper() for motif in (options.motifs or "CG").split(",")]
    mod_loc = options.mod_loc or 0
    if not all(motif and set(motif) <= _IUPAC.keys() for motif in motifs):
        raise UsageError(f"--motifs takes IUPAC letters, as in GATC,CCWGG; not {options.motifs!r}.")
    if mod_loc >= min(map(len, motifs)):
        raise UsageError(f"--mod-loc {mod_loc} lies beyond a motif. It counts from 0.")
    if shape.bases % 2 == 0:
        raise UsageError(f"--kmer-len must be odd, to have a middle base; not {shape.bases}.")
    pattern = "|".join("".join(f"[{_IUPAC[letter]}]" for letter in motif) for motif in motifs)
    return Settings(
        group=options.corrected_group or "RawGenomeCorrected_000",
        subgroup=options.basecall_subgroup or "BaseCalled_template",
        motifs=re.compile(f"(?={pattern})".encode()),
        mod_loc=mod_loc,
        normalisation=options.normalize_method or "mad",
        bases=shape.bases,
        signals=shape.signals,
        contig_lengths=contig_lengths(worker.path(options.reference))
        if options.reference
        else None,
        positions=positions(worker.path(options.positions)) if options.positions else None,
    )


def contig_lengths(path: Path) -> dict[str, int]:
    lengths: dict[str, int] = {}
    name = None
    for block in _blocks(path):
        for number, part in enumerate((b"\n" + block).split(b"\n>")):
            if number:
                title, _, part = part.partition(b"\n")
                name = b"".join(title.split()[:1]).decode(errors="replace")
                lengths[name] = 0
            if letters := len(part.translate(None, b" \t\r\n")):
                if name is None:
                    raise InputError(f"--reference {path} is not FASTA: it does not begin with >.")
                lengths[name] += letters
    return lengths


def positions(path: Path) -> dict[tuple[str, str], Any]:
    found: dict[tuple[bytes, bytes], array[int]] = defaultdict(lambda: array("q"))
    lines = (line.strip() for block in _blocks(path) for line in Lines().split(block))
    for number, line in enumerate(lines, 1):
        if match := _POSITION.fullmatch(line):
            found[match[1], match[3]].append(int(match[2]))
        elif (
            line.strip(b",;")
            and line[:1] != b"#"
            and (found or re.search(r"\b\d+\b", line.decode(errors="replace")))
        ):
            raise InputError(
                f"--positions {path}, line {number:,}: {excerpt(line)} is not a contig, a position "
                "from 0, and + or -."
            )
    if not found:
        raise InputError(
            f"--positions {path} holds no line with a contig, a position and a strand."
        )
    return {
        (chrom.decode(errors="replace"), strand.decode()): np.sort(listed)
        for (chrom, strand), listed in found.items()
    }


def _blocks(path: Path) -> Iterator[bytes]:
    """A plain or gzipped file, in blocks of whole lines."""
    stream = streams.opened(path)
    check_text(stream.peek(), str(path))
    try:
        for number, block in enumerate(blocks(stream.read, Lines())):
            yield block if number else block.removeprefix(BOM)
    except FramingError as error:
        raise InputError(f"{path}, byte {error.offset:,}: {error}.") from None
