"""Read and write .npy files in parts. This module implements `protocols.ArrayFormat`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gpushard.base import UsageError, reading, storage
from gpushard.formats.arrays import (
    Arrays,
    ArraySpec,
    Contents,
    Members,
    Selection,
    StoredArray,
    describe_rows,
)


class NpyFile:
    """The array in a .npy file, whose parts are read by slicing.

    Each access reads or maps the file again, so that pages do not accumulate in this process.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        mapped = self._map()
        self.shape: tuple[int, ...] = mapped.shape
        self.dtype = mapped.dtype
        # The offset of the data, or None if the array is empty or its rows are not contiguous.
        self._offset = mapped.offset if mapped.flags.c_contiguous and mapped.size else None

    def __getitem__(self, rows: slice | tuple[slice, ...]) -> np.ndarray:
        if self._offset is None or not isinstance(rows, slice) or rows.step:
            return np.array(self._map()[rows], order="C")
        # Whole rows are one contiguous range of the file, which is cheaper to read than to map.
        row_range = range(self.shape[0])[rows]
        items_per_row = math.prod(self.shape[1:])
        offset = self._offset + row_range.start * items_per_row * self.dtype.itemsize
        flat = np.fromfile(self._path, self.dtype, len(row_range) * items_per_row, offset=offset)
        return flat.reshape(len(row_range), *self.shape[1:])

    def _map(self) -> np.memmap:
        mapped: np.memmap = np.load(self._path, mmap_mode="r", allow_pickle=False)
        return mapped


def write_header(file: BinaryIO, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    """Write a .npy header. The caller then appends the rows, as `tobytes` returns them."""
    descr = np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(dtype))
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    try:
        np.lib.format.write_array_header_1_0(file, header)
    except ValueError:  # The header is too long for version 1.
        np.lib.format.write_array_header_2_0(file, header)


def save(path: Path, array: np.ndarray) -> None:
    """Write an array to a new file.

    Unlike `numpy.save`, this function adds no suffix to the name, and reports why a write failed.
    """
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    with open(path, "xb") as file:
        write_header(file, array.dtype, array.shape)
        file.write(array.data)


def choose(path: Path, inner: str | None, names: Sequence[str], *, as_stored: bool) -> Selection:
    """Select the file's only array. Raise UsageError if the user named a dataset."""
    if inner or names:
        raise UsageError(f"{path} is a .npy file, which has no datasets to name.")
    return Selection({"data": ""}, grouped=False)


@contextmanager
def opened(path: Path, members: Members | None = None) -> Iterator[Arrays]:
    """Open the file's only array, under its name in `members`, or else as "output"."""
    with reading(path):
        array = NpyFile(path)
    yield dict.fromkeys(members or ["output"], array)


def attributes(array: StoredArray) -> bytes:
    """Return b"", because a .npy file has no attributes."""
    return b""


def check(columns: Mapping[str, ArraySpec]) -> None:
    """Raise UsageError unless the results, apart from scalars, are one array of fixed width."""
    arrays = {name: column for name, column in columns.items() if column.shape}
    if len(arrays) > 1 or any(column.dtype.hasobject for column in arrays.values()):
        listing = ", ".join(f"{name}: {describe_rows(column)}" for name, column in arrays.items())
        raise UsageError(
            f"A .npy file holds one array of fixed width, but the results are {listing}. "
            "Merge them into a .h5 or .tsv file instead."
        )


def write(path: Path, contents: Contents) -> None:
    """Write the only array of `contents` that has axes, or an empty array if there is none."""
    arrays = [column for column in contents.columns.values() if column.shape]
    column = arrays[0] if arrays else ArraySpec(np.dtype(float), (0,))
    with open(path, "xb") as file:
        write_header(file, column.dtype, column.shape)
        for _, rows in contents.slabs:
            bytes_written = file.write(rows.astype(column.dtype, copy=False).tobytes())
            storage.start_writing(file, bytes_written)
