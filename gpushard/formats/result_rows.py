"""Results that have no names, as a table: a line, a value or a tuple for each record.

The table has a column for each position in the tuples. Its last column says what each row was:
a `RowKind`, or the length of its tuple.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import zip_longest
from typing import Any

import numpy as np

from gpushard.formats import arrow, mixed_columns, python_values, result_tables
from gpushard.formats.arrow import NamedArray, NumpyArray, Table
from gpushard.formats.result_tables import ValueSource
from gpushard.formats.text import Lines, blocks

#: The stored name of values that are not in tuples. Their final name depends on other batches.
LONE_VALUE = "gpushard.value"
_KINDS = "gpushard.row"


class RowKind(IntEnum):
    """What a row was, if it was not a tuple. A line or a value is in the first column."""

    LINE = -1
    VALUE = -2
    NONE = -3


class VerbatimCell(str):
    """A cell of a TSV record that was passed on whole. It is quoted already, if it needs to be."""


def table_of(rows: Sequence[Any], *convert: python_values.Convert) -> Table:
    """Make the table. A row is a line if its type is exactly str or bytes."""
    kinds = np.fromiter(map(_kind_of, rows), np.int32, len(rows))
    positions: Iterable[Sequence[Any]]
    if (kinds >= 0).any():
        tuples = [row if type(row) is tuple else (row,) for row in rows]
        positions = zip_longest(*tuples)
    elif (kinds != RowKind.NONE).any():
        positions = [rows]
    else:
        positions = []
    columns = []
    for position, values in enumerate(positions):
        is_verbatim = all(type(value) is VerbatimCell for value in values if value is not None)
        array = python_values.column_of(values, *convert)
        name = f"output_{position}"
        columns.append(
            result_tables.column(name, array, ValueSource.VALUES, is_verbatim=is_verbatim)
        )
    columns.append(result_tables.column(_KINDS, arrow.from_numpy(kinds), ValueSource.VALUES))
    return arrow.table_of(columns, len(rows))


def _kind_of(row: Any) -> int:
    if type(row) is tuple:
        return len(row)
    if type(row) is str or type(row) is bytes:
        return RowKind.LINE
    return RowKind.NONE if row is None else RowKind.VALUE


def split_lines(chunks: Iterator[bytes]) -> Iterator[list[str]]:
    """Yield the lines of a text, a block at a time and without their line ends."""
    for block in blocks(lambda _: next(chunks, b""), Lines()):
        yield block.decode(errors="surrogateescape").removesuffix("\n").split("\n")


def holds_rows(table: Table) -> bool:
    return bool(table.num_columns and table.field(table.num_columns - 1).name == _KINDS)


def kinds(table: Table) -> NumpyArray:
    """Return each row's `RowKind`, or the length of its tuple."""
    return arrow.to_numpy(table.column(table.num_columns - 1))


def items(table: Table) -> list[NamedArray]:
    """Return the column of each position."""
    return arrow.columns_of(table)[:-1]


def as_columns(table: Table) -> Table:
    """Return the positions as named columns, which can stand beside kept ones."""
    columns = items(table)
    if (kinds(table) < 0).all():
        columns = [NamedArray(field.with_name(LONE_VALUE), array) for field, array in columns]
    return arrow.table_of(columns, len(table))


def values(table: Table, *, cuts_lines: bool) -> list[Any]:
    """Return what the worker gave. With `cuts_lines`, a line is a tuple of its cells."""
    columns = list(map(_values_of, items(table)))
    rows: list[Any] = []
    for number, kind in enumerate(kinds(table).tolist()):
        if kind >= 0:
            rows.append(tuple(column[number] for column in columns[:kind]))
        elif kind == RowKind.LINE and cuts_lines:
            rows.append(_cells(columns[0][number]))
        else:
            rows.append(None if kind == RowKind.NONE else columns[0][number])
    return rows


def _values_of(column: NamedArray) -> list[Any]:
    found = mixed_columns.values_of(column.array)
    if result_tables.marks_of(column.field).is_verbatim:
        return [None if value is None else VerbatimCell(value) for value in found]
    return found


def _cells(line: str | bytes) -> tuple[str | bytes, ...]:
    if isinstance(line, bytes):
        return tuple(line.removesuffix(b"\n").split(b"\t"))
    return tuple(map(VerbatimCell, line.removesuffix("\n").split("\t")))
