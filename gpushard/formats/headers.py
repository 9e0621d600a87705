"""Types and helpers shared by SAM, BAM and VCF, the formats whose headers can be united."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gpushard.base import Error
from gpushard.base.console import excerpt
from gpushard.base.json_types import JsonObject

#: The length of the excerpts of two conflicting lines. The first difference is in the middle.
_EXCERPT_BYTES = 120


@dataclass(frozen=True)
class Survey:
    """The facts that one pass over a file's records finds."""

    records: int
    #: The number of distinct read names, or None if the format's records have no names.
    reads: int | None = None
    #: Whether the last line has a line end.
    terminated: bool = True
    #: How the records are sorted. `sam.survey_alignments` describes the keys.
    order: JsonObject = field(default_factory=dict)


@dataclass(frozen=True)
class Header:
    """The header of one file."""

    #: Where the header came from, such as a path or "shard 3", for messages.
    origin: str
    #: The lines, without their line ends.
    lines: list[bytes]
    #: The number of bytes that the header occupies at the start of a text file.
    size: int = 0


@dataclass(frozen=True)
class Part:
    """One of the files whose records are to be joined."""

    #: Where the file came from, for messages.
    origin: str
    path: Path
    #: Whether the file is in the binary form of its format, such as BAM rather than SAM.
    is_packed: bool
    #: A function that yields the file's bytes, and verifies them while they are read.
    chunks: Callable[[], Iterator[bytes]]


def read_text_header(path: Path, prefix: bytes) -> Header:
    """Read the consecutive lines at the start of a text file that begin with `prefix`."""
    lines = []
    with open(path, "rb") as file:
        while file.peek(1).startswith(prefix):
            lines.append(file.readline().rstrip(b"\r\n"))
        return Header(str(path), lines, file.tell())


def distinct(headers: Iterable[Header]) -> Iterable[Header]:
    """Return the headers in order, omitting each header that repeats an earlier header."""
    first_by_lines: dict[tuple[bytes, ...], Header] = {}
    for header in headers:
        first_by_lines.setdefault(tuple(header.lines), header)
    return first_by_lines.values()


def conflict_error(earlier: str, earlier_line: bytes, later: str, later_line: bytes) -> Error:
    """Return the error for two header lines that contradict each other.

    `earlier` and `later` are the origins of the lines. The message shows the first difference.
    """
    start = max(0, _common_prefix_length(earlier_line, later_line) - _EXCERPT_BYTES // 2)
    ellipsis = "..." if start else ""
    earlier_excerpt = ellipsis + excerpt(earlier_line[start:], _EXCERPT_BYTES)
    later_excerpt = ellipsis + excerpt(later_line[start:], _EXCERPT_BYTES)
    return Error(
        f"The header of {later} differs from that of {earlier}:\n  {later}: {later_excerpt}\n  "
        f"{earlier}: {earlier_excerpt}\nThe results are kept. If the first header is valid for all "
        "shards, merge with --first-header. Otherwise, use -o FOLDER/ to keep each shard's result "
        "as it is."
    )


def _common_prefix_length(first: bytes, second: bytes) -> int:
    shorter_length = min(len(first), len(second))
    for position in range(shorter_length):
        if first[position] != second[position]:
            return position
    return shorter_length
