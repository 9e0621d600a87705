"""Give names to values and tuples, for the outputs that have columns.

Tuples that all have one length become the columns output_0, output_1 and so on. Anything else is
one column, which is called output.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from gpushard.base import UsageError
from gpushard.formats import arrow, mixed_columns, python_values, result_rows, result_tables
from gpushard.formats.arrow import Array, NamedArray, Table
from gpushard.formats.python_values import UnfitValueError
from gpushard.formats.result_rows import RowKind
from gpushard.formats.result_tables import ValueSource
from gpushard.merger.tables import scalar_text
from gpushard.merger.tables.stored import StoredTables

NAME = "output"


def named(parts: Sequence[StoredTables], *, has_times: bool) -> list[StoredTables]:
    """Unless the output `has_times`, times and decimals become text, spelled as they were given."""
    width = _tuple_width(parts)
    parts = [part.mapped(partial(_spread, width=width) if width else _whole) for part in parts]
    return list(parts) if has_times else [part.mapped(_with_times_as_text) for part in parts]


def _tuple_width(parts: Sequence[StoredTables]) -> int | None:
    """Return the length of all tuples, if there are no other values, and any lines fit in too."""
    kinds: set[int] = set()
    for part in parts:
        rows = 0
        for table in part.read():
            kinds.update(np.unique(result_rows.kinds(table)).tolist())
            rows += len(table)
        if rows > part.rows:
            raise UsageError(
                f"A result of shard {part.shard} is several lines, and so no row of a table. The "
                "results are kept: merge them into a text file."
            )
    widths = {kind for kind in kinds if kind >= 0}
    if len(widths) != 1 or RowKind.VALUE in kinds:
        return None
    if RowKind.LINE in kinds:
        tables = (table for part in parts for table in part.read() if _has_lines(table))
        rows_of_cells = (
            row for table in tables for row in result_rows.values(table, cuts_lines=True)
        )
        widths.update(len(row) for row in rows_of_cells if row is not None)
    return widths.pop() if len(widths) == 1 else None


def _has_lines(table: Table) -> bool:
    return bool((result_rows.kinds(table) == RowKind.LINE).any())


def _spread(table: Table, width: int) -> Table:
    if _has_lines(table):
        table = result_rows.table_of(result_rows.values(table, cuts_lines=True))
    columns = result_rows.items(table)
    if width == 1:
        columns = [NamedArray(field.with_name(NAME), array) for field, array in columns]
    return arrow.table_of(columns, len(table))


def _whole(table: Table) -> Table:
    columns = result_rows.items(table)
    if (result_rows.kinds(table) >= 0).any():
        try:
            array = python_values.column_of(result_rows.values(table, cuts_lines=False))
        except UnfitValueError as error:
            raise UsageError(
                f"The results are tuples of several lengths that hold {error}, so they form no "
                "column. They are kept: merge them into .tsv or .csv."
            ) from None
    elif columns:
        array = columns[0].array
    else:
        array = pa.nulls(len(table))
    return arrow.table_of([result_tables.column(NAME, array, ValueSource.VALUES)], len(table))


def _with_times_as_text(table: Table) -> Table:
    columns = []
    for field, array in arrow.columns_of(table):
        kind = mixed_columns.widened_type(field.type)
        if kind is not None and scalar_text.is_spelled_by_python(kind):
            columns.append(NamedArray(field.with_type(pa.string()), _spelled(array)))
        else:
            columns.append(NamedArray(field, array))
    return arrow.table_of(columns, len(table))


def _spelled(column: Array) -> Array:
    if mixed_columns.is_mixed(column.type):
        return pa.array(mixed_columns.given_values(column), pa.string())
    return scalar_text.of_column(column, times_as_python=True).cast(pa.string())
