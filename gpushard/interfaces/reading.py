"""The interface through which a loaded worker reads a shard as batches of records."""

from __future__ import annotations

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
    """A reader of the shards of one plan. In every method, `index` is the number of a shard."""

    #: Whether a Python worker receives columns even without --columns.
    is_columnar = False
    #: If True, a malformed record becomes a batch with a `fault` instead of raising an error.
    isolates_bad_records = False
    #: The maximum decoded size of a batch. A single record may exceed this limit.
    batch_bytes: int | None = None

    def __init__(self, job: Job, plan: Plan) -> None:
        self.job = job
        self.plan = plan
        # The number of the job's shards that are read as one shard. See `for_span`.
        self._joined = 1

    def for_span(self, span: range) -> Self:
        """Return a source that reads a span as one shard, numbered like the span's first shard."""
        if len(span) == 1:
            return self
        source = copy.copy(self)
        source.plan = self.plan.joined(span)
        source._joined = len(span)
        return source

    @abstractmethod
    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        """Yield a shard's records in order, in the form that a Python worker receives."""

    def parsed(
        self, batches: Iterable[Batch[Data]], parse: Callable[[Batch[Data]], Parsed]
    ) -> Iterator[Batch[Parsed]]:
        """Yield each batch with its data replaced by `parse(batch)`. See `converted` for errors."""
        return self.converted(batches, lambda batch: batch.with_data(parse(batch)))

    def converted(
        self, batches: Iterable[Batch[Data]], convert: Callable[[Batch[Data]], Batch[Parsed]]
    ) -> Iterator[Batch[Parsed]]:
        """Yield `convert(batch)` for each batch.

        With `isolates_bad_records`, a batch that raises InputError is halved repeatedly, until each
        bad record is alone in a batch with a `fault`.
        """
        for batch in batches:
            try:
                yield cast("Batch[Parsed]", batch) if batch.fault else convert(batch)
            except InputError as error:
                if not self.isolates_bad_records:
                    raise
                parts = batch.halves()
                if not parts:
                    parts = [batch.with_data(cast("Data", None), fault=error)]
                has_bad_record = False
                for part in self.converted(parts, convert):
                    if part.fault is not None:
                        has_bad_record = True
                    yield part
                if not has_bad_record:
                    # Each record is valid alone, so the records are inconsistent with each other.
                    raise

    def as_columns(self, *, allow_nan: bool) -> Columns | None:
        """Return the input as named columns, or None if this kind of input has no columns."""
        return None

    def _path(self, index: int) -> Path:
        """Return the path of the input that a shard belongs to."""
        shard = self.plan.shards[index]
        return Path(self.plan.inputs[shard.input].path)
