"""Write named columns as the arrays of an HDF5 or .npy file."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import UsageError
from gpushard.formats import arrow, column_metadata, mixed_columns, numpy_types, result_tables
from gpushard.formats.arrays import Column, Slab
from gpushard.formats.arrow import Array, DataType, Field, Schema, Table
from gpushard.formats.format_table import Format
from gpushard.formats.numpy_types import Dtype
from gpushard.merger import arrays, row_numbers
from gpushard.merger.results import Merge
from gpushard.merger.tables.survey import UnifiedTables


def prepare(merge: Merge, unified: UnifiedTables, format: Format) -> Callable[[], None]:
    longest = _longest_texts(unified)
    schema, tables = row_numbers.on_tables(merge, unified.schema, unified.read())
    rows = sum(part.rows for part in unified.parts)
    columns = {field.name: _column(field, rows, longest.get(field.name, 1)) for field in schema}
    return arrays.writer(merge, columns, _slabs(schema, tables, columns), None, format)


def _axes(kind: DataType) -> tuple[tuple[int, ...], DataType]:
    """Return the shape of a row, and the type of its items."""
    if isinstance(kind, pa.FixedShapeTensorType):
        order = kind.permutation or range(len(kind.shape))
        return tuple(kind.shape[axis] for axis in order), kind.value_type
    shape = arrow.fixed_axes(kind)
    for _ in shape:
        kind = kind.value_type
    return shape, kind.value_type if pa.types.is_dictionary(kind) else kind


def _items(column: Array) -> Array:
    column = arrow.decoded(column)
    is_tensor = isinstance(column.type, pa.FixedShapeTensorType)
    return arrow.without_axes(arrow.tensor_axes(column) if is_tensor else column)


def _is_words(kind: DataType) -> bool:
    return arrow.is_text(kind) or arrow.is_bytes(kind)


def _longest_texts(unified: UnifiedTables) -> dict[str, int]:
    """Return the most characters, or bytes, in any value of each column of text."""
    longest = {
        field.name: 1
        for field in unified.schema
        if _is_words(_axes(field.type)[1]) and not result_tables.marks_of(field).dtype
    }
    for table in unified.read() if longest else ():
        for name in longest:
            items = _items(table[name])
            if arrow.is_text(items.type):
                lengths = pc.utf8_length(items.cast(pa.large_string()))
            else:
                lengths = pc.binary_length(items.cast(pa.large_binary()))
            longest[name] = max(longest[name], pc.max(lengths).as_py() or 0)
    return longest


def _column(field: Field, rows: int, longest: int) -> Column:
    shape, kind = _axes(field.type)
    dtype = _dtype(field, kind, longest)
    if dtype is None and not rows:
        dtype = np.dtype(float)
    if dtype is None or (shape and arrow.is_list(kind)):
        if pa.types.is_null(kind):
            raise _no_array(f"{field.name} has missing values")
        described = "of several types" if mixed_columns.is_mixed(kind) else field.type
        raise _no_array(f"{field.name} is {described}")
    attributes = (field.metadata or {}).get(column_metadata.ATTRIBUTES, b"")
    return Column(dtype, (rows, *shape), attributes=attributes)


def _dtype(field: Field, kind: DataType, longest: int) -> Dtype | None:
    marks = result_tables.marks_of(field)
    if marks.dtype:
        return numpy_types.parse(marks.dtype)
    if arrow.is_number(kind):
        return arrow.number_dtype(kind)
    if arrow.is_text(kind):
        return np.dtype(f"U{longest}")
    if arrow.is_bytes(kind):
        return np.dtype(f"S{longest}") if marks.has_axes else numpy_types.ragged(str)
    if arrow.is_list(kind) and arrow.is_number(kind.value_type):
        return numpy_types.ragged(arrow.number_dtype(kind.value_type))
    if arrow.is_list(kind) and pa.types.is_null(kind.value_type):
        return numpy_types.ragged(np.dtype(float))
    return arrow.numpy_only_dtype(kind)


def _slabs(
    schema: Schema, tables: Iterable[Table], columns: Mapping[str, Column]
) -> Iterator[Slab]:
    for table in tables:
        for field, array in zip(schema, table.columns, strict=True):
            column, items = columns[field.name], _items(array)
            _check_values(field, items, column.dtype)
            if column.dtype.kind == "U":  # padding each to the longest could take much memory
                values = arrow.to_numpy(items)
            else:
                values = numpy_types.restored(items, column.dtype)
            yield field.name, values.reshape(len(table), *column.shape[1:])


def _check_values(field: Field, items: Array, dtype: Dtype) -> None:
    """Text ends at a zero byte, except within an array that had a fixed width to begin with."""
    if arrow.has_nulls(items):
        raise _no_array(f"{field.name} has missing values")
    if pa.types.is_struct(items.type):
        for name, child in zip(items.type.names, items.flatten(), strict=True):
            _check_values(field, arrow.without_axes(child), dtype[name].base)
    had_width = dtype.kind == "S" and result_tables.marks_of(field).dtype
    if had_width or not _is_words(items.type):
        return
    if pc.match_substring(items.cast(pa.large_binary()), "\0").true_count:
        raise _no_array(f"{field.name} has text with zero bytes")


def _no_array(what: str) -> UsageError:
    return UsageError(
        f"The result {what}, which an array cannot hold. The results are kept: merge them into "
        ".parquet, .jsonl or .tsv."
    )
