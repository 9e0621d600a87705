"""Carry batches and results between two Pythons, whose libraries may differ by years.

A value is taken apart into built-in types, which every version pickles alike. In that form each
tuple is a tag with its parts. NumPy and pyarrow are imported only for values that need them.
"""

from __future__ import annotations

import datetime
import decimal
import pickle
from collections.abc import Iterable, Mapping, Set
from pathlib import Path, PurePath
from typing import IO, Any

#: Begins each message.
MARK = b"\0gpushard\n"
_PROTOCOL = 4
_PLAIN = {type(None), bool, int, float, complex, str, bytes, decimal.Decimal, datetime.date}
_PLAIN |= {datetime.timedelta}


class Frame(dict):  # type: ignore[type-arg]
    """The columns of a DataFrame, whose types may differ from batch to batch."""


def send(pipe: IO[bytes], packed: Any) -> None:
    pipe.write(MARK)
    pickle.dump(packed, pipe, _PROTOCOL)
    pipe.flush()


def receive(pipe: IO[bytes], stray: IO[bytes] | None = None) -> Any:
    """What comes before the mark, such as a launcher's banner, is copied to `stray`."""
    while True:
        line = pipe.readline()
        if not line:
            raise EOFError
        is_marked = line.endswith(MARK)
        if stray and line != MARK:
            stray.write(line[: -len(MARK)] if is_marked else line)
        if is_marked:
            return pickle.load(pipe)


def pack(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list):
        return [item if type(item) in _PLAIN else pack(item) for item in value]
    if isinstance(value, tuple):
        return "tuple", pack(list(value))
    if type(value).__name__ in ("MaskedConstant", "NAType", "NaTType"):
        return None
    if isinstance(value, Mapping):
        return "dict", pack(list(value)), pack(list(value.values()))
    if type(value).__module__.startswith(("pyarrow", "polars")) and hasattr(value, "__len__"):
        return _pack_arrow(value.to_arrow() if hasattr(value, "to_arrow") else value)
    if hasattr(value, "columns") and hasattr(value, "items"):
        if len(set(value.columns)) < len(value.columns):
            raise ValueError("the worker returned two columns of one name")
        return ("frame", *pack(dict(value.items()))[1:])
    if hasattr(value, "__array__"):
        return _pack_array(value)
    return _pack_other(value)


def _pack_other(value: Any) -> Any:
    if isinstance(value, PurePath):
        return "path", str(value)
    if isinstance(value, (datetime.datetime, datetime.time)):
        kind = "datetime" if isinstance(value, datetime.datetime) else "time"
        return "time", kind, getattr(datetime, kind).isoformat(value)
    if isinstance(value, Set):
        return "set", [str(item) for item in value]
    for plain in (str, bytes, float, int):
        if isinstance(value, plain):
            return "".join(value) if plain is str else plain(value)  # type: ignore[arg-type]
    # A generator may yield one list again and again, so each item is packed as it comes.
    return [pack(item) for item in value] if isinstance(value, Iterable) else str(value)


def _pack_array(value: Any) -> Any:
    import numpy as np

    if isinstance(value, np.ma.MaskedArray):
        return "masked", pack(value.data), pack(np.ma.getmaskarray(value))
    if isinstance(value, (np.str_, np.bytes_)):
        return value.item()
    is_plain = isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype.kind != "O"
    if hasattr(value, "isna") and not is_plain:  # a column of pandas
        items = [None if missing else item for item, missing in zip(value, value.isna())]
        return "objects", [len(items)], pack(items)
    array = np.asarray(value)
    if not array.dtype.hasobject:
        is_scalar = isinstance(value, np.generic)
        return "array", array.shape, _pack_type(array.dtype), array.tobytes(), is_scalar
    if array.dtype.names:
        return "fields", array.shape, pack({name: array[name] for name in array.dtype.names})
    return "objects", array.shape, pack(list(array.flat))


def _pack_type(dtype: Any) -> Any:
    """What `numpy.dtype` takes to make it again."""
    if dtype.subdtype:
        return _pack_type(dtype.base), dtype.shape
    if not dtype.names:
        return dtype.str
    return {
        "names": dtype.names,
        "formats": [_pack_type(dtype[name]) for name in dtype.names],
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
    }


def _pack_arrow(value: Any) -> Any:
    import pyarrow as pa

    is_table = hasattr(value, "schema")
    table, sink = value if is_table else pa.table({"column": value}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return "arrow", sink.getvalue().to_pybytes(), is_table


def unpack(packed: Any) -> Any:
    if type(packed) is list:
        return [item if type(item) in _PLAIN else unpack(item) for item in packed]
    return _UNPACKERS[packed[0]](*packed[1:]) if type(packed) is tuple else packed


def _array(shape: Any, dtype: Any, data: bytes, is_scalar: bool) -> Any:
    import numpy as np

    array = np.ndarray(shape, np.dtype(dtype), bytearray(data))
    return array[()] if is_scalar else array


def _objects(shape: Any, items: Any) -> Any:
    import numpy as np

    array = np.empty(len(items), object)
    for at, item in enumerate(unpack(items)):
        array[at] = item
    return array.reshape(shape)


def _fields(shape: Any, packed: Any) -> Any:
    import numpy as np

    fields = unpack(packed)
    array = np.empty(shape, [(n, f.dtype, f.shape[len(shape) :]) for n, f in fields.items()])
    for name, field in fields.items():
        array[name] = field
    return array


def _masked(data: Any, mask: Any) -> Any:
    import numpy as np

    return np.ma.MaskedArray(unpack(data), unpack(mask))


def _arrow(data: bytes, is_table: bool) -> Any:
    import pyarrow as pa

    table = pa.ipc.open_stream(data).read_all()
    return table if is_table else table.column(0)


_UNPACKERS: dict[str, Any] = {
    "tuple": lambda items: tuple(unpack(items)),
    "set": set,
    "dict": lambda keys, values: dict(zip(unpack(keys), unpack(values))),
    "frame": lambda keys, values: Frame(zip(unpack(keys), unpack(values))),
    "path": Path,
    "time": lambda kind, text: getattr(datetime, kind).fromisoformat(text),
    "array": _array,
    "objects": _objects,
    "fields": _fields,
    "masked": _masked,
    "arrow": _arrow,
}
