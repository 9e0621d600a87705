"""Where FASTA and FASTQ records begin and end."""

import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from io import BytesIO

from gpushard.formats.text import BOM, FramingError, Lines, is_blank

_FASTA_START = re.compile(rb"(?<=\n)(?=>)")
# Letters with gaps and stops. Words in lower case are told from it by letters that no base has.
_SEQUENCE = re.compile(rb"[A-Z*.acgtunrykmswbdhvx-]*|[A-Za-z*.-]{0,40}[A-Z]{8}[A-Za-z*.-]*")


@dataclass(frozen=True)
class Fasta(Lines):
    marker = b">"
    multiline = True

    def boundary(self, block: bytes) -> int:
        return block.rfind(b"\n>") + 1

    def split(self, block: bytes) -> list[bytes]:
        return _FASTA_START.split(block)

    def count(self, block: bytes) -> tuple[int, int]:
        return block.count(b"\n>") + block.removeprefix(BOM).startswith(b">"), 0

    def plain(self, record: bytes) -> bytes:
        return b"\n".join(filter(None, map(bytes.rstrip, record.split(b"\n"))))


@dataclass(frozen=True)
class Fastq(Lines):
    """Four lines a record."""

    marker = b"@"
    third_line = b"+"
    multiline = True
    unfinished = "the FASTQ record is cut off"

    def boundary(self, block: bytes) -> int:
        return sum(map(len, self._scan(block[: super().boundary(block)])))

    def is_whole(self, tail: bytes) -> bool:
        try:
            return sum(map(len, self._scan(tail))) == len(tail)
        except FramingError:
            return False

    def split(self, block: bytes) -> list[bytes]:
        return self._scan(block)

    def count(self, block: bytes) -> tuple[int, int]:
        records = self._scan(block)
        blank = sum(record[0] != ord("@") and is_blank(record) for record in records)
        return len(records) - blank, blank

    def plain(self, record: bytes) -> bytes:
        return b"\n".join(line.rstrip() for line in record.split(b"\n")[:4])

    def group(self, record: bytes) -> bytes | None:
        return read_name(title(record)).encode("latin-1")

    def _scan(self, block: bytes) -> list[bytes]:
        records: list[bytes] = []
        lines = BytesIO(block)
        for name in lines:
            if name[0] != ord("@") and is_blank(name):
                records.append(name)
                continue
            bases, plus, quality = lines.readline(), lines.readline(), lines.readline()
            if not quality:
                break
            if (
                not name.startswith((b"@", BOM + b"@"))
                or not plus.startswith(b"+")
                or len(bases.rstrip()) != len(quality.rstrip())
            ):
                raise FramingError(
                    sum(map(len, records)),
                    "this is not a FASTQ record of four lines with a quality for each base "
                    "(wrapped FASTQ must be unwrapped first)",
                )
            records.append(b"".join((name, bases, plus, quality)))
        return records


def title(record: bytes) -> str:
    """The first word of a record's first line, without its marker."""
    words = record[:1024].removeprefix(BOM)[1:].partition(b"\n")[0].split(None, 1)
    return words[0].decode("latin-1") if words else ""


def read_name(name: str) -> str:
    """The name that a read shares with its mate."""
    return name[:-2] if name[-2:] in ("/1", "/2") else name


def count_reads(names: Iterable[str]) -> int:
    """The number of different reads, wherever their records lie, in eight bytes for each."""
    buckets, previous = [array("q") for _ in range(256)], None
    for name in names:
        if name != previous or name == "*":  # a star is a read without a name
            key = hash(read_name(name) if name != "*" else len(buckets[0]) + 0.5)
            buckets[key % 256 if name != "*" else 0].append(key)
        previous = name
    return sum(len(set(bucket)) for bucket in buckets)


def is_fasta(head: bytes) -> bool:
    """Text is not FASTA for beginning with >. What lies between the titles must be sequence."""
    lines = head.removeprefix(BOM).lstrip()[:100_000].split(b"\n")
    sequence = b"".join(line.strip() for line in lines if not line.startswith(b">"))
    return lines[0].startswith(b">") and bool(_SEQUENCE.fullmatch(sequence))


def is_fastq(head: bytes) -> bool:
    """Wrapped FASTQ counts too, so that it is refused by name and not read as lines."""
    lines = _first_lines(head)
    if not lines[0].startswith(b"@") or len(lines) < 3:
        return False
    return lines[2].startswith(b"+") or bool(re.fullmatch(rb"[ACGTUNacgtun]+\r?", lines[1]))


def _first_lines(head: bytes) -> list[bytes]:
    return head.removeprefix(BOM).lstrip().split(b"\n", 3)
