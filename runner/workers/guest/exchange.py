"""Carry batches and results between two Pythons, whose libraries may differ by years.

A value is taken apart into built-in types, which every version pickles alike. In that form each
tuple is a tag with its parts. NumPy and pyarrow are imported only for values that need them.
"""

from __future__ import annotations

import datetime
import decimal
import pickle
import uuid
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, Any, Callable

from . import values

#: Begins each message.
MARK = b"\0gpushard\n"
#: The reply to a worker that is about to write a watched file. No batch is a bare truth value.
NOTED = True
_PROTOCOL = 4
_PLAIN = {type(None), bool, int, float, complex, str, bytes, decimal.Decimal, datetime.date}
_PLAIN |= {datetime.timedelta}
_SEQUENCES = {
    tuple: "tuple",
    values.Yielded: "yielded",
    values.Frame: "frame",
    values.Series: "series",
    values.RowLabels: "labels",
}
_TEXTS = {PurePath: "path", uuid.UUID: "uuid", values.ObjectText: "text"}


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


def pack(data: Any) -> Any:
    """Pack a batch, in which a path stays a path."""
    return _pack(data, _known_input)


def pack_result(returned: Any) -> Any:
    """Pack what a worker returned. Raises UnsupportedError for a type that is not on the list."""
    try:
        return _pack(returned, values.known)
    except RecursionError:
        raise values.UnsupportedError(
            "a value that contains itself, or is nested too deeply"
        ) from None


def _known_input(value: Any) -> Any:
    if isinstance(value, (PurePath, uuid.UUID)):
        return value
    return values.known(value)


def _pack(value: Any, known: Callable[[Any], Any]) -> Any:
    value = known(value)
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return [item if type(item) in _PLAIN else _pack(item, known) for item in value]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind], _pack(list(value), known)
    if kind is dict:
        return "dict", _pack(list(value), known), _pack(list(value.values()), known)
    if isinstance(value, (datetime.datetime, datetime.time)):
        return _pack_time(value)
    for text_kind, tag in _TEXTS.items():
        if isinstance(value, text_kind):
            return tag, str(value)
    if values.is_arrow(value):
        return _pack_arrow(value)
    return _pack_array(value, known)


def _pack_time(value: Any) -> Any:
    if isinstance(value, datetime.time):
        return "time", value.isoformat()
    zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    return "datetime", value.isoformat(), zone, getattr(value, "nanosecond", 0)


def _pack_array(value: Any, known: Callable[[Any], Any]) -> Any:
    import numpy as np

    if isinstance(value, np.ma.MaskedArray):
        return "masked", _pack(value.data, known), _pack(np.ma.getmaskarray(value), known)
    array = np.asarray(value)
    if not array.dtype.hasobject:
        is_scalar = isinstance(value, np.generic)
        return "array", array.shape, _pack_type(array.dtype), array.tobytes(), is_scalar
    if array.dtype.names:
        return "fields", array.shape, _pack({n: array[n] for n in array.dtype.names}, known)
    return "objects", array.shape, _pack(list(array.flat), known)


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


def _datetime(text: str, zone: str | None, nanosecond: int) -> datetime.datetime:
    time = datetime.datetime.fromisoformat(text)
    if zone:
        # Where the zone is not known, the time keeps its offset, and so is the same instant.
        with suppress(ImportError, KeyError):
            from zoneinfo import ZoneInfo

            time = time.astimezone(ZoneInfo(zone))
    if not nanosecond:
        return time
    precise = values.PreciseTime.combine(time.date(), time.timetz())
    precise.nanosecond = nanosecond
    return precise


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
    "yielded": lambda items: values.Yielded(unpack(items)),
    "frame": lambda items: values.Frame(*unpack(items)),
    "series": lambda items: values.Series(*unpack(items)),
    "labels": lambda items: values.RowLabels(*unpack(items)),
    "dict": lambda keys, items: dict(zip(unpack(keys), unpack(items))),
    "path": Path,
    "uuid": uuid.UUID,
    "text": values.ObjectText,
    "time": datetime.time.fromisoformat,
    "datetime": _datetime,
    "array": _array,
    "objects": _objects,
    "fields": _fields,
    "masked": _masked,
    "arrow": _arrow,
}
