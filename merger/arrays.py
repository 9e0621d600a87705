"""Join a command's array files along their first axis, into a format for arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5py

from gpushard.base import Error, UsageError
from gpushard.formats.arrays import Arrays, Column, Contents, Slab, describe, slabs
from gpushard.formats.format_table import Format
from gpushard.merger.results import Merge, Result


def survey(results: Sequence[Result]) -> dict[str, Column]:
    """Verify the results and see that they agree. Returns the arrays that they make together."""
    columns: dict[str, Column] = {}
    first: tuple[int, dict[str, str]] | None = None
    for result in results:
        result.verified()
        with _opened(result) as arrays:
            layout = {name: _describe(array) for name, array in arrays.items()}
            first = first or (result.receipt.shard, layout)
            if layout != first[1]:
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
    return writer(merge, columns, _slabs(results), like, format)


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


def _opened(result: Result) -> AbstractContextManager[Arrays]:
    assert result.format and result.format.arrays
    return result.format.arrays().opened(result.path)


def _describe(array: Any) -> str:
    constant = isinstance(array, h5py.Dataset) and not array.shape
    if not array.shape and not constant:
        raise UsageError("A result is a single value, which has no first axis to be joined along.")
    return describe(array) + (f" {array[()]!r}" if constant else "")


def _slabs(results: Sequence[Result]) -> Iterator[Slab]:
    for result in results:
        with _opened(result) as arrays:
            for name, array in arrays.items():
                for start, stop in slabs(array, 0, array.shape[0]) if array.shape else ():
                    yield name, array[start:stop]
