"""Define all of the types that a worker may return. docs/workers.md lists them in a table.

`normalise` converts one object to a supported type: a built-in type, a NumPy or Arrow type, or one
of the classes in this module.

A library is imported here only after a value of one of its types has been seen. The worker has then
imported that library already.
"""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, NoReturn

if TYPE_CHECKING:
    from typing import TypeGuard

    import numpy as np
    import pyarrow as pa

#: The types that need no conversion, and contain no other values.
SCALARS = {
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    decimal.Decimal,
    datetime.date,
    datetime.datetime,
    datetime.time,
    datetime.timedelta,
}
#: The class names of `numpy.ma.masked`, `pandas.NA` and `pandas.NaT`.
_NULL_TYPE_NAMES = ("MaskedConstant", "NAType", "NaTType")
#: Matches the memory address in a default repr, as in "<Thing object at 0x7f12>".
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")
_MICROSECONDS_END = len("2000-01-01 00:00:00.000000")
_DEFAULT_ADVICE = "docs/workers.md lists the types that a worker may return"


class UnsupportedError(Exception):
    """The error for a value that a worker may not return.

    The message is a phrase that can follow the words "the worker returned".
    """


class ObjectText(str):
    """The text of an object such as a Path. It is written as a value, never as a whole line."""


class Yielded(list):  # type: ignore[type-arg]
    """The items of a generator or another iterator."""


class PreciseTime(datetime.datetime):
    """A datetime that also keeps the nanoseconds of a pandas timestamp."""

    nanosecond = 0

    def __str__(self) -> str:
        if not self.nanosecond:
            return super().__str__()
        text = self.isoformat(" ", "microseconds")
        return f"{text[:_MICROSECONDS_END]}{self.nanosecond:03}{text[_MICROSECONDS_END:]}"


class RowLabels(NamedTuple):
    """The index of a DataFrame or a Series."""

    #: The names of the index's levels. Levels without a name are left out.
    names: list[str]
    #: The label of each row. With several levels, each label is a tuple.
    labels: np.ndarray | list[object]


class Series(NamedTuple):
    """A pandas Series, in a form that does not need pandas."""

    column: np.ndarray | list[object]
    labels: RowLabels


class Frame(NamedTuple):
    """A pandas DataFrame, in a form that does not need pandas."""

    columns: dict[object, np.ndarray | list[object]]
    labels: RowLabels


#: The types apart from `SCALARS` that need no conversion.
_NORMAL_TYPES = {list, tuple, dict, ObjectText, Yielded, PreciseTime, RowLabels, Series, Frame}


def normalise(value: object) -> object:
    """Convert an object to a supported type, or raise UnsupportedError.

    The objects inside a container are not converted.
    """
    value_type = type(value)
    if value_type in SCALARS or value_type in _NORMAL_TYPES:
        return value
    if value_type.__name__ in _NULL_TYPE_NAMES:
        return None
    for applies, convert in _CONVERSIONS:
        if applies(value):
            return convert(value)
    raise unsupported(value)


def normalise_batch(returned: object) -> object:
    """Convert what a worker returned for a whole batch.

    There are two differences from `normalise`. An iterable of an unknown type is treated as a
    generator, and an object is never converted to its text.
    """
    is_known_type = type(returned) in _NORMAL_TYPES or any(
        applies(returned) for applies, _ in _CONVERSIONS if applies is not _has_custom_str
    )
    if is_known_type:
        return normalise(returned)
    if isinstance(returned, Iterable):
        return _from_iterator(returned)
    raise unsupported(returned)


def is_reordered(before: Any, after: Any) -> bool:
    """Return whether a worker has reordered its batch in place, as `batch.sort()` does.

    `before` is a shallow copy of the batch from before the call, and `after` is the batch itself.
    """
    if isinstance(before, dict):
        return any(is_reordered(column, after.get(name, column)) for name, column in before.items())
    if type(before) is not type(after):
        return False
    if isinstance(before, list):
        return _is_permuted(list(map(id, before)), list(map(id, after)))
    if before.dtype.hasobject:
        return _is_permuted(list(map(id, before.flat)), list(map(id, after.flat)))
    if before.tobytes() == after.tobytes():  # This quick test covers the usual case.
        return False
    return _is_permuted(_bytes_of_rows(before), _bytes_of_rows(after))


def _is_permuted(old: list[int] | list[bytes], new: list[int] | list[bytes]) -> bool:
    """Return whether two lists have the same items in different orders."""
    return old != new and sorted(old) == sorted(new)


def _bytes_of_rows(array: np.ndarray) -> list[bytes]:
    return [array[row : row + 1].tobytes() for row in range(len(array))]


def unsupported(value: object, advice: str = _DEFAULT_ADVICE) -> UnsupportedError:
    """Return the error for a value whose type a worker may not return."""
    value_type = type(value)
    name = value_type.__qualname__
    if value_type.__module__ != "builtins":
        name = f"{value_type.__module__}.{name}"
    return UnsupportedError(f"a value of the type {name}; {advice}")


def _is_numpy(value: object) -> TypeGuard[np.ndarray | np.generic]:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def _from_numpy(value: np.ndarray | np.generic) -> object:
    """Convert a NumPy array or scalar.

    An array becomes a plain ndarray, unless it has masked values. Among scalars, a string becomes
    a built-in string, a structured value becomes a dict, and NaT becomes None.
    """
    import numpy as np

    if value.dtype.kind == "V" and "float" in value.dtype.name:  # For example, bfloat16.
        value = value.astype(np.float32)
    if isinstance(value, np.ndarray):
        if value.ndim == 0:
            return normalise(value[()])
        if type(value) is np.ndarray or np.ma.is_masked(value):
            return value
        return np.asarray(value)
    if isinstance(value, (np.str_, np.bytes_)):
        return value.item()
    if isinstance(value, np.void) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if value.dtype.kind in "Mm" and np.isnat(value):
        return None
    if value.dtype.kind == "V":
        raise unsupported(value)
    return value


def _is_scalar(value: object) -> bool:
    return isinstance(value, (*SCALARS, bytearray, memoryview))


def _from_scalar(value: object) -> object:
    """Convert an instance of a scalar type's subclass, such as an IntEnum or a pandas timestamp."""
    if isinstance(value, str):
        return str.__str__(value)  # This bypasses any __str__ of the subclass.
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, datetime.datetime):
        time = PreciseTime.combine(value.date(), value.timetz())
        time.nanosecond = getattr(value, "nanosecond", 0)
        return time
    if isinstance(value, datetime.timedelta):
        if getattr(value, "nanoseconds", 0):  # A plain timedelta would lose them.
            return value.to_timedelta64()  # type: ignore[attr-defined]
        return datetime.timedelta(value.days, value.seconds, value.microseconds)
    if isinstance(value, datetime.date):
        return datetime.date.fromordinal(value.toordinal())
    for base in (int, float, complex, decimal.Decimal):
        if isinstance(value, base):
            return base(value)  # type: ignore[arg-type]
    raise unsupported(value)


def _is_pandas(value: object) -> bool:
    """Return whether a value is a DataFrame or a Series, of pandas or of a library like it."""
    return hasattr(type(value), "iloc")


def _from_pandas(value: Any) -> Frame | Series:
    if hasattr(type(value), "to_pandas"):  # For example, a frame of cuDF.
        value = value.to_pandas()
    names = [str(name) for name in value.index.names if name is not None]
    labels = RowLabels(names, _from_pandas_column(value.index))
    if value.ndim == 1:
        return Series(_from_pandas_column(value), labels)
    columns = {name: _from_pandas_column(column) for name, column in value.items()}
    if len(columns) < len(value.columns):
        raise UnsupportedError("two columns with the same name")
    return Frame(columns, labels)


def _is_pandas_array(value: object) -> bool:
    """Return whether a value is a pandas index or extension array.

    These must not be converted by NumPy, which would turn their missing values into NaN.
    """
    return type(value).__module__.startswith("pandas") and hasattr(type(value), "isna")


def _from_pandas_column(column: Any) -> np.ndarray | list[object]:
    """Convert a Series, an index or an extension array. Missing values become masked or None."""
    import numpy as np

    if getattr(column, "nlevels", 1) > 1:
        return list(column.tolist())
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return np.asarray(column)
    is_missing = np.asarray(column.isna())
    dtype = getattr(column.dtype, "numpy_dtype", None)  # Nullable types such as Int32 have one.
    if dtype is not None and dtype.kind in "biuf":
        filled: np.ndarray = column.to_numpy(dtype, na_value=dtype.type(0))
        return np.ma.MaskedArray(filled, is_missing) if is_missing.any() else filled
    return [None if missing else item for item, missing in zip(column.tolist(), is_missing)]


def is_arrow(value: object) -> TypeGuard[pa.Array | pa.Table]:
    """Return whether a value comes from pyarrow or Polars, or can be read as an Arrow stream."""
    value_type = type(value)
    if value_type.__module__.startswith(("pyarrow", "polars")):
        return True
    return hasattr(value_type, "__arrow_c_stream__")


def _from_arrow(value: pa.Array | pa.Table) -> object:
    """Return a pyarrow Table, Array or ChunkedArray, or the Python value of an Arrow scalar."""
    import pyarrow as pa

    if hasattr(value, "to_arrow"):
        try:
            value = value.to_arrow()
        except pa.ArrowException as error:
            raise unsupported(value, f"Arrow cannot convert it ({error})") from None
    if isinstance(value, pa.Scalar):
        return normalise(value.as_py())
    if isinstance(value, (pa.Table, pa.Array, pa.ChunkedArray)):
        return value
    if isinstance(value, pa.RecordBatch):
        return pa.Table.from_batches([value])
    if hasattr(value, "__arrow_c_stream__"):
        return pa.table(value)
    raise unsupported(value)


def _is_sparse(value: object) -> bool:
    """Return whether a value is a sparse tensor of PyTorch, or a sparse matrix of SciPy."""
    is_sparse_tensor = "sparse" in str(getattr(value, "layout", "")) and _is_tensor(value)
    return is_sparse_tensor or hasattr(type(value), "todense")


def _reject_sparse(value: object) -> NoReturn:
    raise unsupported(
        value,
        "convert a sparse matrix to a dense array, or return each row's indices and values as "
        "lists",
    )


def _is_tensor(value: object) -> bool:
    """Return whether a value supports an array protocol, or is a ragged tensor of TensorFlow."""
    markers = ("ragged_rank", "__array__", "__dlpack__", "__cuda_array_interface__")
    return any(hasattr(type(value), name) for name in markers)


def _from_tensor(tensor: Any) -> object:
    """Copy a tensor to the host if necessary, and convert it to NumPy."""
    import numpy as np

    if hasattr(tensor, "ragged_rank"):
        return list(tensor.numpy())
    value = tensor
    # A tensor of PyTorch, or of a library like it, needs these calls before NumPy can read it.
    for method in ("detach", "cpu", "resolve_conj", "resolve_neg"):
        if hasattr(value, method):
            value = getattr(value, method)()
    is_unknown_to_numpy = re.search("bfloat16|float8", str(getattr(value, "dtype", "")))
    if is_unknown_to_numpy and hasattr(value, "float"):
        value = value.float()
    is_cupy = hasattr(type(value), "__cuda_array_interface__") and hasattr(value, "get")
    if is_cupy:
        value = value.get()
    try:
        array = np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    except (TypeError, BufferError, NotImplementedError) as error:
        raise unsupported(tensor, f"NumPy cannot convert it ({error})") from None
    return _from_numpy(array)


def _has_fields(value: object) -> bool:
    """Return whether a value is a dataclass or a pydantic model that should become a dict.

    A dataclass that defines `__str__` is converted to its text instead.
    """
    if dataclasses.is_dataclass(type(value)):
        return not _has_custom_str(value)
    return hasattr(type(value), "model_dump")


def _from_fields(value: Any) -> dict[str, object]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value.model_dump())


def _is_plain_sequence(value: object) -> bool:
    return isinstance(value, (Sequence, ValuesView)) and not _has_custom_str(value)


def _is_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _from_iterator(items: Iterable[object]) -> Yielded:
    """Collect the items. Each is copied at once, as a generator may reuse one list or array."""
    return Yielded(map(_deep_copy, items))


def _deep_copy(item: object) -> object:
    """Normalise an item, and copy the lists, tuples, dicts and NumPy arrays in it."""
    item = normalise(item)
    if type(item) is list:
        return list(map(_deep_copy, item))
    if type(item) is tuple:
        return tuple(map(_deep_copy, item))
    if type(item) is dict:
        return {key: _deep_copy(value) for key, value in item.items()}
    return item.copy() if _is_numpy(item) else item


def _reject_set(value: object) -> NoReturn:
    raise unsupported(value, "a set has no order, so return a sorted list")


def _reject(value: object) -> NoReturn:
    raise unsupported(value)


def _has_custom_str(value: object) -> bool:
    return any("__str__" in vars(base) for base in type(value).__mro__ if base is not object)


def _to_text(value: object) -> ObjectText:
    """Convert an object to its text, unless that text does not hold the object's value."""
    text = str(value)
    is_summary = hasattr(value, "shape")  # The text of an array-like object may be abbreviated.
    if is_summary or _ADDRESS.search(text):
        raise unsupported(value)
    return ObjectText(text)


#: Pairs of a test and a conversion. A value is converted by the first pair whose test it passes.
_CONVERSIONS: tuple[tuple[Callable[[object], bool], Callable[..., object]], ...] = (
    (_is_numpy, _from_numpy),
    (_is_scalar, _from_scalar),
    (_is_pandas, _from_pandas),
    (_is_pandas_array, _from_pandas_column),
    (is_arrow, _from_arrow),
    (_is_sparse, _reject_sparse),
    (_is_tensor, _from_tensor),
    (lambda value: isinstance(value, Mapping), dict),
    (lambda value: isinstance(value, tuple), tuple),
    (lambda value: isinstance(value, Set), _reject_set),
    (lambda value: isinstance(value, io.IOBase), _reject),
    (_has_fields, _from_fields),
    (_is_plain_sequence, list),
    (lambda value: isinstance(value, list), list),
    (_is_iterator, _from_iterator),
    (_has_custom_str, _to_text),
)
