"""Make an Arrow column of Python's values or of a NumPy array, without changing any value.

pyarrow's own inference is not used for mixed or nested values. It cuts a time that follows a date,
takes True for 1.0, and gives every dict the keys of all the others.
"""

import datetime
import decimal
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow, arrow_types, mixed_columns
from gpushard.formats.arrow import Array, NumpyArray

#: Turns an object of another type, such as a tensor, into a type that this module knows.
Convert = Callable[[Any], Any]

_DEEPEST_TYPE = 20  # Arrow's readers refuse deeply nested types, so deeper values are JSON
_LARGEST_EXACT_INTEGER = 2**53  # in a float64
_INTEGERS = {int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])}
_FLOATS = {float, np.float16, np.float32, np.float64}
_NUMPY_ONLY = {complex, np.complex64, np.complex128, np.longdouble, np.clongdouble}
_SEQUENCES = {list, tuple, np.ndarray, np.ma.MaskedArray}
_NUMPY_TIMES = {np.datetime64, np.timedelta64}
_TIMES = {datetime.datetime, datetime.date, datetime.time, datetime.timedelta}
_KNOWN = {NoneType, bool, np.bool_, str, bytes, list, tuple, dict, decimal.Decimal}
_KNOWN |= _INTEGERS | _FLOATS | _NUMPY_ONLY | _TIMES


class UnfitValueError(Exception):
    """No column can hold a value. The message describes the value, as in "a dict with ..."."""


class _NoSingleTypeError(Exception):
    """The values fit no one Arrow type, so they must be kept as JSON."""


def _unchanged(value: Any) -> Any:
    return value


def column_of(values: Sequence[Any], convert: Convert = _unchanged) -> Array:
    """Return a column with a row for each value. It is a mixed column if no type is exact."""
    inference = _Inference(convert)
    try:
        widened = inference.column(values, depth=0)
    except _NoSingleTypeError:
        widened = None
    if widened is not None and inference.is_exact:
        return widened
    try:
        return mixed_columns.of_values([as_json(value, convert) for value in values], widened)
    except UnfitValueError:
        if widened is None:
            raise
        return widened
    except RecursionError:
        raise UnfitValueError("a value that contains itself, or is nested too deeply") from None


def column_of_array(array: NumpyArray, convert: Convert = _unchanged) -> Array:
    """Return a column with a row for each entry along the first axis.

    Further axes become lists of fixed sizes. The result may share the array's memory.
    """
    inference = _Inference(convert)
    try:
        column = inference.of_array(array)
    except _NoSingleTypeError:
        return column_of(list(array), convert)
    return column if inference.is_exact else column_of(list(array), convert)


def text_keys(record: dict[Any, Any]) -> dict[str, Any]:
    """Return a dict whose keys are text. Integers are spelled out, as JSON has it."""
    renamed = {}
    for key, value in record.items():
        if isinstance(key, str):
            renamed[str.__str__(key)] = value
        elif isinstance(key, int | np.integer) and not isinstance(key, bool):
            renamed[str(int(key))] = value
        else:
            raise UnfitValueError(f"a key of the type {type(key).__name__}; keys must be text")
    if len(renamed) < len(record):
        raise UnfitValueError("two keys that are spelled alike")
    return renamed


def as_json(value: Any, convert: Convert = _unchanged) -> Any:
    """Return a value in JSON's own types. Times, decimals and bytes become text."""
    if type(value) not in _KNOWN:
        value = convert(value)
    kind = type(value)
    if kind in (NoneType, bool, int, float) or isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: as_json(item, convert) for key, item in text_keys(value).items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [as_json(item, convert) for item in value]
    if kind in _FLOATS:
        return float(str(value))  # a float32 keeps its short form
    if kind in _INTEGERS or kind is np.bool_:
        return value.item()
    if isinstance(value, (*_TIMES, *_NUMPY_TIMES, decimal.Decimal)):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UnfitValueError("bytes among values of other types or with other keys") from None
    raise UnfitValueError(f"a {kind.__name__} among values of other types or with other keys")


class _Inference:
    """Builds one column, a level of nesting at a time."""

    def __init__(self, convert: Convert) -> None:
        self._convert = convert
        self.is_exact = True  # whether each value would come back in the type that it had

    def column(self, values: Sequence[Any], depth: int) -> Array:
        types = set(map(type, values))
        if not types <= _KNOWN:
            values = [v if type(v) in _KNOWN else self._convert(v) for v in values]
            types = set(map(type, values))
        types.discard(NoneType)
        if not types:
            return pa.nulls(len(values))
        if depth > _DEEPEST_TYPE:
            raise _NoSingleTypeError
        if all(issubclass(kind, tuple(_SEQUENCES)) for kind in types):
            return self._lists(values, depth)
        if types == {dict}:
            return self._structs(values, depth)
        try:
            return self._scalars(values, types)
        except (*arrow.ERRORS, UnicodeEncodeError):
            raise _NoSingleTypeError from None

    def of_array(self, array: NumpyArray) -> Array:
        flat = array.reshape(-1)
        if flat.dtype.names:
            children = [self.of_array(flat[name]) for name in flat.dtype.names]
            items = pa.StructArray.from_arrays(children, flat.dtype.names)
        elif flat.dtype.kind == "O":
            items = self.column(flat.tolist(), depth=array.ndim)
            if dict(flat.dtype.metadata or {}).get("vlen") in (str, bytes):  # HDF5's text
                items = arrow.text_if_valid(items)
        else:
            try:
                items = arrow.from_numpy(flat)
            except UnicodeEncodeError:
                raise _NoSingleTypeError from None
            except (TypeError, *arrow.ERRORS):
                raise UnfitValueError(f"an array of {flat.dtype}") from None
        return arrow.with_axes(items, array.shape)

    def _lists(self, values: Sequence[Any], depth: int) -> Array:
        is_null = np.array([value is None for value in values])
        lengths = np.array([0 if value is None else len(value) for value in values])
        present = [value for value in values if value is not None]
        # An empty array's dtype is often only NumPy's default, so it counts only if all are empty.
        telling = [value for value in present if len(value)] or present
        if _are_alike_arrays(telling):
            items = self._joined_arrays(telling)
        else:
            items = self.column(list(chain.from_iterable(telling)), depth + 1)
        return arrow.as_lists(items, lengths, is_null)

    def _joined_arrays(self, arrays: Sequence[NumpyArray]) -> Array:
        joined = np.concatenate(arrays)
        items = self.of_array(joined.reshape(-1))
        for axis in reversed(range(1, joined.ndim)):
            count = int(np.prod(joined.shape[:axis]))
            items = arrow.as_lists(items, np.full(count, joined.shape[axis]))
        return items

    def _structs(self, values: Sequence[Any], depth: int) -> Array:
        present = [value for value in values if value is not None]
        if set(map(type, chain.from_iterable(present))) != {str}:
            values = [None if value is None else text_keys(value) for value in values]
            present = [value for value in values if value is not None]
        names = list(present[0])
        if not names or any(value.keys() != present[0].keys() for value in present):
            raise _NoSingleTypeError
        if any(list(value) != names for value in present):
            self.is_exact = False
        children = [
            self.column([None if value is None else value[name] for value in values], depth + 1)
            for name in names
        ]
        is_null = pa.array([value is None for value in values])
        try:
            return pa.StructArray.from_arrays(children, names, mask=is_null)
        except UnicodeEncodeError:
            raise _NoSingleTypeError from None

    def _scalars(self, values: Sequence[Any], types: set[type]) -> Array:
        if all(issubclass(kind, str) for kind in types):
            return arrow.combined(pa.array(values, pa.string()))
        if all(issubclass(kind, str | bytes) for kind in types):
            return arrow.combined(pa.array(values, pa.binary()))
        if types <= {bool, np.bool_}:
            return _numbers(values, np.dtype(bool))
        if types <= _INTEGERS:
            return _integers(values, types)
        if types <= _INTEGERS | _FLOATS:
            return self._floats(values, types)
        if types <= _NUMPY_ONLY:
            return _numbers(values, np.result_type(*types))
        if all(issubclass(kind, datetime.datetime) for kind in types):
            return self._timestamps(values)
        if len(types) > 1:
            return self._of_several_types(values, types)
        return self._other_scalars(values, *types)

    def _of_several_types(self, values: Sequence[Any], types: set[type]) -> Array:
        """Widen them as the merge would if each type had come in a batch of its own."""
        if any(issubclass(kind, (*_SEQUENCES, dict, str, bytes)) for kind in types):
            raise _NoSingleTypeError
        self.is_exact = False
        columns = [
            self._scalars([value if type(value) is kind else None for value in values], {kind})
            for kind in sorted(types, key=str)
        ]
        try:
            common = reduce(arrow_types.common_type, (column.type for column in columns))
        except arrow_types.NoCommonTypeError:
            raise _NoSingleTypeError from None
        return pc.coalesce(*(arrow_types.cast(column, common) for column in columns))

    def _floats(self, values: Sequence[Any], types: set[type]) -> Array:
        if len(types) == 1:
            return _numbers(values, np.result_type(*types))
        integers = (int(value) for value in values if type(value) in _INTEGERS)
        if any(abs(value) > _LARGEST_EXACT_INTEGER for value in integers):
            raise _NoSingleTypeError
        if types != {float, np.float64}:
            self.is_exact = False
        return _numbers(values, np.dtype(np.float64))

    def _timestamps(self, values: Sequence[Any]) -> Array:
        present = _present(values)
        if len({value.utcoffset() is None for value in present}) > 1:
            raise _NoSingleTypeError
        if len({str(value.tzinfo) for value in present}) > 1:
            self.is_exact = False
            zone = "UTC"
        else:
            zone = pa.scalar(present[0]).type.tz
        column = pa.array(values, pa.timestamp("us", zone))
        nanoseconds = [getattr(value, "nanosecond", 0) for value in values]  # as pandas has
        if not any(nanoseconds):
            return column
        kind = pa.timestamp("ns", zone)
        counts = arrow.to_numpy(column.cast(kind).cast(pa.int64())) + nanoseconds
        return arrow.from_numpy(counts).cast(kind)

    def _other_scalars(self, values: Sequence[Any], kind: type) -> Array:
        present = _present(values)
        if kind in _NUMPY_TIMES:
            self.is_exact = False  # NumPy spells them in its own way
            return _numpy_times(values)
        if kind is decimal.Decimal:
            if not all(value.is_finite() for value in present):
                raise _NoSingleTypeError
            exponents = {value.as_tuple().exponent for value in present}
            if len(exponents) > 1 or max(exponents) > 0:
                self.is_exact = False
            return pa.array(values)
        if kind is datetime.time and any(value.tzinfo for value in present):
            raise _NoSingleTypeError
        if kind in _TIMES:
            return pa.array(values)
        raise UnfitValueError(f"a {kind.__name__} within a record's result")


def _numpy_times(values: Sequence[Any]) -> Array:
    """NumPy wraps a time around, unseen, if the finest of the units cannot reach it."""
    units = {value.dtype for value in _present(values)}
    try:
        array = np.array(values, np.result_type(*units))
        column = arrow.from_numpy(array)
    except (TypeError, OverflowError):  # as for a duration in months
        raise _NoSingleTypeError from None
    if len(units) > 1:
        for value, converted in zip(values, array, strict=True):
            if value is not None and converted.astype(value.dtype) != value:
                raise _NoSingleTypeError
    return column


def _present(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def _are_alike_arrays(values: Sequence[Any]) -> bool:
    """Whether the values are arrays that can be joined along their first axis as they are."""
    if any(type(value) is not np.ndarray or value.dtype.hasobject for value in values):
        return False
    return len({(value.dtype, value.shape[1:]) for value in values}) == 1


def _integers(values: Sequence[Any], types: set[type]) -> Array:
    if types == {int}:
        exact = values
    elif len(types) == 1:
        return _numbers(values, np.result_type(*types))
    else:
        exact = [None if value is None else int(value) for value in values]
    try:
        return _numbers(exact, np.dtype(np.int64))
    except OverflowError:
        return _numbers(exact, np.dtype(np.uint64))


def _numbers(values: Sequence[Any], dtype: np.dtype[Any]) -> Array:
    is_null = [value is None for value in values]
    if not any(is_null):
        return arrow.from_numpy(np.array(values, dtype))
    filled = np.array([0 if value is None else value for value in values], dtype)
    return arrow.from_numpy(np.ma.MaskedArray(filled, is_null))
