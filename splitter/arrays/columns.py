"""The arrays of an input as named columns, for a model or a Python worker."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpushard.interfaces.columns import Columns, Groups, Kept
from gpushard.interfaces.source import Batch
from gpushard.splitter.arrays.source import ArraySource


class ArrayColumns(Columns):
    """Each dataset is a column; or, if there is one of a compound type, each of its fields."""

    def __init__(self, source: ArraySource) -> None:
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
    ) -> Iterator[Batch]:
        needed = [*dict.fromkeys([*(name for group in groups for name in group), *kept])]
        for batch in self._source.batches(
            index, size, [self._compound] if self._compound else needed
        ):
            read = batch.data[self._compound] if self._compound else batch.data
            data: dict[Any, Any] = {name: read[name] for name in kept}
            for at, group in enumerate(groups):
                flat = [read[name].reshape(batch.count, -1) for name in group]
                data[at] = read[group[0]] if len(group) == 1 else np.concatenate(flat, axis=1)
            yield replace(batch, data=data)

    def typed(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch]:
        for batch in self.batches(index, size, [[name] for name in given], (), kept):
            data: dict[Any, Any] = {name: batch.data[at] for at, name in enumerate(given)}
            yield replace(batch, data=data | {Kept(name): batch.data[name] for name in kept})
