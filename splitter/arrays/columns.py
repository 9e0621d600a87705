"""The arrays of an input as named columns, for a model or a Python worker."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features, Groups, NamedArrays
from gpushard.splitter.arrays import as_tables
from gpushard.splitter.arrays.reader import ArrayReader


class ArrayColumns(Columns):
    """Each dataset is a column; or, if there is one of a compound type, each of its fields."""

    def __init__(self, source: ArrayReader) -> None:
        self._source = source
        samples = source.samples()
        name, first = next(iter(samples.items()))
        self._compound = name if len(samples) == 1 and first.dtype.names else None
        if self._compound:
            samples = {field: first[field] for field in first.dtype.names}
        self.stackable = bool(self._compound)
        self.shown = {name: f"{name} {list(row.shape[1:])}" for name, row in samples.items()}

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[Any], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        for batch in self._read(index, size, [name for group in groups for name in group], kept):
            data = {}
            for at, group in enumerate(groups):
                flat = [batch.data[name].reshape(batch.count, -1) for name in group]
                data[at] = batch.data[group[0]] if len(group) == 1 else np.concatenate(flat, axis=1)
            yield batch.with_data(data)

    def typed(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        for batch in self._read(index, size, given, kept):
            yield replace(batch, originals=as_tables.originals(batch.data, self._attributes(index)))

    def _read(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        needed = [self._compound] if self._compound else [*dict.fromkeys([*given, *kept])]
        attributes = self._attributes(index) if kept else {}
        for batch in self._source.named_batches(index, size, needed):
            read: Any = batch.data[self._compound] if self._compound else batch.data
            data = {name: read[name] for name in given}
            yield batch.with_data(data, kept=as_tables.kept(read, kept, attributes))

    def _attributes(self, index: int) -> dict[str, bytes]:
        return {} if self._compound else self._source.attributes(index)
