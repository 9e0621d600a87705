"""Read the shards of a plan for arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpushard.base import InputError, reading
from gpushard.formats import format_table
from gpushard.formats.arrays import (
    Arrays,
    ArraySpec,
    Contents,
    Slab,
    StoredArray,
    measure_row_bytes,
    row_bytes,
    slab_ranges,
)
from gpushard.formats.protocols import ArrayFormat
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import NamedArrays
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan, inputs
from gpushard.job.plan_details import ArrayDetails

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray

#: The number of rows that are read to estimate the size of rows that vary in size.
_PROBED_ROWS = 8


def array_format(path: Path) -> ArrayFormat:
    """Return the module that reads this file of arrays."""
    format = format_table.detect_file(path)
    if not format or not format.arrays:
        raise InputError(f"{path} is no longer a file of arrays. Restore it, or split again.")
    format.require()
    return format.arrays()


def read_rows(array: StoredArray, start: int, stop: int, path: Path) -> NumpyArray:
    """Read a range of rows. A failure raises an InputError that names `path` and the rows."""
    possible_cause = "need a filter that HDF5_PLUGIN_PATH must point to"
    with reading(f"{path}, rows {start:,} to {stop:,},", possible_cause):
        return np.asarray(array[start:stop])


class ArrayReader(Source):
    """A reader for array inputs. A command gets each shard as a file in the same format."""

    streams = False

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(ArrayDetails)
        # Only the latest file's attributes are cached.
        self._attribute_cache: dict[Path, dict[str, bytes]] = {}

    def first_rows(self) -> NamedArrays:
        """Return the first row of each array, as an array of length 1."""
        with self._open(0) as arrays:
            return {name: read_rows(array, 0, 1, self._path(0)) for name, array in arrays.items()}

    def batches(self, index: int, size: int) -> Iterator[Batch[NamedArrays | NumpyArray]]:
        attributes = self.attributes(index)
        for batch in self.named_batches(index, size, list(self._members(index))):
            data = batch.data if self._details.grouped else next(iter(batch.data.values()))
            if attributes:
                from gpushard.splitter.arrays import as_tables

                originals = as_tables.originals_table(batch.data, attributes)
                yield batch.with_data(data, originals=originals)
            else:
                yield batch.with_data(data)

    def named_batches(
        self, index: int, size: int, names: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        """Yield the shard's rows of the named arrays. Each batch's data is a dict of arrays."""
        shard = self.plan.shards[index]
        with self._open(index) as arrays:
            if self.batch_bytes:
                bytes_per_row = sum(self._row_bytes(index, arrays[name]) for name in names)
                size = max(1, min(size, self.batch_bytes // bytes_per_row))
            readers = {name: self._read_batches(index, arrays[name], size) for name in names}
            for start in range(shard.start, shard.stop, size):
                data = {name: next(reader) for name, reader in readers.items()}
                count = min(size, shard.stop - start)
                progress = (start + count - shard.start) / (shard.stop - shard.start)
                yield Batch(data, count, progress, partial(self._locate, index, start))

    def attributes(self, index: int) -> dict[str, bytes]:
        """Return the encoded attributes of each array in the shard's file that has attributes."""
        path = self._path(index)
        if path not in self._attribute_cache:
            format = array_format(path)
            with self._open(index) as arrays:
                by_name = {name: format.attributes(array) for name, array in arrays.items()}
            non_empty = {name: encoded for name, encoded in by_name.items() if encoded}
            self._attribute_cache = {path: non_empty}
        return self._attribute_cache[path]

    def has_header_or_schema(self, index: int) -> bool:
        return True

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        shard = self.plan.shards[index]
        tally.records = shard.stop - shard.start
        original = self._path(index)
        members = self._members(index)

        def all_slabs(arrays: Arrays) -> Iterator[Slab]:
            for name, inner_path in members.items():
                for slab in self._read_slabs(index, arrays[name]):
                    yield inner_path, slab
                    alive()

        with self._open(index) as arrays:
            columns = {
                members[name]: ArraySpec(array.dtype, (tally.records, *array.shape[1:]))
                for name, array in arrays.items()
            }
            contents = Contents(columns, all_slabs(arrays), original, ["/", *columns], {})
            array_format(original).write(path, contents)

    def check_untouched(self, index: int) -> None:
        super().check_untouched(index)
        linked_files = self.plan.inputs[self._details.named :]
        for entry in linked_files:
            inputs.check_untouched(self.job, entry)

    def _members(self, index: int) -> dict[str, str]:
        """Map the name that a worker sees for each array to the array's path within the file."""
        return dict(self._details.members[self.plan.shards[index].input])

    def _open(self, index: int) -> AbstractContextManager[Arrays]:
        path = self._path(index)
        return array_format(path).opened(path, self._members(index))

    def _locate(self, index: int, start: int, position: int) -> str:
        return f"{self._path(index)}, row {start + position:,} (from 0)"

    def _row_bytes(self, index: int, array: StoredArray) -> int:
        """Return the size of a row. If rows vary in size, estimate it from the first rows."""
        if not array.dtype.hasobject:
            return row_bytes(array)
        start = self.plan.shards[index].start
        return measure_row_bytes(read_rows(array, start, start + _PROBED_ROWS, self._path(index)))

    def _read_slabs(self, index: int, array: StoredArray) -> Iterator[NumpyArray]:
        """Yield the shard's rows of one array, in pieces of a few MB that suit the chunks."""
        shard = self.plan.shards[index]
        for start, stop in slab_ranges(
            array, shard.start, shard.stop, self._row_bytes(index, array)
        ):
            yield read_rows(array, start, stop, self._path(index))

    def _read_batches(self, index: int, array: StoredArray, size: int) -> Iterator[NumpyArray]:
        """Yield the shard's rows of one array, `size` rows at a time.

        The rows are converted to the native byte order, which GPU libraries require.
        """
        pending: list[NumpyArray] = []
        pending_rows = 0
        for rows in self._read_slabs(index, array):
            if not rows.dtype.isnative:
                rows = rows.astype(rows.dtype.newbyteorder("="))
            while pending_rows + len(rows) >= size:
                missing = size - pending_rows
                piece = rows[:missing]
                rows = rows[missing:]
                yield np.concatenate([*pending, piece], dtype=piece.dtype) if pending else piece
                pending = []
                pending_rows = 0
            if len(rows):
                pending.append(rows)
                pending_rows += len(rows)
        if pending:
            yield np.concatenate(pending, dtype=pending[0].dtype)
