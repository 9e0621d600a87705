""".npy files, a few rows at a time."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np


class NpyFile:
    """Mapped afresh for each read, so that the pages read do not pile up in this process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        mapped = self._map()
        self.shape: tuple[int, ...] = mapped.shape
        self.dtype = mapped.dtype

    def __getitem__(self, rows: slice | tuple[slice, ...]) -> Any:
        return np.array(self._map()[rows], order="C")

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
