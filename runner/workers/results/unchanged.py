"""Find the columns that a worker returned as it got them, so that they keep their exact types.

A worker gets NumPy arrays and Python objects, which have no time zones, list item types or
metadata. A returned column is compared with the given ones by value, as the worker may have changed
an array in place. If it matches, the column that was read from the input stands in for it.

Numbers and words are often equal by chance. So under a new name they match only if they are the
very array that the worker was handed.
"""

import io
import pickle
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpushard.formats import arrow, result_tables
from gpushard.formats.arrow import NamedArray, NumpyArray, Table
from gpushard.formats.result_tables import ValueSource


class Originals:
    """The columns of one batch, both as the worker got them and as they were read."""

    def __init__(
        self, given: Mapping[str, NumpyArray], read: Table | None, handed: Mapping[str, NumpyArray]
    ) -> None:
        """`read` has those of the given columns that say more than their arrays may.

        `handed` has the copies that the worker got, unless it lives in another interpreter.
        """
        self._handed_names = {id(array): name for name, array in handed.items()}
        self._all_given = given
        self._table = read
        self._given = {name: given[name] for name in ([] if read is None else read.column_names)}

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
        own = self._handed_names.get(id(returned)) or self._only_equal(returned)
        if own is None or own not in self._given:
            return None
        field, array = read = self._read(own)
        if _says_more(read, self._given[own]) and _are_equal(self._given[own], returned):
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

    def _only_equal(self, returned: Any) -> str | None:
        """Return the name of the one column of times or objects that has these values."""
        if not self._given or not len(returned) or not _is_distinctive(returned[0]):
            return None
        alike = self._by_first_row.get(_key(returned[0]), [])
        equal = [name for name in alike if _are_equal(self._all_given[name], returned)]
        return equal[0] if len(equal) == 1 else None

    @cached_property
    def _by_first_row(self) -> dict[Hashable, list[str]]:
        names: dict[Hashable, list[str]] = {}
        for name, given in self._all_given.items():
            if len(given) and _is_distinctive(given[0]):
                names.setdefault(_key(given[0]), []).append(name)
        return names


def _is_distinctive(item: Any) -> bool:
    if isinstance(item, np.generic | np.ndarray):
        return item.dtype.kind in "MO"
    return item is not None and not isinstance(item, str | bytes | int | float)


def _says_more(read: NamedArray, given: NumpyArray) -> bool:
    """Whether a column as it was read says anything that its array does not."""
    if result_tables.own_metadata(read.field) or not read.field.nullable:
        return True
    if given.dtype.kind in "biuf":
        return not arrow.is_number(read.field.type)
    return bool(read.field.type != pa.string())


def _is_given_with_nan(given: NumpyArray, returned: Any) -> bool:
    """Whether it is the given column with NaN for each missing number, as pandas makes it.

    pandas also rounds large integers then.
    """
    if not np.ma.is_masked(given) or given.ndim > 1 or type(returned) is not np.ndarray:
        return False
    if returned.dtype.kind != "f" or not np.array_equal(np.isnan(returned), np.ma.getmask(given)):
        return False
    present = np.ma.compressed(given)
    if present.dtype.kind in "iu":
        present = present.astype(np.float64)
    return bool(returned[~np.isnan(returned)].tolist() == present.tolist())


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
