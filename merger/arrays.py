"""Join a command's array files along their first axis, into a format that holds arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import h5py

from gpushard.base import Error, UsageError
from gpushard.formats.arrays import (
    Arrays,
    ArraySpec,
    Contents,
    Slab,
    StoredArray,
    describe_rows,
    slab_ranges,
)
from gpushard.formats.format_table import Format
from gpushard.merger.results import MergeRequest, Result


def survey(results: Sequence[Result]) -> dict[str, ArraySpec]:
    """Verify the results, check that their arrays agree, and describe the joined arrays.

    An HDF5 dataset without axes is a constant. It must be equal in all results, and is kept once.
    """
    columns: dict[str, ArraySpec] = {}
    first_layout = None
    for result in results:
        result.verified_path()
        with _open(result) as arrays:
            layout = {name: _describe(array) for name, array in arrays.items()}
            if first_layout is None:
                first_layout = layout
            _check_same_layout(result, layout, results[0], first_layout)
            for name, array in arrays.items():
                if not array.shape:
                    columns[name] = ArraySpec(array.dtype, (), array[()])
                    continue
                row_shape = array.shape[1:]
                column = columns.setdefault(name, ArraySpec(array.dtype, (0, *row_shape)))
                column.shape = (column.shape[0] + array.shape[0], *row_shape)
                if array.dtype.itemsize > column.dtype.itemsize:  # Strings may differ in width.
                    column.dtype = array.dtype
    return columns


def prepare(
    request: MergeRequest, results: Sequence[Result], columns: dict[str, ArraySpec], format: Format
) -> Callable[[], None]:
    """Return a function that writes the joined arrays, which `survey` has described."""
    attribute_source = results[0].path if results and results[0].format is format else None
    return make_writer(request, columns, _read_slabs(results), attribute_source, format)


def make_writer(
    request: MergeRequest,
    columns: dict[str, ArraySpec],
    rows: Iterable[Slab],
    attribute_source: Path | None,
    format: Format,
) -> Callable[[], None]:
    """Check that the format can hold the columns, and return a function that writes the file.

    `attribute_source` is a file of the same format, from which the attributes are copied.
    """
    assert format.arrays
    groups = {str(group) for name in columns for group in Path(name).parents}
    provenance = {"version": version("gpushard"), **request.provenance}
    contents = Contents(columns, rows, attribute_source, [*groups, *columns], provenance)
    format.arrays().check(columns)
    return partial(format.arrays().write, request.temp_path, contents)


def _check_same_layout(
    result: Result, layout: dict[str, str], first_result: Result, first_layout: dict[str, str]
) -> None:
    for name in first_layout | layout:
        if layout.get(name) != first_layout.get(name):
            raise Error(
                f"The results disagree: in shard {result.receipt.shard}, {name} is "
                f"{layout.get(name, 'absent')}, but in shard {first_result.receipt.shard} it is "
                f"{first_layout.get(name, 'absent')}. Make the worker return the same type and "
                "shape for every shard, and run it again with --restart."
            )


def _open(result: Result) -> AbstractContextManager[Arrays]:
    assert result.format and result.format.arrays
    return result.format.arrays().opened(result.path)


def _describe(array: StoredArray) -> str:
    """Describe what must agree between the results. For a constant, that includes the value."""
    if array.shape:
        return describe_rows(array)
    if not isinstance(array, h5py.Dataset):
        raise UsageError("A result is a single value, so it cannot be joined along a first axis.")
    return f"{describe_rows(array)} {array[()]!r}"


def _read_slabs(results: Sequence[Result]) -> Iterator[Slab]:
    for result in results:
        with _open(result) as arrays:
            for name, array in arrays.items():
                if not array.shape:
                    continue
                for start, stop in slab_ranges(array, 0, array.shape[0]):
                    yield name, array[start:stop]
