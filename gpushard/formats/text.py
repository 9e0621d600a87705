"""Where one text record ends and the next begins."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from io import BytesIO

from gpushard.base import InputError

BOM = b"\xef\xbb\xbf"
MAX_RECORD = 1 << 30
TOO_LONG = "a line or record is over the limit of 1 GiB"
BLOCK = 1 << 20
COMMENT = re.compile(rb"#|@(?:HD|SQ|RG|PG|CO)\t")  # the second is the header of SAM
NUMBER = re.compile(r"(?i)[-+]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?|inf|infinity)")
#: What stands for a missing value, in lower case.
MISSING = frozenset(("", ".", "-", "na", "n/a", "#n/a", "nan", "null", "none"))
_BLANK_AFTER_FIRST = re.compile(rb"\n[ \r]*(?=\n)")
_BLANK = re.compile(rb"(?:\xef\xbb\xbf)?[ \r]*(?:\n|\Z)")


class FramingError(Exception):
    """The record that begins `offset` bytes into the stream is broken."""

    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(problem)
        self.offset = offset


def is_blank(record: bytes) -> bool:
    return _BLANK.match(record) is not None


def without_line_end(record: bytes) -> bytes:
    return record.removesuffix(b"\n").removesuffix(b"\r")


@dataclass(frozen=True)
class Lines:
    """One record a line. The base of the formats whose records can be longer."""

    keep_blank: bool = field(default=False, kw_only=True)  # whether blank lines are records

    unfinished = "the record is cut off"
    multiline = False  # whether a record may span lines
    quoted = False  # whether quotes can hide a line end, so that a cut cannot be found by seeking
    marker = b""  # what begins each record, where that lets one be found from any place
    third_line = b""  # what begins a record's third line, where the marker alone can mislead

    def boundary(self, block: bytes) -> int:
        """The end of the last record that is surely whole, in a block that begins with one."""
        return block.rfind(b"\n") + 1

    def is_whole(self, tail: bytes) -> bool:
        """Whether what follows the last boundary in a file is a complete record."""
        return True

    def split(self, block: bytes) -> list[bytes]:
        """The records and blank lines of a block, line ends included."""
        return BytesIO(block).readlines()

    def plain(self, record: bytes) -> bytes:
        """A record as a Python worker is given it."""
        return record.removesuffix(b"\n").removesuffix(b"\r")

    def is_skipped(self, line: bytes) -> bool:
        """Whether one of the pieces from `split` is no record."""
        return not self.keep_blank and is_blank(line)

    def group(self, record: bytes) -> bytes | None:
        """What consecutive records share if the format itself keeps them in one shard."""
        return None

    def count(self, block: bytes) -> tuple[int, int]:
        """The numbers of records and of blank lines."""
        lines = block.count(b"\n")
        blank = len(_BLANK_AFTER_FIRST.findall(block)) + (lines > 0 and is_blank(block))
        if tail := block[block.rfind(b"\n") + 1 :]:
            lines += 1
            blank += is_blank(tail)
        return (lines, 0) if self.keep_blank else (lines - blank, blank)


@dataclass(frozen=True)
class Csv(Lines):
    """Line ends inside quotes are data. As in Python's csv, only a cell's first quote opens one."""

    delimiter: str
    unfinished = "a quoted cell is never closed"
    multiline = quoted = True

    def boundary(self, block: bytes) -> int:
        whole = super().boundary(block)
        if b'"' not in block:
            return whole
        if len(block) >= BLOCK and _is_plainly_closed(block[:whole], self.delimiter):
            return whole
        return whole - len(self._scan(block[:whole])[1])

    def is_whole(self, tail: bytes) -> bool:
        return not self._scan(tail)[1]

    def split(self, block: bytes) -> list[bytes]:
        if b'"' not in block:
            return super().split(block)
        records, unclosed = self._scan(block)
        return [*records, unclosed] if unclosed else records

    def count(self, block: bytes) -> tuple[int, int]:
        if b'"' not in block:
            return super().count(block)
        records = self.split(block)
        blank = sum(map(self.is_skipped, records))
        return len(records) - blank, blank

    def _scan(self, block: bytes) -> tuple[list[bytes], bytes]:
        closes = _closed_line(self.delimiter).fullmatch
        records: list[bytes] = []
        open_lines: list[bytes] = []
        for line in BytesIO(block):
            if open_lines:
                open_lines.append(line)
                if b'"' in line and closes(b'"' + line):
                    records.append(b"".join(open_lines))
                    open_lines = []
            elif b'"' not in line or closes(line.removeprefix(BOM)):
                records.append(line)
            else:
                open_lines.append(line)
        return records, b"".join(open_lines)


def _is_plainly_closed(block: bytes, delimiter: str) -> bool:
    """A quick test for a large block: its quotes come in pairs, and each pair begins a cell."""
    import numpy as np

    data = np.frombuffer(block, np.uint8)
    quotes = np.flatnonzero(data == ord('"'))
    # The byte before the block's first is taken from its end, which is a line end.
    before = data[quotes[::2] - 1]
    return len(quotes) % 2 == 0 and bool(np.isin(before, [*b'\n"', ord(delimiter)]).all())


@cache
def _closed_line(delimiter: str) -> re.Pattern[bytes]:
    quoted = rf'(?<![^{delimiter}])"[^"]*(?:""[^"]*)*"(?!")'
    stray = rf'(?<=[^{delimiter}])"'
    return re.compile(rf'[^"]*(?:(?:{quoted}|{stray})[^"]*)*'.encode())


def blocks(read: Callable[[int], bytes], framing: Lines, size: int = BLOCK) -> Iterator[bytes]:
    """A stream in blocks of whole records. Reads grow from `size` to a MiB."""
    offset, rest = 0, b""
    # Reading as much again as is held keeps the time for one huge record linear.
    while chunk := read(min(max(size, len(rest)), MAX_RECORD + 1 - len(rest))):
        block = rest + chunk
        del chunk
        try:
            end = framing.boundary(block)
        except FramingError as error:
            raise FramingError(offset + error.offset, str(error)) from None
        rest = block[end:]
        if len(rest) > MAX_RECORD:
            raise FramingError(offset + end, TOO_LONG)
        if end:
            yield block[:end]
        offset += end
        size = min(2 * size, BLOCK)
    if rest:
        if not framing.is_whole(rest):
            raise FramingError(offset, framing.unfinished)
        yield rest


def check_text(head: bytes, name: str) -> None:
    """Refuse what is not UTF-8 or a similar one-byte-a-line-end encoding."""
    sample = head[:4096]
    if head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")) or (
        len(sample) > 3 and any(set(sample[at::2]) == {0} != set(sample) for at in (0, 1))
    ):
        raise InputError(
            f"{name} is UTF-16 or UTF-32 text. Save it as UTF-8, or convert it with "
            "`iconv -f UTF-16 -t UTF-8`."
        )
    if b"\0" in head:
        raise InputError(
            f"{name} is a binary file (byte {head.index(0):,} is zero) of a kind that gpushard "
            "does not read. docs/inputs.md lists those that it does."
        )
    if b"\n" not in head.rstrip() and b"\r" in head.rstrip():
        raise InputError(
            f"{name} ends its lines with CR alone, as old Macs did. "
            r"Convert it with `tr '\r' '\n'`."
        )
