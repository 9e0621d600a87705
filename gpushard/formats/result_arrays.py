"""A shard's result that holds arrays: a command's file, or a resident worker's.

A resident worker's is HDF5. Its attribute `names` lists the arrays, and the dataset `N/M` is
the Mth run of rows of the Nth.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpushard.formats import hdf5
from gpushard.formats.arrays import SLAB_BYTES, row_bytes
from gpushard.formats.kinds import Format

NAMES, HEADER, INFERRED = "names", "header", "inferred"


@dataclass(frozen=True)
class Runs:
    """Datasets that follow each other, as one array."""

    group: h5py.Group
    ends: list[int]
    shape: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, group: h5py.Group) -> "Runs":
        layouts = [(run.shape, run.dtype) for run in (group[str(n)] for n in range(len(group)))]
        ends = np.cumsum([shape[0] for shape, _ in layouts]).tolist()
        widest = max((dtype for _, dtype in layouts), key=lambda dtype: dtype.itemsize)
        return cls(group, ends, (ends[-1], *layouts[0][0][1:]), widest)

    def __getitem__(self, rows: slice) -> Any:
        pieces = [
            self.group[str(number)][max(rows.start, start) - start : min(rows.stop, stop) - start]
            for number, (start, stop) in enumerate(zip([0, *self.ends], self.ends, strict=False))
            if start < rows.stop and stop > rows.start
        ]
        return np.concatenate(pieces, dtype=self.dtype)


@contextmanager
def opened(path: Path, format: Format | None) -> Iterator[dict[str, Any]]:
    """A command's result has a format. A resident worker's has none."""
    if format and format.arrays:
        with format.arrays().opened(path) as arrays:
            yield arrays
        return
    with hdf5.read(path) as file:
        names = json.loads(file.attrs[NAMES])
        yield {name: Runs.of(file[str(number)]) for number, name in enumerate(names)}


def says(path: Path, mark: str) -> bool:
    """Whether a resident worker's result has the attribute HEADER, or INFERRED, set."""
    with hdf5.read(path) as file:
        return bool(file.attrs.get(mark))


class RunsWriter:
    """Writes a resident worker's result. Every batch must have the same names, types and shapes."""

    def __init__(self, path: Path, header: bool, inferred: bool) -> None:
        self._file = hdf5.Output(path)
        self._h5 = h5py.File(self._file, "w")
        self._h5.attrs.update({HEADER: header, INFERRED: inferred})
        self._held: dict[str, list[Any]] = {}
        self._held_bytes = self._runs = 0

    def write(self, columns: dict[str, Any]) -> None:
        if not self._held:
            self._held = {name: [] for name in columns}
            self._h5.attrs[NAMES] = json.dumps(list(columns))
        for name, array in columns.items():
            self._held[name].append(_storable(array))
            self._held_bytes += row_bytes(array) * len(array)
        if self._held_bytes >= SLAB_BYTES:
            self._flush()

    def close(self) -> None:
        with self._file:
            with self._h5:
                self._flush()
            self._file.check()

    def _flush(self) -> None:
        for number, pieces in enumerate(self._held.values() if self._held_bytes else ()):
            widest = max((piece.dtype for piece in pieces), key=lambda dtype: dtype.itemsize)
            rows = np.concatenate(pieces, dtype=widest)
            name = f"{number}/{self._runs}"
            hdf5.put(self._h5.create_dataset(name, rows.shape, hdf5.storable(widest)), 0, rows)
            pieces.clear()
        self._runs += bool(self._held_bytes)
        self._held_bytes = 0
        self._file.check()


def _storable(array: Any) -> Any:
    if array.dtype.kind == "V" and not array.dtype.names and "float" in array.dtype.name:
        return array.astype(np.float32)  # bfloat16 and the like
    if array.dtype.kind not in "OT" or h5py.check_vlen_dtype(array.dtype):
        return array
    return array.astype(h5py.string_dtype())
