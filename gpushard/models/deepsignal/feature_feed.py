"""Feed the network from a file of features that `deepsignal extract` wrote."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from gpushard.base import InputError
from gpushard.interfaces.batch import Batch, RawBatch
from gpushard.interfaces.engine import PrepareEach
from gpushard.interfaces.record_kinds import Rows
from gpushard.job import InputWarning
from gpushard.models.deepsignal import rows
from gpushard.models.deepsignal.rows import Shape, SiteArrays


class _RawRows(NamedTuple):
    """What the preparer is called with."""

    rows: list[bytes]
    shape: Shape
    allow_nan: bool


def _parse_if_valid(raw: _RawRows) -> SiteArrays | None:
    try:
        return rows.parse(raw.rows, raw.shape, str, allow_nan=raw.allow_nan)
    except InputError:
        return None


class FeatureFeed:
    """A `SiteFeed` whose preparer parses a batch of feature rows."""

    def __init__(self, source: Rows, shape: Shape, *, allow_nan: bool) -> None:
        self.preparer = _parse_if_valid
        self._source = source
        self._shape = shape
        self._allow_nan = allow_nan

    def batches(
        self, index: int, size: int, prepare_each: PrepareEach, warnings: list[InputWarning]
    ) -> Iterator[Batch[SiteArrays]]:
        """Yield a shard's rows as parsed batches. A feature file never gives any warnings."""
        unanswered: deque[RawBatch] = deque()

        def items() -> Iterator[_RawRows]:
            for batch in self._source.table_rows(index, size):
                unanswered.append(batch)
                yield _RawRows(batch.data, self._shape, self._allow_nan)

        for parsed in prepare_each(items()):
            batch = unanswered.popleft()
            if isinstance(parsed, dict):
                yield batch.with_data(parsed)
            else:
                # Parse the batch again here, where the source can locate or isolate a bad row.
                yield from self._source.parsed([batch], self._parse_rows)

    def _parse_rows(self, batch: RawBatch) -> SiteArrays:
        return rows.parse(batch.data, self._shape, batch.locate, allow_nan=self._allow_nan)
