"""Detect a text file's format, delimiter, header and leading comments from its first bytes.

Plain lines, TSV, CSV and JSON Lines can be told apart only by guessing. This module does the
guessing, so it is the one place that compares these formats by name.
"""

import re
from collections import Counter
from dataclasses import replace
from io import BytesIO

from gpushard.base import InputError, UsageError
from gpushard.base.console import excerpt
from gpushard.formats import format_table, header_guess, sam
from gpushard.formats.format_table import Format
from gpushard.formats.header_guess import Line
from gpushard.formats.text import BOM, COMMENT, Lines, check_text, is_blank, without_line_end
from gpushard.formats.text_layout import Layout
from gpushard.splitter.options import SplitOptions
from gpushard.splitter.text.file import TextFile

#: How much of a file is read at first to detect the layout.
HEAD_BYTES = 1 << 18
_PROBED_ROWS = 200
_SAM_PROBE_BYTES = 1024
#: The minimum regularity (see `_regularity`) at which text counts as TSV.
_MIN_TSV_REGULARITY = 0.5
#: The minimum regularity at which text counts as CSV, if the file's name does not say so.
_MIN_CSV_REGULARITY = 0.9

_JSON_DOCUMENT_START = re.compile(
    rb"""
    (?:\xef\xbb\xbf)? \s*  # an optional byte order mark
    [\[{] [ \r]* \n        # an opening bracket that is alone on its line
    \s* [\[{"]             # the first item or key
    """,
    re.VERBOSE,
)
_JSON_LINES_START = re.compile(
    rb"""
    (?:\xef\xbb\xbf)? \s*      # an optional byte order mark
    (?: \{ \s* "               # an object and its first key
      | \[ \s* [-\d"\[{]       # or an array and its first item
    )
    """,
    re.VERBOSE,
)


def detect_layout(head: bytes, file: TextFile, options: SplitOptions, *, is_whole: bool) -> Layout:
    """Return the layout of a file that begins with `head`.

    `is_whole` says that `head` is the entire file.
    """
    name = str(file)
    format_by_name = format_table.for_file_name(file.plain_name)
    check_text(head, name)
    every_line_is_record = options.format == "lines" and not options.header
    body_start = 0 if every_line_is_record else _end_of_comments(head)
    body = head[body_start:]
    if format := _sequence_format(body, format_by_name, options):
        return _sequence_layout(format.name, head, body_start, name, options)
    if not options.format and _JSON_DOCUMENT_START.match(body):
        raise InputError(
            f"{name} is one JSON document, not a record on each line. Convert it to JSON Lines, "
            "for example with `jq -c '.[]'`, or use --format lines."
        )
    if not is_whole and b"\n" in body:
        body = body[: body.rindex(b"\n") + 1]  # The last line is incomplete.
    is_named_csv = format_by_name.name == "csv"
    layout = _detect_dialect(body, options.format, is_named_csv=is_named_csv)
    layout = replace(
        layout, keep_blank=options.keep_blank_lines, header_start=body_start, data_start=body_start
    )
    rows = _parse_lines(layout, body, body_start, layout.framing, _PROBED_ROWS)
    if not rows:
        return layout
    first_row = rows[0]
    is_sam = sam.is_record(head[first_row.start : first_row.start + _SAM_PROBE_BYTES])
    if is_sam and not options.header and not every_line_is_record:
        # Mates and secondary alignments are consecutive, and share the read name in the first
        # column. A name of "*" means that the reads have no names.
        if first_row.cells[0] != "*":
            layout = replace(layout, group_column=0)
    else:
        comments = _parse_lines(layout, head[:body_start], 0, Lines())
        guess = header_guess.guess_top(
            comments,
            rows,
            layout.delimiter,
            header=_declared_header(layout, options),
            is_json=layout.format == "jsonl",
        )
        if not guess.is_certain and is_named_csv:
            shown = excerpt(without_line_end(head[first_row.start : first_row.stop]))
            raise InputError(
                f"Cannot tell whether the first row of {name} is a header: {shown}. "
                "Use --header or --no-header."
            )
        layout = replace(
            layout, header_start=guess.header_start, data_start=guess.data_start, names=guess.names
        )
    if options.group_by is None:
        return layout
    column_count = None
    if is_whole or b"\n" in body:  # Otherwise, not even the first row has been read in full.
        column_count = len(layout.names) or len(first_row.cells)
    return replace(layout, group_column=_group_column(options.group_by, layout, column_count, name))


def has_thin_header(head: bytes, layout: Layout) -> bool:
    """Return whether the evidence for the guessed header is weak."""
    return header_guess.has_weak_evidence([layout.names, *_first_records(head, layout)])


def may_have_numbered_header(head: bytes, layout: Layout) -> bool:
    """Return whether the first record could be a header whose column names are numbers."""
    if not layout.delimiter:
        return False
    rows = _first_records(head, layout)
    return bool(rows and header_guess.numbered_columns(rows))


def _declared_header(layout: Layout, options: SplitOptions) -> bool | None:
    """Return whether there is a header, or None if neither the flags nor the format settle it."""
    if options.header is None and (options.format == "lines" or layout.format == "jsonl"):
        return False
    return options.header


def _first_records(head: bytes, layout: Layout) -> list[list[str]]:
    """Return the cells of the first records. An incomplete line is used only if it is alone."""
    complete_lines = head[layout.data_start : head.rfind(b"\n") + 1]
    text = complete_lines or head[layout.data_start :]
    return [row.cells for row in _parse_lines(layout, text, 0, layout.framing, _PROBED_ROWS)]


def _parse_lines(
    layout: Layout, text: bytes, offset: int, framing: Lines, limit: int | None = None
) -> list[Line]:
    """Parse up to `limit` lines of text that begins at `offset`, and leave out blank lines."""
    lines = []
    for record in framing.split(text)[:limit]:
        if not is_blank(record):
            lines.append(Line(offset, offset + len(record), layout.cells(record)))
        offset += len(record)
    return lines


def _end_of_comments(head: bytes) -> int:
    """Return the offset after the comment lines at the top. Blank lines may lie between them."""
    comments_end = 0
    offset = 0
    for line in BytesIO(head):
        offset += len(line)
        if COMMENT.match(line.removeprefix(BOM)) and line.endswith(b"\n"):
            comments_end = offset
        elif not is_blank(line):
            break
    return comments_end


def _sequence_format(body: bytes, format_by_name: Format, options: SplitOptions) -> Format | None:
    """Return the format if it is one like FASTA or FASTQ, whose records have no columns.

    --format decides first, then the content. The file's name counts only if the text begins with
    the record marker of that format.
    """
    format = (
        format_table.find_by_name(options.format)
        if options.format
        else format_table.detect_in_text(body)
    )
    if format:
        return format if format.text_test else None
    if format_by_name.framing and format_by_name.text_test:
        marker = format_by_name.framing(None).marker
        if body.removeprefix(BOM).lstrip().startswith(marker):
            return format_by_name
    return None


def _sequence_layout(
    format: str, head: bytes, body_start: int, name: str, options: SplitOptions
) -> Layout:
    """Return the layout for a format such as FASTA. Reject the flags that apply only to tables."""
    if options.group_by or options.header or options.keep_blank_lines:
        raise UsageError(
            f"{name} is {format.upper()}, which has no header, columns or blank records. "
            "If it is really a table, give its format with --format."
        )
    if not head[body_start:].removeprefix(BOM).strip():
        return Layout(format, header_start=body_start, data_start=body_start)
    first_marker = head.find(Layout(format).framing.marker, body_start)
    if first_marker < 0 or head[body_start:first_marker].removeprefix(BOM).strip():
        raise InputError(f"{name} does not begin with a {format.upper()} record.")
    # Skip any blank lines before the first record.
    data_start = max(body_start, head.rfind(b"\n", 0, first_marker) + 1)
    return Layout(format, header_start=data_start, data_start=data_start)


def _group_column(column: str, layout: Layout, column_count: int | None, name: str) -> int:
    """Return the index of the --group-by column, which is given by name or by number from 1."""
    argument = f"--group-by {column}"
    if column.isascii() and column.isdigit():
        number = int(column)
        if number >= 1 and (column_count is None or number <= column_count):
            return number - 1
        raise UsageError(f"{argument}: the columns of {name} are numbered 1 to {column_count}.")
    if layout.names.count(column) == 1:
        return layout.names.index(column)
    if column in layout.names:
        raise UsageError(
            f"{argument}: several columns of {name} have that name. Give the column's number."
        )
    if layout.names:
        raise UsageError(f"{argument}: the columns of {name} are {', '.join(layout.names)}.")
    raise UsageError(
        f"{argument}: {name} has no header. Give the column's number, or add --header."
    )


def _detect_dialect(body: bytes, forced_format: str | None, *, is_named_csv: bool) -> Layout:
    """Return a layout that has only the format and the delimiter set."""
    if forced_format == "tsv":
        return Layout("tsv", "\t")
    if forced_format in ("lines", "jsonl"):
        return Layout(forced_format)
    if not forced_format and _JSON_LINES_START.match(body):
        return Layout("jsonl")
    is_csv = is_named_csv or forced_format == "csv"
    tabs = Layout("csv" if is_csv else "tsv", "\t")
    semicolons = Layout("csv", ";")
    commas = Layout("csv", ",")
    # A tie goes to the earlier candidate. Semicolons come before commas, because a table with
    # semicolons may use commas as decimal marks.
    scores = {layout: _regularity(body, layout) for layout in (tabs, semicolons, commas)}
    if not is_csv and scores[tabs] >= _MIN_TSV_REGULARITY:
        return tabs
    best = max(scores, key=lambda layout: scores[layout])
    if is_csv:
        return best if scores[best] > 0 else commas
    # Prose has commas too, so text that is not declared to be CSV must be a regular table.
    is_table = (
        scores[best] >= _MIN_CSV_REGULARITY
        and best.framing.is_whole(body)
        and body.count(b"\n") > 1
    )
    return best if is_table else Layout("lines")


def _regularity(body: bytes, layout: Layout) -> float:
    """Return the fraction of rows that have the most common width (number of cells).

    A width of 1 is never chosen as the most common width.
    """
    records = layout.framing.split(body)[:_PROBED_ROWS]
    widths = [len(layout.cells(record)) for record in records if not is_blank(record)]
    rows_by_width = Counter(width for width in widths if width > 1)
    if not rows_by_width:
        return 0.0
    return max(rows_by_width.values()) / len(widths)
