"""What every input kind offers to a worker."""

import copy
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, cast, runtime_checkable

from gpushard.base import InputError, UsageError
from gpushard.formats.text import Lines
from gpushard.formats.volumes.geometry import Box, Grid
from gpushard.job import Job, Plan, Shard, inputs

if TYPE_CHECKING:
    from gpushard.formats.arrow import Table
    from gpushard.formats.volumes.levels import Levels
    from gpushard.interfaces.columns import Columns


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


@dataclass
class Tally:
    """What a command was given, to hold its output against."""

    records: int = 0
    blank_lines: int = 0
    terminated: bool = True  # whether the last line had its line end


@runtime_checkable
class Rows(Protocol):
    """An input that is a table of text."""

    plan: Plan

    def table_rows(self, index: int, size: int) -> Iterator[RawBatch]:
        """A shard's rows as bytes, for a model that parses them itself."""

    def parsed(
        self, batches: Iterable[Batch[Data]], parse: Callable[[Batch[Data]], Parsed]
    ) -> Iterator[Batch[Parsed]]: ...


def first_rows(source: Rows, size: int) -> tuple[int, RawBatch]:
    """The first batch of a table, and its shard. Shards before that hold only empty rows."""
    for index in range(len(source.plan.shards)):
        for batch in source.table_rows(index, size):
            return index, batch
    raise InputError(f"{source.plan.paths[0]} is empty: none of its rows has a cell filled.")


@runtime_checkable
class Files(Protocol):
    """An input whose records are files."""

    plan: Plan

    def paths(self, index: int) -> list[Path]: ...


@runtime_checkable
class Tiles(Protocol):
    """An input that is one or more volumes. Its grid and boxes are those of one time point."""

    grid: Grid
    keys: list[str]  # the name of each volume
    filling: str | None  # as --pad gave it

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]: ...

    def batch_of(self, index: int, data: Any) -> Batch[Any]: ...

    def box(self, index: int) -> Box: ...

    def read(self, index: int, number: int, box: Box) -> Any:
        """Any box of one of the volumes, at a shard's time point. It is not normalised."""

    def levels(self, number: int, method: str | None = None) -> "Levels | None":
        """Those of --normalize; or else those of `method`, which are measured once for the job."""

    def fit(self, index: int, result: Any, scale: Sequence[Sequence[int]] = ()) -> Any:
        """Check a worker's array for a tile, and take its padding off."""


class Source(ABC):
    """Reads the shards of one plan. `index` is always the number of a shard.

    A model never asks for its class. It calls `as_columns`, or asks which protocol above it meets.
    """

    default_expect = "rows"
    streams = True  # whether a command can read a shard as it is made; if not, it is staged first
    is_columnar = False  # whether a Python worker gets columns even without --columns
    isolates = False  # whether a malformed record becomes a batch with a `fault`, not an error
    batch_bytes: int | None = None  # the most decoded bytes in a batch of several records

    def __init__(self, job: Job, plan: Plan) -> None:
        self.job = job
        self.plan = plan
        self._joined = 1  # how many of the job's shards an index stands for

    def dataset_of(self, index: int) -> tuple["Source", int]:
        """The source that reads a shard, and the number that its first shard has in this one."""
        return self, 0

    def over(self, span: range) -> Self:
        """A source that reads the span as one shard, which has the number of its first."""
        if len(span) == 1:
            return self
        joined = copy.copy(self)
        joined.plan, joined._joined = self.plan.joined(span), len(span)
        return joined

    @abstractmethod
    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        """A shard's records in order, as a Python worker is given them."""

    def parsed(
        self, batches: Iterable[Batch[Data]], parse: Callable[[Batch[Data]], Parsed]
    ) -> Iterator[Batch[Parsed]]:
        """Yield the batches, each with the data that `parse` makes of it."""
        return self.converted(batches, lambda batch: batch.with_data(parse(batch)))

    def converted(
        self, batches: Iterable[Batch[Data]], convert: Callable[[Batch[Data]], Batch[Parsed]]
    ) -> Iterator[Batch[Parsed]]:
        """Convert each batch. If the source `isolates`, a bad record becomes a batch of its own."""
        for batch in batches:
            try:
                yield cast("Batch[Parsed]", batch) if batch.fault else convert(batch)
            except InputError as error:
                if not self.isolates:
                    raise
                is_explained = False
                alone = [batch.with_data(cast("Data", None), fault=error)]
                for part in self.converted(batch.halves() or alone, convert):
                    is_explained = is_explained or part.fault is not None
                    yield part
                if not is_explained:  # the records do not suit each other
                    raise

    def as_columns(self, *, allow_nan: bool) -> "Columns | None":
        return None

    def sample(self, ends: Sequence[int]) -> Plan:
        """A plan for the start of the largest input, with shards that end after so many records.

        It has fewer shards if the input ends first, or if records that stay together lie between.
        """
        whole = self._largest_input()
        bounds = sorted({whole.start, *(min(whole.start + end, whole.stop) for end in ends)})
        each = whole.weight / (whole.stop - whole.start)
        shards = (Shard(whole.input, a, b, math.ceil((b - a) * each)) for a, b in pairwise(bounds))
        return replace(self.plan, shards=tuple(shards))

    def _largest_input(self) -> Shard:
        """All of it, as one shard."""
        weights: Counter[int] = Counter()
        for shard in self.plan.shards:
            weights[shard.input] += shard.weight
        number, weight = weights.most_common(1)[0]
        own = [shard for shard in self.plan.shards if shard.input == number]
        return Shard(number, own[0].start, own[-1].stop, weight)

    def stream(self, index: int, tally: Tally) -> Iterator[bytes]:
        """A shard as a command reads it, counted into `tally` on the way."""
        raise NotImplementedError("only for a source that streams")

    def stage(self, index: int, path: Path, tally: Tally, alive: Callable[[], None]) -> None:
        """Make a command's {input} at `path`, and call `alive` after each step."""
        with open(path, "wb") as file:
            for block in self.stream(index, tally):
                file.write(block)
                alive()

    def words(self, index: int) -> Iterator[str]:
        """A shard's records, each as a command's {record}."""
        raise UsageError("{record} needs an input that is text, or a folder.")

    def placeholders(self, index: int, staged: Path) -> dict[str, str]:
        """Those of a command that only this kind of input has. `staged` is its {input}."""
        return {}

    def output_framing(self, index: int, head: bytes) -> Lines:
        """How to count the results in a command's output that begins with `head`."""
        return Lines()

    def count_reads(self, index: int) -> int | None:
        """The number of different read names in a shard, if its records have such names."""
        return None

    def holds_alignments(self, index: int) -> bool:
        """Whether a read may have several records that are not reads themselves, as in BAM."""
        return False

    def newcomers(self) -> list[str]:
        """The files that have come into an input folder since the split."""
        return []

    def check_listed_files(self) -> None:
        """Refuse the files of an input folder that were edited since the split."""
        return

    def is_outdated(self) -> bool:
        """Whether something has changed that the inputs' fingerprints do not show."""
        return False

    def staged_bytes(self, index: int) -> int:
        """About how much room `stage` needs."""
        return self.plan.shards[index].weight

    def name(self, index: int) -> str:
        return self._path(index).name

    def output_name(self, index: int) -> str:
        return self.name(index)

    def preamble(self, index: int) -> tuple[bytes, bool]:
        """The lines above the header or first record, and whether there is a header."""
        return b"", False

    def has_heading(self, index: int) -> bool:
        """Whether a shard has a header or a schema to give a command, even if it has no records."""
        return False

    def check_untouched(self, index: int) -> None:
        inputs.check_untouched(self.job, self.plan.inputs[self.plan.shards[index].input])

    def _path(self, index: int) -> Path:
        return Path(self.plan.inputs[self.plan.shards[index].input].path)
