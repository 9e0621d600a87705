"""HDF5 datasets and .npy files: shards are ranges of rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpushard.base import console
from gpushard.base.errors import InputError
from gpushard.formats import hdf5, npy
from gpushard.interfaces.source import Batch, Source, Tally
from gpushard.job import inputs
from gpushard.job.paths import Job
from gpushard.job.plan import Plan, Shard
from gpushard.splitter.arrays import files as array_files
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions, apportion

_FEWEST_ALIGNED_SHARDS = 4


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    options.allow_only("arrays", "dataset", "inner")
    entries = [inputs.fingerprint(job, named.path) for named in names]
    chosen = [array_files.choose(n.path, n.inner, options.dataset or ()) for n in names]
    extents, layouts, linked = [], [], []
    for named, (members, grouped) in zip(names, chosen, strict=True):
        with array_files.opened(named.path, members) as arrays:
            extents.append(_extent(named.path, arrays))
            layouts.append(_layout(arrays, grouped))
            linked += array_files.linked_files(named.path, arrays)
        if layouts[-1] != layouts[0]:
            raise InputError(
                f"{named} and {names[0]} cannot form one dataset: the first has {layouts[-1]}, "
                f"and the second {layouts[0]}."
            )
    sizes = [length * width for length, width, _ in extents]
    counts = apportion(options.shard_count(sum(sizes)), sizes)
    shards = [
        Shard(number, start, stop, (stop - start) * width)
        for number, ((length, width, chunks), count) in enumerate(zip(extents, counts, strict=True))
        for start, stop in pairwise(_bounds(length, count, chunks, options))
    ]
    rows = console.count(sum(length for length, _, _ in extents), "row")
    console.say(f"Read as {rows} of {layouts[0]}.")
    entries += [inputs.fingerprint(job, path) for path in dict.fromkeys(linked)]
    details = {
        "members": [list(members.items()) for members, _ in chosen],
        "grouped": chosen[0][1],
        "named": len(names),
    }
    return Plan("arrays", "rows", tuple(entries), options.given(), details, tuple(shards))


def _extent(path: Path, arrays: Mapping[str, Any]) -> tuple[int, int, list[int]]:
    """The number of rows, the bytes in one, and the rows in each array's chunks."""
    lengths = {name: array.shape[0] if array.shape else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise InputError(
            f"The datasets of {path} differ in their numbers of rows: {listed}. "
            "Name those that belong together with --dataset."
        )
    if not (length := max(lengths.values())):
        raise InputError(f"{path} is empty: its data have no rows.")
    for array in arrays.values():
        array_files.rows(array, 0, 1, path)  # a missing filter shows now, not on the GPU nodes
    chunks = [array.chunks[0] for array in arrays.values() if getattr(array, "chunks", None)]
    return length, sum(map(hdf5.row_bytes, arrays.values())), chunks


def _layout(arrays: Mapping[str, Any], grouped: bool) -> str:
    """What must be the same in every input. Byte order and the width of strings need not be."""
    return ", ".join(
        (f"{name}: " if grouped else "")
        + ("text" if array.dtype.kind in "SUO" else str(array.dtype.newbyteorder("=")))
        + (str(list(array.shape[1:])) if array.shape[1:] else "")
        for name, array in sorted(arrays.items())
    )


def _bounds(length: int, count: int, chunks: Sequence[int], options: SplitOptions) -> list[int]:
    """Between chunks, unless there are too few of them to share out."""
    asked = options.shards or options.shard_size
    needed = min(length, count if asked else min(count, _FEWEST_ALIGNED_SHARDS))
    steps = math.lcm(*chunks), max(chunks, default=1), 1
    step = next(step for step in steps if math.ceil(length / step) >= needed)
    units = math.ceil(length / step)
    count = min(count, units)
    return [min(length, units * number // count * step) for number in range(count + 1)]


class ArraySource(Source):
    streams = False

    def samples(self) -> dict[str, Any]:
        """The first row of each array."""
        with self._open(0) as arrays:
            return {name: array_files.rows(a, 0, 1, self._path(0)) for name, a in arrays.items()}

    def batches(self, index: int, size: int, only: Sequence[str] | None = None) -> Iterator[Batch]:
        """With `only`, a dict of just those arrays."""
        shard = self.plan.shards[index]
        grouped = self.plan.details["grouped"] or only is not None
        with self._open(index) as arrays:
            readers = {name: self._pieces(index, arrays[name], size) for name in only or arrays}
            for start in range(shard.start, shard.stop, size):
                count = min(size, shard.stop - start)
                data = {name: next(reader) for name, reader in readers.items()}
                yield Batch(
                    data if grouped else data.popitem()[1],
                    count,
                    (start + count - shard.start) / (shard.stop - shard.start),
                    partial(self._locate, index, start),
                )

    def stage(self, index: int, path: Path, tally: Tally) -> Iterator[None]:
        shard = self.plan.shards[index]
        tally.records = shard.stop - shard.start
        with self._open(index) as arrays:
            first = next(iter(arrays.values()))
            if not isinstance(first, h5py.Dataset):
                with open(path, "wb") as file:
                    npy.write_header(file, first.dtype, (tally.records, *first.shape[1:]))
                    for _, rows in self._slabs(index, first):
                        file.write(rows.tobytes())
                        yield
                return
            with hdf5.create(path) as target, hdf5.read(self._path(index)) as original:
                hdf5.copy_attributes(original, target)
                for name, inner in self._members(index).items():
                    array = arrays[name]
                    copy = target.create_dataset(
                        inner, (tally.records, *array.shape[1:]), array.dtype
                    )
                    hdf5.copy_attributes(array, copy)
                    for start, rows in self._slabs(index, array):
                        hdf5.put(copy, start - shard.start, rows)
                        yield

    def check_untouched(self, index: int) -> None:
        super().check_untouched(index)
        for entry in self.plan.inputs[self.plan.details["named"] :]:
            inputs.check_untouched(self.job, entry)

    def _members(self, index: int) -> dict[str, str]:
        return dict(self.plan.details["members"][self.plan.shards[index].input])

    def _open(self, index: int) -> AbstractContextManager[dict[str, Any]]:
        return array_files.opened(self._path(index), self._members(index))

    def _locate(self, index: int, start: int, position: int) -> str:
        return f"{self._path(index)}, row {start + position:,} (from 0)"

    def _slabs(self, index: int, array: Any) -> Iterator[tuple[int, Any]]:
        shard = self.plan.shards[index]
        for start, stop in hdf5.slabs(array, shard.start, shard.stop):
            yield start, array_files.rows(array, start, stop, self._path(index))

    def _pieces(self, index: int, array: Any, size: int) -> Iterator[Any]:
        """Runs of `size` rows, in this machine's byte order, as GPU libraries demand."""
        held: list[Any] = []
        count = 0
        for _, rows in self._slabs(index, array):
            if not rows.dtype.isnative:
                rows = rows.astype(rows.dtype.newbyteorder("="))
            while count + len(rows) >= size:
                piece, rows = rows[: size - count], rows[size - count :]
                yield np.concatenate([*held, piece], dtype=piece.dtype) if held else piece
                held, count = [], 0
            if len(rows):
                held.append(rows)
                count += len(rows)
        if held:
            yield np.concatenate(held, dtype=held[0].dtype)
