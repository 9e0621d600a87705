"""Write named columns as the arrays of an HDF5 or .npy file."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import UsageError
from gpushard.formats import arrow, column_metadata, mixed_columns, numpy_types, result_tables
from gpushard.formats.arrays import ArraySpec, Slab
from gpushard.formats.arrow import Array, DataType, Field, Schema, Table
from gpushard.formats.format_table import Format
from gpushard.formats.numpy_types import Dtype
from gpushard.merger import arrays, row_numbers
from gpushard.merger.results import MergeRequest
from gpushard.merger.tables.survey import UnifiedTables


def prepare(request: MergeRequest, unified: UnifiedTables, format: Format) -> Callable[[], None]:
    """Check that each column's type suits an array, and return a function that writes the file."""
    text_widths = _text_widths(unified)
    schema, tables = row_numbers.add_to_tables(request, unified.schema, unified.read())
    row_count = sum(part.row_count for part in unified.parts)
    columns = {
        field.name: _describe_array(field, row_count, text_widths.get(field.name, 1))
        for field in schema
    }
    return arrays.make_writer(request, columns, _slabs(schema, tables, columns), None, format)


def _row_shape_and_item_type(data_type: DataType) -> tuple[tuple[int, ...], DataType]:
    if isinstance(data_type, pa.FixedShapeTensorType):
        axis_order = data_type.permutation or range(len(data_type.shape))
        return tuple(data_type.shape[axis] for axis in axis_order), data_type.value_type
    shape = arrow.fixed_list_shape(data_type)
    item_type = data_type
    for _ in shape:
        item_type = item_type.value_type
    if pa.types.is_dictionary(item_type):
        item_type = item_type.value_type
    return shape, item_type


def _flat_items(column: Array) -> Array:
    """Return the items of all rows, with any axes of a fixed size flattened."""
    column = arrow.decode_dictionary(column)
    if isinstance(column.type, pa.FixedShapeTensorType):
        column = arrow.tensor_to_lists(column)
    return arrow.flatten_fixed_lists(column)


def _is_text_or_bytes(data_type: DataType) -> bool:
    return arrow.is_text(data_type) or arrow.is_bytes(data_type)


def _text_widths(unified: UnifiedTables) -> dict[str, int]:
    """Return the length of the longest value in each text or bytes column that has no dtype yet."""
    widths = {}
    for field in unified.schema:
        _, item_type = _row_shape_and_item_type(field.type)
        if _is_text_or_bytes(item_type) and not result_tables.marks_of(field).dtype:
            widths[field.name] = 1
    if not widths:
        return widths
    for table in unified.read():
        for name in widths:
            items = _flat_items(table[name])
            if arrow.is_text(items.type):
                lengths = pc.utf8_length(items.cast(pa.large_string()))
            else:
                lengths = pc.binary_length(items.cast(pa.large_binary()))
            widths[name] = max(widths[name], pc.max(lengths).as_py() or 0)
    return widths


def _describe_array(field: Field, row_count: int, text_width: int) -> ArraySpec:
    """Describe the output's array for a column. Raise UsageError if no array can hold the type."""
    row_shape, item_type = _row_shape_and_item_type(field.type)
    dtype = _choose_dtype(field, item_type, text_width)
    if dtype is None and row_count == 0:
        dtype = np.dtype(float)
    has_ragged_lists_within_axes = bool(row_shape) and arrow.is_list(item_type)
    if dtype is None or has_ragged_lists_within_axes:
        if pa.types.is_null(item_type):
            raise _not_an_array_error(f"{field.name} has missing values")
        description = "of several types" if mixed_columns.is_mixed(item_type) else field.type
        raise _not_an_array_error(f"{field.name} is {description}")
    attributes = (field.metadata or {}).get(column_metadata.HDF5_ATTRIBUTES_KEY, b"")
    return ArraySpec(dtype, (row_count, *row_shape), attributes=attributes)


def _choose_dtype(field: Field, item_type: DataType, text_width: int) -> Dtype | None:
    """Return the dtype for a column's items, or None if there is no suitable dtype."""
    marks = result_tables.marks_of(field)
    if marks.dtype:
        return numpy_types.parse(marks.dtype)
    if arrow.is_number(item_type):
        return arrow.number_dtype(item_type)
    if arrow.is_text(item_type):
        return np.dtype(f"U{text_width}")
    if arrow.is_bytes(item_type):
        return (
            np.dtype(f"S{text_width}") if marks.has_axes else numpy_types.variable_length_dtype(str)
        )
    if arrow.is_list(item_type) and arrow.is_number(item_type.value_type):
        return numpy_types.variable_length_dtype(arrow.number_dtype(item_type.value_type))
    if arrow.is_list(item_type) and pa.types.is_null(item_type.value_type):
        return numpy_types.variable_length_dtype(np.dtype(float))
    return arrow.numpy_only_dtype(item_type)


def _slabs(
    schema: Schema, tables: Iterable[Table], columns: Mapping[str, ArraySpec]
) -> Iterator[Slab]:
    """Yield each column of each table as a NumPy array, with the column's name."""
    for table in tables:
        for field, array in zip(schema, table.columns, strict=True):
            column = columns[field.name]
            items = _flat_items(array)
            _check_values(field, items, column.dtype)
            if column.dtype.kind == "U":
                # Keep the strings as objects. Padding them all could take a lot of memory.
                values = arrow.to_numpy(items)
            else:
                values = numpy_types.restore_array(items, column.dtype)
            yield field.name, values.reshape(len(table), *column.shape[1:])


def _check_values(field: Field, items: Array, dtype: Dtype) -> None:
    """Reject nulls. Also reject text with a zero byte, as an array would truncate the text.

    Zero bytes are allowed if the worker returned the values as an array of fixed-width bytes.
    """
    if arrow.has_nulls(items):
        raise _not_an_array_error(f"{field.name} has missing values")
    if pa.types.is_struct(items.type):
        for name, child in zip(items.type.names, items.flatten(), strict=True):
            _check_values(field, arrow.flatten_fixed_lists(child), dtype[name].base)
    was_fixed_width = dtype.kind == "S" and result_tables.marks_of(field).dtype
    if was_fixed_width or not _is_text_or_bytes(items.type):
        return
    if pc.match_substring(items.cast(pa.large_binary()), "\0").true_count:
        raise _not_an_array_error(f"{field.name} has text with zero bytes")


def _not_an_array_error(problem: str) -> UsageError:
    return UsageError(
        f"The result {problem}, which an array cannot hold. The results are kept: merge them into "
        ".parquet, .jsonl or .tsv."
    )
