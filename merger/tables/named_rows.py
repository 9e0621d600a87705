"""Give column names to values and tuples, for the outputs that need named columns.

Tuples that all have the same length become the columns output_0, output_1 and so on. Anything else
becomes a single column, which is called output.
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

OUTPUT_COLUMN = "output"


def with_column_names(parts: Sequence[StoredTables], *, keep_times: bool) -> list[StoredTables]:
    """Convert row tables (see `result_rows`) to tables with named columns.

    Without `keep_times`, times and decimals become text, formatted as the worker gave them.
    """
    if length := _common_tuple_length(parts):
        named = [part.mapped(partial(_as_tuple_columns, length=length)) for part in parts]
    else:
        named = [part.mapped(_as_single_column) for part in parts]
    if keep_times:
        return named
    return [part.mapped(_with_times_as_text) for part in named]


def _common_tuple_length(parts: Sequence[StoredTables]) -> int | None:
    """Return the length of the tuples, or None if the results are not all tuples of one length.

    The tuples may be mixed with None, and with lines that have one tab-separated cell for each item
    of a tuple. Raise UsageError if a result has several lines.
    """
    row_kinds: set[int] = set()
    for part in parts:
        row_count = 0
        for table in part.read():
            row_kinds.update(np.unique(result_rows.read_row_kinds(table)).tolist())
            row_count += len(table)
        if row_count > part.row_count:
            raise UsageError(
                f"A result of shard {part.shard} has several lines, so it cannot be one row of a "
                "table. The results are kept: merge them into a text file."
            )
    lengths = {kind for kind in row_kinds if kind >= 0}  # A tuple's kind is its length.
    if len(lengths) != 1 or RowKind.VALUE in row_kinds:
        return None
    if RowKind.LINE in row_kinds:
        for part in parts:
            for table in filter(_has_lines, part.read()):
                rows = result_rows.to_rows(table, split_lines_into_cells=True)
                lengths.update(len(row) for row in rows if row is not None)
    return lengths.pop() if len(lengths) == 1 else None


def _has_lines(table: Table) -> bool:
    return bool((result_rows.read_row_kinds(table) == RowKind.LINE).any())


def _as_tuple_columns(table: Table, length: int) -> Table:
    """Return a table with a column for each position in the tuples. Lines are split at tabs."""
    if _has_lines(table):
        table = result_rows.build_row_table(result_rows.to_rows(table, split_lines_into_cells=True))
    columns = result_rows.value_columns(table)
    if length == 1:
        columns = [NamedArray(field.with_name(OUTPUT_COLUMN), array) for field, array in columns]
    return arrow.build_table(columns, len(table))


def _as_single_column(table: Table) -> Table:
    columns = result_rows.value_columns(table)
    has_tuples = (result_rows.read_row_kinds(table) >= 0).any()
    if has_tuples:
        try:
            array = python_values.column_from_values(
                result_rows.to_rows(table, split_lines_into_cells=False)
            )
        except UnfitValueError as error:
            raise UsageError(
                "The results are tuples of several lengths and cannot be stored in one column, "
                f"because they contain {error}. The results are kept: merge them into .tsv or .csv."
            ) from None
    elif columns:
        array = columns[0].array
    else:
        array = pa.nulls(len(table))
    column = result_tables.build_column(OUTPUT_COLUMN, array, ValueSource.VALUES)
    return arrow.build_table([column], len(table))


def _with_times_as_text(table: Table) -> Table:
    columns = []
    for field, array in arrow.columns_of(table):
        data_type = mixed_columns.widened_type(field.type)
        if data_type is not None and scalar_text.is_formatted_by_python(data_type):
            columns.append(NamedArray(field.with_type(pa.string()), _as_text(array)))
        else:
            columns.append(NamedArray(field, array))
    return arrow.build_table(columns, len(table))


def _as_text(column: Array) -> Array:
    if mixed_columns.is_mixed(column.type):
        return pa.array(mixed_columns.original_values(column), pa.string())
    return scalar_text.format_column(column, times_as_python=True).cast(pa.string())
