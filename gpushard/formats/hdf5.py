"""Open HDF5 files safely on shared file systems, and access their datasets and attributes."""

import io
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import h5py
import hdf5plugin  # noqa: F401  (importing it registers Blosc, LZ4, Zstandard and other filters)
import numpy as np

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

#: The exceptions that h5py raises for a value that it cannot convert between HDF5 and Python.
_CONVERSION_ERRORS = (OSError, TypeError, ValueError, RuntimeError)
#: `read_structure` examines at most this many datasets.
_MAX_PROBED_DATASETS = 100
#: `read_structure` reads values only from datasets whose chunks have fewer values than this.
_MAX_PROBED_CHUNK_VALUES = 1 << 24


def open_for_reading(path: Path, *, separate_driver: bool = False) -> h5py.File:
    """Open a file for reading, without locking it.

    HDF5's locks fail on some NFS and Cray mounts, and a reader does not need them.

    Set `separate_driver` if the user's code may open the same file. Within one process, HDF5
    refuses to open a file twice with different locking, unless the two drivers differ too.
    """
    if not separate_driver:
        return h5py.File(path, "r", locking=False)
    # The stdio driver does not say why it cannot open a file, so let Python report that first.
    open(path, "rb").close()
    return h5py.File(path, "r", locking=False, driver="stdio")


@contextmanager
def create(path: Path) -> Iterator[h5py.File]:
    """Create a file. If a write fails, the OSError is raised when the context ends."""
    with _DeferredErrorFile(path) as output:
        try:
            with h5py.File(output, "w") as file:
                yield file
        finally:
            output.raise_deferred_error()


def datasets(
    group: h5py.Group, ancestors: tuple[h5py.Group, ...] = ()
) -> Iterator[tuple[str, h5py.Dataset]]:
    """Yield every dataset within a group, with the dataset's path relative to the group.

    Links are followed, and broken links are skipped. The recursion passes `ancestors`, to skip
    links that form a cycle.
    """
    ancestors = (*ancestors, group)
    for name in group:
        try:
            item = group[name]
        except (KeyError, OSError, RuntimeError):
            continue
        if isinstance(item, h5py.Dataset):
            yield name, item
        elif isinstance(item, h5py.Group) and item not in ancestors:
            for inner_path, dataset in datasets(item, ancestors):
                yield f"{name}/{inner_path}", dataset


def read_structure(path: Path) -> None:
    """Expose any damage by reading each dataset's attributes, first value and last value.

    Only the first `_MAX_PROBED_DATASETS` datasets are read.
    """
    with open_for_reading(path) as file:
        with suppress(*_CONVERSION_ERRORS):
            attributes(file)
        for _, dataset in islice(datasets(file), _MAX_PROBED_DATASETS):
            with suppress(*_CONVERSION_ERRORS):
                attributes(dataset)
            chunks = dataset.chunks
            has_small_chunks = chunks is None or math.prod(chunks) < _MAX_PROBED_CHUNK_VALUES
            if dataset.size and has_small_chunks:
                for corner in (0, -1):
                    with suppress(*_CONVERSION_ERRORS):
                        dataset[(corner,) * dataset.ndim]


def storable_dtype(dtype: np.dtype) -> np.dtype:
    """Replace NumPy's fixed-width Unicode, which HDF5 lacks, with variable-length strings."""
    return h5py.string_dtype() if dtype.kind == "U" else dtype


def write_rows(dataset: h5py.Dataset, start: int, rows: np.ndarray) -> None:
    """Write consecutive rows into a dataset, beginning at row `start`."""
    if rows.dtype.kind == "U":
        rows = rows.astype(object)
    is_ragged = rows.dtype.kind == "O" and h5py.check_string_dtype(dataset.dtype) is None
    if is_ragged:
        # Write one row at a time, because h5py misreads ragged rows that all have the same length.
        for position, row in enumerate(rows, start):
            dataset[position] = row
    elif rows.size:
        dataset[start : start + len(rows)] = rows


def attributes(item: h5py.HLObject) -> dict[str, object]:
    """Return the attributes of a group or dataset that can be copied to another file.

    References to objects, and attributes of unknown types, are omitted.
    """
    values = {}
    for name in item.attrs:
        with suppress(*_CONVERSION_ERRORS):
            dtype = item.attrs.get_id(name).dtype
            if not dtype.hasobject or h5py.check_string_dtype(dtype):
                values[name] = item.attrs[name]
    return values


def set_attributes(item: h5py.HLObject, values: Mapping[str, object]) -> None:
    """Set attributes of a group or dataset. A value that HDF5 cannot store is saved as JSON."""
    for name, value in values.items():
        try:
            item.attrs[name] = value
        except _CONVERSION_ERRORS:
            # The value is nested, as Zarr's attributes can be, or exceeds HDF5's limit of 64 kB.
            plain_value = value.tolist() if hasattr(value, "tolist") else value
            item.attrs[name] = json.dumps(plain_value, default=str)


def copy_attributes(source: h5py.HLObject, target: h5py.HLObject) -> None:
    """Copy the attributes of a group or dataset to an object in another file."""
    set_attributes(target, attributes(source))


class _DeferredErrorFile(io.FileIO):
    """A new file that hides write errors from h5py, and raises them later on request.

    After a failed write, HDF5 cannot close the file, and may crash the process at exit.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "x+")
        self._error: OSError | None = None

    def write(self, data: "ReadableBuffer") -> int:
        unwritten = memoryview(data).cast("B")
        size = len(unwritten)
        try:
            while unwritten and not self._error:
                bytes_written = super().write(unwritten)
                unwritten = unwritten[bytes_written:]
        except OSError as error:
            self._error = error.with_traceback(None)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = error
            return 0

    def raise_deferred_error(self) -> None:
        """If a write or a truncation has failed, raise its error."""
        if self._error:
            raise self._error
