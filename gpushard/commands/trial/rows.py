"""Compare a trial's two outputs line by line, and guess why they differ.

Lines are cut into fields at spaces and punctuation. Two floats count as equal if they differ by at
most `tolerance * max(abs(value), 10 * median)`, where `median` is the median magnitude of the
differing values in that column. `_beyond_rounding` has two refinements of this rule.
"""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile, zip_longest
from pathlib import Path
from typing import NamedTuple

from gpushard.base import console, storage
from gpushard.commands.trial import rounding
from gpushard.formats import format_table
from gpushard.merger.folder import BY_SHARD

#: The output for results that text cannot hold. Each of its rows is read as a line.
TABLE_NAME = "subset.parquet"
_FIELD = re.compile(rb"""[^\s,;:=|"'()\[\]{}]+""")
#: Matches a number such as -1.25e-3. The groups are the decimals and the exponent.
_NUMBER = re.compile(rb"(?i)[-+]?\d*(?:\.(\d*))?(?:e([-+]?\d{1,3}))?")
_NUMBER_START = re.compile(rb"[-+]?\.?\d")
_INTEGER = re.compile(rb"-?\d{1,18}")
#: A column with more different values than this has a meaningful range.
_MANY_VALUES = 100
#: Differences are keyed by their field's number. This key is for lines whose separators differ.
_LAYOUT = -1
#: With at least this many decimals, printing may have rounded the last digit either way.
_MIN_ROUNDED_DECIMALS = 3
_CUT_APART = "rows that belong together were cut apart. Keep them in one shard with --group-by"


@dataclass
class _ColumnDifference:
    """The rows in which one column differs by more than rounding, and the largest difference."""

    rows: list[int] = field(default_factory=list)
    largest: float = 0.0


class _FloatDifference(NamedTuple):
    """Two floats at the same place that are printed differently."""

    row: int
    magnitude: float  # the absolute value of the first float
    distance: float
    rounding_step: float  # the value of one unit in the last printed digit


def read_lines(path: Path, excluded: Container[Path] = ()) -> list[bytes]:
    """Return the lines of a file, or of a folder's files in natural order.

    Files whose names are in `excluded` are left out.
    """
    if path.name == TABLE_NAME:
        import pyarrow.parquet as pq

        return [repr(row).encode() for row in pq.read_table(path).to_pylist()]
    lines = []
    for file in sorted(storage.files_under(path), key=lambda file: _natural_key(str(file))):
        if _name_as_written(file, path) not in excluded:
            lines += _lines_without_header(file)
    return lines


def unjoined_names(folder: Path) -> set[Path]:
    """Return the names of the files that several shards wrote, and that the merge did not join."""
    by_shard = folder / BY_SHARD
    if not by_shard.is_dir():
        return set()
    return {_name_as_written(file, folder) for file in storage.files_under(by_shard)}


def _name_as_written(file: Path, folder: Path) -> Path:
    """Return a file's path within the output folder, without any leading by-shard/NUMBER/."""
    name = file.relative_to(folder)
    if name.is_relative_to(BY_SHARD):
        return Path(*name.parts[2:])
    return name


def _lines_without_header(file: Path) -> list[bytes]:
    """Read a file's lines. Drop a SAM or VCF header, which records temporary file names."""
    lines = file.read_bytes().splitlines()
    format = format_table.detect_file(file)
    if format and format.headed and format.is_text:
        return [line for line in lines if not format.headed().HEADER_LINE.match(line)]
    return lines


def differing_floats(left_lines: list[bytes], right_lines: list[bytes]) -> list[float]:
    """Return both values of each pair of floats that are printed differently."""
    values = []
    for left_line, right_line in zip(left_lines, right_lines, strict=False):
        if left_line == right_line:
            continue
        for left, right in zip(_FIELD.findall(left_line), _FIELD.findall(right_line), strict=False):
            if left != right and _rounding_step(left, right) is not None:
                values += [float(left), float(right)]
    return values


def describe_difference(
    whole: list[bytes],
    parts: list[bytes],
    recompute_whole: Callable[[], list[bytes]],
    part_counts: Sequence[int],
    tolerance: float,
) -> str | None:
    """Describe how sharding changed the lines, or return None if it did not.

    Args:
        whole: The output from the subset as one shard.
        parts: The merged output from the subset in several shards.
        recompute_whole: Computes `whole` again, to measure how much the worker varies by itself.
        part_counts: The number of results in each part.
        tolerance: The relative difference that counts as rounding.
    """
    if len(whole) == len(parts) and not _compare(whole, parts, tolerance):
        return None
    repeat = recompute_whole()
    noise = _compare(whole, repeat, tolerance)
    sorted_noise = _compare(sorted(whole), sorted(repeat), tolerance)
    unit = "line"
    if 2 * _count_rows(sorted_noise) < _count_rows(noise):
        # The worker writes its results in a random order, so only sorted lines can be compared.
        whole = sorted(whole)
        parts = sorted(parts)
        noise = sorted_noise
        unit = "sorted line"

    typical_noise = statistics.median([column.largest for column in noise.values()] or [0])
    rows: set[int] = set()
    for column, difference in _compare(whole, parts, tolerance).items():
        if _exceeds_noise(difference, noise.get(column, _ColumnDifference()), typical_noise):
            rows.update(difference.rows)
    if abs(len(whole) - len(parts)) > 3 * abs(len(whole) - len(repeat)):
        rows.add(min(len(whole), len(parts)))
    if not rows:
        console.notice(
            "The results vary between two identical runs. Sharding changes them by no more than "
            "that."
        )
        return None

    cause = _likely_cause(whole, parts, rows, part_counts)
    if len(whole) == len(parts) and not _compare(whole, parts, rounding.LOW_PRECISION):
        cause = (
            "rounding, if the worker computes in bfloat16, float16 or TF32, as the differences are "
            f"that small. In that case, use --tolerance {rounding.LOW_PRECISION}. Otherwise, "
            f"{cause}"
        )
    first = min(rows)
    text = (
        f"The first difference is at {unit} {first + 1:,}:\n"
        f"  whole:    {_quote_line(whole, first, parts)}\n"
        f"  in parts: {_quote_line(parts, first, whole)}\n"
        f"The likely cause: {cause}."
    )
    if len(whole) != len(parts):
        text += (
            f" There are {len(whole):,} lines from the whole, and {len(parts):,} from the parts."
        )
    return text


def _compare(
    left_lines: list[bytes], right_lines: list[bytes], tolerance: float
) -> dict[int, _ColumnDifference]:
    """Return the differences that are more than rounding, keyed by field number."""
    differences: dict[int, _ColumnDifference] = defaultdict(_ColumnDifference)
    floats: dict[int, list[_FloatDifference]] = defaultdict(list)
    for row, (left_line, right_line) in enumerate(zip(left_lines, right_lines, strict=False)):
        if left_line == right_line:
            continue
        if _FIELD.sub(b"x", left_line) != _FIELD.sub(b"x", right_line):
            differences[_LAYOUT].rows.append(row)
            continue
        fields = zip(_FIELD.findall(left_line), _FIELD.findall(right_line), strict=True)
        for column, (left, right) in enumerate(fields):
            if left == right:
                continue
            step = _rounding_step(left, right)
            if step is not None:
                distance = abs(float(left) - float(right))
                floats[column].append(_FloatDifference(row, abs(float(left)), distance, step))
                continue
            difference = differences[column]
            difference.rows.append(row)
            if _INTEGER.fullmatch(left) and _INTEGER.fullmatch(right):
                difference.largest = max(difference.largest, abs(int(left) - int(right)))
    for column, column_floats in floats.items():
        for beyond in _beyond_rounding(column_floats, tolerance):
            differences[column].rows.append(beyond.row)
            differences[column].largest = max(differences[column].largest, beyond.distance)
    return dict(differences)


def _beyond_rounding(floats: list[_FloatDifference], tolerance: float) -> list[_FloatDifference]:
    """Return the differences in one column that rounding cannot explain."""
    magnitudes = [difference.magnitude for difference in floats]
    column_scale = 10 * statistics.median(magnitudes)
    # Times and positions are large but close together, so a relative tolerance alone would hide
    # real differences. The allowance is therefore capped at a fifth of the column's range.
    cap = math.inf
    if len(set(magnitudes)) > _MANY_VALUES and tolerance <= rounding.FLOAT32:
        cap = (max(magnitudes) - min(magnitudes)) / 5
    beyond = []
    for difference in floats:
        allowance = min(tolerance * max(difference.magnitude, column_scale), cap)
        # One unit in the last printed digit is always allowed.
        if difference.distance > max(allowance, 1.01 * difference.rounding_step):
            beyond.append(difference)
    return beyond


def _rounding_step(left: bytes, right: bytes) -> float | None:
    """Return how much printing may have rounded two numbers: one unit in the finer last digit.

    Return None unless both fields are finite numbers and at least one is a float.
    """
    steps = []
    for text in (left, right):
        match = _NUMBER.fullmatch(text)
        if not match or not _NUMBER_START.match(text) or not math.isfinite(float(text)):
            return None
        decimals, exponent = match.groups()
        if decimals is None and not exponent:
            continue  # an integer
        decimal_count = len(decimals or b"")
        if decimal_count >= _MIN_ROUNDED_DECIMALS:
            steps.append(float(f"1e{int(exponent or 0) - decimal_count}"))
        else:
            steps.append(0.0)
    return min(steps, default=None)


def _count_rows(differences: dict[int, _ColumnDifference]) -> int:
    return sum(len(difference.rows) for difference in differences.values())


def _exceeds_noise(
    difference: _ColumnDifference, noise: _ColumnDifference, typical_noise: float
) -> bool:
    """Return whether a column differs by more, or more often, than the worker varies by itself.

    The margins are wide because the noise was measured only once.
    """
    if not noise.rows:
        return True
    noise_size = max(noise.largest, typical_noise) if noise.largest else 0
    is_larger = difference.largest > 3 * noise_size
    is_more_frequent = len(difference.rows) > 2 * len(noise.rows) + 3 * math.sqrt(len(noise.rows))
    return is_larger or is_more_frequent


def _likely_cause(
    whole: list[bytes], parts: list[bytes], rows: set[int], part_counts: Sequence[int]
) -> str:
    """Guess why the `rows` differ, from which lines were gained or lost and where they lie."""
    extra = Counter(parts) - Counter(whole)
    lost = Counter(whole) - Counter(parts)
    cut_count = len(part_counts) - 1
    if whole and len(parts) > len(whole) and extra[whole[0]] == cut_count:
        header_lines = len(list(takewhile(lambda line: extra[line] == cut_count, whole)))
        return f"each part's output begins with a header. Use --output-header {header_lines}"
    if not extra and not lost:
        return (
            "the worker sorts or gathers its results, so sort the merged output again. Or else the "
            "worker or its preparer counts the records, and cannot be sharded"
        )
    if len(whole) != len(parts):
        if not extra and lost.total() == cut_count:
            return (
                "the worker treats its first line as a header, so split with --header. Another "
                "possible cause is that " + _CUT_APART
            )
        return _CUT_APART
    header_lines = len(parts) - sum(part_counts)
    cut_rows = [header_lines + end for end in accumulate(part_counts[:-1])]
    farthest_from_cut = max(min(abs(row - cut) for cut in cut_rows) for row in rows)
    mean_part_length = sum(part_counts) / len(part_counts)
    if 4 * farthest_from_cut <= mean_part_length:
        return _CUT_APART
    if min(rows) >= cut_rows[0]:
        return (
            "a result depends on the rows before it, as a counter or a running total does. Such a "
            "worker cannot be sharded"
        )
    return (
        "a result depends on the other rows of its shard or batch, as when the worker normalises "
        "by them. Give it fixed values instead"
    )


def _quote_line(lines: list[bytes], row: int, other_lines: list[bytes]) -> str:
    """Quote `lines[row]`, starting shortly before its first difference from `other_lines[row]`."""
    if row >= len(lines):
        return "(the end)"
    other_line = other_lines[row] if row < len(other_lines) else b""
    start = 0
    for position, (left, right) in enumerate(zip_longest(lines[row], other_line)):
        if left != right:
            start = max(0, position - 60)
            break
    quoted = console.excerpt(lines[row][start:], 100)
    return f"...{quoted}" if start else quoted


def _natural_key(name: str) -> list[str]:
    """Return a sort key under which file9 comes before file10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]
