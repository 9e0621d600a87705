"""Find the columns that a worker returned as it got them, so that they keep their exact types.

A worker gets NumPy arrays and Python objects, which have no time zones, list item types or
metadata. A returned column is compared with the given ones by value, as the worker may have changed
an array in place. If it matches, the column that was read from the input stands in for it.
"""

import io
import pickle
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from gpushard.formats import arrow, result_tables
from gpushard.formats.arrow import NamedArray, NumpyArray, Table
from gpushard.formats.result_tables import ValueSource


class Originals:
    """The columns of one batch, both as the worker got them and as they were read."""

    def __init__(self, given: Mapping[str, NumpyArray], read: Table | None) -> None:
        """`read` has those of the given columns that say more than their arrays may."""
        self._all_given = given
        self._table = read
        self._given = {name: given[name] for name in ([] if read is None else read.column_names)}
        self._by_first_row: dict[str | None, dict[Hashable, list[str]]] = {}  # for each dtype

    def _read(self, name: str) -> NamedArray:
        assert self._table is not None
        return NamedArray(self._table.field(name), self._table.column(name))

    def find(self, name: str, returned: Any) -> NamedArray | None:
        """Return the column that was read, in the returned rows and under the returned name.

        A column that has kept its name may have lost rows. A renamed one must be whole.
        """
        if not isinstance(returned, list | tuple | np.ndarray):
            return None
        given = self._all_given.get(name)
        if given is not None and _is_given_with_nan(given, returned):
            if name in self._given:
                return self._read(name)
            return result_tables.column(name, arrow.from_numpy(given), ValueSource.VALUES)
        if name in self._given and (found := self._some_rows(name, returned)):
            return found
        if not self._given or not len(returned) or returned[0] is None:
            return None
        for own in self._beginning_alike(returned):
            given = self._given[own]
            if _says_more(self._read(own), given) and _are_equal(given, returned):
                field, array = self._read(own)
                return NamedArray(field.with_name(name), array)
        return None

    def _some_rows(self, name: str, returned: Any) -> NamedArray | None:
        given = self._given[name]
        if _are_equal(given, returned):
            return self._read(name)
        if not len(returned) or not _says_more(self._read(name), given):
            return None
        positions = {key: position for position, key in enumerate(map(_key, given))}
        rows = []
        for item in returned:
            if (position := positions.get(_key(item))) is None:
                return None
            rows.append(position)
        field, array = self._read(name)
        return NamedArray(field, arrow.taken(array, rows))

    def _beginning_alike(self, returned: Any) -> list[str]:
        """Return the names of the columns that have the same first row, and any array's dtype."""
        dtype = returned.dtype.str if isinstance(returned, np.ndarray) else None
        if dtype not in self._by_first_row:
            names = self._by_first_row[dtype] = {}
            for name, given in self._given.items():
                if len(given) and dtype in (None, given.dtype.str):
                    names.setdefault(_key(given[0]), []).append(name)
        return self._by_first_row[dtype].get(_key(returned[0]), [])


def _says_more(read: NamedArray, given: NumpyArray) -> bool:
    """Whether a column as it was read says anything that its array does not."""
    if result_tables.own_metadata(read.field) or not read.field.nullable:
        return True
    if given.dtype.kind in "biuf":
        return not arrow.is_number(read.field.type)
    return bool(read.field.type != pa.string())


def _is_given_with_nan(given: NumpyArray, returned: Any) -> bool:
    """Whether it is the given column with NaN for each missing number, as pandas makes it."""
    if not np.ma.is_masked(given) or given.ndim > 1 or type(returned) is not np.ndarray:
        return False
    if returned.dtype.kind != "f" or not np.array_equal(np.isnan(returned), np.ma.getmask(given)):
        return False
    return bool(returned[~np.isnan(returned)].tolist() == np.ma.compressed(given).tolist())


def _are_equal(given: NumpyArray, returned: Any) -> bool:
    if len(given) != len(returned):
        return False
    if isinstance(returned, np.ndarray):
        if (given.dtype, given.shape) != (returned.dtype, returned.shape):
            return False
        is_masked = np.ma.is_masked(given) or np.ma.is_masked(returned)
        if not given.dtype.hasobject and not is_masked:
            return given.tobytes() == returned.tobytes()
    return all(_key(one) == _key(other) for one, other in zip(given, returned, strict=True))


def _key(item: Any) -> Hashable:
    """Return something that is equal only for values of one type and content, NaN included."""
    if item is None or item is np.ma.masked:
        return None
    if type(item) in (str, bytes):
        return type(item).__name__, item
    if isinstance(item, np.generic | np.ndarray) and not item.dtype.hasobject:
        mask = np.ma.getmaskarray(item).tobytes() if np.ma.is_masked(item) else None
        return item.dtype.str, item.shape, item.tobytes(), mask
    if type(item) in (int, float, bool):
        return _key(np.asarray(item)[()]) if abs(item) < 2**63 else repr(item)
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # or the bytes would depend on which objects are shared
    try:
        pickler.dump(item)
    except Exception:  # what the worker was given can be pickled, so this is something else
        return object()
    return buffer.getvalue()
