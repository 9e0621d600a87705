"""Where FASTA and FASTQ records begin and end."""

import re
from dataclasses import dataclass
from io import BytesIO

from gpushard.formats.text import BOM, FramingError, Lines, is_blank

_FASTA_START = re.compile(rb"(?<=\n)(?=>)")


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


def is_fasta(head: bytes) -> bool:
    lines = _first_lines(head)
    return lines[0].startswith(b">") and not any(b"\t" in line for line in lines[1:2])


def is_fastq(head: bytes) -> bool:
    """Wrapped FASTQ counts too, so that it is refused by name and not read as lines."""
    lines = _first_lines(head)
    if not lines[0].startswith(b"@") or len(lines) < 3:
        return False
    return lines[2].startswith(b"+") or bool(re.fullmatch(rb"[ACGTUNacgtun]+\r?", lines[1]))


def _first_lines(head: bytes) -> list[bytes]:
    return head.removeprefix(BOM).lstrip().split(b"\n", 3)
