"""Find the columns that a worker returned unchanged, so that they keep their exact Arrow types.

A worker gets NumPy arrays and Python objects, which lack time zones, the item types of lists, and
metadata. So a returned column that matches an input column is replaced by the original Arrow
column. Columns are compared by value, because the worker may change an array in place.

Columns of numbers or strings are often equal by chance. If such a column comes back under a new
name, it therefore matches only if it is the very array object that the worker received.
"""

import io
import pickle
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from gpushard.formats import arrow, result_tables
from gpushard.formats.arrow import NamedArray, NumpyArray, Table
from gpushard.formats.result_tables import ValueSource

#: A returned column that could match an input column.
_Returned = Sequence[object] | NumpyArray
#: Integers below this magnitude fit NumPy's int64.
_INT64_LIMIT = 2**63


class Originals:
    """The input columns of one batch, both as NumPy arrays and as they were read.

    Args:
        arrays: Each input column as a NumPy array, which the worker cannot have changed.
        table: The columns as they were read. A column may be omitted if its NumPy array already has
        all of its information.
        worker_copies: The copies of `arrays` that the worker received. Empty if the worker runs in
            another interpreter.
    """

    def __init__(
        self,
        arrays: Mapping[str, NumpyArray],
        table: Table | None,
        worker_copies: Mapping[str, NumpyArray],
    ) -> None:
        self._arrays = arrays
        self._table = table
        self._names_in_table = set() if table is None else set(table.column_names)
        self._names_by_copy_id = {id(array): name for name, array in worker_copies.items()}

    def find(self, name: str, returned: object) -> NamedArray | None:
        """Return the input column that matches a returned column, or None if there is none.

        The result has the returned column's name and rows. A column that has kept its name may have
        lost some rows, but a renamed column must be complete.
        """
        if not isinstance(returned, list | tuple | np.ndarray):
            return None
        array = self._arrays.get(name)
        if array is not None and _equals_with_nan_for_missing(array, returned):
            if name in self._names_in_table:
                return self._original(name)
            return result_tables.build_column(name, arrow.from_numpy(array), ValueSource.VALUES)
        if name in self._names_in_table:
            matching_rows = self._find_rows(name, returned)
            if matching_rows:
                return matching_rows
        return self._find_renamed(name, returned)

    def _original(self, name: str) -> NamedArray:
        """Return a column as it was read."""
        assert self._table is not None
        return NamedArray(self._table.field(name), self._table.column(name))

    def _find_rows(self, name: str, returned: _Returned) -> NamedArray | None:
        """Return the rows of the input column `name` that hold the returned values, in that order.

        Return None if a value is not in that column. Also return None if the columns differ and the
        Arrow column has no type or metadata worth restoring.
        """
        array = self._arrays[name]
        original = self._original(name)
        if _are_equal(array, returned):
            return original
        if len(returned) == 0 or not _has_more_information(original, array):
            return None
        rows_by_key = {key: row for row, key in enumerate(map(_comparison_key, array))}
        rows = []
        for item in returned:
            row = rows_by_key.get(_comparison_key(item))
            if row is None:
                return None
            rows.append(row)
        return NamedArray(original.field, arrow.take_values(original.array, rows))

    def _find_renamed(self, new_name: str, returned: _Returned) -> NamedArray | None:
        """Return the input column that the worker returned under `new_name`, or None."""
        old_name = self._names_by_copy_id.get(id(returned)) or self._only_equal_column(returned)
        if old_name is None or old_name not in self._names_in_table:
            return None
        original = self._original(old_name)
        array = self._arrays[old_name]
        if _has_more_information(original, array) and _are_equal(array, returned):
            return NamedArray(original.field.with_name(new_name), original.array)
        return None

    def _only_equal_column(self, returned: _Returned) -> str | None:
        """Return the name of the input column of times or objects that equals `returned`.

        Return None unless there is exactly one such column.
        """
        if not self._names_in_table or len(returned) == 0 or not _is_distinctive(returned[0]):
            return None
        candidates = self._names_by_first_value.get(_comparison_key(returned[0]), [])
        equal = [name for name in candidates if _are_equal(self._arrays[name], returned)]
        return equal[0] if len(equal) == 1 else None

    @cached_property
    def _names_by_first_value(self) -> dict[Hashable, list[str]]:
        """The names of the columns of times or objects, grouped by the key of their first value."""
        names: dict[Hashable, list[str]] = {}
        for name, array in self._arrays.items():
            if len(array) and _is_distinctive(array[0]):
                names.setdefault(_comparison_key(array[0]), []).append(name)
        return names


def _is_distinctive(item: object) -> bool:
    """Return whether a value is a time or an object. Such columns are seldom equal by chance."""
    if isinstance(item, np.generic | np.ndarray):
        return item.dtype.kind in "MO"
    return item is not None and not isinstance(item, str | bytes | int | float)


def _has_more_information(original: NamedArray, array: NumpyArray) -> bool:
    """Return whether an Arrow column has a type or metadata that its NumPy array does not show."""
    if result_tables.metadata_without_marks(original.field) or not original.field.nullable:
        return True
    if array.dtype.kind in "biuf":
        return not arrow.is_number(original.field.type)
    return bool(original.field.type != pa.string())


def _equals_with_nan_for_missing(array: NumpyArray, returned: _Returned) -> bool:
    """Return whether `returned` is the masked `array` as floats, with NaN for each missing number.

    pandas makes this conversion, which also rounds large integers.
    """
    if not np.ma.is_masked(array) or array.ndim > 1 or type(returned) is not np.ndarray:
        return False
    if returned.dtype.kind != "f" or not np.array_equal(np.isnan(returned), np.ma.getmask(array)):
        return False
    present = np.ma.compressed(array)
    if present.dtype.kind in "iu":
        present = present.astype(np.float64)
    return bool(returned[~np.isnan(returned)].tolist() == present.tolist())


def _are_equal(array: NumpyArray, returned: _Returned) -> bool:
    """Return whether two columns have values of the same types and contents."""
    if len(array) != len(returned):
        return False
    if isinstance(returned, np.ndarray):
        if array.dtype != returned.dtype or array.shape != returned.shape:
            return False
        is_masked = np.ma.is_masked(array) or np.ma.is_masked(returned)
        if not array.dtype.hasobject and not is_masked:
            return array.tobytes() == returned.tobytes()
    return all(
        _comparison_key(input_item) == _comparison_key(returned_item)
        for input_item, returned_item in zip(array, returned, strict=True)
    )


def _comparison_key(item: object) -> Hashable:
    """Return a key that is equal only for values of the same type and content, including NaN."""
    if item is None or item is np.ma.masked:
        return None
    if type(item) in (str, bytes):
        return type(item).__name__, item
    if isinstance(item, np.generic | np.ndarray) and not item.dtype.hasobject:
        mask = np.ma.getmaskarray(item).tobytes() if np.ma.is_masked(item) else None
        return item.dtype.str, item.shape, item.tobytes(), mask
    if type(item) is int or type(item) is float or type(item) is bool:
        # A Python number gets the same key as the corresponding NumPy scalar, if it fits one.
        if abs(item) < _INT64_LIMIT:
            return _comparison_key(np.asarray(item)[()])
        return repr(item)
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # Otherwise the bytes would depend on which objects are shared.
    try:
        pickler.dump(item)
    except Exception:
        return object()  # Every input value can be pickled, so this value equals none of them.
    return buffer.getvalue()
