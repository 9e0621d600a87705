"""Append batches of arrays to a result file. gpushard/result_arrays.py describes and reads it."""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpushard.base import AttemptError
from gpushard.formats import hdf5
from gpushard.formats.arrays import SLAB_BYTES, describe, row_bytes
from gpushard.formats.result_arrays import HEADER, NAMES
from gpushard.interfaces.engine import ArrayResults


class ArrayWriter:
    def __init__(self, path: Path) -> None:
        self._file = hdf5.Output(path)
        self._held: dict[str, list[Any]] = {}
        self._held_bytes = 0
        self._layout: dict[str, str] = {}
        self._h5 = h5py.File(self._file, "w")
        self._slabs = 0

    def write(self, results: ArrayResults) -> None:
        columns = {name: _storable(name, array) for name, array in results.columns.items()}
        layout = {name: describe(array) for name, array in columns.items()}
        if not self._layout:
            self._layout = layout
            self._h5.attrs[NAMES] = json.dumps(list(layout))
            self._h5.attrs[HEADER] = results.header
        if layout != self._layout:
            raise AttemptError(
                f"the worker gave {self._layout} for one batch and {layout} for another; "
                "names, types and shapes must stay the same"
            )
        for name in self._layout:
            self._held.setdefault(name, []).append(columns[name])
            self._held_bytes += row_bytes(columns[name]) * results.count
        if self._held_bytes >= SLAB_BYTES:
            self._flush()

    def close(self) -> None:
        with self._file:
            with self._h5:
                self._flush()
            self._file.check()

    def _flush(self) -> None:
        for number, pieces in enumerate(self._held.values()):
            widest = max((piece.dtype for piece in pieces), key=lambda dtype: dtype.itemsize)
            rows = np.concatenate(pieces, dtype=widest)
            name = f"{number}/{self._slabs}"
            hdf5.put(self._h5.create_dataset(name, rows.shape, hdf5.storable(widest)), 0, rows)
        self._slabs += bool(self._held)
        self._held, self._held_bytes = {}, 0
        self._file.check()


def _storable(name: str, array: Any) -> Any:
    if array.dtype.kind == "V" and not array.dtype.names and "float" in array.dtype.name:
        return array.astype(np.float32)  # bfloat16 and the like
    if array.dtype.kind not in "OT" or h5py.check_vlen_dtype(array.dtype):
        return array
    if all(isinstance(item, str | bytes) for item in array.flat):
        return array.astype(h5py.string_dtype())
    raise AttemptError(f"the array {name} holds Python objects; give it a numeric or string type")
