"""The arrays of an input as named columns, for a model or a Python worker."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features, Groups, NamedArrays
from gpushard.splitter.arrays import as_tables
from gpushard.splitter.arrays.reader import ArrayReader


class ArrayColumns(Columns):
    """A view with one column for each array.

    If the input is a single array of a compound type, there is a column for each field instead.
    """

    def __init__(self, source: ArrayReader) -> None:
        self._source = source
        first_rows = source.first_rows()
        array_name, first_row = next(iter(first_rows.items()))
        field_names = first_row.dtype.names or ()
        # The name of the single compound array, or None if the columns are whole arrays.
        self._compound = array_name if len(first_rows) == 1 and field_names else None
        if self._compound:
            first_rows = {field: first_row[field] for field in field_names}
        self.stackable = bool(self._compound)
        self.descriptions = {
            name: f"{name} {list(row.shape[1:])}" for name, row in first_rows.items()
        }

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[np.dtype], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        feature_names = [name for group in groups for name in group]
        for batch in self._read(index, size, feature_names, kept):
            data = {}
            for position, group in enumerate(groups):
                features = [batch.data[name] for name in group]
                flat = [feature.reshape(batch.count, -1) for feature in features]
                data[position] = features[0] if len(group) == 1 else np.concatenate(flat, axis=1)
            yield batch.with_data(data)

    def array_batches(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        for batch in self._read(index, size, given, kept):
            originals = as_tables.originals_table(batch.data, self._attributes(index))
            yield replace(batch, originals=originals)

    def _read(
        self, index: int, size: int, names: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        """Yield batches with the columns `names` in `data`, and the columns `kept` in `kept`."""
        column_names = list(dict.fromkeys([*names, *kept]))
        array_names = [self._compound] if self._compound else column_names
        attributes = self._attributes(index) if kept else {}
        for batch in self._source.named_batches(index, size, array_names):
            columns = batch.data
            if self._compound:
                columns = {name: batch.data[self._compound][name] for name in column_names}
            data = {name: columns[name] for name in names}
            yield batch.with_data(data, kept=as_tables.kept_table(columns, kept, attributes))

    def _attributes(self, index: int) -> dict[str, bytes]:
        return {} if self._compound else self._source.attributes(index)
