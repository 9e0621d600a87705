"""Write named columns as CSV or TSV."""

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
    has_header = result_tables.wants_header(schema)
    fields = [field for field in schema if _width(field.type)]
    if has_header and fields:
        names = arrow.of_bytes([name.encode() for name in _header(fields)])
        yield delimiter.join(quoted(names, delimiter).to_pylist()) + b"\n"
    positions = [number for number, field in enumerate(schema) if _width(field.type)]
    for table in tables:
        columns = [
            _cells(table.column(position), field, delimiter, has_header=has_header)
            for position, field in zip(positions, fields, strict=True)
        ]
        yield _lines(columns, len(table), delimiter)


def quoted(cells: Array, delimiter: bytes) -> Array:
    """Quote the cells that need it. In TSV, a quote needs that only at the start of a cell."""
    quote = '^"' if delimiter == TAB else '"'
    return byte_columns.patched(cells, rf"{quote}|[\r\n{delimiter.decode()}]", _in_quotes)


def never_blank(lines: Array) -> Array:
    """Quote a row that is empty or only spaces, as a reader would skip it."""
    return byte_columns.patched(lines, "^ *$", _in_quotes)


def _in_quotes(cells: Array) -> Array:
    return byte_columns.joined([b'"', pc.replace_substring(cells, '"', '""'), b'"'])


def _storage_type(kind: DataType) -> DataType:
    return kind.storage_type if isinstance(kind, pa.FixedShapeTensorType) else kind


def _width(kind: DataType) -> int:
    """Lists of a fixed size take a cell for each item."""
    return math.prod(arrow.fixed_axes(_storage_type(kind)))


def _header(fields: Sequence[Field]) -> list[str]:
    names = [name for field in fields for name in _names(field)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UsageError(
            f"The header would have {name} twice: as a column, and as an item of an array. The "
            "results are kept: merge them into .parquet or .jsonl."
        )
    return names


def _names(field: Field) -> list[str]:
    width = _width(field.type)
    return [field.name] if width == 1 else [f"{field.name}_{number}" for number in range(width)]


def _lines(columns: Sequence[Array], rows: int, delimiter: bytes) -> bytes:
    lines = byte_columns.joined(columns or [byte_columns.repeated(b"", rows)], delimiter)
    return byte_columns.as_lines(never_blank(lines) if len(columns) < 2 else lines)


def _cells(column: Array, field: Field, delimiter: bytes, *, has_header: bool) -> Array:
    """Return each row's cells of one column, with the delimiter between them."""
    marks, rows = result_tables.marks_of(field), len(column)
    column = arrow.decoded(column)
    if isinstance(column.type, pa.FixedShapeTensorType):
        column = arrow.tensor_axes(column)
    width, items = _width(column.type), arrow.without_axes(column)
    if pa.types.is_struct(items.type) and marks.dtype and not has_header:
        # A structured array's fields are cells of their own.
        children = [_cells(one, field, delimiter, has_header=False) for one in items.flatten()]
        cells = byte_columns.joined(children, delimiter)
    else:
        cells = byte_columns.filled(_texts(items, is_array=bool(marks.dtype)), b"")
        is_plain = arrow.is_number(items.type) or (marks.is_verbatim and delimiter == TAB)
        if not is_plain:
            cells = quoted(cells, delimiter)
    if width == 1:
        return cells
    return byte_columns.joined_items(cells, np.full(rows, width), delimiter)


def _texts(column: Array, *, is_array: bool) -> Array:
    """A list of numbers has commas between its items, and anything else that is nested is JSON."""
    kind = column.type
    if mixed_columns.is_mixed(kind):
        texts = byte_columns.of_text(mixed_columns.json_texts(column))
        return byte_columns.patched(texts, '^"', byte_columns.each(_unquoted))
    if arrow.is_list(kind) and arrow.is_number(kind.value_type):
        items = column.flatten()
        if not is_array:
            items = scalar_text.as_python_floats(items, shortens=True)
        words = byte_columns.filled(scalar_text.of_column(items, times_as_python=False), b"")
        return byte_columns.joined_items(words, arrow.list_lengths(column), b",")
    if pa.types.is_nested(arrow.whole(column).type):
        return json_text.of_column(column, is_strict=False)
    return scalar_text.of_column(column, times_as_python=False)


def _unquoted(text: bytes) -> bytes:
    return scalar_text.encoded(json.loads(text))
