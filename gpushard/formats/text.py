"""Framing: finding where one text record ends and the next begins."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from io import BytesIO

from gpushard.base import InputError

#: The byte order mark with which UTF-8 text may begin.
BOM = b"\xef\xbb\xbf"
#: The maximum size of one record, in bytes.
MAX_RECORD = 1 << 30
#: The message for a record that exceeds `MAX_RECORD`.
TOO_LONG_MESSAGE = "a line or record is over the limit of 1 GiB"
#: The usual size of one read, in bytes.
BLOCK_BYTES = 1 << 20
#: Matches the start of a comment, or of a SAM header line such as "@SQ\t".
COMMENT = re.compile(rb"#|@(?:HD|SQ|RG|PG|CO)\t")
#: Matches a number such as "-1", ".5", "1,5", "2e-3" or "inf".
NUMBER = re.compile(r"(?i)[-+]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?|inf|infinity)")
#: The spellings of a missing value, in lower case.
MISSING_VALUES = frozenset(("", ".", "-", "na", "n/a", "#n/a", "nan", "null", "none"))

#: Matches a complete blank line, together with the line end before it.
_BLANK_LINE_AFTER_NEWLINE = re.compile(rb"\n[ \r]*(?=\n)")
#: Matches a blank line, which may begin with a byte order mark and may lack its line end.
_BLANK_LINE = re.compile(rb"(?:\xef\xbb\xbf)?[ \r]*(?:\n|\Z)")
_UTF16_AND_UTF32_BOMS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")
_ENCODING_PROBE_BYTES = 4096


class FramingError(Exception):
    """An error for a malformed record, which begins `offset` bytes into the stream."""

    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(problem)
        self.offset = offset


def is_blank(record: bytes) -> bool:
    """Return whether the first line of `record` holds nothing but spaces."""
    return _BLANK_LINE.match(record) is not None


def without_line_end(record: bytes) -> bytes:
    """Remove a final LF or CRLF."""
    return record.removesuffix(b"\n").removesuffix(b"\r")


@dataclass(frozen=True)
class Lines:
    """The framing with one record per line, and the base class of all other framings."""

    #: Whether blank lines count as records.
    keep_blank: bool = field(default=False, kw_only=True)

    #: The error message for an incomplete record at the end of a file.
    unfinished = "the record is cut off"
    #: Whether a record may have several lines.
    multiline = False
    #: Whether quotes can hide a line end. If so, a boundary cannot be found by seeking.
    quoted = False
    #: The bytes that begin every record, if they allow a boundary to be found from any offset.
    marker = b""
    #: The bytes that begin every record's third line, if `marker` can also begin other lines.
    third_line = b""

    def boundary(self, block: bytes) -> int:
        """Return the offset after the last record in the block that is known to be complete.

        The block must begin at the start of a record.
        """
        return block.rfind(b"\n") + 1

    def is_whole(self, tail: bytes) -> bool:
        """Return whether the bytes after the last boundary in a file form a complete record."""
        return True

    def split(self, block: bytes) -> list[bytes]:
        """Split a block into records and blank lines, which keep their line ends."""
        return BytesIO(block).readlines()

    def strip_record(self, record: bytes) -> bytes:
        """Return a record in the form that a Python worker receives, without the line end."""
        return record.removesuffix(b"\n").removesuffix(b"\r")

    def is_skipped(self, line: bytes) -> bool:
        """Return whether a piece from `split` is a blank line that does not count as a record."""
        return not self.keep_blank and is_blank(line)

    def group(self, record: bytes) -> bytes | None:
        """Return a record's group key, or None if the format does not group its records.

        Consecutive records with the same key must stay in one shard.
        """
        return None

    def count(self, block: bytes) -> tuple[int, int]:
        """Return the number of records and the number of skipped blank lines in a block."""
        lines = block.count(b"\n")
        blank_lines = len(_BLANK_LINE_AFTER_NEWLINE.findall(block))
        if lines and is_blank(block):  # the pattern cannot match the first line
            blank_lines += 1
        unterminated_line = block[block.rfind(b"\n") + 1 :]
        if unterminated_line:
            lines += 1
            if is_blank(unterminated_line):
                blank_lines += 1
        if self.keep_blank:
            return lines, 0
        return lines - blank_lines, blank_lines


@dataclass(frozen=True)
class Csv(Lines):
    """The framing of CSV, in which a line end inside a quoted cell is data.

    As in Python's `csv` module, a quote opens a quoted cell only at the start of the cell.
    """

    delimiter: str
    unfinished = "a quoted cell is never closed"
    multiline = True
    quoted = True

    def boundary(self, block: bytes) -> int:
        last_line_end = super().boundary(block)
        if b'"' not in block:
            return last_line_end
        whole_lines = block[:last_line_end]
        if len(block) >= BLOCK_BYTES and _has_only_simple_quotes(whole_lines, self.delimiter):
            return last_line_end
        _, unclosed = self._scan(whole_lines)
        return last_line_end - len(unclosed)

    def is_whole(self, tail: bytes) -> bool:
        _, unclosed = self._scan(tail)
        return not unclosed

    def split(self, block: bytes) -> list[bytes]:
        if b'"' not in block:
            return super().split(block)
        records, unclosed = self._scan(block)
        return [*records, unclosed] if unclosed else records

    def count(self, block: bytes) -> tuple[int, int]:
        if b'"' not in block:
            return super().count(block)
        pieces = self.split(block)
        blank_lines = sum(map(self.is_skipped, pieces))
        return len(pieces) - blank_lines, blank_lines

    def _scan(self, block: bytes) -> tuple[list[bytes], bytes]:
        """Return a block's complete records, and any final record with an unclosed quoted cell."""
        is_closed = _closed_line_pattern(self.delimiter).fullmatch
        records: list[bytes] = []
        open_lines: list[bytes] = []
        for line in BytesIO(block):
            if open_lines:
                open_lines.append(line)
                # The line begins inside a quoted cell, so test it with an opening quote in front.
                if b'"' in line and is_closed(b'"' + line):
                    records.append(b"".join(open_lines))
                    open_lines = []
            elif b'"' not in line or is_closed(line.removeprefix(BOM)):
                records.append(line)
            else:
                open_lines.append(line)
        return records, b"".join(open_lines)


def _has_only_simple_quotes(block: bytes, delimiter: str) -> bool:
    """Return whether quotes come in pairs, each of which begins a cell or follows another pair.

    If so, the block does not end inside a quoted cell. For a large block of whole lines, this test
    is much faster than `Csv._scan`.
    """
    import numpy as np

    data = np.frombuffer(block, np.uint8)
    quotes = np.flatnonzero(data == ord('"'))
    opening_quotes = quotes[::2]
    # For a quote at offset 0, the index -1 selects the block's last byte, which is a line end.
    preceding_bytes = data[opening_quotes - 1]
    allowed_bytes = [ord("\n"), ord('"'), ord(delimiter)]
    return len(quotes) % 2 == 0 and bool(np.isin(preceding_bytes, allowed_bytes).all())


@cache
def _closed_line_pattern(delimiter: str) -> re.Pattern[bytes]:
    """Return a pattern that matches a line in which every quoted cell is closed."""
    # A quote at the start of a cell, up to the closing quote: "say ""hi"""
    quoted_cell = rf'(?<![^{delimiter}])"[^"]*(?:""[^"]*)*"(?!")'
    # A quote within a cell, which is ordinary text: 5" disk
    stray_quote = rf'(?<=[^{delimiter}])"'
    return re.compile(rf'[^"]*(?:(?:{quoted_cell}|{stray_quote})[^"]*)*'.encode())


def record_blocks(
    read: Callable[[int], bytes], framing: Lines, size: int = BLOCK_BYTES
) -> Iterator[bytes]:
    """Yield a stream as blocks of whole records. Raise FramingError for a malformed record.

    Args:
        read: The stream's `read` function.
        framing: The framing that finds where records end.
        size: The size of the first read. The size doubles with each read, up to `BLOCK_BYTES`.
    """
    offset = 0
    pending = b""  # the start of a record that is not yet complete
    while True:
        # Doubling `pending` with each read keeps the time for one huge record linear.
        read_size = max(size, len(pending))
        chunk = read(min(read_size, MAX_RECORD + 1 - len(pending)))
        if not chunk:
            break
        block = pending + chunk
        del chunk  # frees memory, as the chunk may be huge
        try:
            end = framing.boundary(block)
        except FramingError as error:
            raise FramingError(offset + error.offset, str(error)) from None
        pending = block[end:]
        if len(pending) > MAX_RECORD:
            raise FramingError(offset + end, TOO_LONG_MESSAGE)
        if end:
            yield block[:end]
        offset += end
        size = min(2 * size, BLOCK_BYTES)
    if pending:
        if not framing.is_whole(pending):
            raise FramingError(offset, framing.unfinished)
        yield pending


def check_text(head: bytes, name: str) -> None:
    """Raise InputError unless `head` is text whose lines end with the byte LF, as in UTF-8."""
    if _is_utf16_or_utf32(head):
        raise InputError(
            f"{name} is UTF-16 or UTF-32 text. Save it as UTF-8, or convert it with "
            "`iconv -f UTF-16 -t UTF-8`."
        )
    if b"\0" in head:
        raise InputError(
            f"{name} is a binary file (byte {head.index(0):,} is zero) of a kind that gpushard "
            "does not read. See docs/inputs.md for the supported formats."
        )
    if b"\n" not in head.rstrip() and b"\r" in head.rstrip():
        raise InputError(
            f"{name} ends its lines with CR alone, as old Macs did. "
            r"Convert it with `tr '\r' '\n'`."
        )


def _is_utf16_or_utf32(head: bytes) -> bool:
    """Test for a byte order mark, or for a zero in every second byte, as ASCII has in UTF-16."""
    if head.startswith(_UTF16_AND_UTF32_BOMS):
        return True
    probe = head[:_ENCODING_PROBE_BYTES]
    if len(probe) < 4:
        return False
    has_even_data = any(probe[0::2])
    has_odd_data = any(probe[1::2])
    return has_even_data != has_odd_data
