"""Plan inputs that are arrays: shards are ranges of rows."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from gpushard.base import InputError, console
from gpushard.formats.arrays import row_bytes
from gpushard.job import Job, Plan, Shard, inputs
from gpushard.job.plan_details import ArrayDetails
from gpushard.splitter.arrays.reader import format_of, read_rows
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions, apportion, report_empty

_FEWEST_ALIGNED_SHARDS = 4


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    options.allow_only("arrays", "dataset", "inner", "as_stored")
    entries = [inputs.fingerprint(job, named.path) for named in names]
    chosen = [
        format_of(n.path).choose(
            n.path, n.inner, options.dataset or (), as_stored=options.as_stored
        )
        for n in names
    ]
    extents, layouts = [], []
    for named, selection in zip(names, chosen, strict=True):
        with format_of(named.path).opened(named.path, selection.members) as arrays:
            extents.append(_extent(named.path, arrays))
            layouts.append(_layout(arrays, selection.grouped))
    filled = [number for number, (length, _, _) in enumerate(extents) if length]
    first = filled[0] if filled else 0
    for number in filled:
        if layouts[number] != layouts[first]:
            raise InputError(
                f"{names[number]} and {names[first]} cannot form one dataset: the first has "
                f"{layouts[number]}, and the second {layouts[first]}."
            )
    sizes = [length * width for length, width, _ in extents]
    counts = apportion(options.shard_count(sum(sizes)), sizes)
    shards = [
        Shard(number, start, stop, (stop - start) * width)
        for number, ((length, width, chunks), count) in enumerate(zip(extents, counts, strict=True))
        if length
        for start, stop in pairwise(
            options.record_bounds(length) or _bounds(length, count, chunks, options)
        )
    ]
    if shards:
        report_empty(
            [named for named, (length, _, _) in zip(names, extents, strict=True) if not length]
        )
    else:
        shards = [options.empty_shard(0, 0, f"{names[0].path} is empty: its data have no rows.")]
    rows = console.count(sum(length for length, _, _ in extents), "row")
    console.info(f"Read as {rows} of {layouts[first]}.")
    linked = dict.fromkeys(path for selection in chosen for path in selection.linked)
    entries += [inputs.fingerprint(job, path) for path in linked]
    members = [list(selection.members.items()) for selection in chosen]
    details = ArrayDetails(members, chosen[first].grouped, named=len(names))
    return Plan("rows", tuple(entries), options.given(), details, tuple(shards))


def _extent(path: Path, arrays: Mapping[str, Any]) -> tuple[int, int, list[int]]:
    """The number of rows, the bytes in one, and the rows in each array's chunks."""
    lengths = {name: array.shape[0] if array.shape else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise InputError(
            f"The datasets of {path} differ in their numbers of rows: {listed}. "
            "Name those that belong together with --dataset."
        )
    if not all(array.shape for array in arrays.values()):
        raise InputError(f"{path} is empty: its data have no rows.")
    length = max(lengths.values())
    for array in arrays.values():
        read_rows(array, 0, 1, path)  # a missing filter shows now, not on the GPU nodes
    chunks = [array.chunks[0] for array in arrays.values() if getattr(array, "chunks", None)]
    return length, sum(map(row_bytes, arrays.values())), chunks


def _layout(arrays: Mapping[str, Any], grouped: bool) -> str:
    """What must be the same in every input. Byte order and the width of strings need not be."""
    return ", ".join(
        (f"{name}: " if grouped else "")
        + ("text" if array.dtype.kind in "SUO" else str(array.dtype.newbyteorder("=")))
        + (str(list(array.shape[1:])) if array.shape[1:] else "")
        for name, array in sorted(arrays.items())
    )


def _bounds(length: int, count: int, chunks: Sequence[int], options: SplitOptions) -> list[int]:
    """Where shards begin: between chunks, unless there are too few chunks to share out."""
    asked = options.shards or options.shard_size
    needed = min(length, count if asked else min(count, _FEWEST_ALIGNED_SHARDS))
    steps = math.lcm(*chunks), max(chunks, default=1), 1
    step = next(step for step in steps if math.ceil(length / step) >= needed)
    units = math.ceil(length / step)
    count = min(count, units)
    return [min(length, units * number // count * step) for number in range(count + 1)]
