"""Turn one dataset's shards into batches that are ready to be computed.

Apart from making a feed, all of this happens in the worker's reading thread.
"""

import math
import pickle
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpushard.base import storage_errors
from gpushard.interfaces.batch import Batch, PreparedRecord
from gpushard.interfaces.engine import Engine, EngineFactory, PreparingEngine
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.models.options import FeedingOptions
from gpushard.runner.workers.failures import PreparerError
from gpushard.runner.workers.feeding import budget, prepared_batches
from gpushard.runner.workers.feeding.preparers import Consumer, Preparers


@dataclass(frozen=True)
class Window:
    """Consecutive records of a shard. They are one batch, unless --batch-budget has sorted them."""

    batches: list[Batch[Any]]
    blank_lines: int
    is_sorted: bool = False


class Feed:
    """The engine of one dataset, and the steps that bring batches to that engine.

    Attributes:
        size: The usual number of records in a batch. With --batch-budget, it is the budget.
        preparers: The preparers of --prepare, or those of a `PreparingEngine`.
    """

    def __init__(
        self,
        worker: WorkerSpec,
        source: Source,
        make_engine: EngineFactory,
        preparers: Preparers | None,
    ) -> None:
        options = worker.options(FeedingOptions)
        self.source = source
        self.preparers = preparers
        self._is_prepared = bool(options.prepare)
        self._budget = options.batch_budget
        self._requested_size = worker.common.batch_size
        # With --batch-size alone, the user has decided how large a batch is.
        limits_bytes = bool(self._budget) or not self._requested_size
        source.isolates_bad_records = worker.common.skip_bad > 0
        if limits_bytes:
            source.batch_bytes = Engine.max_batch_bytes  # The engine may read while it is made.
        self.engine: Engine = make_engine(source)
        self._max_prepared_bytes = math.inf
        if limits_bytes:
            source.batch_bytes = self.engine.max_batch_bytes
            self._max_prepared_bytes = self.engine.max_prepared_bytes
        self.size = self._budget or self._requested_size or self.engine.default_batch_size

    def windows(self, shard: int, consumer: Consumer) -> Generator[Window, None, None]:
        """Read, prepare, sort and stage a shard's records."""
        with storage_errors(self.source.plan.place(shard)):
            batches = _with_positions(self._read(shard, consumer))
            if self._is_prepared:
                assert self.preparers
                prepare_all = partial(self.preparers.map, consumer=consumer)
                batches = prepared_batches.prepare(batches, prepare_all, self._max_prepared_bytes)
            for batch in batches:
                yield self._window_of(batch)

    def prepare_now(self, batch: Batch[Any]) -> Batch[Any]:
        """Return a batch with its prepared records, if it lacks them. Raise any PreparerError."""
        if not self._is_prepared or batch.prepared is not None:
            return batch
        assert self.preparers
        prepared: list[PreparedRecord] = []
        prepare_all = partial(self.preparers.map, consumer=Consumer())
        afresh = replace(batch, preparer_error=None)
        for part in prepared_batches.prepare([afresh], prepare_all, math.inf):
            if part.preparer_error:
                raise part.preparer_error
            prepared += part.prepared or []
        return replace(afresh, prepared=prepared)

    def _read(self, shard: int, consumer: Consumer) -> Iterator[Batch[Any]]:
        size = budget.WINDOW_RECORDS if self._budget else self.size
        if isinstance(self.engine, PreparingEngine) and self.preparers:
            prepare_each = partial(_prepare_for_engine, self.preparers, consumer)
            return self.engine.prepared_batches(shard, size, prepare_each)
        batches = self.engine.batches(shard, size)
        if self._is_prepared or self._budget:
            # A reader may give larger batches than it was asked for.
            return (part for batch in batches for part in batch.parts(size))
        return batches

    def _window_of(self, batch: Batch[Any]) -> Window:
        if batch.fault or batch.preparer_error or not batch.count:
            return Window([batch], batch.blank_lines)
        if self._budget:
            batches = budget.sort_into_batches(batch, self._budget, self._requested_size)
            return Window(list(map(self._staged, batches)), batch.blank_lines, is_sorted=True)
        return Window([self._staged(batch)], batch.blank_lines)

    def _staged(self, batch: Batch[Any]) -> Batch[Any]:
        # Any error is raised again when the batch is computed, where a bad record can be found.
        with suppress(Exception):
            staged = self.engine.stage(batch)
            if staged is not None:
                return replace(batch, staged=staged)
        return batch


def _with_positions(batches: Iterable[Batch[Any]]) -> Iterator[Batch[Any]]:
    """Add to each batch of a shard where in that shard the batch begins."""
    start = 0
    progress = 0.0
    for batch in batches:
        yield replace(batch, positions=range(start, start + batch.count), progress_before=progress)
        start += batch.count
        progress = batch.progress


def _prepare_for_engine(
    preparers: Preparers, consumer: Consumer, items: Iterable[object]
) -> Iterator[object]:
    """Implement `PrepareEach` with a pool of preparers."""
    with closing(preparers.map(items, consumer)) as outcomes:
        for outcome in outcomes:
            yield outcome if isinstance(outcome, PreparerError) else pickle.loads(outcome.content)
