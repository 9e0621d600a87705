"""Open HDF5 files safely on shared file systems, and find and copy their datasets."""

import io
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (importing it registers Blosc, LZ4, Zstandard and other filters)

_UNMAPPABLE = (OSError, TypeError, ValueError, RuntimeError)
_LOOKED_AT = 100  # datasets
_SMALL_CHUNK = 1 << 24  # values


def read(path: Path, *, apart: bool = False) -> h5py.File:
    """HDF5's locks fail on some NFS and Cray mounts, and a reader has no need of them.

    HDF5 refuses a second opening in one process that differs in its locking, unless the driver
    differs too. So a file that a user's code may open as well is read `apart`.
    """
    if apart:
        open(path, "rb").close()  # that driver does not say why it cannot open a file
    return h5py.File(path, "r", locking=False, driver="stdio" if apart else None)


@contextmanager
def create(path: Path) -> Iterator[h5py.File]:
    with Output(path) as output:
        try:
            with h5py.File(output, "w") as file:
                yield file
        finally:
            output.check()


def datasets(group: h5py.Group, above: tuple[Any, ...] = ()) -> Iterator[tuple[str, h5py.Dataset]]:
    """Every dataset with its path from `group`. Links are followed, and broken ones passed over."""
    for name in group:
        item = None
        with suppress(KeyError, OSError, RuntimeError):
            item = group[name]
        if isinstance(item, h5py.Dataset):
            yield name, item
        elif isinstance(item, h5py.Group) and item not in (*above, group):
            for inner, dataset in datasets(item, (*above, group)):
                yield f"{name}/{inner}", dataset


def read_structure(path: Path) -> None:
    """Read the attributes, and the first and last value of each of the first datasets."""
    with read(path) as file:
        with suppress(*_UNMAPPABLE):
            attributes(file)
        for _, dataset in islice(datasets(file), _LOOKED_AT):
            with suppress(*_UNMAPPABLE):
                attributes(dataset)
            is_small = dataset.chunks is None or math.prod(dataset.chunks) < _SMALL_CHUNK
            if dataset.size and is_small:
                for corner in (0, -1):
                    with suppress(*_UNMAPPABLE):
                        dataset[(corner,) * dataset.ndim]


def storable(dtype: Any) -> Any:
    """HDF5 has no counterpart of NumPy's fixed-width Unicode."""
    return h5py.string_dtype() if dtype.kind == "U" else dtype


def put(dataset: h5py.Dataset, start: int, rows: Any) -> None:
    if rows.dtype.kind == "U":
        rows = rows.astype(object)
    if rows.dtype.kind == "O" and h5py.check_string_dtype(dataset.dtype) is None:
        for at, row in enumerate(rows, start):  # h5py misreads ragged rows of equal length
            dataset[at] = row
    elif rows.size:
        dataset[start : start + len(rows)] = rows


def attributes(item: Any) -> dict[str, Any]:
    """An item's attributes, less unknown types and references, which suit no other file."""
    found = {}
    for name in item.attrs:
        with suppress(*_UNMAPPABLE):
            dtype = item.attrs.get_id(name).dtype
            if not dtype.hasobject or h5py.check_string_dtype(dtype):
                found[name] = item.attrs[name]
    return found


def set_attributes(item: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        try:
            item.attrs[name] = value
        except _UNMAPPABLE:  # nested, as Zarr's can be; or above HDF5's limit of 64 kB
            item.attrs[name] = json.dumps(
                value.tolist() if hasattr(value, "tolist") else value, default=str
            )


def copy_attributes(source: Any, target: Any) -> None:
    set_attributes(target, attributes(source))


class Output(io.FileIO):
    """A file for h5py to write, which keeps write errors for `check`.

    HDF5 cannot close a file once a write has failed, and may then crash the process at exit.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "x+")
        self._error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and not self._error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error.with_traceback(None)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = error
            return 0

    def check(self) -> None:
        if self._error:
            raise self._error
