"""Store results that have no column names as a table: a line, a value or a tuple for each record.

Such a "row table" has one column for each position in the tuples. A line or a single value is
stored in the first column. An extra last column holds the kind of each row, which is either the
length of the row's tuple or a negative `RowKind`.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import zip_longest
from typing import Any

import numpy as np

from gpushard.formats import arrow, mixed_columns, python_values, result_tables
from gpushard.formats.arrow import NamedArray, NumpyArray, Table
from gpushard.formats.result_tables import ValueSource
from gpushard.formats.text import Lines, record_blocks

#: The stored name of a column of values that are not in tuples. The merge chooses the final name,
#: because that name depends on the other batches.
LONE_VALUE_COLUMN = "gpushard.value"
_KINDS_COLUMN = "gpushard.row"


class RowKind(IntEnum):
    """The kind of a row that is not a tuple."""

    LINE = -1
    VALUE = -2
    NONE = -3


class VerbatimCell(str):
    """A cell from a whole line of TSV. The cell already has any quotes that it needs."""


def build_row_table(rows: Sequence[object], *convert: python_values.Convert) -> Table:
    """Build a row table. A row is a line if its type is exactly `str` or `bytes`.

    `convert` is at most one function, which converts values of unsupported types.
    """
    row_kinds = np.fromiter(map(_kind_of, rows), np.int32, len(rows))
    values_by_position: Iterable[Sequence[object]]
    has_tuples = (row_kinds >= 0).any()
    if has_tuples:
        tuples = [row if type(row) is tuple else (row,) for row in rows]
        values_by_position = zip_longest(*tuples)
    elif (row_kinds != RowKind.NONE).any():
        values_by_position = [rows]
    else:
        values_by_position = []
    columns = []
    for position, cells in enumerate(values_by_position):
        is_verbatim = all(type(cell) is VerbatimCell for cell in cells if cell is not None)
        array = python_values.column_from_values(cells, *convert)
        name = f"output_{position}"
        columns.append(
            result_tables.build_column(name, array, ValueSource.VALUES, is_verbatim=is_verbatim)
        )
    kinds_array = arrow.from_numpy(row_kinds)
    columns.append(result_tables.build_column(_KINDS_COLUMN, kinds_array, ValueSource.VALUES))
    return arrow.build_table(columns, len(rows))


def _kind_of(row: object) -> int:
    if type(row) is tuple:
        return len(row)
    if type(row) is str or type(row) is bytes:
        return RowKind.LINE
    return RowKind.NONE if row is None else RowKind.VALUE


def split_lines(chunks: Iterator[bytes]) -> Iterator[list[str]]:
    """Yield the lines of a text without their line ends, as one list for each block."""
    for block in record_blocks(lambda _: next(chunks, b""), Lines()):
        yield block.decode(errors="surrogateescape").removesuffix("\n").split("\n")


def is_row_table(table: Table) -> bool:
    """Return whether a table is a row table."""
    return bool(table.num_columns and table.field(table.num_columns - 1).name == _KINDS_COLUMN)


def read_row_kinds(table: Table) -> NumpyArray:
    """Return the kind of each row: the length of the row's tuple, or a `RowKind`."""
    return arrow.to_numpy(table.column(table.num_columns - 1))


def value_columns(table: Table) -> list[NamedArray]:
    """Return the columns that hold a row table's values, without the column of kinds."""
    return arrow.columns_of(table)[:-1]


def as_columns(table: Table) -> Table:
    """Convert a row table to an ordinary table, to which kept columns can be joined."""
    columns = value_columns(table)
    has_tuples = (read_row_kinds(table) >= 0).any()
    if not has_tuples:
        columns = [
            NamedArray(field.with_name(LONE_VALUE_COLUMN), array) for field, array in columns
        ]
    return arrow.build_table(columns, len(table))


def to_rows(table: Table, *, split_lines_into_cells: bool) -> list[Any]:
    """Return the rows of a row table as the worker returned them.

    With `split_lines_into_cells`, each line is split at its tabs into a tuple of cells.
    """
    columns = list(map(_column_values, value_columns(table)))
    rows: list[object] = []
    for position, kind in enumerate(read_row_kinds(table).tolist()):
        if kind >= 0:
            rows.append(tuple(column[position] for column in columns[:kind]))
        elif kind == RowKind.NONE:
            rows.append(None)
        elif kind == RowKind.LINE and split_lines_into_cells:
            rows.append(_split_cells(columns[0][position]))
        else:
            rows.append(columns[0][position])
    return rows


def _column_values(column: NamedArray) -> list[Any]:
    cells = mixed_columns.to_values(column.array)
    if result_tables.marks_of(column.field).is_verbatim:
        return [None if cell is None else VerbatimCell(cell) for cell in cells]
    return cells


def _split_cells(line: str | bytes) -> tuple[str | bytes, ...]:
    if isinstance(line, bytes):
        return tuple(line.removesuffix(b"\n").split(b"\t"))
    return tuple(map(VerbatimCell, line.removesuffix("\n").split("\t")))
