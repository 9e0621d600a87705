"""Record the parts of a NumPy dtype that an Arrow type loses, and restore arrays of that dtype.

Those parts are the width of text, the fields of a compound type, and h5py's metadata for HDF5's
variable-length ("vlen") and enumerated types.
"""

import json
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from gpushard.base.json_types import JsonObject
from gpushard.formats import arrow
from gpushard.formats.arrow import Array, NumpyArray

Dtype: TypeAlias = np.dtype

_TEXT_TYPES = {"str": str, "bytes": bytes}


def describe(dtype: Dtype) -> str:
    """Serialise a dtype as JSON for `parse`. Return "" if the Arrow type determines the dtype."""
    metadata = dict(dtype.metadata or {})
    if dtype.kind in "SU" or dtype.names or "vlen" in metadata or "enum" in metadata:
        return json.dumps(_to_json(dtype))
    return ""


def parse(description: str) -> Dtype:
    """Return the dtype that `describe` serialised."""
    return _from_json(json.loads(description))


def _to_json(dtype: Dtype) -> JsonObject:
    if dtype.subdtype:
        return {"items": _to_json(dtype.base), "shape": dtype.shape}
    if dtype.names:
        return {"fields": [[name, _to_json(dtype[name])] for name in dtype.names]}
    saved: JsonObject = {"code": dtype.newbyteorder("=").str}
    metadata = dict(dtype.metadata or {})
    if "enum" in metadata:
        saved["enum"] = {name: int(value) for name, value in metadata["enum"].items()}
    if "h5py_encoding" in metadata:
        saved["h5py_encoding"] = metadata["h5py_encoding"]
    if "vlen" in metadata:
        item_type = metadata["vlen"]
        is_text = item_type is str or item_type is bytes
        saved["vlen"] = item_type.__name__ if is_text else np.dtype(item_type).str
    return saved


def _from_json(saved: JsonObject) -> Dtype:
    if "items" in saved:
        return np.dtype((_from_json(saved["items"]), tuple(saved["shape"])))
    if "fields" in saved:
        return np.dtype([(name, _from_json(field)) for name, field in saved["fields"]])
    metadata = {key: value for key, value in saved.items() if key != "code"}
    if "vlen" in metadata:
        metadata["vlen"] = _TEXT_TYPES.get(metadata["vlen"]) or np.dtype(metadata["vlen"])
    dtype: Dtype = np.dtype(saved["code"])
    return np.dtype(dtype, metadata=metadata) if metadata else dtype


def variable_length_dtype(item: type | Dtype) -> Dtype:
    """Return h5py's dtype for variable-length text (`str` or `bytes`) or lists of numbers."""
    return np.dtype(object, metadata={"vlen": item})


def widest_dtype(descriptions: set[str]) -> Dtype | None:
    """Return a dtype that holds every dtype in a set of results of `describe`.

    Return None if any description is empty, or if the dtypes differ in more than their widths.
    """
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


def restore_array(items: Array, dtype: Dtype) -> NumpyArray:
    """Convert a column without nulls to a one-dimensional array of the given dtype."""
    items = arrow.decode_dictionary(items)
    if dtype.names:
        array = np.empty(len(items), dtype)
        for name in dtype.names:
            field_values = restore_array(
                arrow.flatten_fixed_lists(items.field(name)), dtype[name].base
            )
            array[name] = field_values.reshape(len(items), *dtype[name].shape)
        return array
    if dtype.kind == "S":
        return np.array(items.cast(pa.large_binary()).to_pylist(), dtype)
    if dtype.kind == "O" and arrow.is_list(items.type):
        item_dtype = dict(dtype.metadata or {})["vlen"]
        values = arrow.to_numpy(items.flatten()).astype(item_dtype)
        row_ends = np.cumsum(arrow.list_lengths(items))
        rows = np.split(values, row_ends[:-1])
        return np.fromiter(rows, object, len(items))
    return arrow.to_numpy(items).astype(dtype, copy=False)
