"""Write named columns as CSV or TSV. An array of a fixed shape takes one cell for each item."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import UsageError
from gpushard.formats import arrow, mixed_columns, result_tables
from gpushard.formats.arrow import Array, DataType, Field, Schema, Table
from gpushard.merger.tables import byte_columns, json_text, scalar_text

TAB = b"\t"


def chunks(schema: Schema, tables: Iterable[Table], delimiter: bytes) -> Iterator[bytes]:
    """Yield the text of each table, after a header line if the schema asks for a header."""
    has_header = result_tables.wants_header(schema)
    field_by_position = {
        position: field for position, field in enumerate(schema) if _cell_count(field.type) > 0
    }
    if has_header and field_by_position:
        names = arrow.from_bytes([name.encode() for name in _header(field_by_position.values())])
        yield delimiter.join(quote_cells(names, delimiter).to_pylist()) + b"\n"
    for table in tables:
        columns = [
            _format_cells(table.column(position), field, delimiter, has_header=has_header)
            for position, field in field_by_position.items()
        ]
        yield _join_rows(columns, len(table), delimiter)


def quote_cells(cells: Array, delimiter: bytes) -> Array:
    """Quote the cells that contain a line end, the delimiter or a quote.

    In TSV, a quote matters only if it is the cell's first character.
    """
    quote = '^"' if delimiter == TAB else '"'
    return byte_columns.replace_matching(cells, rf"{quote}|[\r\n{delimiter.decode()}]", _in_quotes)


def quote_blank_lines(lines: Array) -> Array:
    """Quote each line that is empty or has only spaces, because a reader would skip such a line."""
    return byte_columns.replace_matching(lines, "^ *$", _in_quotes)


def _in_quotes(cells: Array) -> Array:
    return byte_columns.join([b'"', pc.replace_substring(cells, '"', '""'), b'"'])


def _cell_count(data_type: DataType) -> int:
    """Return how many cells a value of this type takes."""
    if isinstance(data_type, pa.FixedShapeTensorType):
        data_type = data_type.storage_type
    return math.prod(arrow.fixed_list_shape(data_type))


def _header(fields: Iterable[Field]) -> list[str]:
    """Return the name of each cell. An array `x` of two items gives `x_0` and `x_1`."""
    names = []
    for field in fields:
        cell_count = _cell_count(field.type)
        if cell_count == 1:
            names.append(field.name)
        else:
            names += [f"{field.name}_{number}" for number in range(cell_count)]
    [(most_common_name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise UsageError(
            f"The header would have {most_common_name} twice: as a column, and as an item of an "
            "array. The results are kept: merge them into .parquet or .jsonl."
        )
    return names


def _join_rows(columns: Sequence[Array], row_count: int, delimiter: bytes) -> bytes:
    lines = byte_columns.join(columns or [byte_columns.repeat(b"", row_count)], delimiter)
    if len(columns) < 2:  # A line without a delimiter could be blank.
        lines = quote_blank_lines(lines)
    return byte_columns.to_lines(lines)


def _format_cells(column: Array, field: Field, delimiter: bytes, *, has_header: bool) -> Array:
    """Return one column's text for each row: its cells, with delimiters between them."""
    marks = result_tables.marks_of(field)
    row_count = len(column)
    column = arrow.decode_dictionary(column)
    if isinstance(column.type, pa.FixedShapeTensorType):
        column = arrow.tensor_to_lists(column)
    cell_count = _cell_count(column.type)
    items = arrow.flatten_fixed_lists(column)
    is_numpy_array = bool(marks.dtype)
    if pa.types.is_struct(items.type) and is_numpy_array and not has_header:
        # Each field of a structured array gets its own cells.
        children = [
            _format_cells(child, field, delimiter, has_header=False) for child in items.flatten()
        ]
        cells = byte_columns.join(children, delimiter)
    else:
        cells = byte_columns.fill_nulls(_format_values(items, is_numpy_array=is_numpy_array), b"")
        is_already_quoted = marks.is_verbatim and delimiter == TAB
        if not arrow.is_number(items.type) and not is_already_quoted:
            cells = quote_cells(cells, delimiter)
    if cell_count == 1:
        return cells
    return byte_columns.join_groups(cells, np.full(row_count, cell_count), delimiter)


def _format_values(column: Array, *, is_numpy_array: bool) -> Array:
    """Format each value as one cell.

    A list of numbers is written as 1,2,3. Any other nested value is written as JSON.
    """
    data_type = column.type
    if mixed_columns.is_mixed(data_type):
        texts = byte_columns.from_text(mixed_columns.json_texts(column))
        return byte_columns.replace_matching(texts, '^"', byte_columns.row_wise(_parse_json_string))
    if arrow.is_list(data_type) and arrow.is_number(data_type.value_type):
        items = column.flatten()
        if not is_numpy_array:
            items = scalar_text.as_python_floats(items, shorten=True)
        texts = byte_columns.fill_nulls(
            scalar_text.format_column(items, times_as_python=False), b""
        )
        return byte_columns.join_groups(texts, arrow.list_lengths(column), b",")
    if pa.types.is_nested(arrow.to_plain_array(column).type):
        return json_text.format_column(column, is_strict=False)
    return scalar_text.format_column(column, times_as_python=False)


def _parse_json_string(text: bytes) -> bytes:
    return scalar_text.encode(json.loads(text))
