"""Decide which lines at the top of a text file are comments, titles or a header.

A line is set aside only if there is evidence that the line is not a record. If the evidence is
weak, the line stays a record. This module does no I/O.

Throughout, a "table" is a list of rows of cells, and "width" is the usual number of cells in a row.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from gpushard.formats.text import MISSING_VALUES, NUMBER

_MAX_TITLE_ROWS = 10
#: Columns beyond this number are not examined.
_MAX_COLUMNS = 2000
#: A whole number may be a column's name only if at least this many decimals are below it.
_MIN_DECIMALS = 3
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]{1,18}")
#: Matches the values that people write in a numeric column when they have no plain number.
_NUMBER_SUBSTITUTE = re.compile(
    r"(?i)"
    r"[<>~=≈≤≥±$€£(]+\s*[-+]?[\d.].*"  # a number after a symbol: <0.5, $12
    r"|[-+]?[\d.][\d.,:/' -]*(?:[%*+?)]+|\s[^\d\s]{1,4})?"  # 1,200.5, 12:30, 45%, 3 mg
    r"|n\.?[dtsa]\.?"  # n.d., NT
    r"|[<>]?(?:lo[dq]|lloq|bdl|bql)"  # a limit of detection: <LOD
    r"|fail(?:ed)?|missing|unknown|undetermined|pending|invalid|inactive|timeout|true|false"
    r"|[?*x-]+"  # ?, ***, --
    r"|#[a-z/0]+[!?]"  # a spreadsheet error: #DIV/0!
)
#: Matches a common name of a column, or a name in the style of a variable, such as x1 or read_id.
_COLUMN_NAME = re.compile(
    r"(?i)id|index|name|label|class|value|count|score|text|time|date|size|length|start|end|pos"
    r"|position|gene|sample|file|path|weight|age|year|price|target|[a-z]\d*|[a-z]\w*_\w+"
)


@dataclass(frozen=True)
class Line:
    """A line of the file, with the byte offsets at which the line starts and stops."""

    start: int
    stop: int
    cells: list[str]


@dataclass(frozen=True)
class FileTop:
    """The structure of the top of a file."""

    #: The byte offset of the header. Comments and titles come before this offset.
    header_start: int
    #: The byte offset of the first record. Equal to `header_start` if there is no header.
    data_start: int
    #: The names of the columns, if they are known.
    names: Sequence[str] = ()
    #: False if the first row was treated as a record, but might be a header.
    is_certain: bool = True


def guess_top(
    comments: list[Line],
    rows: list[Line],
    delimiter: str | None,
    *,
    header: bool | None,
    is_json: bool,
) -> FileTop:
    """Find the header and the first record of a file.

    Args:
        comments: The leading lines that begin like comments. Some may turn out to be records.
        rows: The first rows after `comments`. There must be at least one.
        delimiter: The separator between cells, or None for white space.
        header: Whether the user said that there is a header, or None if the user did not say.
        is_json: Whether the file is JSON Lines.
    """
    table = [row.cells for row in rows]
    # The rows are reversed so that a tie goes to the later rows.
    width, _ = Counter(map(len, reversed(table))).most_common(1)[0]
    if header:
        header_line = _locate_declared_header(comments, rows, width, delimiter)
        records = [row.cells for row in rows if row.start > header_line.start]
        return _top_with_header(header_line, records)

    is_prose = not delimiter and not is_json and _is_prose(table, width)
    if header is None and not is_prose:
        position = _detect_header_row(table, width, delimiter)
        if position is not None:
            return _top_with_header(rows[position], table[position + 1 :])

    # There is no header row. Keep as comments only the leading lines that cannot be records.
    if is_prose:
        comments = list(takewhile(lambda line: line.cells[0].startswith(("##", "#!")), comments))
    elif not is_json:
        comments = list(takewhile(lambda line: not _is_record(line.cells, table, width), comments))
    data_start = comments[-1].stop if comments else 0
    # The last comment may name the columns, as in "#chrom start end".
    names = _names_in_comment(comments[-1].cells) if comments and delimiter else []
    is_certain = header is not None or is_prose or is_header(table) is False
    return FileTop(data_start, data_start, names if len(names) == len(table[0]) else (), is_certain)


def is_header(rows: Sequence[Sequence[str]]) -> bool | None:
    """Return whether the first row is a header, or None if the evidence is absent or mixed.

    A word above a numeric column is evidence for a header. A number, or a cell that resembles the
    cells below it, is evidence for a record.
    """
    name_count = 0
    value_count = 0
    for column, cell in enumerate(_first_row(rows)):
        below = _cells_below(rows, column)
        if NUMBER.fullmatch(cell):
            value_count += 1
        elif cell.lower() in MISSING_VALUES or not below:
            continue
        elif all(map(NUMBER.fullmatch, below)):
            if len(cell) > 1 and _NUMBER_SUBSTITUTE.fullmatch(cell):
                value_count += 1
            else:
                name_count += 1
        elif _resembles_column(cell, below):
            value_count += 1
    if value_count and value_count == len(numbered_columns(rows)):
        return None  # All the cells that look like values may be numeric names.
    if name_count and not value_count:
        return True
    if value_count and not name_count:
        return False
    return None


def numbered_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    """Return the columns whose first cell may be a numeric name, as in pandas' default 0, 1, 2.

    A numeric name is a whole number with only decimals below it. The names must increase from left
    to right. One column alone is not evidence, so the result has at least two columns or none.
    """
    columns = []
    for column, cell in enumerate(_first_row(rows)):
        if not _WHOLE_NUMBER.fullmatch(cell):
            continue
        below = _cells_below(rows, column)
        if len(below) >= _MIN_DECIMALS and all(map(_is_decimal, below)):
            columns.append(column)
    numbers = [int(rows[0][column]) for column in columns]
    are_increasing = numbers == sorted(set(numbers))
    return columns if len(columns) > 1 and are_increasing else []


def has_weak_evidence(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the evidence that the first row is a header is weak.

    The evidence is weak if few distinct words are above numeric columns, and no cell is a common
    name of a column. The row may then be a record that has a word in place of a number.
    """
    first_row = _first_row(rows)
    if any(map(_COLUMN_NAME.fullmatch, first_row)):
        return False
    words = set()
    for column, cell in enumerate(first_row):
        single_column = [row[column : column + 1] for row in rows]
        if is_header(single_column):
            words.add(cell)
    words_needed = 3 if len(first_row) >= 3 else 2
    return len(words) < words_needed


def _first_row(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the stripped cells of the first row, up to `_MAX_COLUMNS`."""
    return [cell.strip() for cell in rows[0][:_MAX_COLUMNS]]


def _cells_below(rows: Sequence[Sequence[str]], column: int) -> list[str]:
    """Return a column's cells below the first row, omitting missing values."""
    cells = (row[column].strip() for row in rows[1:] if column < len(row))
    return [cell for cell in cells if cell.lower() not in MISSING_VALUES]


def _is_decimal(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell)) and not _WHOLE_NUMBER.fullmatch(cell)


def _resembles_column(cell: str, below: Sequence[str]) -> bool:
    """Return whether a cell looks like one more value of the column below it.

    Either the cell recurs in a column that has repeated values, or the cell differs only in its
    digits from at least half of the column, as img2.png does from img3.png.
    """
    if cell in below and len(set(below)) < len(below):
        return True
    if not re.search(r"\d", cell):
        return False
    pattern = re.sub(r"\d+", "0", cell)
    matches = sum(re.sub(r"\d+", "0", other) == pattern for other in below)
    return 2 * matches >= len(below)


def _is_prose(table: list[list[str]], width: int) -> bool:
    """Return whether lines that were split at white space are sentences rather than a table.

    Sentences consist mostly of words, and differ in length.
    """
    cells = [cell for row in table for cell in row[:_MAX_COLUMNS]]
    number_count = sum(1 for cell in cells if NUMBER.fullmatch(cell))
    cells_below_first_row = len(cells) - len(table[0])
    if 2 * number_count > cells_below_first_row:
        return False
    if any(len(row) != width for row in table[1:]):
        return True
    return len(table[0]) not in (width, width - 1)  # R writes a header that is one cell short


def _is_record(cells: list[str], table: list[list[str]], width: int) -> bool:
    """Return whether a line that begins like a comment is a record, such as #ff0000 or #metoo."""
    first_cell = cells[0].strip()
    if len(cells) != width or first_cell == "#" or first_cell.startswith(("# ", "##", "#!", "@")):
        return False
    if width == 1 or any(row[0].startswith("#") and len(row) == width for row in table):
        return True
    verdict = is_header([cells, *table])
    if verdict is None:
        return bool(re.search(r"\d", "".join(cells)))
    return not verdict


def _detect_header_row(table: list[list[str]], width: int, delimiter: str | None) -> int | None:
    """Return the position of the header row, or None if no row is clearly a header."""
    position = _first_full_row(table, width) if delimiter else 0
    records = table[position + 1 :]
    if is_header(table[position:]) and all(_is_title(row, records) for row in table[:position]):
        return position
    # R does not name its column of row names, so R's header is one cell short.
    first_row, *other_rows = table
    is_one_short = len(first_row) > 1 and len(first_row) == width - 1
    padded_row = ["", *first_row]
    if is_one_short and _is_title(first_row, other_rows) and is_header([padded_row, *other_rows]):
        return 0
    return None


def _first_full_row(table: list[list[str]], width: int) -> int:
    """Return the position of the first row that cannot be a title, or 0 if none is near the top.

    A row may be a title if it has too few cells, or if no cell after the first is filled.
    """
    if width == 1:
        return 0
    for position, row in enumerate(table[: _MAX_TITLE_ROWS + 1]):
        if len(row) >= width and any(cell.strip() for cell in row[1:]):
            return position
    return 0


def _is_title(row: list[str], records: list[list[str]]) -> bool:
    """Return whether a short row is a title: its first cell is unlike the records' first cells."""
    first_cells = [record[0].strip() for record in records]
    return not _resembles_column(row[0].strip(), first_cells)


def _locate_declared_header(
    comments: list[Line], rows: list[Line], width: int, delimiter: str | None
) -> Line:
    """Return the header line, when the user has said that there is a header.

    The header is usually the first full row. If that row does not clearly look like a header, the
    short row or comment above it is chosen instead, provided that it could be a header.
    """
    table = [row.cells for row in rows]
    position = _first_full_row(table, width) if delimiter else 0
    full_row = rows[position]
    verdict = is_header(table[position:])
    if verdict:
        return full_row
    if position > 0:
        short_row = rows[position - 1]
        if _can_short_row_be_header(short_row, full_row, width, above_record=verdict is False):
            return short_row
    elif comments:
        comment = comments[-1]
        if _can_comment_be_header(comment, width, delimiter, above_record=verdict is False):
            return comment
    return full_row


def _can_short_row_be_header(row: Line, next_row: Line, width: int, *, above_record: bool) -> bool:
    """Return whether a row with few filled cells is a header rather than a title.

    `above_record` says that `next_row` is clearly a record.
    """
    names = [cell.strip() for cell in row.cells if cell.strip()]
    if len(names) != 1:
        return len(names) > 1
    has_blank_line_below = row.stop < next_row.start
    is_title = " " in names[0] or len(row.cells) > 1 or has_blank_line_below
    return not is_title and (above_record or width == 2)


def _can_comment_be_header(
    comment: Line, width: int, delimiter: str | None, *, above_record: bool
) -> bool:
    """Return whether a comment holds the names of the columns rather than a sentence.

    `above_record` says that the next row is clearly a record.
    """
    if comment.cells[0].startswith("##"):
        return False
    names = [name.strip() for name in _names_in_comment(comment.cells) if name.strip()]
    has_spaces = any(" " in name for name in names)
    if has_spaces and len(names) == 1:
        return False
    if has_spaces and delimiter != "\t" and not above_record:
        return False
    if len(names) == width:
        return True
    return len(names) > 1 and (above_record or len(names) == width - 1)


def _top_with_header(header: Line, records: list[list[str]]) -> FileTop:
    if header.cells[0].startswith("#"):
        names = _names_in_comment(header.cells)
    else:
        names = [cell.strip() for cell in header.cells]
    if records and all(len(record) == len(names) + 1 for record in records):
        names.insert(0, "")  # the unnamed column of R's row names
    return FileTop(header.start, header.stop, names)


def _names_in_comment(cells: list[str]) -> list[str]:
    """Return the column names in a line that begins with #, such as VCF's `#CHROM POS ...`."""
    names = [cell.strip("# ") for cell in cells]
    if cells[0] == "#" and len(cells) > 1:
        return names[1:]
    return names
