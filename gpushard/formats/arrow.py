"""Convert columns between NumPy and Arrow, which unlike NumPy has nulls, lists and records."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

#: What pyarrow raises for values that it cannot convert.
ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
# The commonest columns share their buffers directly. pyarrow's own conversions would import pandas,
# which costs each process a third of a second.
_PLAIN = {pa.from_numpy_dtype(name): np.dtype(name) for name in ("i4", "i8", "f4", "f8")}


def is_arrow(column: Any) -> bool:
    return isinstance(column, pa.Array | pa.ChunkedArray)


def is_list(kind: Any) -> bool:
    return bool(
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_number(kind: Any) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def whole(column: Any) -> Any:
    """A column as one array, with the values of a dictionary written out."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def from_numpy(array: Any) -> Any:
    """Further axes become lists of a fixed size, and masked values become nulls."""
    if is_arrow(array):
        return array
    if array.ndim > 1:
        if not array.shape[1]:
            return pa.array([[]] * len(array))
        flat = from_numpy(array.reshape(-1, *array.shape[2:]))
        return pa.FixedSizeListArray.from_arrays(flat, array.shape[1])
    if array.dtype.names:
        return pa.StructArray.from_arrays(
            [from_numpy(array[n]) for n in array.dtype.names], array.dtype.names
        )
    mask = np.ma.getmaskarray(array) if np.ma.isMaskedArray(array) else None
    data = np.asarray(array)
    if data.dtype.kind in "OSUT":
        column = from_python(data.tolist() if mask is None else array.tolist())
        # NumPy and HDF5 hold text as bytes.
        is_text = data.dtype.kind == "S" or dict[str, Any](data.dtype.metadata or {}).get(
            "vlen"
        ) in (str, bytes)
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.string()) if is_text else column
        return column
    if data.dtype.kind == "V" and "float" in data.dtype.name:  # bfloat16 and the like
        data = data.astype(np.float32)
    if mask is None and data.dtype in _PLAIN.values():
        buffer = pa.py_buffer(np.require(data, requirements=["C", "A"]))
        return pa.Array.from_buffers(pa.from_numpy_dtype(data.dtype), len(data), [None, buffer])
    return pa.array(
        data if data.dtype.isnative else data.astype(data.dtype.newbyteorder("=")), mask=mask
    )


def from_python(values: Sequence[Any]) -> Any:
    """Integers that a float would round are refused, not converted."""
    with suppress(*ERRORS):
        if not any(isinstance(value, np.ma.MaskedArray) for value in values):
            return pa.array(values)
    plain = [_plain(value) for value in values]
    with suppress(*ERRORS):
        return pa.array(plain)
    if all(type(value) is int or value is None for value in plain):
        return pa.array(plain, pa.uint64())
    return pa.array(plain)


def _plain(value: Any) -> Any:
    if value is np.ma.masked or type(value).__name__ in ("NAType", "NaTType"):  # pandas' nulls
        return None
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "__array__"):
        return np.asanyarray(value).tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def to_numpy(column: Any) -> Any:
    """Numbers with nulls become a masked array, never floats. Nested values become objects."""
    column = whole(column)
    kind = column.type
    if pa.types.is_fixed_size_list(kind) and not column.null_count and kind.list_size:
        flat = to_numpy(column.flatten())
        return flat.reshape(len(column), kind.list_size, *flat.shape[1:])
    if kind in _PLAIN and len(column) and not column.null_count:
        dtype = _PLAIN[kind]
        data = np.frombuffer(
            column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize
        )
        data.flags.writeable = False
        return data
    if is_number(kind) and column.null_count:
        mask = column.is_null().to_numpy(zero_copy_only=False)
        filled = np.zeros(len(column), kind.to_pandas_dtype())
        filled[~mask] = column.drop_null().to_numpy(zero_copy_only=False)
        return np.ma.MaskedArray(filled, mask)
    if is_number(kind) or is_text(kind) or _is_clock(kind):
        return column.to_numpy(zero_copy_only=False)
    if kind == pa.time64("ns"):  # Python's own times end at microseconds
        return to_numpy(column.view(pa.duration("ns")))
    if is_list(kind) and _is_clock(kind.value_type):
        rows = (to_numpy(row.values) if row.is_valid else None for row in column)
        return np.fromiter(rows, object, len(column))
    return np.fromiter(column.to_pylist(), object, len(column))


def _is_clock(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_duration(kind))


def first_nan(column: Any) -> int | None:
    """The first row that holds NaN, at any depth."""
    column = whole(column)
    if pa.types.is_floating(column.type):
        found = pc.index(pc.is_nan(column), True).as_py()
        return None if found < 0 else int(found)
    if pa.types.is_struct(column.type):
        return min(
            (at for field in column.flatten() if (at := first_nan(field)) is not None), default=None
        )
    if is_list(column.type) and (at := first_nan(column.flatten())) is not None:
        ends = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy())
        return int(np.searchsorted(ends, at, side="right"))
    return None


def common_type(one: Any, other: Any) -> Any:
    """A type that holds both types' values. Raises TypeError if there is none."""
    if one == other:
        return one
    if is_list(one) and is_list(other):
        item = common_type(one.value_type, other.value_type)
        sizes = {getattr(kind, "list_size", -1) for kind in (one, other)}
        return pa.list_(item, sizes.pop() if len(sizes) == 1 else -1)
    printable = (pa.types.is_integer(kind) or kind == pa.float64() for kind in (one, other))
    if any(map(is_text, (one, other))) and any(printable):
        return pa.string()  # as for chromosomes 1, 2 and X
    schemas = [pa.schema([("", kind)]) for kind in (one, other)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def as_text(column: Any) -> Any:
    """A float is spelled as Python spells it, which Arrow does not: 2.0, and not 2."""
    if column.type != pa.float64():
        return column.cast(pa.string())
    return pa.array([None if v is None else repr(v) for v in column.to_pylist()], pa.string())


def conformed(table: Any, schema: Any) -> Any:
    """The table with that schema's columns and types. A value that would change raises."""
    if table.schema.equals(schema):
        return table
    names = set(table.column_names)
    columns = [
        (as_text(table[field.name]) if is_text(field.type) else table[field.name]).cast(field.type)
        if field.name in names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def table_of(columns: Mapping[str, Any], count: int) -> Any:
    """A table of `count` rows. With no columns, it stands for rows that have no values at all."""
    if not columns:
        return pa.table({"": pa.nulls(count)}).select([])
    return pa.Table.from_arrays(list(map(from_numpy, columns.values())), list(columns))


def regrouped(tables: Iterable[Any], size: int) -> Iterator[Any]:
    """The same rows, in tables whose lengths are multiples of `size` wherever they can be."""
    held: list[Any] = []
    count = 0
    for table in tables:
        if held and table.schema != held[0].schema:
            yield pa.concat_tables(held)
            held, count = [], 0
        held.append(table)
        count += len(table)
        if count >= size:
            joined, ready = pa.concat_tables(held), count - count % size
            yield joined.slice(0, ready)
            held, count = [joined.slice(ready)] if ready < count else [], count - ready
    if count:
        yield pa.concat_tables(held)
