"""Recognise the folders that hold a Zarr or N5 array."""

import json
from collections.abc import Sequence

from gpushard.base.remote.files import Folder, find_in

#: The attributes that mark a Zarr group as an OME-Zarr image.
_OME_KEYS = ("multiscales", "bioformats2raw.layout")


def is_zarr(folder: Folder) -> bool:
    """Return whether a folder is a Zarr array, or a Zarr group that is an OME-Zarr image."""
    # Zarr 2 uses the files .zarray and .zattrs. Zarr 3 uses zarr.json.
    if find_in(folder, ".zarray") or _has_key(folder, "zarr.json", "shape"):
        return True
    return any(
        _has_key(folder, ".zattrs", key)
        or _has_key(folder, "zarr.json", key, parent_keys=("attributes", "ome"))
        for key in _OME_KEYS
    )


def is_n5(folder: Folder) -> bool:
    """Return whether a folder is an N5 array."""
    return _has_key(folder, "attributes.json", "dataType")


def _has_key(folder: Folder, name: str, key: str, parent_keys: Sequence[str] = ()) -> bool:
    """Return whether a JSON file has `key`, in the nested object that `parent_keys` lead to."""
    try:
        file = find_in(folder, name)
        if file is None:
            return False
        node = json.loads(file.read_bytes())
        for parent_key in parent_keys:
            node = node[parent_key]
        return key in node
    except (OSError, ValueError, TypeError, KeyError):
        return False
