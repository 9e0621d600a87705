""".npy files, a few rows at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gpushard.base import UsageError, reading, storage
from gpushard.formats.arrays import Arrays, Column, Contents, Members, Selection, describe


class NpyFile:
    """Read or mapped afresh each time, so that the pages read do not pile up in this process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        mapped = self._map()
        self.shape: tuple[int, ...] = mapped.shape
        self.dtype = mapped.dtype
        self._offset = mapped.offset if mapped.flags.c_contiguous and mapped.size else None

    def __getitem__(self, rows: slice | tuple[slice, ...]) -> Any:
        if self._offset is None or not isinstance(rows, slice) or rows.step:
            return np.array(self._map()[rows], order="C")
        # Whole rows are one stretch of the file, and reading that is cheaper than mapping it.
        wanted, items = range(self.shape[0])[rows], math.prod(self.shape[1:])
        offset = self._offset + wanted.start * items * self.dtype.itemsize
        flat = np.fromfile(self._path, self.dtype, len(wanted) * items, offset=offset)
        return flat.reshape(len(wanted), *self.shape[1:])

    def _map(self) -> Any:
        return np.load(self._path, mmap_mode="r", allow_pickle=False)


def write_header(file: BinaryIO, dtype: Any, shape: tuple[int, ...]) -> None:
    """The rows follow, as `tobytes` gives them."""
    descr = np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(dtype))
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    try:
        np.lib.format.write_array_header_1_0(file, header)
    except ValueError:  # too long for version 1
        np.lib.format.write_array_header_2_0(file, header)


def save(path: Path, array: Any) -> None:
    """Unlike `numpy.save`, it keeps the name as given, and says why a write failed."""
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    with open(path, "xb") as file:
        write_header(file, array.dtype, array.shape)
        file.write(array.data)


def choose(path: Path, inner: str | None, wanted: Sequence[str], *, as_stored: bool) -> Selection:
    if inner or wanted:
        raise UsageError(f"{path} is a .npy file, which has no datasets to name.")
    return Selection({"data": ""}, grouped=False)


@contextmanager
def opened(path: Path, members: Members | None = None) -> Iterator[Arrays]:
    with reading(path):
        array = NpyFile(path)
    yield dict.fromkeys(members or ["output"], array)


def attributes(array: Any) -> bytes:
    return b""


def check(columns: Mapping[str, Column]) -> None:
    columns = {name: column for name, column in columns.items() if column.shape}
    if len(columns) > 1 or any(column.dtype.hasobject for column in columns.values()):
        held = ", ".join(f"{name}: {describe(c)}" for name, c in columns.items())
        raise UsageError(
            f"A .npy file holds one array of fixed width, and the results are {held}. "
            "Merge them into a .h5 or .tsv file instead."
        )


def write(path: Path, contents: Contents) -> None:
    column = next((c for c in contents.columns.values() if c.shape), Column(np.dtype(float), (0,)))
    with open(path, "xb") as file:
        write_header(file, column.dtype, column.shape)
        for _, rows in contents.slabs:
            storage.start_writing(file, file.write(rows.astype(column.dtype, copy=False).tobytes()))
