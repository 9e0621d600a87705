"""A batch: the records that are passed to a loaded worker in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

from gpushard.base import InputError

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray, Table

#: The maximum decoded size of a batch, unless the user has set the batch size.
DEFAULT_BATCH_BYTES = 1 << 25
#: The type of a batch's data.
Data = TypeVar("Data")
#: The type of a batch's data after a conversion.
Parsed = TypeVar("Parsed")


class PreparedRecord(NamedTuple):
    """What a preparer made of one record."""

    #: For a Python worker, a pickle. For a model, a dict of arrays by their names or positions.
    content: Any
    size: int  # in bytes
    #: The length for --batch-budget, or None if the record has no length.
    length: int | None


@dataclass(frozen=True)
class Batch(Generic[Data]):
    """Records of one shard. They are consecutive, unless --batch-budget has sorted them."""

    #: A list, an array, a table or a dict of arrays, with one entry per record.
    data: Data
    #: The number of records.
    count: int
    #: The fraction of the shard that has been read, including this batch.
    progress: float
    #: Given a record's position in the batch, describes its place in the input, for messages.
    locate: Callable[[int], str]
    #: The positions at which groups of records end. If set, the batch may be cut only there.
    group_ends: Sequence[int] | None = None
    #: The number of blank lines that were skipped while the batch was read.
    blank_lines: int = 0
    #: Set only for a tile: a function that checks and crops the array that the worker returned.
    fit: Callable[..., NumpyArray] | None = None
    #: Set only for a record that could not be parsed: the error. Such a batch has no data.
    fault: InputError | None = None
    #: The columns of --keep-columns, which the worker does not see.
    kept: Table | None = None
    #: The same columns as `data`, in the types that they had when they were read.
    originals: Table | None = None
    #: Set only for the records of a BAM file: that file's header, as SAM text.
    bam_header: str | None = None

    # The feed, which takes the batches from the engine, sets the remaining fields.
    #: The fraction of the shard that precedes this batch.
    progress_before: float | None = None
    #: The index of each record within its shard.
    positions: Sequence[int] | None = None
    #: With --prepare, what the worker gets in place of `data`. None if not prepared yet.
    prepared: Sequence[PreparedRecord] | None = None
    #: Set only for a record or group on which the preparer failed: the error.
    preparer_error: Exception | None = None
    #: With --batch-budget, the length of each record. The longest record comes first.
    lengths: Sequence[int] | None = None
    #: What `Engine.stage` returned. It serves one call only, because that call may modify it.
    staged: Any = None

    def with_data(self, data: Parsed, **changes: Any) -> Batch[Parsed]:
        """Return a batch of the same records with new data. `changes` replaces other fields."""
        return replace(cast("Batch[Parsed]", self), data=data, **changes)

    def part(self, start: int, size: int) -> Batch[Data]:
        """Return up to `size` records, beginning at position `start`.

        Groups are never cut, so the part exceeds `size` if its first group does.
        """
        stop = min(start + size, self.count)
        if self.group_ends:
            later_ends = [end for end in self.group_ends if end > start]
            stop = max((end for end in later_ends if end <= stop), default=later_ends[0])
        if start == 0 and stop == self.count:
            return self
        group_ends = [end - start for end in self.group_ends or () if start < end <= stop]
        return Batch(
            data=_slice_records(self.data, start, stop),
            count=stop - start,
            progress=self._progress_at(stop),
            progress_before=None if self.progress_before is None else self._progress_at(start),
            locate=lambda position: self.locate(start + position),
            group_ends=group_ends or None,
            blank_lines=self.blank_lines if start == 0 else 0,
            kept=_slice_records(self.kept, start, stop),
            originals=_slice_records(self.originals, start, stop),
            bam_header=self.bam_header,
            positions=_slice_records(self.positions, start, stop),
            prepared=_slice_records(self.prepared, start, stop),
            lengths=_slice_records(self.lengths, start, stop),
        )

    def take(self, rows: Sequence[int]) -> Batch[Data]:
        """Return the records at the positions `rows`, in that order. Groups are not supported."""
        return Batch(
            data=_take_records(self.data, rows),
            count=len(rows),
            progress=self.progress,
            progress_before=self.progress_before,
            locate=lambda position: self.locate(rows[position]),
            kept=_take_rows(self.kept, rows),
            originals=_take_rows(self.originals, rows),
            bam_header=self.bam_header,
            positions=_take_records(self.positions, rows),
            prepared=_take_records(self.prepared, rows),
            lengths=_take_records(self.lengths, rows),
        )

    @property
    def cost(self) -> int:
        """The number of records. With --batch-budget, it is multiplied by the greatest length."""
        return self.count * self.lengths[0] if self.lengths else self.count

    def part_within(self, start: int, max_cost: int) -> Batch[Data]:
        """Return as many records from `start` as `max_cost` allows, but at least one or a group."""
        length = self.lengths[start] if self.lengths else 1
        return self.part(start, max(1, max_cost // length))

    def parts(self, size: int) -> Iterator[Batch[Data]]:
        """Cut the batch into parts of up to `size` records. A batch with a `fault` is not cut."""
        start = 0
        while start < self.count:
            part = self if self.fault else self.part(start, size)
            yield part
            start += part.count

    def halves(self) -> list[Batch[Data]]:
        """Cut the batch in two. Return an empty list if the batch is one record or one group."""
        first = self.part(0, max(1, self.count // 2))
        if first.count >= self.count:
            return []
        return [first, self.part(first.count, self.count)]

    def _progress_at(self, position: int) -> float:
        if self.progress_before is None or position == self.count:
            return self.progress
        return self.progress_before + (self.progress - self.progress_before) * position / self.count


#: The records of a text input as they are stored, without their line ends.
RawBatch = Batch[list[bytes]]


def _slice_records(data: Any, start: int, stop: int) -> Any:
    """Return a range of the records in a list, an array, a table or a dict of arrays."""
    if data is None:
        return None
    if isinstance(data, dict):
        return {name: column[start:stop] for name, column in data.items()}
    return data[start:stop]


def _take_records(data: Any, rows: Sequence[int]) -> Any:
    """Return some of the records in a sequence, an array or a dict of arrays."""
    if data is None:
        return None
    if isinstance(data, dict):
        return {name: _take_records(column, rows) for name, column in data.items()}
    if isinstance(data, Sequence):
        return [data[row] for row in rows]
    return data[list(rows)]


def _take_rows(table: Table | None, rows: Sequence[int]) -> Table | None:
    if table is None:
        return None
    from gpushard.formats import arrow

    return arrow.take_rows(table, rows).replace_schema_metadata(table.schema.metadata)
