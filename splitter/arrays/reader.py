"""Read the shards of a plan for arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.base import InputError, reading
from gpushard.formats import format_table
from gpushard.formats.arrays import Column, Contents, Slab, row_bytes, sampled_row_bytes, slabs
from gpushard.formats.protocols import ArrayFormat
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import NamedArrays
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan, inputs
from gpushard.job.plan_details import ArrayDetails

_SAMPLED_ROWS = 8


def format_of(path: Path) -> ArrayFormat:
    format = format_table.of_file(path)
    if not format or not format.arrays:
        raise InputError(f"{path} is no longer a file of arrays. Restore it, or split anew.")
    format.require()
    return format.arrays()


def read_rows(array: Any, start: int, stop: int, path: Path) -> Any:
    filters = "need a filter that HDF5_PLUGIN_PATH must point to"
    with reading(f"{path}, rows {start:,} to {stop:,},", filters):
        return np.asarray(array[start:stop])


class ArrayReader(Source):
    streams = False

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(ArrayDetails)
        self._attributes: dict[Path, dict[str, bytes]] = {}  # of the file that was read last

    def samples(self) -> dict[str, Any]:
        """The first row of each array."""
        with self._open(0) as arrays:
            return {name: read_rows(a, 0, 1, self._path(0)) for name, a in arrays.items()}

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        attributes = self.attributes(index)
        for batch in self.named_batches(index, size, list(self._members(index))):
            data = batch.data if self._details.grouped else next(iter(batch.data.values()))
            if attributes:
                from gpushard.splitter.arrays import as_tables

                yield batch.with_data(data, originals=as_tables.originals(batch.data, attributes))
            else:
                yield batch.with_data(data)

    def named_batches(
        self, index: int, size: int, names: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        """Yield those arrays, by their names."""
        shard = self.plan.shards[index]
        with self._open(index) as arrays:
            if self.batch_bytes:
                each = sum(self._row_bytes(index, arrays[name]) for name in names)
                size = max(1, min(size, self.batch_bytes // each))
            readers = {name: self._pieces(index, arrays[name], size) for name in names}
            for start in range(shard.start, shard.stop, size):
                count = min(size, shard.stop - start)
                yield Batch(
                    {name: next(reader) for name, reader in readers.items()},
                    count,
                    (start + count - shard.start) / (shard.stop - shard.start),
                    partial(self._locate, index, start),
                )

    def attributes(self, index: int) -> dict[str, bytes]:
        """Return those of each array that has any."""
        path = self._path(index)
        if path not in self._attributes:
            format = format_of(path)
            with self._open(index) as arrays:
                found = {name: format.attributes(array) for name, array in arrays.items()}
            self._attributes = {path: {name: one for name, one in found.items() if one}}
        return self._attributes[path]

    def has_heading(self, index: int) -> bool:
        return True

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        shard = self.plan.shards[index]
        tally.records = shard.stop - shard.start
        original, members = self._path(index), self._members(index)

        def rows() -> Iterator[Slab]:
            for name, inner in members.items():
                for slab in self._slabs(index, arrays[name]):
                    yield inner, slab
                    alive()

        with self._open(index) as arrays:
            columns = {
                members[name]: Column(array.dtype, (tally.records, *array.shape[1:]))
                for name, array in arrays.items()
            }
            contents = Contents(columns, rows(), original, ["/", *columns], {})
            format_of(original).write(path, contents)

    def check_untouched(self, index: int) -> None:
        super().check_untouched(index)
        for entry in self.plan.inputs[self._details.named :]:
            inputs.check_untouched(self.job, entry)

    def _members(self, index: int) -> dict[str, str]:
        return dict(self._details.members[self.plan.shards[index].input])

    def _open(self, index: int) -> AbstractContextManager[dict[str, Any]]:
        return format_of(self._path(index)).opened(self._path(index), self._members(index))

    def _locate(self, index: int, start: int, position: int) -> str:
        return f"{self._path(index)}, row {start + position:,} (from 0)"

    def _row_bytes(self, index: int, array: Any) -> int:
        if not array.dtype.hasobject:
            return row_bytes(array)
        start = self.plan.shards[index].start
        return sampled_row_bytes(read_rows(array, start, start + _SAMPLED_ROWS, self._path(index)))

    def _slabs(self, index: int, array: Any) -> Iterator[Any]:
        shard = self.plan.shards[index]
        for start, stop in slabs(array, shard.start, shard.stop, self._row_bytes(index, array)):
            yield read_rows(array, start, stop, self._path(index))

    def _pieces(self, index: int, array: Any, size: int) -> Iterator[Any]:
        """Runs of `size` rows, in this machine's byte order, as GPU libraries demand."""
        held: list[Any] = []
        count = 0
        for rows in self._slabs(index, array):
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
