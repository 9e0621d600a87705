"""Inspect Arrow columns, and convert between them and NumPy's arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# pyarrow has no type annotations, so these names only tell the reader what is meant.
Array: TypeAlias = pa.Array
DataType: TypeAlias = pa.DataType
Field: TypeAlias = pa.Field
Schema: TypeAlias = pa.Schema
Table: TypeAlias = pa.Table
NumpyArray: TypeAlias = NDArray[Any]

#: What pyarrow raises for values that it cannot convert.
ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
# Numbers share their buffers directly. pyarrow's own conversions would import pandas, which costs
# each process a third of a second.
_SHARED = {
    pa.from_numpy_dtype(name): np.dtype(name)
    for name in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
_NUMPY_VENDOR = "numpy"
_COARSE_TIME_UNITS = ("Y", "M", "W", "D", "h", "m")


class NamedArray(NamedTuple):
    """One column of a table."""

    field: Field
    array: Array


def is_list(kind: DataType) -> bool:
    return bool(
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def is_text(kind: DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: DataType) -> bool:
    is_variable = kind in (pa.binary(), pa.large_binary(), pa.binary_view())
    return is_variable or type(kind) is pa.FixedSizeBinaryType


def is_number(kind: DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def leaf_type(kind: DataType) -> DataType:
    """Return the type within any lists and dictionaries."""
    while is_list(kind) or pa.types.is_dictionary(kind):
        kind = kind.value_type
    return kind


def number_dtype(kind: DataType) -> np.dtype[Any]:
    return np.dtype(bool) if pa.types.is_boolean(kind) else _SHARED[kind]


def numpy_only_dtype(kind: DataType) -> np.dtype[Any] | None:
    """Return the dtype of numbers that Arrow has no type for, such as complex ones, or None."""
    if isinstance(kind, pa.OpaqueType) and kind.vendor_name == _NUMPY_VENDOR:
        return np.dtype(str(kind.type_name))
    return None


def combined(column: Array) -> Array:
    """Return a column as one array."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def decoded(column: Array) -> Array:
    """Return a column as one array, with the values of a dictionary written out."""
    column = combined(column)
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def whole(column: Array) -> Array:
    """Return a decoded column, or the storage of a column of an extension type."""
    column = decoded(column)
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def table_of(columns: Sequence[NamedArray], rows: int) -> Table:
    """Make a table. `rows` matters only for a table that has no columns."""
    if not columns:
        return pa.Table.from_arrays([pa.nulls(rows)], [""]).select([])
    schema = pa.schema([column.field for column in columns])
    return pa.Table.from_arrays([column.array for column in columns], schema=schema)


def columns_of(table: Table) -> list[NamedArray]:
    return list(map(NamedArray, table.schema, table.columns))


def taken(column: Array, rows: Sequence[int] | NumpyArray) -> Array:
    """Return those rows of a column, in that order."""
    try:
        return column.take(from_numpy(np.asarray(rows, np.int64)))
    except pa.ArrowNotImplementedError:  # as for string views
        array = combined(column)
        return pa.concat_arrays([array[:0], *(array[row : row + 1] for row in rows)])


def taken_rows(table: Table, rows: Sequence[int]) -> Table:
    columns = [NamedArray(field, taken(array, rows)) for field, array in columns_of(table)]
    return table_of(columns, len(rows))


def as_lists(items: Array, lengths: NumpyArray, is_null: NumpyArray | None = None) -> Array:
    """Group consecutive items into lists of those lengths."""
    offsets = from_numpy(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])).cast(pa.int32())
    mask = from_numpy(is_null) if is_null is not None and is_null.any() else None
    return pa.ListArray.from_arrays(offsets, items, mask=mask)


def with_axes(items: Array, shape: Sequence[int]) -> Array:
    """Fold items into lists of fixed sizes. `shape` begins with the number of rows."""
    for axis in reversed(range(1, len(shape))):
        kind, count = pa.list_(items.type, shape[axis]), int(np.prod(shape[:axis]))
        items = pa.Array.from_buffers(kind, count, [None], children=[items])
    return items


def tensor_axes(column: Array) -> Array:
    """Return a column of Arrow's tensor type as lists of fixed sizes."""
    kind = column.type
    shape, order = kind.shape, kind.permutation or range(len(kind.shape))
    places = np.arange(len(column) * int(np.prod(shape))).reshape(len(column), *shape)
    places = places.transpose(0, *(axis + 1 for axis in order))
    return with_axes(taken(without_axes(column.storage), places.reshape(-1)), places.shape)


def fixed_axes(kind: DataType) -> tuple[int, ...]:
    """Return the sizes of a type's lists, as far as they are fixed."""
    shape = []
    while pa.types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    return tuple(shape)


def without_axes(column: Array) -> Array:
    """Return the items of lists of fixed sizes. A list that is null counts as that many nulls."""
    column = decoded(column)
    while pa.types.is_fixed_size_list(column.type):
        items = column.flatten()
        if column.null_count:
            is_valid = column.is_valid().to_numpy(zero_copy_only=False)
            is_item = np.repeat(is_valid, column.type.list_size)
            items = items.take(pa.array(np.cumsum(is_item) - 1, mask=~is_item))
        column = decoded(items)
    return column


def from_numpy(array: NumpyArray) -> Array:
    """Convert an array of numbers, times or text that has one axis. Masked values become nulls.

    The result may share the array's memory. Raises TypeError for any other dtype.
    """
    is_masked = type(array) is not np.ndarray and np.ma.is_masked(array)
    mask = np.ma.getmaskarray(array) if is_masked else None
    data = np.asarray(array)
    if data.dtype.kind in "UT":
        return pa.array(data.tolist(), pa.string(), mask=mask)
    if data.dtype.kind == "S":
        return text_if_valid(of_bytes(data.tolist(), mask))
    if data.dtype.kind == "V" and "float" in data.dtype.name:  # bfloat16 and the like
        data = data.astype(np.float32)
    data = np.require(data, data.dtype.newbyteorder("="), ["C", "A"])
    if data.dtype.kind in "Mm":
        return _from_times(data, mask)
    if data.dtype.kind == "b":
        return pa.Array.from_buffers(pa.bool_(), len(data), [_validity(mask), _bits(data)])
    if data.dtype.kind in "iuf" and data.dtype.itemsize <= 8:
        kind = pa.from_numpy_dtype(data.dtype)
    elif data.dtype.kind in "fc":
        kind = pa.opaque(pa.binary(data.dtype.itemsize), data.dtype.str, _NUMPY_VENDOR)
    else:
        raise TypeError(f"an array of {data.dtype} has no counterpart in a table")
    buffers = [_validity(mask), pa.py_buffer(data.view(np.uint8))]
    return pa.Array.from_buffers(kind, len(data), buffers)


def of_bytes(values: Sequence[bytes], mask: NumpyArray | None = None) -> Array:
    """Make a binary column. Unlike `pyarrow.array`, this does not import pandas."""
    offsets = np.zeros(len(values) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, values), np.int64, len(values)), out=offsets[1:])
    buffers = [_validity(mask), pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers).cast(pa.binary())


def _bits(flags: NumpyArray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _validity(mask: NumpyArray | None) -> pa.Buffer | None:
    return None if mask is None else _bits(~mask)


def _from_times(data: NumpyArray, mask: NumpyArray | None) -> Array:
    unit, step = np.datetime_data(data.dtype)
    if data.dtype.kind == "M" and unit in ("Y", "M", "W", "D"):
        data = data.astype("M8[D]")
    elif unit in _COARSE_TIME_UNITS:
        data = data.astype(f"{data.dtype.kind}8[s]", casting="safe")
    elif step != 1:
        data = data.astype(f"{data.dtype.kind}8[{unit}]")
    is_missing = np.isnat(data) if mask is None else np.isnat(data) | mask
    return pa.array(data, mask=is_missing)


def text_if_valid(column: Array) -> Array:
    """Return bytes as text if they are UTF-8. NumPy, HDF5 and CSV files hold text as bytes."""
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        return column


def to_numpy(column: Array) -> NumpyArray:
    """Numbers with nulls become a masked array, never floats. Nested values become objects."""
    dtype = _SHARED.get(column.type, numpy_only_dtype(column.type))
    column = whole(column)
    kind = column.type
    if pa.types.is_fixed_size_list(kind) and not column.null_count:
        flat = to_numpy(column.flatten())
        return flat.reshape(len(column), kind.list_size, *flat.shape[1:])
    if dtype is not None and not column.null_count:
        if not len(column):
            return np.empty(0, dtype)
        start = column.offset * dtype.itemsize
        data = np.frombuffer(column.buffers()[1], dtype, len(column), start)
        data.flags.writeable = False
        return data
    if (dtype is not None or is_number(kind)) and column.null_count:
        mask = column.is_null().to_numpy(zero_copy_only=False)
        present = column.drop_null()
        filled = np.zeros(len(column), number_dtype(kind) if dtype is None else dtype)
        if is_number(kind):
            filled[~mask] = present.to_numpy(zero_copy_only=False)
        else:
            filled[~mask] = np.frombuffer(b"".join(present.to_pylist()), filled.dtype)
        return np.ma.MaskedArray(filled, mask)
    if is_number(kind) or is_text(kind) or _is_clock(kind):
        converted: NumpyArray = column.to_numpy(zero_copy_only=False)
        return converted
    if kind == pa.time64("ns"):  # Python's own times end at microseconds
        return to_numpy(column.view(pa.duration("ns")))
    if is_list(kind) and _is_clock(kind.value_type):
        rows = (to_numpy(row.values) if row.is_valid else None for row in column)
        return np.fromiter(rows, object, len(column))
    return np.fromiter(column.to_pylist(), object, len(column))


def _is_clock(kind: DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_duration(kind))


def list_lengths(column: Array) -> NumpyArray:
    """Return the length of each list, which is 0 for a null."""
    lengths = pc.list_value_length(column)
    return to_numpy(lengths.fill_null(0) if lengths.null_count else lengths)


def list_shape(column: Array) -> tuple[int | None, ...]:
    """Return the length of a column's lists at each depth, or None where the lengths differ.

    Lists that are null do not count, and the shape ends where there is nothing within.
    """
    shape: list[int | None] = []
    column = decoded(column)
    while is_list(column.type) and column.null_count < len(column):
        lengths = to_numpy(pc.list_value_length(column).drop_null())
        shape.append(int(lengths[0]) if (lengths == lengths[0]).all() else None)
        column = decoded(column.flatten())
    return tuple(shape)


def has_nulls(column: Array) -> bool:
    """Whether a column, or any list within it, has a null."""
    column = decoded(column)
    while is_list(column.type) and not column.null_count:
        column = decoded(column.flatten())
    return bool(column.null_count)


def first_nan(column: Array) -> int | None:
    """Return the first row that holds NaN, at any depth."""
    column = decoded(column)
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
    if is_list(column.type) and (item := first_nan(column.flatten())) is not None:
        return int(np.searchsorted(np.cumsum(list_lengths(column)), item, side="right"))
    return None
