"""Send batches and results between two interpreters, whose libraries may be years apart.

A value is packed into built-in types, which every version of Python pickles in the same way. In the
packed form, a scalar or a list stands for itself. Every tuple is a tag followed by the parts of
some other value, such as ("path", "a.txt").

NumPy and pyarrow are imported only for values that need them.
"""

from __future__ import annotations

import datetime
import decimal
import pickle
import uuid
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, TYPE_CHECKING, Any, Callable

from . import values

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from numpy.typing import DTypeLike

    #: Converts one object to a supported type, or raises UnsupportedError.
    Normaliser = Callable[[object], object]

#: The bytes that begin each message.
MARK = b"\0gpushard\n"
#: The reply to a worker that has announced a write to a watched file. This reply cannot be mistaken
#: for a batch, because no batch is a bare boolean.
WRITE_ACKNOWLEDGED = True
#: The newest pickle protocol that Python 3.7 can read.
PICKLE_PROTOCOL = 4
#: The types that are sent unchanged.
_PLAIN_TYPES = {
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    decimal.Decimal,
    datetime.date,
    datetime.timedelta,
}
#: The tag of each type that is sent as a list of its items.
_SEQUENCE_TAGS = {
    tuple: "tuple",
    values.Yielded: "yielded",
    values.Frame: "frame",
    values.Series: "series",
    values.RowLabels: "labels",
}
#: The tag of each type that is sent as a string.
_TEXT_TAGS = {PurePath: "path", uuid.UUID: "uuid", values.ObjectText: "text"}


def send(pipe: IO[bytes], message: object) -> None:
    """Write one message, which must consist of built-in types."""
    pipe.write(MARK)
    pickle.dump(message, pipe, PICKLE_PROTOCOL)
    pipe.flush()


def receive(pipe: IO[bytes], stray_output: IO[bytes] | None = None) -> Any:
    """Read one message. Raise EOFError if the pipe is closed first.

    Anything that comes before the message, such as a launcher's banner, goes to `stray_output`.
    """
    while True:
        line = pipe.readline()
        if not line:
            raise EOFError
        has_mark = line.endswith(MARK)
        stray_bytes = line[: -len(MARK)] if has_mark else line
        if stray_output and stray_bytes:
            stray_output.write(stray_bytes)
        if has_mark:
            return pickle.load(pipe)


def pack(data: object) -> object:
    """Pack a batch's data. Paths and UUIDs keep their types, whereas in a result they are text."""
    return _pack(data, _normalise_input)


def pack_result(returned: object) -> object:
    """Pack what a worker returned. Raise UnsupportedError for a type that is not supported."""
    try:
        return _pack(returned, values.normalise)
    except RecursionError:
        raise values.UnsupportedError(
            "a value that contains itself, or is nested too deeply"
        ) from None


def _normalise_input(value: object) -> object:
    if isinstance(value, (PurePath, uuid.UUID)):
        return value
    return values.normalise(value)


def _pack(value: Any, normalise: Normaliser) -> object:
    """Pack a value and everything in it, applying `normalise` to each object first."""
    value = normalise(value)
    value_type = type(value)
    if value_type in _PLAIN_TYPES:
        return value
    if value_type is list:
        return [item if type(item) in _PLAIN_TYPES else _pack(item, normalise) for item in value]
    if value_type in _SEQUENCE_TAGS:
        return _SEQUENCE_TAGS[value_type], _pack(list(value), normalise)
    if value_type is dict:
        return "dict", _pack(list(value), normalise), _pack(list(value.values()), normalise)
    if isinstance(value, datetime.time):
        return "time", value.isoformat()
    if isinstance(value, datetime.datetime):
        return _pack_datetime(value)
    for text_type, tag in _TEXT_TAGS.items():
        if isinstance(value, text_type):
            return tag, str(value)
    if values.is_arrow(value):
        return _pack_arrow(value)
    return _pack_numpy(value, normalise)


def _pack_datetime(value: datetime.datetime) -> object:
    # zoneinfo calls the time zone's name `key`, and pytz calls it `zone`.
    zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    return "datetime", value.isoformat(), zone, getattr(value, "nanosecond", 0)


def _pack_numpy(value: np.ndarray | np.generic, normalise: Normaliser) -> object:
    import numpy as np

    if isinstance(value, np.ma.MaskedArray):
        return "masked", _pack(value.data, normalise), _pack(np.ma.getmaskarray(value), normalise)
    array = np.asarray(value)
    if not array.dtype.hasobject:
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return tag, array.shape, _pack_dtype(array.dtype), array.tobytes()
    if array.dtype.names:
        fields = {name: array[name] for name in array.dtype.names}
        return "fields", array.shape, _pack(fields, normalise)
    return "objects", array.shape, _pack(list(array.flat), normalise)


def _pack_dtype(dtype: np.dtype) -> object:
    """Return a description in built-in types from which `numpy.dtype` makes the same dtype."""
    if dtype.subdtype:
        return _pack_dtype(dtype.base), dtype.shape
    if not dtype.names or not dtype.fields:
        return dtype.str
    return {
        "names": dtype.names,
        "formats": [_pack_dtype(dtype[name]) for name in dtype.names],
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
    }


def _pack_arrow(value: pa.Table | pa.Array) -> object:
    """Pack a table or a column in Arrow's stream format."""
    import pyarrow as pa

    if hasattr(value, "schema"):
        tag = "table"
        table = value
    else:
        tag = "column"
        table = pa.table({"column": value})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return tag, sink.getvalue().to_pybytes()


def unpack(packed: object) -> Any:
    """Rebuild a value from the form that `pack` or `pack_result` made."""
    if type(packed) is list:
        return [item if type(item) in _PLAIN_TYPES else unpack(item) for item in packed]
    if type(packed) is tuple:
        tag, *parts = packed
        return _UNPACKERS[tag](*parts)
    return packed


def _unpack_datetime(text: str, zone: str | None, nanosecond: int) -> datetime.datetime:
    time = datetime.datetime.fromisoformat(text)
    if zone:
        # If the zone is unknown here, the time keeps its UTC offset and is still the same instant.
        with suppress(ImportError, KeyError):
            from zoneinfo import ZoneInfo

            time = time.astimezone(ZoneInfo(zone))
    if not nanosecond:
        return time
    precise = values.PreciseTime.combine(time.date(), time.timetz())
    precise.nanosecond = nanosecond
    return precise


def _unpack_array(shape: tuple[int, ...], dtype: DTypeLike, data: bytes) -> np.ndarray:
    import numpy as np

    return np.ndarray(shape, np.dtype(dtype), bytearray(data))  # A bytearray keeps it writable.


def _unpack_objects(shape: tuple[int, ...], items: list[object]) -> np.ndarray:
    import numpy as np

    # The items are assigned one by one, or NumPy would turn nested lists into further axes.
    array = np.empty(len(items), object)
    for index, item in enumerate(unpack(items)):
        array[index] = item
    return array.reshape(shape)


def _unpack_fields(shape: tuple[int, ...], packed_fields: object) -> np.ndarray:
    """Rebuild a structured array from an array for each field."""
    import numpy as np

    fields = unpack(packed_fields)
    dtype = [(name, field.dtype, field.shape[len(shape) :]) for name, field in fields.items()]
    array = np.empty(shape, dtype)
    for name, field in fields.items():
        array[name] = field
    return array


def _unpack_masked(data: object, mask: object) -> np.ndarray:
    import numpy as np

    return np.ma.MaskedArray(unpack(data), unpack(mask))


def _unpack_table(data: bytes) -> pa.Table:
    import pyarrow as pa

    return pa.ipc.open_stream(data).read_all()


#: For each tag, the function that rebuilds a value from the parts after the tag.
_UNPACKERS: dict[str, Callable[..., object]] = {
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
    "datetime": _unpack_datetime,
    "array": _unpack_array,
    "scalar": lambda shape, dtype, data: _unpack_array(shape, dtype, data)[()],
    "objects": _unpack_objects,
    "fields": _unpack_fields,
    "masked": _unpack_masked,
    "table": _unpack_table,
    "column": lambda data: _unpack_table(data).column(0),
}
