"""Describe what a NumPy dtype says beyond its Arrow type, and restore arrays of that dtype.

That is the width of text, the fields of a compound type, and HDF5's ragged and enumerated types.
"""

import json
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from gpushard.formats import arrow
from gpushard.formats.arrow import Array, NumpyArray

Dtype: TypeAlias = np.dtype[Any]

_TEXT_TYPES = {"str": str, "bytes": bytes}


def describe(dtype: Dtype) -> str:
    """Return JSON for `parse`, or an empty string if the Arrow type says everything."""
    if dtype.kind in "SU" or dtype.names or {"vlen", "enum"} & set(dtype.metadata or ()):
        return json.dumps(_to_json(dtype))
    return ""


def parse(description: str) -> Dtype:
    return _from_json(json.loads(description))


def _to_json(dtype: Dtype) -> dict[str, Any]:
    if dtype.subdtype:
        return {"items": _to_json(dtype.base), "shape": dtype.shape}
    if dtype.names:
        return {"fields": [[name, _to_json(dtype[name])] for name in dtype.names]}
    described: dict[str, Any] = {"code": dtype.newbyteorder("=").str}
    metadata = dict(dtype.metadata or {})
    if "enum" in metadata:
        described["enum"] = {name: int(value) for name, value in metadata["enum"].items()}
    if "h5py_encoding" in metadata:
        described["h5py_encoding"] = metadata["h5py_encoding"]
    if "vlen" in metadata:
        item = metadata["vlen"]
        is_text = item is str or item is bytes
        described["vlen"] = item.__name__ if is_text else np.dtype(item).str
    return described


def _from_json(described: dict[str, Any]) -> Dtype:
    if "items" in described:
        return np.dtype((_from_json(described["items"]), tuple(described["shape"])))
    if "fields" in described:
        return np.dtype([(name, _from_json(field)) for name, field in described["fields"]])
    metadata = {key: value for key, value in described.items() if key != "code"}
    if "vlen" in metadata:
        metadata["vlen"] = _TEXT_TYPES.get(metadata["vlen"]) or np.dtype(metadata["vlen"])
    dtype: Dtype = np.dtype(described["code"])
    return np.dtype(dtype, metadata=metadata) if metadata else dtype


def ragged(item: type | Dtype) -> Dtype:
    """Return HDF5's type for text, or for lists of numbers, of any length."""
    return np.dtype(object, metadata={"vlen": item})


def widest(descriptions: set[str]) -> Dtype | None:
    """Return the dtype that holds all of those, or None if they differ in more than widths."""
    if not descriptions or "" in descriptions:
        return None
    dtypes = [parse(description) for description in sorted(descriptions)]
    if len(dtypes) == 1:
        return dtypes[0]
    if len({dtype.kind for dtype in dtypes}) > 1 or dtypes[0].kind not in "SUV":
        return None
    try:
        return np.result_type(*dtypes)
    except TypeError:
        return None


def restored(items: Array, dtype: Dtype) -> NumpyArray:
    """Return an array of that dtype, with one axis, from a column that has no nulls."""
    items = arrow.decoded(items)
    if dtype.names:
        array = np.empty(len(items), dtype)
        for name in dtype.names:
            field = restored(arrow.without_axes(items.field(name)), dtype[name].base)
            array[name] = field.reshape(len(items), *dtype[name].shape)
        return array
    if dtype.kind == "S":
        return np.array(items.cast(pa.large_binary()).to_pylist(), dtype)
    if dtype.kind == "O" and arrow.is_list(items.type):
        item_dtype = dict(dtype.metadata or {})["vlen"]
        values = arrow.to_numpy(items.flatten()).astype(item_dtype)
        rows = np.split(values, np.cumsum(arrow.list_lengths(items))[:-1])
        return np.fromiter(rows, object, len(items))
    return arrow.to_numpy(items).astype(dtype, copy=False)
