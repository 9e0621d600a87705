"""Recognise FASTA and FASTQ, find where their records end, and count reads."""

import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from io import BytesIO

from gpushard.formats.text import BOM, FramingError, Lines, is_blank

#: The name of a read that has no name, in SAM and BAM.
UNNAMED_READ = "*"

#: Matches the position between a line end and the ">" that begins the next FASTA record.
_FASTA_START = re.compile(rb"(?<=\n)(?=>)")
#: Matches a biological sequence, including gaps and stops, but not ordinary words.
_SEQUENCE = re.compile(
    # Any capitals, but in lower case only the letters that stand for bases.
    rb"[A-Z*.acgtunrykmswbdhvx-]*"
    # Or any letters, if eight capitals in a row occur near the start.
    rb"|[A-Za-z*.-]{0,40}[A-Z]{8}[A-Za-z*.-]*"
)
_FASTA_PROBE_BYTES = 100_000
_MAX_TITLE_BYTES = 1024
_HASH_BUCKETS = 256


@dataclass(frozen=True)
class Fasta(Lines):
    """The framing of FASTA: each record is a line that begins with ">", and the lines after it."""

    marker = b">"
    multiline = True

    def boundary(self, block: bytes) -> int:
        return block.rfind(b"\n>") + 1

    def split(self, block: bytes) -> list[bytes]:
        return _FASTA_START.split(block)

    def count(self, block: bytes) -> tuple[int, int]:
        records = block.count(b"\n>")
        if block.removeprefix(BOM).startswith(b">"):
            records += 1
        return records, 0

    def strip_record(self, record: bytes) -> bytes:
        """Return the record without blank lines, and without white space at the ends of lines."""
        stripped_lines = map(bytes.rstrip, record.split(b"\n"))
        return b"\n".join(filter(None, stripped_lines))


@dataclass(frozen=True)
class Fastq(Lines):
    """The framing of FASTQ, with four lines per record."""

    marker = b"@"
    third_line = b"+"
    multiline = True
    unfinished = "the FASTQ record is cut off"

    def boundary(self, block: bytes) -> int:
        whole_lines = block[: super().boundary(block)]
        return sum(map(len, self._scan(whole_lines)))

    def is_whole(self, tail: bytes) -> bool:
        try:
            return sum(map(len, self._scan(tail))) == len(tail)
        except FramingError:
            return False

    def split(self, block: bytes) -> list[bytes]:
        return self._scan(block)

    def count(self, block: bytes) -> tuple[int, int]:
        pieces = self._scan(block)
        # Testing the first byte avoids a regular expression match for each record.
        blank_lines = sum(piece[0] != ord("@") and is_blank(piece) for piece in pieces)
        return len(pieces) - blank_lines, blank_lines

    def strip_record(self, record: bytes) -> bytes:
        """Return the record's four lines, without white space at their ends."""
        return b"\n".join(line.rstrip() for line in record.split(b"\n")[:4])

    def group(self, record: bytes) -> bytes | None:
        """Return the read's name, so that interleaved mates stay in one shard."""
        return read_name(record_id(record)).encode("latin-1")

    def _scan(self, block: bytes) -> list[bytes]:
        """Split a block into records and blank lines, omitting an incomplete final record."""
        pieces: list[bytes] = []
        lines = BytesIO(block)
        for first_line in lines:
            if first_line[0] != ord("@") and is_blank(first_line):
                pieces.append(first_line)
                continue
            bases = lines.readline()
            separator = lines.readline()
            qualities = lines.readline()
            if not qualities:
                break
            if (
                not first_line.startswith((b"@", BOM + b"@"))
                or not separator.startswith(b"+")
                or len(bases.rstrip()) != len(qualities.rstrip())
            ):
                raise FramingError(
                    sum(map(len, pieces)),
                    "this is not a FASTQ record of four lines with a quality score for each base "
                    "(wrapped FASTQ must be unwrapped first)",
                )
            pieces.append(b"".join((first_line, bases, separator, qualities)))
        return pieces


def record_id(record: bytes) -> str:
    """Return a record's identifier: the first word of the first line, without the ">" or "@"."""
    head = record[:_MAX_TITLE_BYTES].removeprefix(BOM)
    first_line, _, _ = head[1:].partition(b"\n")
    words = first_line.split(None, 1)
    return words[0].decode("latin-1") if words else ""


def read_name(name: str) -> str:
    """Remove a final "/1" or "/2", to give the name that a read shares with its mate."""
    return name[:-2] if name.endswith(("/1", "/2")) else name


def count_reads(names: Iterable[str]) -> int:
    """Count the distinct reads among record names, which may come in any order.

    Mates count as one read, and each unnamed record counts as a separate read.
    """
    # To save memory, store only an 8-byte hash of each name, and deduplicate one bucket at a time.
    buckets = [array("q") for _ in range(_HASH_BUCKETS)]
    unnamed_count = 0
    previous_name = None
    for name in names:
        if name == UNNAMED_READ:
            unnamed_count += 1
        elif name != previous_name:
            name_hash = hash(read_name(name))
            buckets[name_hash % _HASH_BUCKETS].append(name_hash)
        previous_name = name
    return unnamed_count + sum(len(set(bucket)) for bucket in buckets)


def is_fasta(head: bytes) -> bool:
    """Return whether a text begins like FASTA.

    The first line must begin with ">". Every line that does not begin with ">" must be sequence.
    """
    lines = head.removeprefix(BOM).lstrip()[:_FASTA_PROBE_BYTES].split(b"\n")
    sequence = b"".join(line.strip() for line in lines if not line.startswith(b">"))
    return lines[0].startswith(b">") and bool(_SEQUENCE.fullmatch(sequence))


def is_fastq(head: bytes) -> bool:
    """Return whether a text begins like FASTQ.

    FASTQ with wrapped lines also matches, so that it gets a clear error and is not read as lines.
    """
    lines = head.removeprefix(BOM).lstrip().split(b"\n", 3)
    if not lines[0].startswith(b"@") or len(lines) < 3:
        return False
    return lines[2].startswith(b"+") or bool(re.fullmatch(rb"[ACGTUNacgtun]+\r?", lines[1]))
