"""Batches for the network from a feature file, parsed ahead of it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from gpushard.base import parallel
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.record_kinds import Rows
from gpushard.job import InputWarning
from gpushard.models.deepsignal import rows
from gpushard.models.deepsignal.rows import Shape


class FeatureFeed:
    def __init__(self, source: Rows, shape: Shape, allow_nan: bool) -> None:
        self._source = source
        self._parse = partial(rows.parse, shape=shape, allow_nan=allow_nan)
        self._threads = parallel.worker_threads()
        self._pool = ThreadPoolExecutor(self._threads) if self._threads > 1 else None

    def batches(self, index: int, size: int, remarks: list[InputWarning]) -> Iterator[Batch[Any]]:
        def parse(batch: Batch[Any]) -> object:
            return self._parse(batch.data, locate=batch.locate)

        batches = self._source.table_rows(index, size)
        parts = parallel.mapped(
            lambda batch: list(self._source.parsed([batch], parse)),
            batches,
            self._pool,
            self._threads,
        )
        return (part for some in parts for part in some)
