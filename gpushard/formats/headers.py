"""What the formats whose headers can be united, SAM, BAM and VCF, have in common."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpushard.base import Error
from gpushard.base.console import excerpt


@dataclass(frozen=True)
class Survey:
    """What one pass over a file finds."""

    records: int
    reads: int | None = None  # the number of different read names, where records have them
    terminated: bool = True  # whether the last line has its line end
    order: dict[str, Any] = field(default_factory=dict)  # see `sam.survey_spots`


@dataclass(frozen=True)
class Header:
    origin: str  # for messages
    lines: list[bytes]  # without their line ends
    size: int = 0  # the bytes that it takes at the start of a text file


@dataclass(frozen=True)
class Part:
    """A file whose records are to be joined with others'."""

    origin: str
    path: Path
    is_packed: bool  # in the binary form of the format, as BAM is of SAM
    chunks: Callable[[], Iterator[bytes]]  # its bytes, which are verified as they are read


def leading(path: Path, mark: bytes) -> Header:
    """The lines at the start of a text file that begin with `mark`."""
    lines = []
    with open(path, "rb") as file:
        while file.peek(1).startswith(mark):
            lines.append(file.readline().rstrip(b"\r\n"))
        return Header(str(path), lines, file.tell())


def distinct(found: Iterable[Header]) -> Iterable[Header]:
    """Each header that is not the same as an earlier one."""
    first: dict[tuple[bytes, ...], Header] = {}
    for one in found:
        first.setdefault(tuple(one.lines), one)
    return first.values()


def conflict(earlier: str, one: bytes, later: str, other: bytes) -> Error:
    """The error for two header lines that cannot both be true. It shows where they first differ."""
    at = next(
        (n for n, pair in enumerate(zip(one, other, strict=False)) if len(set(pair)) > 1), None
    )
    start = max(0, (min(len(one), len(other)) if at is None else at) - 60)
    shown = [("..." if start else "") + excerpt(line[start:], 120) for line in (other, one)]
    return Error(
        f"The header of {later} differs from that of {earlier}:\n  {later}: {shown[0]}\n"
        f"  {earlier}: {shown[1]}\nThe results are kept. If the first header is true of them all, "
        "merge with --first-header. Otherwise -o FOLDER/ keeps each shard's result as it is."
    )
