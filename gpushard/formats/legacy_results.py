"""Read the results that releases before format 5 stored as cells, or as runs in HDF5.

Cells: a row is a line, with tabs between its items. An item that is itself a sequence has `_INNER`
between its values. Each value is its `str`, unless that would be misread: then it is `_ESCAPE` and
its JSON. The receipt has the items' types.

Runs: the attribute `names` lists the arrays, and the dataset `N/M` is the Mth run of rows of the
Nth array.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.formats import arrow, mixed_columns, result_rows, result_tables
from gpushard.formats.arrow import NamedArray, Table
from gpushard.formats.result_rows import VerbatimCell
from gpushard.formats.result_tables import ValueSource

_INNER = "\x1f"
_ESCAPE = "\0"
_NULL = f"{_ESCAPE}null"
_NO_VALUES = f"{_ESCAPE}[]"
_NO_ROW = f"{_ESCAPE}{{}}"
_LIST = "list of "
_LINE = "line"  # the type of rows that are all lines or None


def cell_tables(
    chunks: Iterator[bytes], types: Sequence[str] | None, *, ragged: bool
) -> Iterator[Table]:
    """Yield tables of `result_rows`. If the rows are `ragged`, they all have the first type."""
    for lines in result_rows.split_lines(chunks):
        yield result_rows.table_of([_row(line, types or [], ragged=ragged) for line in lines])


def like_cells(table: Table, types: Sequence[str]) -> Table:
    """Give a table of `result_rows` the shapes and types that cells of those types have.

    Cells have lost their nesting, so the later results of the same job must lose it too, or one
    column would hold two forms.
    """
    has_lists = any(kind.startswith(_LIST) for kind in types)
    rows: list[Any] = []
    for row in result_rows.values(table, cuts_lines=True):
        items = row if has_lists and isinstance(row, list | tuple) else mixed_columns.leaves(row)
        cells = tuple(map(_like_cell, items, chain(types, repeat(types[-1] if types else ""))))
        rows.append(None if row is None else cells)
    return result_rows.table_of(rows)


def _like_cell(item: Any, kind: str) -> Any:
    if isinstance(item, list):
        return [_like_cell(leaf, kind) for leaf in mixed_columns.leaves(item)]
    is_number = isinstance(item, int | float | np.number | np.bool_)
    if item is None or isinstance(item, str | bytes | dict):
        return item
    return item if is_number and not kind.endswith("str") else str(item)


def _row(line: str, types: Sequence[str], *, ragged: bool) -> Any:
    if line == _NO_ROW:
        return None
    if list(types) == [_LINE]:
        return line
    if line == _NO_VALUES and not any(kind.startswith(_LIST) for kind in types):
        return ()
    items = line.split("\t")
    if not ragged:
        return tuple(map(_item, items, types))
    return tuple(value for item in items for value in _values(item, types[0]))


def _item(item: str, kind: str) -> Any:
    if item == _NULL:
        return None
    if kind.startswith(_LIST):
        return _values(item, kind.removeprefix(_LIST))
    return _value(item, kind)


def _values(item: str, kind: str) -> list[Any]:
    if item == _NO_VALUES:
        return []
    return [_value(word, kind) for word in item.split(_INNER)]


def _value(word: str, kind: str) -> Any:
    if word == _NULL or word.startswith(_ESCAPE + '"'):
        return json.loads(word[1:])
    if kind == "bool":
        return word == "True"
    if kind == "float32":
        return np.float32(word)
    if kind in ("int", "float"):
        return int(word) if word.lstrip("-").isdigit() else float(word)
    return VerbatimCell(word)


def run_tables(path: Path) -> Iterator[Table]:
    """Yield a table for each run of rows."""
    from gpushard.formats import hdf5

    with hdf5.read(path) as file:
        names = json.loads(file.attrs["names"])
        for run in range(len(file["0"])):
            columns = []
            for number, name in enumerate(names):
                field, array = result_tables.array_column(name, file[f"{number}/{run}"][:])
                # Nothing tells kept columns from results here, and the types may be inferred.
                field = result_tables.marked(field, source=ValueSource.UNMARKED)
                columns.append(NamedArray(field, array))
            table = arrow.table_of(columns, 0)
            yield result_tables.with_header(table) if file.attrs.get("header") else table
