"""Compare a sample's outputs line by line, and guess why they differ."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from gpushard.base import console, storage
from gpushard.formats import format_table
from gpushard.merger.folder import BY_SHARD

_WORD = re.compile(rb"""[^\s,;:=|"'()\[\]{}]+""")
_FLOAT = re.compile(rb"(?i)[-+]?\d*(?:\.(\d*))?(?:e([-+]?\d{1,3}))?")
ROUNDING = 1e-5
_VARIED = 100  # different values
_SHAPE = -1  # the column of rows that differ in more than their words
_FEWEST_DIGITS = 3  # after the point, from which the last may be rounded either way
_TOGETHER = "rows that belong together were cut apart. Keep them in one shard with --group-by"


@dataclass
class _Gap:
    """How one column differs between two outputs, by more than rounding."""

    rows: list[int] = field(default_factory=list)
    largest: float = 0.0


def read(path: Path, without: Container[Path] = ()) -> list[bytes]:
    """A folder's files follow each other. The header of SAM or VCF names each command's files."""
    files = sorted(storage.files_under(path), key=lambda file: _natural(str(file)))
    return [line for file in files if _name(file, path) not in without for line in _lines(file)]


def kept_apart(folder: Path) -> set[Path]:
    """The names that several shards wrote, and which were not joined."""
    apart = folder / BY_SHARD
    return {_name(file, folder) for file in storage.files_under(apart)} if apart.is_dir() else set()


def _name(file: Path, folder: Path) -> Path:
    name = file.relative_to(folder)
    return Path(*name.parts[2:]) if name.is_relative_to(BY_SHARD) else name


def _lines(file: Path) -> list[bytes]:
    lines, format = file.read_bytes().splitlines(), format_table.of_file(file)
    if format and format.headed and format.is_text:
        return [line for line in lines if not format.headed().HEADER_LINE.match(line)]
    return lines


def difference(
    whole: list[bytes],
    parts: list[bytes],
    again: Callable[[], list[bytes]],
    counts: Sequence[int],
    tolerance: float,
) -> str | None:
    """`again` computes the whole once more, and `counts` has each part's number of results."""
    if len(whole) == len(parts) and not _gaps(whole, parts, tolerance):
        return None
    twin, where = again(), "line"
    noise = _gaps(whole, twin, tolerance)
    if 2 * _total(in_order := _gaps(sorted(whole), sorted(twin), tolerance)) < _total(noise):
        whole, parts, noise, where = sorted(whole), sorted(parts), in_order, "sorted line"
    gaps = _gaps(whole, parts, tolerance)
    usual = statistics.median([gap.largest for gap in noise.values()] or [0])
    rows = {
        row
        for column, gap in gaps.items()
        if _exceeds(gap, noise.get(column, _Gap()), usual)
        for row in gap.rows
    }
    if abs(len(whole) - len(parts)) > 3 * abs(len(whole) - len(twin)):
        rows.add(min(len(whole), len(parts)))
    if not rows:
        return None
    first = min(rows)
    shown = [_around(lines, first, other) for lines, other in ((whole, parts), (parts, whole))]
    lengths = f" There are {len(whole):,} lines from the whole, and {len(parts):,} from the parts."
    return (
        f"The first difference is at {where} {first + 1:,}:\n  whole:    {shown[0]}\n"
        f"  in parts: {shown[1]}\nThe likely cause: {_cause(whole, parts, rows, counts)}."
        + lengths
        * (len(whole) != len(parts))
    )


def _gaps(one: list[bytes], other: list[bytes], tolerance: float) -> dict[int, _Gap]:
    gaps: dict[int, _Gap] = defaultdict(_Gap)
    floats: dict[int, list[tuple[int, float, float, float]]] = defaultdict(list)
    for row, (line, twin) in enumerate(zip(one, other, strict=False)):
        if line == twin:
            continue
        if _WORD.sub(b"x", line) != _WORD.sub(b"x", twin):
            gaps[_SHAPE].rows.append(row)
            continue
        for column, (a, b) in enumerate(zip(_WORD.findall(line), _WORD.findall(twin), strict=True)):
            if a == b:
                continue
            if (step := _last_digit(a, b)) is not None:
                floats[column].append((row, abs(float(a)), abs(float(a) - float(b)), step))
                continue
            gaps[column].rows.append(row)
            if re.fullmatch(rb"-?\d{1,18} -?\d{1,18}", a + b" " + b):
                gaps[column].largest = max(gaps[column].largest, abs(int(a) - int(b)))
    for column, found in floats.items():
        scale = 10 * statistics.median(size for _, size, _, _ in found)
        # Times and positions vary little beside their size, and still are no rounding.
        sizes = {size for _, size, _, _ in found}
        is_varied = len(sizes) > _VARIED and tolerance <= ROUNDING
        most = (max(sizes) - min(sizes)) / 5 if is_varied else math.inf
        for row, size, apart, step in found:
            if apart > max(min(tolerance * max(size, scale), most), 1.01 * step):
                gaps[column].rows.append(row)
                gaps[column].largest = max(gaps[column].largest, apart)
    return dict(gaps)


def _last_digit(*words: bytes) -> float | None:
    """What printing may have rounded away. None unless these are numbers, and one is a float."""
    steps = []
    for word in words:
        found = _FLOAT.fullmatch(word)
        if not found or not re.match(rb"[-+]?\.?\d", word) or not math.isfinite(float(word)):
            return None
        if found[1] is not None or found[2]:
            digits = len(found[1] or b"")
            steps.append(float(f"1e{int(found[2] or 0) - digits}") * (digits >= _FEWEST_DIGITS))
    return min(steps) if steps else None


def _total(gaps: dict[int, _Gap]) -> int:
    return sum(len(gap.rows) for gap in gaps.values())


def _exceeds(gap: _Gap, noise: _Gap, usual: float) -> bool:
    """The allowances are for chance, as the noise is itself only one sample."""
    if not noise.rows:
        return True
    is_larger = gap.largest > 3 * max(noise.largest, usual if noise.largest else 0)
    return is_larger or len(gap.rows) > 2 * len(noise.rows) + 3 * math.sqrt(len(noise.rows))


def _cause(whole: list[bytes], parts: list[bytes], rows: set[int], counts: Sequence[int]) -> str:
    extra, lost = Counter(parts) - Counter(whole), Counter(whole) - Counter(parts)
    cuts = len(counts) - 1
    if whole and len(parts) > len(whole) and extra[whole[0]] == cuts:
        lines = next(n for n, line in enumerate([*whole, None]) if extra[line or b""] != cuts)
        return f"each part's output begins with a header. Say --output-header {lines}"
    if not extra and not lost:
        return "the worker sorts or gathers its results, so sort the merged output again"
    if len(whole) != len(parts):
        if not extra and lost.total() == cuts:
            return (
                "the worker takes its first line for a header, so split with --header; or "
                + _TOGETHER
            )
        return _TOGETHER
    top, starts = len(parts) - sum(counts), [sum(counts[:n]) for n in range(1, len(counts))]
    reach = max(min(abs(row - top - start) for start in starts) for row in rows)
    if 4 * reach <= sum(counts) / len(counts):
        return _TOGETHER
    if min(rows) >= top + counts[0]:
        return (
            "a result depends on the rows before it, as a counter or a running total does. Such a "
            "worker cannot be sharded"
        )
    return (
        "a result depends on the other rows of its shard or batch, as when the worker normalises "
        "by them. Give it fixed values instead"
    )


def _around(lines: list[bytes], row: int, others: list[bytes]) -> str:
    """A long line is shown from just before its first difference."""
    if row >= len(lines):
        return "(the end)"
    pairs = zip_longest(lines[row], others[row] if row < len(others) else b"")
    start = max(0, next((at for at, (a, b) in enumerate(pairs) if a != b), 0) - 60)
    return "..." * bool(start) + console.excerpt(lines[row][start:], 100)


def _natural(name: str) -> list[str]:
    return [word.zfill(20) if word.isdigit() else word for word in re.split(r"(\d+)", name)]
