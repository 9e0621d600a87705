"""The only column of a folder input, for --keep-columns: each file's path within the folder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpushard.base import UsageError
from gpushard.formats import arrow, python_values, result_tables
from gpushard.formats.result_tables import ValueSource
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features, Groups
from gpushard.interfaces.source import Source

_PATH = "path"


class FolderColumns(Columns):
    """A view of a folder's files as a table with the single column `path`."""

    has_header = True

    def __init__(self, source: Source) -> None:
        self._source = source
        self.descriptions = {_PATH: _PATH}

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[np.dtype], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        raise UsageError(
            "This model needs arrays or a table. To read other files, use --prepare or --python."
        )

    def array_batches(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[Any]]:
        """Yield batches with the `path` column kept. The worker still gets a list of paths."""
        plan = self._source.plan
        entry = plan.inputs[plan.shards[index].input]
        for batch in self._source.batches(index, size):
            relative_paths = [
                path.name if entry.kind == "file" else str(path.relative_to(entry.path))
                for path in batch.data
            ]
            values = python_values.column_from_values(relative_paths)
            column = result_tables.build_column(_PATH, values, ValueSource.VALUES)
            yield replace(batch, kept=arrow.build_table([column], batch.count))
