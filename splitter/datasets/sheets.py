"""Read a sample sheet: a CSV or TSV file with each sample's name, path and other cells."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpushard.base import InputError, UsageError, console
from gpushard.base.remote import files, urls
from gpushard.formats import format_table
from gpushard.formats.text import check_text
from gpushard.job.sheet_rows import Row, column_name
from gpushard.splitter.input_names import NamedInput, resolve_inputs

#: The titles that the column of names may have. The first wins if there are several.
_NAME_TITLES = ("name", "sample", "sample_id", "sample_name")
_PATH_TITLES = ("path", "input", "file")
_SECOND_PATH_TITLES = ("path2", "input2", "file2")
_DELIMITERS = ",;\t"
#: The first line with which Excel can be told the delimiter.
_DELIMITER_LINE = re.compile(r'"?sep=(?P<delimiter>[,;\t])"?\r?\n')
#: Where spreadsheets separate cells with semicolons, 1.200 usually means 1200.
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_LINE_END = re.compile(r"[\r\n]")
_MAX_BYTES = 1 << 27
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class SheetSample:
    """One row of a sheet."""

    name: str
    inputs: list[NamedInput]
    row: Row
    #: The cells of the columns that hold neither the name nor a path of the input.
    other_cells: Sequence[str]


def read(sheet: NamedInput, outputs: Collection[str], *, paired: bool) -> list[SheetSample]:
    """Return a sheet's samples in order. Raise InputError, with the line, for any doubtful row.

    A pattern in a cell does not match `outputs`.
    """
    rows = dict(_rows(sheet))
    if not rows:
        raise InputError(f"The sheet {sheet} is empty: it has no row below its titles.")
    columns = list(next(iter(rows.values())))
    name_column = _choose_column(sheet, columns, _NAME_TITLES)
    path_columns = [_choose_column(sheet, columns, _PATH_TITLES)]
    if paired:
        path_columns.append(_choose_column(sheet, columns, _SECOND_PATH_TITLES))
    elif unused := set(columns).intersection(_SECOND_PATH_TITLES):
        console.warn(
            f"the files in the column {min(unused)} of {sheet} are no inputs without --paired."
        )
    line_by_name: dict[str, int] = {}
    for line, row in rows.items():
        _check_name(f"{sheet}, line {line:,}", row[name_column])
        if (first_line := line_by_name.setdefault(row[name_column], line)) != line:
            raise InputError(
                f"{sheet}, lines {first_line:,} and {line:,}: the sample {row[name_column]} has "
                "two rows. To give a sample several files, put a pattern or a folder into one row."
            )

    def sample_of(line: int) -> SheetSample:
        row = rows[line]
        inputs = []
        for column in path_columns:
            found = _resolve(sheet, f"{sheet}, line {line:,}", column, row[column], outputs)
            if paired and len(found) > 1:
                raise InputError(
                    f"{sheet}, line {line:,}: with --paired, {column} must be one input."
                )
            inputs += found
        own_columns = (name_column, *path_columns)
        other_cells = [cell for column, cell in row.items() if column not in own_columns]
        return SheetSample(row[name_column], inputs, row, other_cells)

    are_remote = any(urls.is_url(row[path_columns[0]]) for row in rows.values())
    return list(files.map_files(sample_of, list(rows), are_remote=are_remote))


def _rows(sheet: NamedInput) -> Iterator[tuple[int, Row]]:
    """Yield each row that is not empty, with the number of the line on which it ends."""
    lines = _lines_of_cells(sheet)
    _, titles = next(lines, (0, []))
    columns = list(map(column_name, titles))
    for position, column in enumerate(columns):
        if column and column in columns[:position]:
            raise InputError(f"{sheet} has two columns called {column}. Rename one of them.")
    titled_count = max((number for number, column in enumerate(columns, 1) if column), default=0)
    for line, cells in lines:
        if len(cells) < titled_count or any(cells[len(columns) :]):
            raise InputError(
                f"{sheet}, line {line:,} has {console.count(len(cells), 'cell')}, but the sheet "
                f"has {console.count(titled_count, 'column')}. Put a cell that holds the delimiter "
                "in quotes."
            )
        if any(_holds_a_row(cell, columns) for cell in cells):
            raise InputError(
                f"{sheet}, line {line:,} ends a quoted cell that seems to hold another row. Remove "
                "any stray quotes, such as ditto marks."
            )
        if any(urls.without_credentials(cell) != cell for cell in cells):
            raise InputError(
                f"{sheet}, line {line:,} has a URL with a password or a query, which would be "
                "saved in the job. Leave that out."
            )
        pairs = zip(columns, cells, strict=False)
        yield line, {column: cell.strip() for column, cell in pairs if column}


def _holds_a_row(cell: str, columns: Sequence[str]) -> bool:
    """Return whether a line of a cell has the sheet's columns, with a path that has no spaces."""
    position = next((n for n, column in enumerate(columns) if column in _PATH_TITLES), 0)
    lines = cell.splitlines()
    if len(lines) < 2:
        return False
    for line in lines:
        for delimiter in _DELIMITERS:
            cells = line.split(delimiter)
            if len(cells) > max(1, position) and re.fullmatch(r"\S+", cells[position]):
                return True
    return False


def _lines_of_cells(sheet: NamedInput) -> Iterator[tuple[int, list[str]]]:
    text = _read_text(sheet)
    skipped_lines = 0
    if match := _DELIMITER_LINE.match(text):
        delimiter = match["delimiter"]
        text = text[match.end() :]
        skipped_lines = 1
    else:
        delimiter = _choose_delimiter(text)
    reader = _open_reader(text, delimiter)
    try:
        for cells in reader:
            # A cell of several lines stays whole, for `_holds_a_row`.
            cells = [cell if _LINE_END.search(cell) else cell.strip() for cell in cells]
            if delimiter == ";" and (doubtful := next(filter(_THOUSANDS.fullmatch, cells), None)):
                console.warn(
                    f"{sheet}, line {skipped_lines + reader.line_num:,}: {doubtful} is passed on "
                    "as it is. If the point separates thousands, remove it."
                )
            if any(cells):
                yield skipped_lines + reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"{sheet}, line {skipped_lines + reader.line_num:,}: a cell's quotes are wrong "
            f"({error}). Save the sheet as CSV again."
        ) from None


def _open_reader(text: str, delimiter: str) -> Any:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _read_text(sheet: NamedInput) -> str:
    if sheet.kind != "file" or sheet.remote:
        raise UsageError(f"--sheet takes a CSV or TSV file on a disk, which {sheet} is not.")
    if sheet.path.stat().st_size > _MAX_BYTES:
        raise InputError(f"The sheet {sheet} is larger than {console.size(_MAX_BYTES)}.")
    if format := format_table.detect_file(sheet.path):
        raise InputError(f"The sheet {sheet} is {format.name.upper()}. Save it as CSV UTF-8.")
    data = sheet.path.read_bytes()
    check_text(data.replace(b"\r", b"\n"), str(sheet))  # The csv module accepts CR alone.
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(data[: error.start + 1].splitlines())
        raise InputError(
            f"{sheet}, line {line:,}: the text is not UTF-8. Save the sheet as CSV UTF-8."
        ) from None


def _choose_delimiter(text: str) -> str:
    """Return the delimiter with which the first row has a title for the paths."""
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            rows = (
                cells for cells in _open_reader(text, delimiter) if any(map(column_name, cells))
            )
            if set(map(column_name, next(rows, ()))).intersection(_PATH_TITLES):
                return delimiter
    return max(_DELIMITERS, key=text.lstrip().partition("\n")[0].count)


def _choose_column(sheet: NamedInput, columns: Sequence[str], titles: Sequence[str]) -> str:
    present = [title for title in titles if title in columns]
    if not present:
        raise InputError(
            f"The sheet {sheet} needs a column called {' or '.join(titles)}. Its first row has "
            f"{console.excerpt(', '.join(columns), 200)}."
        )
    if len(present) > 1 and present[0] != titles[0]:
        raise InputError(
            f"The sheet {sheet} has the columns {' and '.join(present)}. Call the one that "
            f"gpushard should use {titles[0]}."
        )
    return present[0]


def _check_name(place: str, name: str) -> None:
    """Reject a name that cannot be part of an output's file name, or is likely no sample's."""
    if not name.strip(".") or "/" in name or _CONTROL_CHARACTER.search(name):
        raise InputError(
            f"{place}: {console.excerpt(name)} cannot be a sample's name, which must be one line "
            "of text without a slash."
        )
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        raise InputError(f"{place}: {name!a} needs a UTF-8 locale, such as LANG=C.UTF-8.") from None
    if name.startswith("#"):
        raise InputError(f"{place}: a sheet has no comments, so remove the row or the #.")


def _resolve(
    sheet: NamedInput, place: str, column: str, cell: str, outputs: Collection[str]
) -> list[NamedInput]:
    """Return the inputs that a cell names. A relative path begins at the sheet's folder."""
    if not cell:
        raise InputError(f"{place}: the cell for {column} is empty.")
    try:
        inputs = resolve_inputs([os.path.expanduser(cell)], str(sheet.path.parent), outputs)
    except UsageError as error:
        raise InputError(f"{place}: {error}") from None
    if any(named.kind == "pipe" for named in inputs):
        raise InputError(f"{place}: {cell} is a pipe, which a sample cannot be.")
    return inputs
