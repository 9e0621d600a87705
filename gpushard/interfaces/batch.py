"""A batch: the consecutive records that are passed to a loaded worker in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from gpushard.base import InputError

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray, Table

#: The maximum decoded size of a batch, unless the user has set the batch size.
DEFAULT_BATCH_BYTES = 1 << 25
#: The type of a batch's data.
Data = TypeVar("Data")
#: The type of a batch's data after a conversion.
Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Batch(Generic[Data]):
    """Consecutive records of one shard."""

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
            progress=self.progress,
            locate=lambda position: self.locate(start + position),
            group_ends=group_ends or None,
            blank_lines=self.blank_lines if start == 0 else 0,
            kept=_slice_records(self.kept, start, stop),
            originals=_slice_records(self.originals, start, stop),
        )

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


#: The records of a text input as they are stored, without their line ends.
RawBatch = Batch[list[bytes]]


def _slice_records(data: Any, start: int, stop: int) -> Any:
    """Return a range of the records in a list, an array, a table or a dict of arrays."""
    if data is None:
        return None
    if isinstance(data, dict):
        return {name: column[start:stop] for name, column in data.items()}
    return data[start:stop]
