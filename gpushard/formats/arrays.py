"""Types and helpers shared by the formats that hold arrays, such as HDF5 and .npy."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray
    from gpushard.formats.numpy_types import Dtype


class ShapeAndDtype(Protocol):
    """An array, or the description of an array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Dtype: ...


class StoredArray(ShapeAndDtype, Protocol):
    """An array in an open file, such as an `h5py.Dataset`. Slicing reads the data."""

    def __getitem__(self, rows: slice | tuple[slice, ...], /) -> NumpyArray: ...


#: The name of an array, and some consecutive rows of that array. An array's slabs come in order.
Slab = tuple[str, "NumpyArray"]
#: The open arrays of a file, by name.
Arrays = dict[str, StoredArray]
#: Maps the name under which a worker sees each array to the array's path within the file.
Members = Mapping[str, str]

#: The approximate size of a slab.
SLAB_BYTES = 1 << 22
#: The assumed size of a value of variable length, such as a string.
_ASSUMED_OBJECT_BYTES = 256


@dataclass(frozen=True)
class Selection:
    """The arrays of an input that a job reads."""

    members: Members
    #: Whether a worker receives a dict of arrays rather than a single array.
    grouped: bool
    #: The other files that hold data of these arrays.
    linked: Sequence[Path] = ()


@dataclass
class ArraySpec:
    """The description of one array of an output."""

    dtype: Dtype
    shape: tuple[int, ...]
    #: For an array without axes: its value, which is written once.
    constant: object = None
    #: The array's attributes, as serialised by `ArrayFormat.attributes`.
    attributes: bytes = b""


@dataclass(frozen=True)
class Contents:
    """Everything that is to be written to a file of arrays."""

    columns: Mapping[str, ArraySpec]
    slabs: Iterable[Slab]
    #: A file in the same format, from which attributes are copied.
    like: Path | None
    #: The paths, within the file `like`, of the groups and arrays whose attributes are copied.
    described: Iterable[str]
    #: Facts about how the file was made, which are stored as attributes of the file.
    provenance: Mapping[str, object]


def row_bytes(array: ShapeAndDtype) -> int:
    """Estimate the size of one row from an array's shape and dtype. The result is at least 1."""
    size = _ASSUMED_OBJECT_BYTES if array.dtype.hasobject else array.dtype.itemsize
    for length in array.shape[1:]:
        size *= length
    return max(1, size)


def measure_row_bytes(rows: NumpyArray) -> int:
    """Return the mean size of rows that were read.

    Unlike `row_bytes`, this function measures the actual size of strings and lists.
    """
    if rows.dtype.kind != "O" or not len(rows):
        return row_bytes(rows)
    sizes = (getattr(item, "nbytes", None) or sys.getsizeof(item) for item in rows.flat)
    return max(1, sum(sizes) // len(rows))


def slab_ranges(
    array: ShapeAndDtype, start: int, stop: int, measured_row_bytes: int | None = None
) -> Iterator[tuple[int, int]]:
    """Divide the rows from `start` to `stop` into ranges of a few MB.

    The ranges end on chunk boundaries, so that each chunk is decompressed only once. Pass
    `measured_row_bytes` if the size of a row is known more precisely than the dtype shows.
    """
    chunk_shape = getattr(array, "chunks", None)
    # The chunks of an array of objects hold only references to the values, so they do not matter.
    chunk_rows = chunk_shape[0] if chunk_shape and not array.dtype.hasobject else 1
    bytes_per_row = max(measured_row_bytes or 1, row_bytes(array))
    chunks_per_slab = max(1, SLAB_BYTES // bytes_per_row // chunk_rows)
    slab_rows = chunks_per_slab * chunk_rows
    for slab_start in range(start - start % slab_rows, stop, slab_rows):
        yield max(slab_start, start), min(slab_start + slab_rows, stop)


def describe_rows(array: ShapeAndDtype) -> str:
    """Describe the type and the row shape of an array, as in "float32[3, 4]".

    Results can be joined if their descriptions are equal. So the description omits byte order and
    the width of strings, which may differ between results.
    """
    type_name = _type_name(array.dtype)
    if not array.shape:
        return f"{type_name} scalar"
    if len(array.shape) == 1:
        return type_name
    return f"{type_name}{list(array.shape[1:])}"


def _type_name(dtype: Dtype) -> str:
    if dtype.kind == "S":
        return "bytes"
    if dtype.kind == "U":
        return "str"
    if dtype.kind in "OT":
        import h5py

        item_dtype = None if h5py.check_string_dtype(dtype) else h5py.check_vlen_dtype(dtype)
        return "str" if item_dtype is None else f"ragged {item_dtype}"
    return str(dtype.newbyteorder("="))
