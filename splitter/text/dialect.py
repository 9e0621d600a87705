"""Work out from the top of a text file what its delimiter, header and leading lines are.

This is the module of the formats that only a guess can tell apart: lines, TSV, CSV and JSON Lines.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath

from gpushard.base import InputError, UsageError
from gpushard.base.console import excerpt
from gpushard.formats import kinds as formats
from gpushard.formats.text import BOM, COMMENT, Lines, check_text, is_blank, without_line_end
from gpushard.splitter.options import SplitOptions
from gpushard.splitter.text.file import TextFile

HEAD_BYTES = 1 << 18
_ROWS = 200
_MAX_TITLE_ROWS = 10
_NUMBER = re.compile(
    r"[-+]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?|inf|infinity)", re.IGNORECASE
)
MISSING = frozenset(("", ".", "-", "na", "n/a", "#n/a", "nan", "null", "none"))


@dataclass(frozen=True)
class Layout:
    format: str
    delimiter: str | None = None  # None stands for any run of white space
    header_start: int = 0  # comments and titles come before this offset
    data_start: int = 0  # and the header, if there is one, between the two
    names: Sequence[str] = ()
    group_column: int | None = None  # from 0

    @property
    def has_header(self) -> bool:
        return self.data_start > self.header_start

    @cached_property
    def framing(self) -> Lines:
        format = formats.named(self.format)
        if not format or not format.framing:
            raise UsageError(f"This job's input is {self.format}, which needs a newer gpushard.")
        return format.framing(self.delimiter)

    def cells(self, record: bytes) -> list[str]:
        text = without_line_end(record.removeprefix(BOM)).decode(errors="surrogateescape")
        if self.delimiter and '"' in text:
            try:
                return next(csv.reader([text], delimiter=self.delimiter))
            except csv.Error:  # a bare CR, or a cell above the csv module's limit
                pass
        return text.split(self.delimiter)

    def key(self, record: bytes) -> str | None:
        """The record's --group-by value, or None if it is too short to have one."""
        assert self.group_column is not None
        cells = self.cells(record)
        return cells[self.group_column] if self.group_column < len(cells) else None


def detect(head: bytes, file: TextFile, options: SplitOptions, *, whole: bool) -> Layout:
    """`head` is the start of the file, and all of it if `whole`."""
    name, suffix = str(file), PurePath(file.plain_name).suffix.lower()
    check_text(head, name)
    start = 0 if options.format == "lines" and not options.header else _comments_end(head)
    body = head[start:]
    format = formats.named(options.format) if options.format else formats.of_text(body)
    if format and format.text_test:
        return _without_columns(Layout(format.name), head, start, name, options)
    if not options.format and re.match(rb"(?:\xef\xbb\xbf)?\s*[\[{][ \r]*\n\s*[\[{\"]", body):
        raise InputError(
            f"{name} is one JSON document, not a record on each line. Convert it to JSON Lines, "
            "for example with `jq -c '.[]'`, or say --format lines."
        )
    if not whole and b"\n" in body:
        body = body[: body.rindex(b"\n") + 1]
    layout = _dialect(body, suffix, options.format)

    offsets, rows = [], []
    offset = start
    for record in layout.framing.split(body)[:_ROWS]:
        if not is_blank(record):
            offsets.append((offset, offset + len(record)))
            rows.append(layout.cells(record))
        offset += len(record)
    if not rows:
        if whole:
            raise InputError(f"{name} is empty: it holds no records.")
        return replace(layout, header_start=start, data_start=start)

    titles = _title_rows(rows, options.header) if layout.delimiter else 0
    header = options.header
    if header is None:
        unnamed = options.format == "lines" or layout.format == "jsonl"
        header = False if unnamed else _is_header(rows[titles:])
    if header is None and suffix == ".csv":
        raise InputError(
            f"Cannot tell whether the first row of {name} is a header: "
            f"{excerpt(without_line_end(head[slice(*offsets[0])]))}. Say --header or --no-header."
        )
    if header:
        top, end = offsets[titles]
        names = [cell.strip() for cell in rows[titles]]
        if rows[titles + 1 :] and {len(row) for row in rows[titles + 1 :]} == {len(names) + 1}:
            names.insert(0, "")  # R gives no title to its column of row names
        layout = replace(layout, header_start=top, data_start=end, names=names)
    else:
        names = _commented_names(head[:start], layout, len(rows[0]))
        layout = replace(layout, header_start=start, data_start=start, names=names)
    if options.group_by is None:
        return layout
    width = (len(layout.names) or len(rows[0])) if whole or b"\n" in body else None
    return replace(layout, group_column=column(options.group_by, layout, width, name, "--group-by"))


def _without_columns(
    layout: Layout, head: bytes, start: int, name: str, options: SplitOptions
) -> Layout:
    """For a format such as FASTA, whose records have a shape of their own."""
    format = layout.format
    if options.group_by or options.header:
        raise UsageError(
            f"{name} is {format.upper()}, which has no header or columns. "
            "If it is really a table, say which with --format."
        )
    first = head.find(layout.framing.marker, start)
    if first < 0 or head[start:first].removeprefix(BOM).strip():
        raise InputError(f"{name} does not begin with a {format.upper()} record.")
    start = max(start, head.rfind(b"\n", 0, first) + 1)  # past blank lines
    return Layout(format, header_start=start, data_start=start)


def column(wanted: str, layout: Layout, width: int | None, name: str, flag: str) -> int:
    """The index of a column that is given by its name, or by its number from 1."""
    if wanted.isascii() and wanted.isdigit():
        if int(wanted) >= 1 and (width is None or int(wanted) <= width):
            return int(wanted) - 1
        raise UsageError(f"{flag} {wanted}: the columns of {name} are numbered 1 to {width}.")
    if layout.names.count(wanted) == 1:
        return layout.names.index(wanted)
    if wanted in layout.names:
        raise UsageError(f"{flag} {wanted}: several columns of {name} are so named. Give a number.")
    if layout.names:
        raise UsageError(f"{flag} {wanted}: the columns of {name} are {', '.join(layout.names)}.")
    raise UsageError(f"{flag} {wanted}: {name} has no header. Give a number, or say --header.")


def _comments_end(head: bytes) -> int:
    """The end of the last comment above the first row."""
    end = offset = 0
    for line in Lines().split(head):
        offset += len(line)
        if COMMENT.match(line.removeprefix(BOM)) and line.endswith(b"\n"):
            end = offset
        elif not is_blank(line):
            break
    return end


def _commented_names(comments: bytes, layout: Layout, width: int) -> list[str]:
    """Column names from a last comment such as VCF's `#CHROM POS ...`."""
    if not comments or not layout.delimiter:
        return []
    names = [cell.strip("# ") for cell in layout.cells(Lines().split(comments)[-1])]
    return names if len(names) == width else []


def _dialect(body: bytes, suffix: str, forced: str | None) -> Layout:
    if forced in ("lines", "tsv", "jsonl"):
        return Layout(forced, "\t" if forced == "tsv" else None)
    if not forced and re.match(rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*"|\[\s*[-\d"\[{])', body):
        return Layout("jsonl")
    named_csv = forced == "csv" or suffix == ".csv"
    # A semicolon outranks a comma, which may then be a decimal mark; a tab outranks both.
    candidates = [
        Layout("csv" if named_csv else "tsv", "\t"),
        Layout("csv", ";"),
        Layout("csv", ","),
    ]
    scores = [_regularity(body, candidate) for candidate in candidates]
    if not named_csv and scores[0] >= 0.5:
        return candidates[0]
    best = candidates[scores.index(max(scores))]
    if named_csv:
        return best if max(scores) else candidates[-1]
    # Prose has commas too, so under another name only a regular table counts as CSV.
    regular = max(scores) >= 0.9 and best.framing.is_whole(body) and body.count(b"\n") > 1
    return best if regular else Layout("lines")


def _regularity(body: bytes, layout: Layout) -> float:
    """The share of rows that have the commonest number of cells, if that is above one."""
    records = [record for record in layout.framing.split(body)[:_ROWS] if not is_blank(record)]
    widths = Counter(len(layout.cells(record)) for record in records)
    return max((rows for width, rows in widths.items() if width > 1), default=0) / (
        len(records) or 1
    )


def _title_rows(rows: list[list[str]], header: bool | None) -> int:
    """How many rows stand above the header, being short or having at most one cell filled."""
    if header is False:
        return 0
    width = Counter(map(len, rows[::-1])).most_common(1)[0][0]
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        filled = sum(bool(cell.strip()) for cell in row)
        if (len(row) >= width and (filled > 1 or (not row[0].strip() and filled))) or width == 1:
            beneath = _is_header(rows[index:])
            if not index or beneath:
                return index
            if not header:
                return 0  # without a header beneath them, short rows are data to be looked at
            # The header itself can be one cell short, as R's is. No record must be taken for it.
            short = beneath is False or len(rows[index - 1]) == width - 1
            return index - 1 if short else index
    return 0


def _is_header(rows: list[list[str]]) -> bool | None:
    """Whether the first row holds names above numeric columns; None if it cannot be told."""
    names = numbers = 0
    for index, top in enumerate(cell.strip() for cell in rows[0]):
        below = [row[index].strip() for row in rows[1:] if index < len(row)]
        below = [cell for cell in below if cell.lower() not in MISSING]
        if _NUMBER.fullmatch(top):
            numbers += 1
        elif below and all(map(_NUMBER.fullmatch, below)) and top.lower() not in MISSING:
            names += 1
    return None if bool(names) == bool(numbers) else bool(names)
