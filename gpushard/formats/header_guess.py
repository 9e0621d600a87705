"""Tell which lines at the top of a text file are comments, titles and a header. No I/O.

A line is set aside only on evidence that it is no record. Where that is thin, it stays a record.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from gpushard.formats.text import MISSING, NUMBER

_MAX_TITLE_ROWS = 10
_MAX_COLUMNS = 2000  # that are looked at
_FEWEST_DECIMALS = 3  # below a whole number, for that to stand out
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}")
#: What people write in a column of numbers where they have none to give.
_NO_NUMBER = re.compile(
    r"(?i)[<>~=≈≤≥±$€£(]+\s*[-+]?[\d.].*|[-+]?[\d.][\d.,:/' -]*(?:[%*+?)]+|\s[^\d\s]{1,4})?"
    r"|n\.?[dtsa]\.?|[<>]?(?:lo[dq]|lloq|bdl|bql)|fail(?:ed)?|missing|unknown|undetermined|pending"
    r"|invalid|inactive|timeout|true|false|[?*x-]+|#[a-z/0]+[!?]"
)
#: A word that columns are often called, or one that is spelled as a program's variable is.
_COLUMN_NAME = re.compile(
    r"(?i)id|index|name|label|class|value|count|score|text|time|date|size|length|start|end|pos"
    r"|position|gene|sample|file|path|weight|age|year|price|target|[a-z]\d*|[a-z]\w*_\w+"
)


@dataclass(frozen=True)
class Line:
    start: int
    stop: int
    cells: list[str]


@dataclass(frozen=True)
class Top:
    """Comments and titles come before `header_start`, and a header between it and `data_start`."""

    header_start: int
    data_start: int
    names: Sequence[str] = ()
    sure: bool = True  # False if the first row might be a header after all


def guess(
    comments: list[Line],
    rows: list[Line],
    header: bool | None,
    delimiter: str | None,
    *,
    is_json: bool,
) -> Top:
    """`comments` are the leading lines that begin like one. `header` is what the user said."""
    table = [row.cells for row in rows]
    width = Counter(map(len, table[::-1])).most_common(1)[0][0]
    if header:
        line = _named_header(comments, rows, width, delimiter)
        return _headed(line, [row.cells for row in rows if row.start > line.start])
    is_prose = not delimiter and not is_json and _is_prose(table, width)
    if header is None and not is_prose:
        at = _first_full_row(table, width) if delimiter else 0
        if is_header(table[at:]) and all(_is_title(row, table[at + 1 :]) for row in table[:at]):
            return _headed(rows[at], table[at + 1 :])
        # R gives no title to its column of row names, so its header is one cell short.
        is_short = 1 < len(table[0]) == width - 1 and _is_title(table[0], table[1:])
        if is_short and is_header([["", *table[0]], *table[1:]]):
            return _headed(rows[0], table[1:])
    if is_prose:
        comments = list(takewhile(lambda line: line.cells[0].startswith(("##", "#!")), comments))
    elif not is_json:
        comments = list(takewhile(lambda line: not _is_record(line.cells, table, width), comments))
    start = comments[-1].stop if comments else 0
    names = _names(comments[-1].cells) if comments and delimiter else []
    sure = header is not None or is_prose or is_header(table) is False
    return Top(start, start, names if len(names) == len(table[0]) else (), sure)


def is_header(rows: Sequence[Sequence[str]]) -> bool | None:
    """Whether the first row holds names above numeric columns; None if it cannot be told."""
    names = values = 0
    for index, top in enumerate(cell.strip() for cell in rows[0][:_MAX_COLUMNS]):
        below = _cells_below(rows, index)
        if NUMBER.fullmatch(top):
            values += 1
        elif top.lower() in MISSING or not below:
            continue
        elif all(map(NUMBER.fullmatch, below)):
            is_value = len(top) > 1 and _NO_NUMBER.fullmatch(top)
            names, values = names + (not is_value), values + bool(is_value)
        else:
            values += _is_like(top, below)
    if values and values == len(numbered_columns(rows)):
        return None  # the only cells that look like values may be names too
    return None if bool(names) == bool(values) else bool(names)


def numbered_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    """Return the columns that may be named by rising whole numbers, as pandas names an array's.

    Such a name stands above decimals only. One of them alone is no evidence.
    """
    found = []
    for index, top in enumerate(cell.strip() for cell in rows[0][:_MAX_COLUMNS]):
        if not _WHOLE.fullmatch(top):
            continue
        below = _cells_below(rows, index)
        are_decimals = all(NUMBER.fullmatch(cell) and not _WHOLE.fullmatch(cell) for cell in below)
        if are_decimals and len(below) >= _FEWEST_DECIMALS:
            found.append(index)
    numbers = [int(rows[0][index]) for index in found]
    return found if len(found) > 1 and numbers == sorted(set(numbers)) else []


def is_thin(rows: Sequence[Sequence[str]]) -> bool:
    """Whether a first row that is taken for a header may well be a record with a word in it.

    That is so if few different words stand above numbers, and none is a usual name of a column.
    """
    top = [cell.strip() for cell in rows[0][:_MAX_COLUMNS]]
    if any(map(_COLUMN_NAME.fullmatch, top)):
        return False
    columns = ([row[at : at + 1] for row in rows] for at in range(len(top)))
    words = {top[at] for at, column in enumerate(columns) if is_header(column)}
    return len(words) < 2 or len(words) < min(3, len(top))


def _cells_below(rows: Sequence[Sequence[str]], column: int) -> list[str]:
    """Return a column's cells below the first row, without those that are missing."""
    cells = (row[column].strip() for row in rows[1:] if column < len(row))
    return [cell for cell in cells if cell.lower() not in MISSING]


def _is_like(top: str, below: Sequence[str]) -> bool:
    """Whether a cell looks like one more of its column: img2.png above img3.png, or a repeat."""
    if below.count(top) and len(set(below)) < len(below):
        return True
    shape = re.sub(r"\d+", "0", top)
    alike = sum(re.sub(r"\d+", "0", cell) == shape for cell in below)
    return bool(re.search(r"\d", top)) and 2 * alike >= len(below)


def _is_prose(table: list[list[str]], width: int) -> bool:
    """Lines of words, unlike a table with spaces between its cells, differ in length."""
    words = [cell for row in table for cell in row[:_MAX_COLUMNS]]
    if 2 * sum(map(bool, map(NUMBER.fullmatch, words))) > len(words) - len(table[0]):
        return False
    # R leaves its header one cell short.
    return any(len(row) != width for row in table[1:]) or len(table[0]) not in (width, width - 1)


def _is_record(cells: list[str], table: list[list[str]], width: int) -> bool:
    """Whether a line that begins with # is one more row of the table, as #ff0000 or #metoo is."""
    first = cells[0].strip()
    if len(cells) != width or first == "#" or first.startswith(("##", "#!", "@")):
        return False
    if width == 1 or any(row[0].startswith("#") and len(row) == width for row in table):
        return not first.startswith("# ")
    verdict = is_header([cells, *table])
    if verdict is None:
        return not first.startswith("# ") and bool(re.search(r"\d", "".join(cells)))
    return not verdict and not first.startswith("# ")


def _first_full_row(table: list[list[str]], width: int) -> int:
    """Rows above it may be titles: they are short, or have at most one cell filled."""
    for index, row in enumerate(table[: _MAX_TITLE_ROWS + 1]):
        filled = sum(bool(cell.strip()) for cell in row)
        if (len(row) >= width and (filled > 1 or (not row[0].strip() and filled))) or width == 1:
            return index
    return 0


def _is_title(row: list[str], below: list[list[str]]) -> bool:
    """A short row is a record after all if its first cell is like those of the records."""
    return not _is_like(row[0].strip(), [other[0].strip() for other in below])


def _named_header(
    comments: list[Line], rows: list[Line], width: int, delimiter: str | None
) -> Line:
    """The user has said that there is a header. It may be short, or begin with #."""
    table = [row.cells for row in rows]
    at = _first_full_row(table, width) if delimiter else 0
    verdict = is_header(table[at:])
    above = rows[at - 1] if at else comments[-1] if comments else None
    if verdict or above is None:
        return rows[at]
    cells = [cell for cell in (_names(above.cells) if not at else above.cells) if cell.strip()]
    has_spaces = any(" " in cell.strip() for cell in cells)
    if at:
        is_sentence = len(cells) < 2 and (
            has_spaces or len(above.cells) > 1 or above.stop < rows[at].start
        )
        fits = cells and not is_sentence and (verdict is False or len(cells) > 1 or width == 2)
        return above if fits else rows[at]
    is_sentence = above.cells[0].startswith("##") or (
        has_spaces and delimiter != "\t" and verdict is None
    )
    is_sentence = is_sentence or (len(cells) == 1 and has_spaces)
    fits = len(cells) == width or (len(cells) > 1 and (verdict is False or len(cells) == width - 1))
    return above if fits and not is_sentence else rows[at]


def _headed(line: Line, below: list[list[str]]) -> Top:
    names = (
        _names(line.cells)
        if line.cells[0].startswith("#")
        else [cell.strip() for cell in line.cells]
    )
    if below and {len(row) for row in below} == {len(names) + 1}:
        names.insert(0, "")  # for R's row names
    return Top(line.start, line.stop, names)


def _names(cells: list[str]) -> list[str]:
    """The names in a line that begins with #, such as VCF's `#CHROM POS ...`."""
    names = [cell.strip("# ") for cell in cells]
    return names[1:] if cells[0] == "#" and len(cells) > 1 else names
