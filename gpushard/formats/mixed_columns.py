"""Columns whose values no single Arrow type holds exactly, such as [0, 5, "GENE"] or [1, 0.5].

A mixed column stores each original value as JSON. Sometimes the values can be converted to a
wider type without changing them: [1, 0.5] fits float64. The column then stores these "widened"
values too. The merge chooses between the two forms, because only the merge sees every batch.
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

# A mixed column has an opaque Arrow type, which wraps a struct with one or two fields.
_TYPE_NAME = "mixed"
_VENDOR = "gpushard"
_JSON_FIELD = "json"
_WIDENED_FIELD = "widened"

#: The type of a mixed column that has no widened values.
JSON_ONLY_TYPE = pa.opaque(pa.struct([(_JSON_FIELD, pa.string())]), _TYPE_NAME, _VENDOR)


def from_values(values: Sequence[object], widened: Array | None = None) -> Array:
    """Build a mixed column from values that `json.dumps` accepts."""
    texts = [None if value is None else dumps(value) for value in values]
    return from_json(pa.array(texts, pa.string()), widened)


def from_json(texts: Array, widened: Array | None = None) -> Array:
    """Build a mixed column from a column of JSON texts."""
    fields = {_JSON_FIELD: texts}
    if widened is not None:
        fields[_WIDENED_FIELD] = widened
    storage = pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=texts.is_null())
    return pa.ExtensionArray.from_storage(pa.opaque(storage.type, _TYPE_NAME, _VENDOR), storage)


def is_mixed(data_type: DataType) -> bool:
    """Return whether a type is the type of a mixed column."""
    return isinstance(data_type, pa.OpaqueType) and data_type.vendor_name == _VENDOR


def widened_type(data_type: DataType) -> DataType | None:
    """Return the type of a mixed column's widened values, or None if the column has none.

    Any other type is returned unchanged.
    """
    if not is_mixed(data_type):
        return data_type
    if _WIDENED_FIELD not in data_type.storage_type.names:
        return None
    return data_type.storage_type.field(_WIDENED_FIELD).type


def typed_values(column: Array) -> Array | None:
    """Return a mixed column's widened values, or None if the column has none.

    Any other column is returned unchanged.
    """
    if not is_mixed(column.type):
        return column
    if _WIDENED_FIELD not in column.type.storage_type.names:
        return None
    return arrow.to_plain_array(column).field(_WIDENED_FIELD)


def json_texts(column: Array) -> Array:
    """Return the JSON text of each value of a mixed column."""
    return arrow.to_plain_array(column).field(_JSON_FIELD)


def original_values(column: Array) -> list[Any]:
    """Return the original values of a mixed column."""
    texts = (text or "null" for text in json_texts(column).to_pylist())
    json_array = "[" + ",".join(texts) + "]"
    return list(json.loads(json_array))


def to_values(column: Array) -> list[Any]:
    """Return the values of any column. Numbers are NumPy scalars, so that they keep their dtype."""
    if is_mixed(column.type):
        return original_values(column)
    if arrow.is_number(column.type) or arrow.numpy_only_dtype(column.type):
        return [None if value is np.ma.masked else value for value in arrow.to_numpy(column)]
    if arrow.is_list(column.type):
        lists = arrow.combine_chunks(column)
        items = to_values(lists.flatten())
        ends = np.cumsum(arrow.list_lengths(lists)).tolist()
        starts = [0, *ends]
        rows = zip(starts, ends, lists.is_valid().to_pylist(), strict=False)
        return [items[start:end] if is_valid else None for start, end, is_valid in rows]
    return list(column.to_pylist())


def leaves(value: object) -> list[Any]:
    """Flatten nested lists and tuples into one list. Any other value gives a list of one item."""
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in leaves(item)]


def dumps(value: object, *, allow_nan: bool = True) -> str:
    """Serialise a value as JSON that is valid UTF-8, by escaping any unpaired surrogates."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=allow_nan)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def first_nan(column: Array) -> int | None:
    """Return the position of the first row that contains NaN, or None. The column may be mixed."""
    typed_column = typed_values(column)
    if typed_column is not None:
        return arrow.first_nan(typed_column)
    texts = json_texts(column)
    # The letters NaN may also be part of a string, so each candidate must be parsed.
    candidate_rows = pc.indices_nonzero(pc.match_substring(texts, "NaN")).to_pylist()
    for row in candidate_rows:
        if _contains_nan(json.loads(texts[row].as_py())):
            return int(row)
    return None


def _contains_nan(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_nan, value.values()))
    if isinstance(value, list):
        return any(map(_contains_nan, value))
    return isinstance(value, float) and math.isnan(value)
