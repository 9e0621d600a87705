"""Read --reference, and check that a read was mapped to that assembly.

Only the contigs' lengths affect the results. Tombo stores the reference's bases in each read, so a
sample of the reference's bases is enough to notice another assembly.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpushard.base import InputError
from gpushard.formats import text_files
from gpushard.models.deepsignal.fast5 import Read

#: One base is kept for each this many bytes of the file, which keeps the sample about this small.
_SAMPLE_BYTES = 1 << 23
_COMPLEMENTS = bytes.maketrans(b"ACGT", b"TGCA")
_DEFINITE_BASES = np.frombuffer(b"ACGT", np.uint8)
#: An unrelated sequence differs in three quarters of its bases. Variants change far fewer.
_MAX_DIFFERING_SHARE = 0.3
_MIN_COMPARED_BASES = 8


@dataclass
class _Contig:
    length: int = 0
    #: The bases at the positions 0, stride, 2 * stride and so on.
    sample: bytearray = field(default_factory=bytearray)


@dataclass(frozen=True)
class Reference:
    """The contigs of a FASTA file, keyed by the first word of their titles."""

    contigs: Mapping[str, _Contig]
    stride: int

    def contig_length(self, read: Read) -> int | None:
        """Return the length of a read's contig. Return None if no contig can hold the read."""
        contig = self.contigs.get(read.chrom)
        if contig is None or read.mapped_start + len(read.bases) > contig.length:
            return None
        return contig.length

    def find_mismatch(self, read: Read) -> str | None:
        """Return a remark if the read does not fit this reference, and otherwise None."""
        if read.chrom not in self.contigs:
            return "with pos_in_strand -1: its contig is not in --reference"
        if self.contig_length(read) is None:
            return (
                "with pos_in_strand -1: it lies beyond the end of its contig, so --reference is "
                "another assembly than the reads were mapped to"
            )
        if self._has_other_bases(read):
            return (
                "with other bases than --reference has at its place. If that is another assembly "
                "than the reads were mapped to, pos_in_strand is wrong on the minus strand"
            )
        return None

    def _has_other_bases(self, read: Read) -> bool:
        forward = read.bases if read.strand == "+" else read.bases[::-1].translate(_COMPLEMENTS)
        skipped = -read.mapped_start % self.stride
        in_read = np.frombuffer(forward, np.uint8)[skipped :: self.stride]
        first = (read.mapped_start + skipped) // self.stride
        sample = self.contigs[read.chrom].sample[first : first + len(in_read)]
        in_reference = np.frombuffer(sample, np.uint8)
        is_comparable = np.isin(in_read, _DEFINITE_BASES) & np.isin(in_reference, _DEFINITE_BASES)
        differs = (in_read != in_reference)[is_comparable]
        return len(differs) >= _MIN_COMPARED_BASES and bool(differs.mean() > _MAX_DIFFERING_SHARE)


def load(path: Path) -> Reference:
    """Read a plain or compressed FASTA file."""
    stride = 1 + path.stat().st_size // _SAMPLE_BYTES
    contigs: dict[str, _Contig] = {}
    contig = None
    for block in text_files.read_blocks(path):
        # The first part continues the previous sequence. Every other part begins with a title.
        for number, part in enumerate((b"\n" + block).split(b"\n>")):
            sequence = part
            if number > 0:
                title, _, sequence = part.partition(b"\n")
                title_words = title.split()
                name = title_words[0].decode(errors="replace") if title_words else ""
                contig = _Contig()
                contigs[name] = contig
            if bases := sequence.translate(None, delete=b" \t\r\n"):
                if contig is None:
                    raise InputError(f"--reference {path} is not FASTA: it does not begin with >.")
                contig.sample += bases[-contig.length % stride :: stride].upper()
                contig.length += len(bases)
    return Reference(contigs, stride)
