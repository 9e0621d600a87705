"""A batch: the consecutive records that a loaded worker is called with at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from gpushard.base import InputError

if TYPE_CHECKING:
    from gpushard.formats.arrow import Table

#: The most decoded bytes in a batch, unless the user has given its size.
DEFAULT_BATCH_BYTES = 1 << 25
Data = TypeVar("Data")
Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Batch(Generic[Data]):
    """Consecutive records of one shard."""

    data: Data  # a list, an array, a table or a dict of arrays, with one entry per record
    count: int
    progress: float  # the share of the shard that has been read with this batch
    locate: Callable[[int], str]  # where its nth record is, for messages
    group_ends: Sequence[int] | None = None  # the only places where it may be cut
    blank_lines: int = 0
    fit: Callable[..., Any] | None = None  # for a tile: checks and crops the worker's array
    fault: InputError | None = None  # of a record that could not be parsed, and has no data
    kept: "Table | None" = None  # the columns of --keep-columns, which the worker does not see
    originals: "Table | None" = None  # the columns of `data`, in the types that they were read in

    def with_data(self, data: Parsed, **changes: Any) -> "Batch[Parsed]":
        """Return the same records in another form."""
        return replace(cast("Batch[Parsed]", self), data=data, **changes)

    def part(self, start: int, size: int) -> "Batch[Data]":
        """Up to `size` records from `start`; more only where one group is larger."""
        stop = min(start + size, self.count)
        if self.group_ends:
            ends = [end for end in self.group_ends if end > start]
            stop = max((end for end in ends if end <= stop), default=ends[0])
        if (start, stop) == (0, self.count):
            return self
        inner = [end - start for end in self.group_ends or () if start < end <= stop] or None
        return Batch(
            _sliced(self.data, start, stop),
            stop - start,
            self.progress,
            lambda position: self.locate(start + position),
            inner,
            blank_lines=0 if start else self.blank_lines,
            kept=_sliced(self.kept, start, stop),
            originals=_sliced(self.originals, start, stop),
        )

    def parts(self, size: int) -> "Iterator[Batch[Data]]":
        start = 0
        while start < self.count:
            yield (part := self if self.fault else self.part(start, size))
            start += part.count

    def halves(self) -> "list[Batch[Data]]":
        """Nothing if it is a single record, or a single group."""
        first = self.part(0, max(1, self.count // 2))
        return [first, self.part(first.count, self.count)] if first.count < self.count else []


#: The records of a text input as they are stored, without their line ends.
RawBatch = Batch[list[bytes]]


def _sliced(data: Any, start: int, stop: int) -> Any:
    if isinstance(data, dict):
        return {name: column[start:stop] for name, column in data.items()}
    return None if data is None else data[start:stop]
