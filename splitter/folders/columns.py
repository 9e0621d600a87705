"""A folder's one column: each file's path within the folder, for --keep-columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gpushard.base import UsageError
from gpushard.formats import arrow, python_values, result_tables
from gpushard.formats.result_tables import ValueSource
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features, Groups
from gpushard.interfaces.source import Source

_PATH = "path"


class FolderColumns(Columns):
    has_header = True

    def __init__(self, source: Source) -> None:
        self._source = source
        self.shown = {_PATH: _PATH}

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[Any], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        raise UsageError("This model needs arrays or a table. To read other files, use --python.")

    def typed(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[Any]]:
        """The worker still gets a list of paths."""
        entry = self._source.plan.inputs[self._source.plan.shards[index].input]
        for batch in self._source.batches(index, size):
            within = [
                path.name if entry.kind == "file" else str(path.relative_to(entry.path))
                for path in batch.data
            ]
            column = result_tables.column(
                _PATH, python_values.column_of(within), ValueSource.VALUES
            )
            yield replace(batch, kept=arrow.table_of([column], batch.count))
