"""The closed list of the types that a worker may return. docs/workers.md has it as a table.

`known` turns one object into a built-in type, one of NumPy's or Arrow's, or one of this module's.
It imports no library: a value of a library's type shows that the worker has imported it already.
"""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any, NamedTuple

#: The types that need no conversion, and hold no other values.
SCALARS = {type(None), bool, int, float, complex, str, bytes, decimal.Decimal}
SCALARS |= {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
_NULL_TYPES = ("MaskedConstant", "NAType", "NaTType")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")
_MICROSECONDS_END = len("2000-01-01 00:00:00.000000")
_LIST_OF_TYPES = "docs/workers.md lists the types that a worker may return"


class UnsupportedError(Exception):
    """A value is not on the list. The message completes the words "the worker returned"."""


class ObjectText(str):
    """The text of an object such as a Path. Unlike a str, it is a value and never a whole line."""


class Yielded(list):  # type: ignore[type-arg]
    """The items of a generator or another iterator."""


class PreciseTime(datetime.datetime):
    """A timestamp of pandas, with its nanoseconds."""

    nanosecond = 0

    def __str__(self) -> str:
        if not self.nanosecond:
            return super().__str__()
        text = self.isoformat(" ", "microseconds")
        return f"{text[:_MICROSECONDS_END]}{self.nanosecond:03}{text[_MICROSECONDS_END:]}"


class RowLabels(NamedTuple):
    """The index of a DataFrame or a Series."""

    names: list[str]  # of those of its levels that have one
    labels: Any  # an array or a list


class Series(NamedTuple):
    column: Any  # an array or a list
    labels: RowLabels


class Frame(NamedTuple):
    columns: dict[Any, Any]  # each an array or a list
    labels: RowLabels


_OWN = {list, tuple, dict, ObjectText, Yielded, PreciseTime, RowLabels, Series, Frame}


def known(value: Any) -> Any:
    """Convert one object, but not the objects within it. Raises UnsupportedError."""
    kind = type(value)
    if kind in SCALARS or kind in _OWN:
        return value
    if kind.__name__ in _NULL_TYPES:
        return None
    for applies, convert in _CONVERSIONS:
        if applies(value):
            return convert(value)
    raise unsupported(value)


def known_batch(returned: Any) -> Any:
    """Convert what a worker returned for a batch. There, any other iterable is a generator."""
    is_listed = type(returned) in _OWN or any(
        applies(returned) for applies, _ in _CONVERSIONS if applies is not _has_own_text
    )
    if not is_listed and isinstance(returned, Iterable):
        return _yielded(returned)
    if not is_listed and type(returned) not in SCALARS:
        raise unsupported(returned)
    return known(returned)


def is_reordered(before: Any, after: Any) -> bool:
    """Whether a worker has changed the order of its batch in place, as `batch.sort()` does."""
    if isinstance(before, dict):
        return any(is_reordered(column, after.get(name, column)) for name, column in before.items())
    if type(before) is not type(after):
        return False
    old: list[Any]
    new: list[Any]
    if isinstance(before, list):
        old, new = list(map(id, before)), list(map(id, after))
    elif before.dtype.hasobject:
        old, new = list(map(id, before.flat)), list(map(id, after.flat))
    elif before.tobytes() == after.tobytes():
        return False
    else:
        old = [before[row : row + 1].tobytes() for row in range(len(before))]
        new = [after[row : row + 1].tobytes() for row in range(len(after))]
    return old != new and sorted(old) == sorted(new)


def unsupported(value: Any, advice: str = _LIST_OF_TYPES) -> UnsupportedError:
    kind = type(value)
    module = "" if kind.__module__ == "builtins" else kind.__module__ + "."
    return UnsupportedError(f"a value of the type {module}{kind.__qualname__}; {advice}")


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def _from_numpy(value: Any) -> Any:
    import numpy as np

    if value.dtype.kind == "V" and "float" in value.dtype.name:  # bfloat16 and the like
        value = value.astype(np.float32)
    if isinstance(value, np.ndarray):
        if not value.ndim:
            return known(value[()])
        if type(value) is np.ndarray or np.ma.is_masked(value):
            return value
        return np.asarray(value)
    if isinstance(value, (np.str_, np.bytes_)):
        return value.item()
    if value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if value.dtype.kind in "Mm" and np.isnat(value):
        return None
    if value.dtype.kind == "V":
        raise unsupported(value)
    return value


def _is_scalar(value: Any) -> bool:
    return isinstance(value, (*SCALARS, bytearray, memoryview))


def _from_scalar(value: Any) -> Any:
    """Convert an instance of a subclass, such as an IntEnum or a timestamp of pandas."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, datetime.datetime):
        time = PreciseTime.combine(value.date(), value.timetz())
        time.nanosecond = getattr(value, "nanosecond", 0)
        return time
    if isinstance(value, datetime.timedelta):
        if getattr(value, "nanoseconds", 0):
            return value.to_timedelta64()  # type: ignore[attr-defined]
        return datetime.timedelta(value.days, value.seconds, value.microseconds)
    if isinstance(value, datetime.date):
        return datetime.date.fromordinal(value.toordinal())
    for base in (int, float, complex, decimal.Decimal):
        if isinstance(value, base):
            return base(value)  # type: ignore[arg-type]
    raise unsupported(value)


def _is_pandas(value: Any) -> bool:
    return hasattr(type(value), "iloc")


def _from_pandas(value: Any) -> Frame | Series:
    if hasattr(type(value), "to_pandas"):  # as cuDF's frames have
        value = value.to_pandas()
    names = [str(name) for name in value.index.names if name is not None]
    labels = RowLabels(names, _pandas_values(value.index))
    if value.ndim == 1:
        return Series(_pandas_values(value), labels)
    columns = {name: _pandas_values(column) for name, column in value.items()}
    if len(columns) < len(value.columns):
        raise UnsupportedError("two columns of one name")
    return Frame(columns, labels)


def _is_pandas_array(value: Any) -> bool:
    """Whether it is an index or an extension array, whose missing values NumPy would make NaN."""
    return type(value).__module__.startswith("pandas") and hasattr(type(value), "isna")


def _pandas_values(column: Any) -> Any:
    import numpy as np

    if getattr(column, "nlevels", 1) > 1:
        return column.tolist()
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return np.asarray(column)
    is_missing = np.asarray(column.isna())
    dtype = getattr(column.dtype, "numpy_dtype", None)  # of a nullable type, such as Int32
    if dtype is not None and dtype.kind in "biuf":
        filled = column.to_numpy(dtype, na_value=dtype.type(0))
        return np.ma.MaskedArray(filled, is_missing) if is_missing.any() else filled
    return [None if missing else item for item, missing in zip(column.tolist(), is_missing)]


def is_arrow(value: Any) -> bool:
    return type(value).__module__.startswith(("pyarrow", "polars")) or hasattr(
        type(value), "__arrow_c_stream__"
    )


def _from_arrow(value: Any) -> Any:
    """Return a pyarrow Table, Array or ChunkedArray, or the value of a scalar."""
    import pyarrow as pa

    if hasattr(value, "to_arrow"):
        try:
            value = value.to_arrow()
        except pa.ArrowException as error:
            raise unsupported(value, f"Arrow cannot take it ({error})") from None
    if isinstance(value, pa.Scalar):
        return known(value.as_py())
    if isinstance(value, (pa.Table, pa.Array, pa.ChunkedArray)):
        return value
    if isinstance(value, pa.RecordBatch):
        return pa.Table.from_batches([value])
    if hasattr(value, "__arrow_c_stream__"):
        return pa.table(value)
    raise unsupported(value)


def _is_sparse(value: Any) -> bool:
    is_sparse_tensor = "sparse" in str(getattr(value, "layout", "")) and _is_tensor(value)
    return is_sparse_tensor or hasattr(type(value), "todense")


def _refuse_sparse(value: Any) -> Any:
    raise unsupported(
        value, "make a sparse matrix dense, or return each row's indices and values as lists"
    )


def _is_tensor(value: Any) -> bool:
    protocols = ("__array__", "__dlpack__", "__cuda_array_interface__")
    is_ragged = hasattr(type(value), "ragged_rank")
    return is_ragged or any(hasattr(type(value), name) for name in protocols)


def _from_tensor(tensor: Any) -> Any:
    import numpy as np

    if hasattr(tensor, "ragged_rank"):  # TensorFlow's
        return list(tensor.numpy())
    value = tensor
    for step in ("detach", "cpu", "resolve_conj", "resolve_neg"):  # PyTorch's, and those like it
        if hasattr(value, step):
            value = getattr(value, step)()
    if re.search("bfloat16|float8", str(getattr(value, "dtype", ""))) and hasattr(value, "float"):
        value = value.float()
    if hasattr(type(value), "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy's
        value = value.get()
    try:
        array = np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    except (TypeError, BufferError, NotImplementedError) as error:
        raise unsupported(tensor, f"NumPy cannot take it ({error})") from None
    return _from_numpy(array)


def _is_record(value: Any) -> bool:
    """Whether it is a dataclass or a pydantic model. A dataclass with its own text is that text."""
    if dataclasses.is_dataclass(type(value)):
        return not _has_own_text(value)
    return hasattr(type(value), "model_dump")


def _from_record(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value.model_dump())


def _is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _yielded(items: Iterable[Any]) -> Yielded:
    """A generator may fill one list or array many times, so each item is copied as it comes."""
    return Yielded(map(_copied, items))


def _copied(item: Any) -> Any:
    item = known(item)
    if type(item) in (list, tuple):
        return type(item)(map(_copied, item))
    if type(item) is dict:
        return {key: _copied(value) for key, value in item.items()}
    return item.copy() if _is_numpy(item) else item


def _refuse_set(value: Any) -> Any:
    raise unsupported(value, "a set has no order, so return a sorted list")


def _refuse(value: Any) -> Any:
    raise unsupported(value)


def _has_own_text(value: Any) -> bool:
    return any("__str__" in vars(kind) for kind in type(value).__mro__ if kind is not object)


def _from_text(value: Any) -> ObjectText:
    """The text of an object that has a shape is a summary, and an address is no value at all."""
    text = str(value)
    if hasattr(value, "shape") or _ADDRESS.search(text):
        raise unsupported(value)
    return ObjectText(text)


#: A test and a conversion. The first test that applies decides.
_CONVERSIONS: tuple[tuple[Any, Any], ...] = (
    (_is_numpy, _from_numpy),
    (_is_scalar, _from_scalar),
    (_is_pandas, _from_pandas),
    (_is_pandas_array, _pandas_values),
    (is_arrow, _from_arrow),
    (_is_sparse, _refuse_sparse),
    (_is_tensor, _from_tensor),
    (lambda value: isinstance(value, Mapping), dict),
    (lambda value: isinstance(value, tuple), tuple),
    (lambda value: isinstance(value, Set), _refuse_set),
    (lambda value: isinstance(value, io.IOBase), _refuse),
    (_is_record, _from_record),
    (lambda value: isinstance(value, (Sequence, ValuesView)) and not _has_own_text(value), list),
    (lambda value: isinstance(value, list), list),
    (_is_iterator, _yielded),
    (_has_own_text, _from_text),
)
