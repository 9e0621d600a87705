"""Work out from the top of a text file what its delimiter, header and leading lines are.

This is the module of the formats that only a guess can tell apart: lines, TSV, CSV and JSON Lines.
"""

import re
from collections import Counter
from dataclasses import replace
from io import BytesIO

from gpushard.base import InputError, UsageError
from gpushard.base.console import excerpt
from gpushard.formats import format_table, header_guess, sam
from gpushard.formats.header_guess import Line
from gpushard.formats.text import BOM, COMMENT, Lines, check_text, is_blank, without_line_end
from gpushard.formats.text_layout import Layout
from gpushard.splitter.options import SplitOptions
from gpushard.splitter.text.file import TextFile

HEAD_BYTES = 1 << 18
_ROWS = 200


def detect(head: bytes, file: TextFile, options: SplitOptions, *, whole: bool) -> Layout:
    """`head` is the start of the file, and all of it if `whole`."""
    name, by_name = str(file), format_table.for_name(file.plain_name)
    check_text(head, name)
    plain_lines = options.format == "lines" and not options.header
    start = 0 if plain_lines else _comments_end(head)
    body = head[start:]
    format = format_table.named(options.format) if options.format else format_table.of_text(body)
    if not format and by_name.framing and by_name.text_test:
        marker = by_name.framing(None).marker
        format = by_name if body.removeprefix(BOM).lstrip().startswith(marker) else None
    if format and format.text_test:
        return _without_columns(Layout(format.name), head, start, name, options)
    if not options.format and re.match(rb"(?:\xef\xbb\xbf)?\s*[\[{][ \r]*\n\s*[\[{\"]", body):
        raise InputError(
            f"{name} is one JSON document, not a record on each line. Convert it to JSON Lines, "
            "for example with `jq -c '.[]'`, or say --format lines."
        )
    if not whole and b"\n" in body:
        body = body[: body.rindex(b"\n") + 1]
    named_csv = by_name.name == "csv"
    layout = replace(_dialect(body, named_csv, options.format), keep_blank=options.keep_blank_lines)
    comments, rows = (
        _lines(layout, head[:start], 0, Lines()),
        _lines(layout, body, start, layout.framing, _ROWS),
    )
    if not rows:
        return replace(layout, header_start=start, data_start=start)
    if (
        sam.is_record(head[rows[0].start : rows[0].start + 1024])
        and not options.header
        and not plain_lines
    ):
        # Mates and secondary alignments follow each other under one name, in the first column.
        layout = replace(layout, header_start=start, data_start=start)
        layout = layout if rows[0].cells[0] == "*" else replace(layout, group_column=0)
    else:
        unnamed = options.format == "lines" or layout.format == "jsonl"
        header = False if unnamed and options.header is None else options.header
        top = header_guess.guess(
            comments, rows, header, layout.delimiter, is_json=layout.format == "jsonl"
        )
        if not top.sure and named_csv:
            shown = excerpt(without_line_end(head[rows[0].start : rows[0].stop]))
            raise InputError(
                f"Cannot tell whether the first row of {name} is a header: {shown}. "
                "Say --header or --no-header."
            )
        layout = replace(
            layout, header_start=top.header_start, data_start=top.data_start, names=top.names
        )
    if options.group_by is None:
        return layout
    width = (len(layout.names) or len(rows[0].cells)) if whole or b"\n" in body else None
    return replace(layout, group_column=column(options.group_by, layout, width, name, "--group-by"))


def has_thin_header(head: bytes, layout: Layout) -> bool:
    """Whether the header that was guessed rests on thin evidence."""
    return header_guess.is_thin([layout.names, *_first_records(head, layout)])


def may_have_numbered_header(head: bytes, layout: Layout) -> bool:
    """Whether the first record may be a header whose names are numbers."""
    rows = _first_records(head, layout) if layout.delimiter else []
    return bool(rows and header_guess.numbered_columns(rows))


def _first_records(head: bytes, layout: Layout) -> list[list[str]]:
    body = head[layout.data_start : head.rfind(b"\n") + 1]
    rows = _lines(layout, body or head[layout.data_start :], 0, layout.framing, _ROWS)
    return [row.cells for row in rows]


def _lines(
    layout: Layout, text: bytes, offset: int, framing: Lines, most: int | None = None
) -> list[Line]:
    """The lines that are not blank, of some text that begins at `offset`."""
    found = []
    for record in framing.split(text)[:most]:
        if not is_blank(record):
            found.append(Line(offset, offset + len(record), layout.cells(record)))
        offset += len(record)
    return found


def _comments_end(head: bytes) -> int:
    """The end of the last line that looks like a comment, above the first that does not."""
    end = offset = 0
    for line in BytesIO(head):
        offset += len(line)
        if COMMENT.match(line.removeprefix(BOM)) and line.endswith(b"\n"):
            end = offset
        elif not is_blank(line):
            break
    return end


def _without_columns(
    layout: Layout, head: bytes, start: int, name: str, options: SplitOptions
) -> Layout:
    """For a format such as FASTA, whose records have a shape of their own."""
    format = layout.format
    if options.group_by or options.header or options.keep_blank_lines:
        raise UsageError(
            f"{name} is {format.upper()}, which has no header, columns or blank records. "
            "If it is really a table, say which with --format."
        )
    if not head[start:].removeprefix(BOM).strip():
        return Layout(format, header_start=start, data_start=start)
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


def _dialect(body: bytes, named_csv: bool, forced: str | None) -> Layout:
    if forced in ("lines", "tsv", "jsonl"):
        return Layout(forced, "\t" if forced == "tsv" else None)
    if not forced and re.match(rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*"|\[\s*[-\d"\[{])', body):
        return Layout("jsonl")
    named_csv = named_csv or forced == "csv"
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
