"""Inspect Arrow columns, and convert between Arrow columns and NumPy arrays.

A "column" here is either a `pyarrow.Array` or a `pyarrow.ChunkedArray`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# pyarrow has no type annotations, so mypy cannot check these types. They serve as documentation.
Array: TypeAlias = pa.Array
DataType: TypeAlias = pa.DataType
Field: TypeAlias = pa.Field
Schema: TypeAlias = pa.Schema
Table: TypeAlias = pa.Table
NumpyArray: TypeAlias = NDArray[Any]

#: The exceptions that pyarrow raises for values that it cannot convert.
CONVERSION_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
#: The NumPy dtype of each Arrow number type that has the same memory layout. This module converts
#: such numbers by sharing their buffers, because pyarrow's own conversions import pandas, which
#: costs each process a third of a second.
_NUMBER_DTYPES = {
    pa.from_numpy_dtype(name): np.dtype(name)
    for name in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
#: The vendor name of the opaque Arrow types that wrap NumPy-only numbers, such as complex numbers.
_NUMPY_VENDOR = "numpy"
_DATE_UNITS = ("Y", "M", "W", "D")
_UNITS_COARSER_THAN_SECONDS = (*_DATE_UNITS, "h", "m")


class NamedArray(NamedTuple):
    """One column of a table, together with the column's field."""

    field: Field
    array: Array


def is_list(data_type: DataType) -> bool:
    """Return whether a type is a list, a large list or a fixed-size list."""
    return bool(
        pa.types.is_list(data_type)
        or pa.types.is_large_list(data_type)
        or pa.types.is_fixed_size_list(data_type)
    )


def is_text(data_type: DataType) -> bool:
    """Return whether a type is one of Arrow's string types."""
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(data_type: DataType) -> bool:
    """Return whether a type is one of Arrow's binary types, of variable or fixed size."""
    is_variable_size = data_type in (pa.binary(), pa.large_binary(), pa.binary_view())
    # `isinstance` would also accept the decimal types, which are subclasses.
    return is_variable_size or type(data_type) is pa.FixedSizeBinaryType


def is_number(data_type: DataType) -> bool:
    """Return whether a type is an integer, a float or a boolean."""
    return bool(
        pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_boolean(data_type)
    )


def leaf_type(data_type: DataType) -> DataType:
    """Return the type of the values inside any levels of lists and dictionaries."""
    while is_list(data_type) or pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    return data_type


def number_dtype(data_type: DataType) -> np.dtype:
    """Return the NumPy dtype of a type for which `is_number` is true."""
    return np.dtype(bool) if pa.types.is_boolean(data_type) else _NUMBER_DTYPES[data_type]


def numpy_only_dtype(data_type: DataType) -> np.dtype | None:
    """Return the dtype of numbers that Arrow has no type for, such as complex numbers.

    `from_numpy` stores such numbers in an opaque type. Return None for every other type.
    """
    if isinstance(data_type, pa.OpaqueType) and data_type.vendor_name == _NUMPY_VENDOR:
        return np.dtype(str(data_type.type_name))
    return None


def combine_chunks(column: Array) -> Array:
    """Return a column as one contiguous array, joining its chunks if it has several."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def decode_dictionary(column: Array) -> Array:
    """Return a column as one contiguous array, without dictionary encoding."""
    column = combine_chunks(column)
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def to_plain_array(column: Array) -> Array:
    """Return a column as one plain array: decoded, and unwrapped from any extension type."""
    column = decode_dictionary(column)
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def build_table(columns: Sequence[NamedArray], rows: int) -> Table:
    """Build a table from columns. `rows` is used only as the length of a table without columns."""
    if not columns:
        return pa.Table.from_arrays([pa.nulls(rows)], [""]).select([])
    schema = pa.schema([column.field for column in columns])
    return pa.Table.from_arrays([column.array for column in columns], schema=schema)


def columns_of(table: Table) -> list[NamedArray]:
    """Return a table's columns, each with its field."""
    return list(map(NamedArray, table.schema, table.columns))


def take_values(column: Array, rows: Sequence[int] | NumpyArray) -> Array:
    """Return the values of a column at the positions `rows`, in that order."""
    try:
        return column.take(from_numpy(np.asarray(rows, np.int64)))
    except pa.ArrowNotImplementedError:
        # pyarrow cannot take from some types, such as string views.
        array = combine_chunks(column)
        single_rows = [array[row : row + 1] for row in rows]
        # The empty slice gives the result its type even if `rows` is empty.
        return pa.concat_arrays([array[:0], *single_rows])


def take_rows(table: Table, rows: Sequence[int]) -> Table:
    """Return the rows of a table at the positions `rows`, in that order."""
    columns = [NamedArray(field, take_values(array, rows)) for field, array in columns_of(table)]
    return build_table(columns, len(rows))


def group_into_lists(items: Array, lengths: NumpyArray, is_null: NumpyArray | None = None) -> Array:
    """Group consecutive items into lists of the given lengths. `is_null` marks null lists."""
    ends = np.cumsum(lengths, dtype=np.int64)
    offsets = from_numpy(np.concatenate([[0], ends])).cast(pa.int32())
    mask = from_numpy(is_null) if is_null is not None and is_null.any() else None
    return pa.ListArray.from_arrays(offsets, items, mask=mask)


def to_fixed_lists(items: Array, shape: Sequence[int]) -> Array:
    """Reshape flat items into nested fixed-size lists. `shape[0]` is the number of rows."""
    for axis in reversed(range(1, len(shape))):
        list_type = pa.list_(items.type, shape[axis])
        list_count = int(np.prod(shape[:axis]))
        items = pa.Array.from_buffers(list_type, list_count, [None], children=[items])
    return items


def tensor_to_lists(column: Array) -> Array:
    """Convert a column of Arrow's tensor type to nested fixed-size lists, in logical axis order."""
    stored_shape = column.type.shape
    permutation = column.type.permutation or range(len(stored_shape))
    item_count = len(column) * int(np.prod(stored_shape))
    positions = np.arange(item_count).reshape(len(column), *stored_shape)
    positions = positions.transpose(0, *(axis + 1 for axis in permutation))
    items = take_values(flatten_fixed_lists(column.storage), positions.reshape(-1))
    return to_fixed_lists(items, positions.shape)


def fixed_list_shape(data_type: DataType) -> tuple[int, ...]:
    """Return the sizes of a type's nested fixed-size lists, up to the first other type."""
    shape = []
    while pa.types.is_fixed_size_list(data_type):
        shape.append(data_type.list_size)
        data_type = data_type.value_type
    return tuple(shape)


def flatten_fixed_lists(column: Array) -> Array:
    """Flatten nested fixed-size lists. A null list of size n becomes n null items."""
    column = decode_dictionary(column)
    while pa.types.is_fixed_size_list(column.type):
        items = column.flatten()
        if column.null_count:
            # `flatten` omits the items of null lists, so insert nulls in their place.
            is_valid_list = column.is_valid().to_numpy(zero_copy_only=False)
            is_valid_item = np.repeat(is_valid_list, column.type.list_size)
            positions = pa.array(np.cumsum(is_valid_item) - 1, mask=~is_valid_item)
            items = items.take(positions)
        column = decode_dictionary(items)
    return column


def from_numpy(array: NumpyArray) -> Array:
    """Convert a one-dimensional array of numbers, times or text. Masked values become nulls.

    The result may share the array's memory. Raise TypeError for any other dtype.
    """
    # Testing the type first avoids importing `numpy.ma` for a plain array.
    is_masked = type(array) is not np.ndarray and np.ma.is_masked(array)
    mask = np.ma.getmaskarray(array) if is_masked else None
    data = np.asarray(array)
    if data.dtype.kind in "UT":
        return pa.array(data.tolist(), pa.string(), mask=mask)
    if data.dtype.kind == "S":
        return text_if_valid(from_bytes(data.tolist(), mask))
    if data.dtype.kind == "V" and "float" in data.dtype.name:  # such as bfloat16
        data = data.astype(np.float32)
    data = np.require(data, data.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])
    if data.dtype.kind in "Mm":
        return _from_numpy_times(data, mask)
    if data.dtype.kind == "b":
        return pa.Array.from_buffers(pa.bool_(), len(data), [_validity_bitmap(mask), _bitmap(data)])
    if data.dtype.kind in "iuf" and data.dtype.itemsize <= 8:
        data_type = pa.from_numpy_dtype(data.dtype)
    elif data.dtype.kind in "fc":  # long doubles and complex numbers
        data_type = pa.opaque(pa.binary(data.dtype.itemsize), data.dtype.str, _NUMPY_VENDOR)
    else:
        raise TypeError(f"an array of {data.dtype} cannot be stored in a table")
    buffers = [_validity_bitmap(mask), pa.py_buffer(data.view(np.uint8))]
    return pa.Array.from_buffers(data_type, len(data), buffers)


def from_bytes(values: Sequence[bytes], mask: NumpyArray | None = None) -> Array:
    """Build a binary column. Unlike `pyarrow.array`, this function does not import pandas."""
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    offsets = np.zeros(len(values) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    buffers = [_validity_bitmap(mask), pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers).cast(pa.binary())


def _bitmap(flags: NumpyArray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _validity_bitmap(mask: NumpyArray | None) -> pa.Buffer | None:
    return None if mask is None else _bitmap(~mask)


def _from_numpy_times(data: NumpyArray, mask: NumpyArray | None) -> Array:
    """Convert datetimes or timedeltas to a unit that Arrow supports. NaT becomes null."""
    unit, step = np.datetime_data(data.dtype)
    base_type = "datetime64" if data.dtype.kind == "M" else "timedelta64"
    if base_type == "datetime64" and unit in _DATE_UNITS:
        data = data.astype("datetime64[D]")
    elif unit in _UNITS_COARSER_THAN_SECONDS:
        data = data.astype(f"{base_type}[s]", casting="safe")
    elif step != 1:  # a multiple of a unit, such as 10 ms
        data = data.astype(f"{base_type}[{unit}]")
    is_missing = np.isnat(data)
    if mask is not None:
        is_missing |= mask
    return pa.array(data, mask=is_missing)


def text_if_valid(column: Array) -> Array:
    """Convert a binary column to text if it is valid UTF-8, and otherwise return it unchanged.

    NumPy, HDF5 and CSV files all store text as bytes.
    """
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        return column


def to_numpy(column: Array) -> NumpyArray:
    """Convert a column to a NumPy array, which may be a read-only view of the column's memory.

    Numbers with nulls become a masked array, and are never converted to floats. Fixed-size lists
    without nulls become further axes. Other nested values become Python objects.
    """
    buffer_dtype = _NUMBER_DTYPES.get(column.type, numpy_only_dtype(column.type))
    column = to_plain_array(column)
    data_type = column.type
    if pa.types.is_fixed_size_list(data_type) and not column.null_count:
        items = to_numpy(column.flatten())
        return items.reshape(len(column), data_type.list_size, *items.shape[1:])
    if buffer_dtype is not None:
        if column.null_count:
            return _to_masked_array(column, buffer_dtype)
        return _view_buffer(column, buffer_dtype)
    if is_number(data_type) and column.null_count:
        return _to_masked_array(column, number_dtype(data_type))
    if is_number(data_type) or is_text(data_type) or _is_timestamp_or_duration(data_type):
        converted: NumpyArray = column.to_numpy(zero_copy_only=False)
        return converted
    if data_type == pa.time64("ns"):  # Python's `time` would lose the nanoseconds
        return to_numpy(column.view(pa.duration("ns")))
    if is_list(data_type) and _is_timestamp_or_duration(data_type.value_type):
        rows = (to_numpy(row.values) if row.is_valid else None for row in column)
        return np.fromiter(rows, object, len(column))
    return np.fromiter(column.to_pylist(), object, len(column))


def _view_buffer(column: Array, dtype: np.dtype) -> NumpyArray:
    """Return a read-only view of a column of numbers that has no nulls."""
    if not len(column):
        return np.empty(0, dtype)
    _, data_buffer = column.buffers()
    view = np.frombuffer(data_buffer, dtype, len(column), offset=column.offset * dtype.itemsize)
    view.flags.writeable = False
    return view


def _to_masked_array(column: Array, dtype: np.dtype) -> NumpyArray:
    """Convert a column of numbers to an array in which the nulls are masked zeros."""
    is_null = column.is_null().to_numpy(zero_copy_only=False)
    non_null = column.drop_null()
    values = np.zeros(len(column), dtype)
    if is_number(column.type):
        values[~is_null] = non_null.to_numpy(zero_copy_only=False)
    else:  # numbers that Arrow has no type for, which are stored as bytes
        values[~is_null] = np.frombuffer(b"".join(non_null.to_pylist()), dtype)
    return np.ma.MaskedArray(values, is_null)


def _is_timestamp_or_duration(data_type: DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_duration(data_type))


def list_lengths(column: Array) -> NumpyArray:
    """Return the length of each list in a column. A null list has the length 0."""
    lengths = pc.list_value_length(column)
    return to_numpy(lengths.fill_null(0) if lengths.null_count else lengths)


def list_shape(column: Array) -> tuple[int | None, ...]:
    """Return the length of a column's lists at each depth, or None where the lengths differ.

    Null lists are ignored. The shape ends at the first depth that has no lists.
    """
    shape: list[int | None] = []
    column = decode_dictionary(column)
    while is_list(column.type) and column.null_count < len(column):
        lengths = to_numpy(pc.list_value_length(column).drop_null())
        are_equal = (lengths == lengths[0]).all()
        shape.append(int(lengths[0]) if are_equal else None)
        column = decode_dictionary(column.flatten())
    return tuple(shape)


def has_nulls(column: Array) -> bool:
    """Return whether a column, or any list within the column, contains a null."""
    column = decode_dictionary(column)
    while is_list(column.type) and not column.null_count:
        column = decode_dictionary(column.flatten())
    return bool(column.null_count)


def first_nan(column: Array) -> int | None:
    """Return the position of the first row that contains NaN at any depth, or None."""
    column = decode_dictionary(column)
    if pa.types.is_floating(column.type) or numpy_only_dtype(column.type):
        is_nan = np.isnan(to_numpy(column))
        if column.null_count:
            is_nan = np.ma.filled(is_nan, fill_value=False)
        return int(is_nan.argmax()) if is_nan.any() else None
    if isinstance(column, pa.ExtensionArray):
        return first_nan(column.storage)
    if pa.types.is_struct(column.type):
        rows = [row for row in map(first_nan, column.flatten()) if row is not None]
        return min(rows, default=None)
    if is_list(column.type):
        item_position = first_nan(column.flatten())
        if item_position is not None:
            list_ends = np.cumsum(list_lengths(column))
            return int(np.searchsorted(list_ends, item_position, side="right"))
    return None
