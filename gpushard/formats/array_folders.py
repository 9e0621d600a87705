"""Recognise the folders that hold a Zarr or N5 array."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass


def is_zarr(folder: Path) -> bool:
    """An array, or a group that is an OME-Zarr image."""
    if (folder / ".zarray").is_file() or _has_key(folder / "zarr.json", "shape"):
        return True
    return any(
        _has_key(folder / ".zattrs", key)
        or _has_key(folder / "zarr.json", key, "attributes", "ome")
        for key in ("multiscales", "bioformats2raw.layout")
    )


def is_n5(folder: Path) -> bool:
    return _has_key(folder / "attributes.json", "dataType")


def _has_key(path: Path, key: str, *within: str) -> bool:
    with suppress(OSError, ValueError, TypeError, KeyError):
        return key in reduce(getitem, within, json.loads(path.read_bytes()))
    return False
