"""Read the two forms of results that job folders used before version 5 of their format.

The "cells" form is text. Each row is a line, with tabs between the row's items. An item that is a
sequence has `_VALUE_SEPARATOR` between its values. Each value is written as `str(value)`, or as
`_ESCAPE` followed by JSON if `str(value)` would be misread. The receipt lists the name of each
item's type, such as "int" or "list of float32".

The "runs" form is an HDF5 file. The attribute `names` lists the arrays. The dataset `N/M` holds the
Mth run of consecutive rows of the Nth array.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from gpushard.formats import arrow, mixed_columns, result_rows, result_tables
from gpushard.formats.arrow import NamedArray, Table
from gpushard.formats.result_rows import VerbatimCell
from gpushard.formats.result_tables import ValueSource

_VALUE_SEPARATOR = "\x1f"
_ESCAPE = "\0"
_NULL_VALUE = _ESCAPE + "null"
_EMPTY_SEQUENCE = _ESCAPE + "[]"
_NULL_ROW = _ESCAPE + "{}"
_LIST_TYPE_PREFIX = "list of "
#: The type name of a result in which every row is a line or None.
_LINE_TYPE = "line"


def read_cell_tables(
    chunks: Iterator[bytes], types: Sequence[str] | None, *, ragged: bool
) -> Iterator[Table]:
    """Read a result in the "cells" form, and yield row tables (see `result_rows`).

    Args:
        chunks: The bytes of the result.
        types: The name of each item's type, from the receipt.
        ragged: Whether the rows differ in length. If so, every value has the first type.
    """
    for lines in result_rows.split_lines(chunks):
        yield result_rows.build_row_table(
            [_parse_row(line, types or [], ragged=ragged) for line in lines]
        )


def convert_like_cells(table: Table, types: Sequence[str]) -> Table:
    """Convert a row table to the shapes and types that the "cells" form would have given it.

    The "cells" form loses nesting. If a job has results in that form, its newer results must be
    flattened too. Otherwise one output column would hold values of two shapes.
    """
    has_lists = _has_list_type(types)
    last_type = types[-1] if types else ""
    rows: list[object] = []
    for row in result_rows.to_rows(table, split_lines_into_cells=True):
        if row is None:
            rows.append(None)
            continue
        items = row if has_lists and isinstance(row, list | tuple) else mixed_columns.leaves(row)
        item_types = chain(types, repeat(last_type))
        rows.append(tuple(map(_convert_like_cell, items, item_types)))
    return result_rows.build_row_table(rows)


def _has_list_type(types: Sequence[str]) -> bool:
    return any(type_name.startswith(_LIST_TYPE_PREFIX) for type_name in types)


def _convert_like_cell(item: object, type_name: str) -> object:
    """Flatten a nested list. Convert a value to text if the "cells" form would store it as text."""
    if isinstance(item, list):
        return [_convert_like_cell(leaf, type_name) for leaf in mixed_columns.leaves(item)]
    if item is None or isinstance(item, str | bytes | dict):
        return item
    is_number = isinstance(item, int | float | np.number | np.bool_)
    if is_number and not type_name.endswith("str"):
        return item
    return str(item)


def _parse_row(line: str, types: Sequence[str], *, ragged: bool) -> object:
    if line == _NULL_ROW:
        return None
    if list(types) == [_LINE_TYPE]:
        return line
    if line == _EMPTY_SEQUENCE and not _has_list_type(types):
        return ()
    items = line.split("\t")
    if ragged:
        return tuple(value for item in items for value in _parse_sequence(item, types[0]))
    return tuple(map(_parse_item, items, types))


def _parse_item(item: str, type_name: str) -> object:
    if item == _NULL_VALUE:
        return None
    if type_name.startswith(_LIST_TYPE_PREFIX):
        return _parse_sequence(item, type_name.removeprefix(_LIST_TYPE_PREFIX))
    return _parse_value(item, type_name)


def _parse_sequence(item: str, type_name: str) -> list[object]:
    if item == _EMPTY_SEQUENCE:
        return []
    return [_parse_value(text, type_name) for text in item.split(_VALUE_SEPARATOR)]


def _parse_value(text: str, type_name: str) -> object:
    if text == _NULL_VALUE or text.startswith(_ESCAPE + '"'):
        return json.loads(text.removeprefix(_ESCAPE))
    if type_name == "bool":
        return text == "True"
    if type_name == "float32":
        return np.float32(text)
    if type_name in ("int", "float"):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    return VerbatimCell(text)


def read_run_tables(path: Path) -> Iterator[Table]:
    """Read a result in the "runs" form, and yield one table for each run of rows."""
    from gpushard.formats import hdf5

    with hdf5.open_for_reading(path) as file:
        names = json.loads(file.attrs["names"])
        run_count = len(file["0"])
        for run in range(run_count):
            columns = []
            for number, name in enumerate(names):
                field, array = result_tables.build_array_column(name, file[f"{number}/{run}"][:])
                # This form does not say which columns were kept, or which types were inferred.
                field = result_tables.with_marks(field, source=ValueSource.UNMARKED)
                columns.append(NamedArray(field, array))
            table = arrow.build_table(columns, 0)
            yield result_tables.with_header(table) if file.attrs.get("header") else table
