"""Plan inputs that are arrays. A shard is a range of rows."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from gpushard.base import InputError, console
from gpushard.formats.arrays import Arrays, row_bytes
from gpushard.job import Job, Plan, Shard, inputs
from gpushard.job.plan_details import ArrayDetails
from gpushard.splitter.arrays.reader import array_format, read_rows
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions, apportion, report_empty

#: With at least this many chunks, cuts fall only between chunks. If the user gave --shards or
#: --shard-size, the requested number of shards replaces this minimum.
_MIN_ALIGNED_SHARDS = 4


class _ArrayExtent(NamedTuple):
    """The size of one input's arrays."""

    row_count: int
    #: The bytes in one row of all arrays together.
    bytes_per_row: int
    #: For each array that is stored in chunks, the number of rows in a chunk.
    chunk_rows: list[int]


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Plan array files as one dataset. All files that have rows must hold matching arrays."""
    options.allow_only("arrays", "dataset", "inner", "as_stored")
    entries = [inputs.fingerprint(job, named.path) for named in names]
    selections = [
        array_format(named.path).choose(
            named.path, named.inner, options.dataset or (), as_stored=options.as_stored
        )
        for named in names
    ]
    extents = []
    layouts = []
    for named, selection in zip(names, selections, strict=True):
        with array_format(named.path).opened(named.path, selection.members) as arrays:
            extents.append(_measure(named.path, arrays))
            layouts.append(_describe_layout(arrays, with_names=selection.grouped))
    with_rows = [number for number, extent in enumerate(extents) if extent.row_count]
    first = with_rows[0] if with_rows else 0
    for number in with_rows:
        if layouts[number] != layouts[first]:
            raise InputError(
                f"{names[number]} and {names[first]} cannot form one dataset: the first has "
                f"{layouts[number]}, and the second has {layouts[first]}."
            )
    shards = _cut(extents, options)
    if shards:
        report_empty(
            [named for named, extent in zip(names, extents, strict=True) if not extent.row_count]
        )
    else:
        shards = [options.empty_shard(0, 0, f"{names[0].path} is empty: its data have no rows.")]
    rows = console.count(sum(extent.row_count for extent in extents), "row")
    console.info(f"Read as {rows} of {layouts[first]}.")
    linked_files = dict.fromkeys(path for selection in selections for path in selection.linked)
    entries += [inputs.fingerprint(job, path) for path in linked_files]
    members = [list(selection.members.items()) for selection in selections]
    details = ArrayDetails(members, selections[first].grouped, named=len(names))
    return Plan("rows", tuple(entries), options.to_json(), details, tuple(shards))


def _measure(path: Path, arrays: Arrays) -> _ArrayExtent:
    """Return the size of a file's arrays. Reject arrays that differ in length or cannot be read."""
    lengths = {name: array.shape[0] if array.shape else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise InputError(
            f"The datasets of {path} differ in their numbers of rows: {listed}. "
            "Use --dataset to select the datasets that belong together."
        )
    if not all(array.shape for array in arrays.values()):
        raise InputError(f"{path} is empty: its data have no rows.")
    chunk_rows = []
    for array in arrays.values():
        # Read one row, so that a missing HDF5 filter is reported now and not on the GPU nodes.
        read_rows(array, 0, 1, path)
        if chunk_shape := getattr(array, "chunks", None):
            chunk_rows.append(chunk_shape[0])
    return _ArrayExtent(max(lengths.values()), sum(map(row_bytes, arrays.values())), chunk_rows)


def _describe_layout(arrays: Arrays, *, with_names: bool) -> str:
    """Describe what must be the same in every input, as in "label: int8, signal: float32[360]".

    Byte order and the width of strings may differ, so the description leaves them out.
    """
    descriptions = []
    for name, array in sorted(arrays.items()):
        description = "text" if array.dtype.kind in "SUO" else str(array.dtype.newbyteorder("="))
        if len(array.shape) > 1:
            description += str(list(array.shape[1:]))
        descriptions.append(f"{name}: {description}" if with_names else description)
    return ", ".join(descriptions)


def _cut(extents: Sequence[_ArrayExtent], options: SplitOptions) -> list[Shard]:
    """Return the shards of all inputs. An input without rows gets no shard."""
    sizes = [extent.row_count * extent.bytes_per_row for extent in extents]
    shard_counts = apportion(options.shard_count(sum(sizes)), sizes)
    shards = []
    for number, (extent, shard_count) in enumerate(zip(extents, shard_counts, strict=True)):
        if not extent.row_count:
            continue
        bounds = options.record_bounds(extent.row_count)
        if not bounds:
            bounds = _even_bounds(extent, shard_count, options)
        for start, stop in pairwise(bounds):
            shards.append(Shard(number, start, stop, (stop - start) * extent.bytes_per_row))
    return shards


def _even_bounds(extent: _ArrayExtent, shard_count: int, options: SplitOptions) -> list[int]:
    """Return the first row of each shard, followed by the number of rows.

    The cuts fall between chunks, unless there are too few chunks to make enough shards.
    """
    row_count = extent.row_count
    needed_shards = min(row_count, shard_count)
    if not options.shards and not options.shard_size:
        needed_shards = min(needed_shards, _MIN_ALIGNED_SHARDS)
    # In order of preference: align with the chunks of all arrays, with the largest chunks, or not
    # at all.
    steps = (math.lcm(*extent.chunk_rows), max(extent.chunk_rows, default=1), 1)
    step = next(step for step in steps if math.ceil(row_count / step) >= needed_shards)
    step_count = math.ceil(row_count / step)
    shard_count = min(shard_count, step_count)
    steps_before = [step_count * number // shard_count for number in range(shard_count + 1)]
    return [min(row_count, count * step) for count in steps_before]
