"""Feed the network from a file of features that `deepsignal extract` wrote."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from gpushard.base import parallel
from gpushard.interfaces.batch import Batch, RawBatch
from gpushard.interfaces.record_kinds import Rows
from gpushard.job import InputWarning
from gpushard.models.deepsignal import rows
from gpushard.models.deepsignal.rows import Shape, SiteArrays


class FeatureFeed:
    """A `Feed` that parses feature rows ahead of the network, on several threads if possible."""

    def __init__(self, source: Rows, shape: Shape, *, allow_nan: bool) -> None:
        self._source = source
        self._shape = shape
        self._allow_nan = allow_nan
        self._threads = parallel.worker_threads()
        self._pool = ThreadPoolExecutor(self._threads) if self._threads > 1 else None

    def batches(
        self, index: int, size: int, warnings: list[InputWarning]
    ) -> Iterator[Batch[SiteArrays]]:
        """Yield a shard's rows as parsed batches. A feature file never gives any warnings."""
        raw_batches = self._source.table_rows(index, size)
        parsed = parallel.mapped(self._parse_batch, raw_batches, self._pool, self._threads)
        return chain.from_iterable(parsed)

    def _parse_batch(self, batch: RawBatch) -> list[Batch[SiteArrays]]:
        """Parse one batch. The source may cut the batch into several around any bad rows."""
        return list(self._source.parsed([batch], self._parse_rows))

    def _parse_rows(self, batch: RawBatch) -> SiteArrays:
        return rows.parse(batch.data, self._shape, batch.locate, allow_nan=self._allow_nan)
