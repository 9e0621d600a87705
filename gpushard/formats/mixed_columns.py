"""Columns whose values no single Arrow type holds exactly, such as [0, 5, "GENE"], or 1 and 0.5.

A mixed column has each value as JSON, just as it was given. If a wider type holds equal values,
as float64 does for 1 and 0.5, the column has those too. Only the merge sees every batch, so the
merge chooses between the two.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow
from gpushard.formats.arrow import Array, DataType

_VENDOR = "gpushard"
_JSON = "json"
_WIDENED = "widened"


def of_values(values: Sequence[Any], widened: Array | None = None) -> Array:
    """Make a mixed column of values that `json.dumps` takes."""
    texts = [None if value is None else dumps(value) for value in values]
    return of_json(pa.array(texts, pa.string()), widened)


def of_json(texts: Array, widened: Array | None = None) -> Array:
    parts = {_JSON: texts}
    if widened is not None:
        parts[_WIDENED] = widened
    storage = pa.StructArray.from_arrays(list(parts.values()), list(parts), mask=texts.is_null())
    return pa.ExtensionArray.from_storage(pa.opaque(storage.type, "mixed", _VENDOR), storage)


#: The type of a mixed column that has only its JSON.
AS_GIVEN = pa.opaque(pa.struct([(_JSON, pa.string())]), "mixed", _VENDOR)


def is_mixed(kind: DataType) -> bool:
    return isinstance(kind, pa.OpaqueType) and kind.vendor_name == _VENDOR


def widened_type(kind: DataType) -> DataType | None:
    """Return the type of what `typed` gives for a column of any type."""
    if not is_mixed(kind):
        return kind
    if _WIDENED not in kind.storage_type.names:
        return None
    return kind.storage_type.field(_WIDENED).type


def typed(column: Array) -> Array | None:
    """Return any column's values in one Arrow type, or None if they fit none."""
    if not is_mixed(column.type):
        return column
    if _WIDENED not in column.type.storage_type.names:
        return None
    return arrow.whole(column).field(_WIDENED)


def json_texts(column: Array) -> Array:
    return arrow.whole(column).field(_JSON)


def given_values(column: Array) -> list[Any]:
    """Return the values of a mixed column as they were given."""
    texts = (text or "null" for text in json_texts(column).to_pylist())
    return list(json.loads(f"[{','.join(texts)}]"))


def values_of(column: Array) -> list[Any]:
    """Return the values of any column. Numbers keep their dtype, as NumPy's scalars."""
    if is_mixed(column.type):
        return given_values(column)
    if arrow.is_number(column.type) or arrow.numpy_only_dtype(column.type):
        return [None if value is np.ma.masked else value for value in arrow.to_numpy(column)]
    if arrow.is_list(column.type):
        lists = arrow.combined(column)
        items, ends = values_of(lists.flatten()), np.cumsum(arrow.list_lengths(lists)).tolist()
        rows = zip([0, *ends], ends, lists.is_valid().to_pylist(), strict=False)
        return [items[start:end] if is_valid else None for start, end, is_valid in rows]
    return list(column.to_pylist())


def leaves(value: Any) -> list[Any]:
    """Return what lies within a value's lists and tuples, at any depth."""
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in leaves(item)]


def dumps(value: Any, *, allow_nan: bool = True) -> str:
    """Return JSON that is valid UTF-8, even for text that was cut within a surrogate pair."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=allow_nan)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def first_nan(column: Array) -> int | None:
    """Return the first row of any column that holds NaN."""
    if (values := typed(column)) is not None:
        return arrow.first_nan(values)
    texts = json_texts(column)
    for row in pc.indices_nonzero(pc.match_substring(texts, "NaN")).to_pylist():
        if _holds_nan(json.loads(texts[row].as_py())):
            return int(row)
    return None


def _holds_nan(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_nan, value.values()))
    if isinstance(value, list):
        return any(map(_holds_nan, value))
    return isinstance(value, float) and math.isnan(value)
