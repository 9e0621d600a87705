"""Join results that are arrays along their first axis: into a format for arrays, or as text."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpushard.base import Error, UsageError
from gpushard.formats import result_arrays
from gpushard.formats.arrays import Column, Contents, Slab, describe, row_bytes, slabs
from gpushard.formats.kinds import Format
from gpushard.merger import delimited, row_numbers
from gpushard.merger.results import Merge, Result


def survey(results: Sequence[Result]) -> dict[str, Column] | None:
    """Verify the results and see that they agree. Returns the arrays that they make together.

    None if they differ, but only in types and shapes that were inferred from Python's values.
    """
    columns: dict[str, Column] = {}
    first: tuple[int, dict[str, str]] | None = None
    for result in results:
        with result_arrays.opened(result.verified(), result.format) as arrays:
            layout = {name: _describe(array) for name, array in arrays.items()}
            first = first or (result.receipt.shard, layout)
            if layout != first[1]:
                inferred = not result.format and result_arrays.says(
                    result.path, result_arrays.INFERRED
                )
                if inferred and layout.keys() == first[1].keys():
                    return None
                name = next(n for n in first[1] | layout if first[1].get(n) != layout.get(n))
                raise Error(
                    f"The results disagree: in shard {result.receipt.shard}, {name} is "
                    f"{layout.get(name, 'absent')}, but in shard {first[0]} it is "
                    f"{first[1].get(name, 'absent')}. Make the worker give one type and shape, "
                    "and run it with --restart."
                )
            for name, array in arrays.items():
                if not array.shape:
                    columns[name] = Column(array.dtype, (), array[()])
                    continue
                column = columns.setdefault(name, Column(array.dtype, (0, *array.shape[1:])))
                column.shape = (column.shape[0] + array.shape[0], *array.shape[1:])
                column.dtype = max(column.dtype, array.dtype, key=lambda dtype: dtype.itemsize)
    return columns


def prepare(
    merge: Merge, results: Sequence[Result], columns: dict[str, Column], format: Format
) -> Callable[[], None]:
    like = results[0].path if results and results[0].format is format else None
    rows: Iterable[Slab] = _slabs(results)
    if row_numbers.are_needed(merge):
        name = row_numbers.column_name(columns)
        count = sum(result.receipt.records_out for result in results)
        columns = {name: Column(np.dtype(np.int64), (count,)), **columns}
        rows = chain(row_numbers.slabs(merge, name), rows)
    return writer(merge, columns, rows, like, format)


def writer(
    merge: Merge,
    columns: dict[str, Column],
    rows: Iterable[Slab],
    like: Path | None,
    format: Format,
) -> Callable[[], None]:
    assert format.arrays
    groups = {str(above) for name in columns for above in Path(name).parents}
    provenance = {"version": version("gpushard"), **merge.provenance}
    contents = Contents(columns, rows, like, [*groups, *columns], provenance)
    format.arrays().check(columns)
    return partial(format.arrays().write, merge.draft, contents)


def as_text(
    results: Sequence[Result], found: dict[str, Column], delimiter: bytes
) -> Iterator[bytes]:
    columns = {name: column for name, column in found.items() if column.shape}
    if not results[0].format and result_arrays.says(results[0].path, result_arrays.HEADER):
        widths = {name: math.prod(column.shape[1:]) for name, column in columns.items()}
        yield delimited.header(widths, delimiter)
    step = max(1, delimited.BYTES_AT_ONCE // (sum(map(row_bytes, columns.values())) or 1))
    for result in results:
        with result_arrays.opened(result.path, result.format) as arrays:
            lengths = {arrays[name].shape[0] for name in columns}
            if len(lengths) > 1:
                raise UsageError(
                    f"The datasets of shard {result.receipt.shard} differ in length, so they do "
                    "not form a table. Merge them into a .h5 file instead."
                )
            for start in range(0, max(lengths, default=0), step):
                rows = [arrays[name][start : start + step] for name in columns]
                yield delimited.lines(
                    [delimited.of_array(one, delimiter) for one in rows], delimiter
                )


def _describe(array: Any) -> str:
    constant = isinstance(array, h5py.Dataset) and not array.shape
    if not array.shape and not constant:
        raise UsageError("A result is a single value, which has no first axis to be joined along.")
    return describe(array) + (f" {array[()]!r}" if constant else "")


def _slabs(results: Sequence[Result]) -> Iterator[Slab]:
    for result in results:
        with result_arrays.opened(result.path, result.format) as arrays:
            for name, array in arrays.items():
                for start, stop in slabs(array, 0, array.shape[0]) if array.shape else ():
                    yield name, array[start:stop]
