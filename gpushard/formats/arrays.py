"""What the formats that hold arrays have in common."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: The name of an array, and some rows of it. Each array's slabs come in order.
Slab = tuple[str, Any]
Arrays = dict[str, Any]
#: For each array, the name that a worker sees and its path within the file.
Members = Mapping[str, str]

SLAB_BYTES = 1 << 22
_VARIABLE_BYTES = 256  # a guess at the size of a string


@dataclass(frozen=True)
class Selection:
    """The arrays of an input that a job is about."""

    members: Members
    grouped: bool  # whether a worker gets them as a dict
    linked: Sequence[Path] = ()  # the other files that they are read from


@dataclass
class Column:
    """One array of an output."""

    dtype: Any
    shape: tuple[int, ...]
    constant: Any = None  # the value of a dataset that has no axes, which is written once
    attributes: bytes = b""  # as `ArrayFormat.attributes` gave them


@dataclass(frozen=True)
class Contents:
    """What a file of arrays is to hold."""

    columns: Mapping[str, Column]
    slabs: Iterable[Slab]
    like: Path | None  # a file in the same format, from which attributes are taken
    described: Iterable[str]  # the paths within that file whose attributes are taken
    provenance: Mapping[str, object]


def row_bytes(array: Any) -> int:
    size: int = _VARIABLE_BYTES if array.dtype.hasobject else array.dtype.itemsize
    for length in array.shape[1:]:
        size *= length
    return max(1, size)


def sampled_row_bytes(rows: Any) -> int:
    """Return about the size of a row, from some that were read. Text and lists vary in size."""
    if rows.dtype.kind != "O" or not len(rows):
        return row_bytes(rows)
    sizes = (getattr(item, "nbytes", None) or sys.getsizeof(item) for item in rows.flat)
    return max(1, sum(sizes) // len(rows))


def slabs(array: Any, start: int, stop: int, each: int | None = None) -> Iterator[tuple[int, int]]:
    """Ranges of rows, a few MB each, that end where chunks do: each is decompressed only once.

    `each` is the size of a row, if that is known better than from the dtype.
    """
    chunk = (getattr(array, "chunks", None) or (1,))[0]
    if array.dtype.hasobject:  # whose chunks hold only references to the values
        chunk = 1
    step = max(1, SLAB_BYTES // max(each or 1, row_bytes(array)) // chunk) * chunk
    for at in range(start - start % step, stop, step):
        yield max(at, start), min(at + step, stop)


def describe(array: Any) -> str:
    """What must agree between results. Byte order and the width of strings need not."""
    dtype = array.dtype
    if dtype.kind in "SU":
        name = "bytes" if dtype.kind == "S" else "str"
    elif dtype.kind in "OT":
        import h5py

        ragged = None if h5py.check_string_dtype(dtype) else h5py.check_vlen_dtype(dtype)
        name = "str" if ragged is None else f"ragged {ragged}"
    else:
        name = str(dtype.newbyteorder("="))
    return name + (str(list(array.shape[1:])) if array.shape else " scalar").removesuffix("[]")
