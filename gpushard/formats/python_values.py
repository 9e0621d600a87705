"""Build an Arrow column from Python values or from a NumPy array, without changing any value.

This module infers types itself, because pyarrow's inference loses information for mixed or nested
values. pyarrow truncates a datetime that follows a date, converts True to 1.0 among floats, and
gives every dict the keys of all the other dicts.
"""

import datetime
import decimal
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain
from types import NoneType
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow, arrow_types, mixed_columns
from gpushard.formats.arrow import Array, NumpyArray

#: A function that converts an object of another type, such as a tensor, to a supported type.
Convert = Callable[[object], object]
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

#: Values that are nested more deeply are stored as JSON, as Arrow's readers reject very deep types.
_MAX_DEPTH = 20
#: A float64 holds every integer up to this magnitude exactly.
_MAX_EXACT_INTEGER = 2**53

_INTEGERS = {int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])}
_FLOATS = {float, np.float16, np.float32, np.float64}
#: The number types that Arrow has no type for.
_NUMPY_ONLY = {complex, np.complex64, np.complex128, np.longdouble, np.clongdouble}
_SEQUENCES = (list, tuple, np.ndarray, np.ma.MaskedArray)
_NUMPY_TIMES = {np.datetime64, np.timedelta64}
_TIMES = {datetime.datetime, datetime.date, datetime.time, datetime.timedelta}
#: The exact types whose values are never passed to a `Convert` function.
_NEVER_CONVERTED = {
    *(NoneType, bool, np.bool_, str, bytes, list, tuple, dict, decimal.Decimal),
    *_INTEGERS,
    *_FLOATS,
    *_NUMPY_ONLY,
    *_TIMES,
}


class UnfitValueError(Exception):
    """An error for a value that no column can hold.

    The message is a noun phrase that describes the value, such as "an array of ...".
    """


class _NoSingleTypeError(Exception):
    """A signal that no single Arrow type holds the values, so they must be stored as JSON."""


def _unchanged(value: object) -> object:
    return value


def column_from_values(values: Sequence[object], convert: Convert = _unchanged) -> Array:
    """Return a column with one row for each value.

    If no Arrow type holds all values exactly, return a mixed column (see `mixed_columns`). Raise
    UnfitValueError if the values cannot be stored in either way.
    """
    builder = _ColumnBuilder(convert)
    try:
        typed_column = builder.from_values(values, depth=0)
    except _NoSingleTypeError:
        typed_column = None
    if typed_column is not None and builder.is_exact:
        return typed_column
    try:
        json_values = [_to_json_value(value, convert) for value in values]
        return mixed_columns.from_values(json_values, widened=typed_column)
    except UnfitValueError:
        if typed_column is None:
            raise
        return typed_column
    except RecursionError:
        raise UnfitValueError("a value that contains itself, or is nested too deeply") from None


def column_from_array(array: NumpyArray, convert: Convert = _unchanged) -> Array:
    """Return a column with one row for each entry along the array's first axis.

    Further axes become fixed-size lists. The result may share the array's memory.
    """
    builder = _ColumnBuilder(convert)
    try:
        column = builder.from_array(array)
    except _NoSingleTypeError:
        return column_from_values(list(array), convert)
    return column if builder.is_exact else column_from_values(list(array), convert)


def with_text_keys(record: Mapping[_Key, _Value]) -> dict[str, _Value]:
    """Return a copy of a dict in which every key is a plain `str`.

    Integer keys are converted to text, as in JSON. Any other key raises UnfitValueError.
    """
    converted = {}
    for key, value in record.items():
        if isinstance(key, str):
            # `str(key)` would call a subclass's own `__str__`, such as that of an enum.
            converted[str.__str__(key)] = value
        elif isinstance(key, int | np.integer) and not isinstance(key, bool):
            converted[str(int(key))] = value
        else:
            raise UnfitValueError(f"a key of the type {type(key).__name__}; keys must be text")
    if len(converted) < len(record):
        raise UnfitValueError("two keys that are the same as text")
    return converted


def _to_json_value(value: Any, convert: Convert) -> object:
    """Convert a value to the types that JSON has. Times, decimals and bytes become text."""
    if type(value) not in _NEVER_CONVERTED:
        value = convert(value)
    value_type = type(value)
    if value_type in (NoneType, bool, int, float) or isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: _to_json_value(item, convert) for key, item in with_text_keys(value).items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_to_json_value(item, convert) for item in value]
    if value_type in _FLOATS:
        return float(str(value))  # so that a float32 0.1 stays 0.1, not 0.10000000149011612
    if value_type in _INTEGERS or value_type is np.bool_:
        return value.item()
    if isinstance(value, (*_TIMES, *_NUMPY_TIMES, decimal.Decimal)):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UnfitValueError("bytes among values that differ in type or in keys") from None
    raise UnfitValueError(f"a {value_type.__name__} among values that differ in type or in keys")


class _ColumnBuilder:
    """A builder of one column, which infers the type one level of nesting at a time.

    Each method raises _NoSingleTypeError if no Arrow type holds its values. A parameter `types` is
    the set of the exact types of the values, without NoneType.
    """

    def __init__(self, convert: Convert) -> None:
        self._convert = convert
        #: Whether reading the column would give back every value in its original type and form.
        self.is_exact = True

    def from_values(self, values: Sequence[Any], depth: int) -> Array:
        """Build a column from Python values that are nested `depth` levels within a row."""
        types = set(map(type, values))
        if not types <= _NEVER_CONVERTED:
            values = [
                value if type(value) in _NEVER_CONVERTED else self._convert(value)
                for value in values
            ]
            types = set(map(type, values))
        types.discard(NoneType)
        if not types:
            return pa.nulls(len(values))
        if depth > _MAX_DEPTH:
            raise _NoSingleTypeError
        if _are_subclasses(types, *_SEQUENCES):
            return self._from_sequences(values, depth)
        if types == {dict}:
            return self._from_dicts(values, depth)
        try:
            return self._from_scalars(values, types)
        except (*arrow.CONVERSION_ERRORS, UnicodeEncodeError):
            raise _NoSingleTypeError from None

    def from_array(self, array: NumpyArray) -> Array:
        """Build a column from an array. Axes after the first become fixed-size lists."""
        flat = array.reshape(-1)
        if flat.dtype.names:
            children = [self.from_array(flat[name]) for name in flat.dtype.names]
            items = pa.StructArray.from_arrays(children, flat.dtype.names)
        elif flat.dtype.kind == "O":
            items = self.from_values(flat.tolist(), depth=array.ndim)
            is_hdf5_text = dict(flat.dtype.metadata or {}).get("vlen") in (str, bytes)
            if is_hdf5_text:
                items = arrow.text_if_valid(items)
        else:
            try:
                items = arrow.from_numpy(flat)
            except UnicodeEncodeError:
                raise _NoSingleTypeError from None
            except (TypeError, *arrow.CONVERSION_ERRORS):
                raise UnfitValueError(f"an array of {flat.dtype}") from None
        return arrow.to_fixed_lists(items, array.shape)

    def _from_sequences(self, values: Sequence[Any], depth: int) -> Array:
        """Build a column of lists from lists, tuples and arrays."""
        is_null = np.array([value is None for value in values])
        lengths = np.array([0 if value is None else len(value) for value in values])
        sequences = _without_none(values)
        # An empty array often has NumPy's default dtype, so use empty ones only as a last resort.
        non_empty = [sequence for sequence in sequences if len(sequence)]
        if non_empty:
            sequences = non_empty
        if _are_compatible_arrays(sequences):
            items = self._concatenate_arrays(sequences)
        else:
            items = self.from_values(list(chain.from_iterable(sequences)), depth + 1)
        return arrow.group_into_lists(items, lengths, is_null)

    def _concatenate_arrays(self, arrays: Sequence[NumpyArray]) -> Array:
        """Join arrays along their first axis. Further axes become ordinary lists."""
        joined = np.concatenate(arrays)
        items = self.from_array(joined.reshape(-1))
        for axis in reversed(range(1, joined.ndim)):
            list_count = int(np.prod(joined.shape[:axis]))
            items = arrow.group_into_lists(items, np.full(list_count, joined.shape[axis]))
        return items

    def _from_dicts(self, values: Sequence[Mapping[str, object] | None], depth: int) -> Array:
        """Build a column of structs. All dicts must have the same keys."""
        dicts = _without_none(values)
        key_types = set(map(type, chain.from_iterable(dicts)))
        if key_types != {str}:
            values = [None if value is None else with_text_keys(value) for value in values]
            dicts = _without_none(values)
        names = list(dicts[0])
        if not names or any(value.keys() != dicts[0].keys() for value in dicts):
            raise _NoSingleTypeError
        if any(list(value) != names for value in dicts):
            self.is_exact = False  # The order of the keys differs, and a struct has only one order.
        children = []
        for name in names:
            field_values = [None if value is None else value[name] for value in values]
            children.append(self.from_values(field_values, depth + 1))
        is_null = pa.array([value is None for value in values])
        try:
            return pa.StructArray.from_arrays(children, names, mask=is_null)
        except UnicodeEncodeError:
            raise _NoSingleTypeError from None

    def _from_scalars(self, values: Sequence[Any], types: set[type]) -> Array:
        if _are_subclasses(types, str):
            return arrow.combine_chunks(pa.array(values, pa.string()))
        if _are_subclasses(types, str, bytes):
            return arrow.combine_chunks(pa.array(values, pa.binary()))
        if types <= {bool, np.bool_}:
            return _from_numbers(values, np.dtype(bool))
        if types <= _INTEGERS:
            return _from_integers(values, types)
        if types <= _INTEGERS | _FLOATS:
            return self._from_floats(values, types)
        if types <= _NUMPY_ONLY:
            return _from_numbers(values, np.result_type(*types))
        if _are_subclasses(types, datetime.datetime):
            return self._from_datetimes(values)
        if len(types) > 1:
            return self._from_several_types(values, types)
        (value_type,) = types
        return self._from_other_scalars(values, value_type)

    def _from_several_types(self, values: Sequence[object], types: set[type]) -> Array:
        """Widen scalars to a common type, as the merge would if each type had its own batch."""
        if any(issubclass(value_type, (*_SEQUENCES, dict, str, bytes)) for value_type in types):
            raise _NoSingleTypeError
        self.is_exact = False
        # Build one column for each type, with nulls in the other rows. Then overlay the columns.
        columns = []
        for value_type in sorted(types, key=str):
            values_of_type = [value if type(value) is value_type else None for value in values]
            columns.append(self._from_scalars(values_of_type, {value_type}))
        try:
            common_type = reduce(arrow_types.common_type, (column.type for column in columns))
        except arrow_types.NoCommonTypeError:
            raise _NoSingleTypeError from None
        return pc.coalesce(*(arrow_types.cast(column, common_type) for column in columns))

    def _from_floats(self, values: Sequence[float | None], types: set[type]) -> Array:
        """Build a column from floats, which may be mixed with integers."""
        if len(types) == 1:
            return _from_numbers(values, np.result_type(*types))
        integers = (int(value) for value in _without_none(values) if type(value) in _INTEGERS)
        if any(abs(value) > _MAX_EXACT_INTEGER for value in integers):
            raise _NoSingleTypeError
        if types != {float, np.float64}:
            self.is_exact = False
        return _from_numbers(values, np.dtype(np.float64))

    def _from_datetimes(self, values: Sequence[datetime.datetime | None]) -> Array:
        """Build a column of timestamps. Either all values have a time zone, or none has."""
        datetimes = _without_none(values)
        if len({value.utcoffset() is None for value in datetimes}) > 1:
            raise _NoSingleTypeError
        if len({str(value.tzinfo) for value in datetimes}) > 1:
            self.is_exact = False
            zone = "UTC"
        else:
            zone = pa.scalar(datetimes[0]).type.tz
        column = pa.array(values, pa.timestamp("us", zone))
        # pandas' `Timestamp` is a subclass of `datetime` that also has nanoseconds.
        nanoseconds = [getattr(value, "nanosecond", 0) for value in values]
        if not any(nanoseconds):
            return column
        nanosecond_type = pa.timestamp("ns", zone)
        ticks = arrow.to_numpy(column.cast(nanosecond_type).cast(pa.int64())) + nanoseconds
        return arrow.from_numpy(ticks).cast(nanosecond_type)

    def _from_other_scalars(self, values: Sequence[Any], value_type: type) -> Array:
        """Build a column from decimals, dates, times or durations that all have one type."""
        scalars = _without_none(values)
        if value_type in _NUMPY_TIMES:
            self.is_exact = False  # NumPy formats these values differently from Arrow.
            return _from_numpy_times(values)
        if value_type is decimal.Decimal:
            if not all(value.is_finite() for value in scalars):
                raise _NoSingleTypeError
            exponents = {value.as_tuple().exponent for value in scalars}
            if len(exponents) > 1 or max(exponents) > 0:
                self.is_exact = False  # The column gives all values the same number of decimals.
            return pa.array(values)
        if value_type is datetime.time and any(value.tzinfo for value in scalars):
            raise _NoSingleTypeError  # Arrow's time types have no time zone.
        if value_type in _TIMES:
            return pa.array(values)
        raise UnfitValueError(f"a {value_type.__name__} within a record's result")


def _from_numpy_times(values: Sequence[np.datetime64 | np.timedelta64 | None]) -> Array:
    """Build a column from NumPy's datetimes or timedeltas, in the finest of their units."""
    dtypes = {value.dtype for value in _without_none(values)}
    try:
        array = np.array(values, np.result_type(*dtypes))
        column = arrow.from_numpy(array)
    except (TypeError, OverflowError):  # for example, for a duration in months
        raise _NoSingleTypeError from None
    if len(dtypes) > 1:
        # NumPy silently overflows if a time is out of range for the finest unit.
        for value, converted in zip(values, array, strict=True):
            if value is not None and converted.astype(value.dtype) != value:
                raise _NoSingleTypeError
    return column


def _from_integers(values: Sequence[int | None], types: set[type]) -> Array:
    """Build a column of integers, which keeps NumPy's dtype if all values have the same dtype."""
    if types == {int}:
        python_integers = values
    elif len(types) == 1:
        return _from_numbers(values, np.result_type(*types))
    else:
        python_integers = [None if value is None else int(value) for value in values]
    try:
        return _from_numbers(python_integers, np.dtype(np.int64))
    except OverflowError:
        return _from_numbers(python_integers, np.dtype(np.uint64))


def _from_numbers(values: Sequence[object], dtype: np.dtype) -> Array:
    is_null = [value is None for value in values]
    if not any(is_null):
        return arrow.from_numpy(np.array(values, dtype))
    filled = np.array([0 if value is None else value for value in values], dtype)
    return arrow.from_numpy(np.ma.MaskedArray(filled, is_null))


def _without_none(values: Iterable[_Value | None]) -> list[_Value]:
    return [value for value in values if value is not None]


def _are_subclasses(types: set[type], *bases: type) -> bool:
    """Return whether each of the types is a subclass of at least one of the bases."""
    return all(issubclass(value_type, bases) for value_type in types)


def _are_compatible_arrays(values: Sequence[NumpyArray]) -> bool:
    """Return whether the values are plain arrays that can be concatenated without conversion."""
    if any(type(value) is not np.ndarray or value.dtype.hasobject for value in values):
        return False
    return len({(value.dtype, value.shape[1:]) for value in values}) == 1
