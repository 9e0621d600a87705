"""The only column of files and of WebDataset samples, for --keep-columns: each record's name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpushard.base import UsageError
from gpushard.formats import arrow, python_values, result_tables
from gpushard.formats.result_tables import ValueSource
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features, Groups
from gpushard.interfaces.source import Source


class NameColumns(Columns):
    """A view of records as a table with a single column.

    Args:
        source: The source of the records.
        column: The name of the column.
        name_of: Given a shard's number and one of its records, returns the column's value.
    """

    has_header = True
    are_only_kept = True

    def __init__(self, source: Source, column: str, name_of: Callable[[int, Any], str]) -> None:
        self._source = source
        self._column = column
        self._name_of = name_of
        self.descriptions = {column: column}

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[np.dtype], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        raise UsageError(
            "This model needs arrays or a table. To read other files, use --prepare or --python."
        )

    def array_batches(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[Any]]:
        """Yield batches with the column kept. The worker still gets a list of records."""
        for batch in self._source.batches(index, size):
            names = [self._name_of(index, record) for record in batch.data]
            values = python_values.column_from_values(names)
            column = result_tables.build_column(self._column, values, ValueSource.VALUES)
            yield replace(batch, kept=arrow.build_table([column], batch.count))
