"""What an input offers to a loaded worker: a shard as batches of records."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from gpushard.base import InputError
from gpushard.interfaces.batch import Batch, Data, Parsed
from gpushard.job import Job, Plan

if TYPE_CHECKING:
    from gpushard.interfaces.columns import Columns


class Reader(ABC):
    """Reads the shards of one plan. `index` is always the number of a shard."""

    is_columnar = False  # whether a Python worker gets columns even without --columns
    isolates_bad_records = (
        False  # whether a malformed record becomes a batch with a `fault`, not an error
    )
    batch_bytes: int | None = None  # the most decoded bytes in a batch of several records

    def __init__(self, job: Job, plan: Plan) -> None:
        self.job = job
        self.plan = plan
        self._joined = 1  # how many of the job's shards an index stands for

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
        """Convert each batch. With `isolates_bad_records`, a bad record becomes its own batch."""
        for batch in batches:
            try:
                yield cast("Batch[Parsed]", batch) if batch.fault else convert(batch)
            except InputError as error:
                if not self.isolates_bad_records:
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

    def _path(self, index: int) -> Path:
        return Path(self.plan.inputs[self.plan.shards[index].input].path)
