"""Read a shard's result that holds arrays: a command's HDF5 or .npy file, or a resident worker's.

A resident worker's is HDF5 too. Its attribute `names` lists the arrays, and the dataset `N/M` is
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
from gpushard.formats.npy import NpyFile

NAMES, HEADER = "names", "header"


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
def opened(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    if kind == "npy":
        yield {"output": NpyFile(path)}
        return
    with hdf5.read(path) as file:
        if kind == "hdf5":
            yield dict(hdf5.datasets(file))
        else:
            names = json.loads(file.attrs[NAMES])
            yield {name: Runs.of(file[str(number)]) for number, name in enumerate(names)}


def wants_header(path: Path, kind: str) -> bool:
    if kind != "arrays":
        return False
    with hdf5.read(path) as file:
        return bool(file.attrs[HEADER])


def describe(array: Any) -> str:
    """What must agree between results. Byte order and the width of strings need not."""
    dtype = array.dtype
    if dtype.kind in "SU":
        name = "bytes" if dtype.kind == "S" else "str"
    elif dtype.kind == "O":
        ragged = None if h5py.check_string_dtype(dtype) else h5py.check_vlen_dtype(dtype)
        name = "str" if ragged is None else f"ragged {ragged}"
    else:
        name = str(dtype.newbyteorder("="))
    return name + (str(list(array.shape[1:])) if array.shape else " scalar").removesuffix("[]")
