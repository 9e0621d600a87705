"""The records of a job as named columns: the datasets of arrays, or the cells of a text table."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpushard.base.errors import UsageError
from gpushard.interfaces.source import Batch

if TYPE_CHECKING:
    from gpushard.splitter.arrays.source import ArraySource

#: In a batch, a group of features goes by its position, and a kept column by its name.
Groups = Sequence[Sequence[str]]


class Columns(ABC):
    shown: dict[str, str]  # each name, and how to show it in a message
    stackable = False  # whether together they are the features, unless the user picks
    has_header = False

    @abstractmethod
    def batches(
        self, index: int, size: int, groups: Groups, numeric: Sequence[bool], kept: Sequence[str]
    ) -> Iterator[Batch]:
        """A group of several columns comes side by side in one array."""

    def select(self, wanted: str | None, flag: str) -> list[str]:
        """From a list of names, numbers from 1, and ranges of those."""
        names, found = list(self.shown), []
        for word in (word.strip() for word in wanted.split(",")) if wanted else ():
            span = re.fullmatch(r"([0-9]+)(?:-([0-9]*))?", word)
            first = int(span[1]) if span else 0
            last = first if not span or span[2] is None else int(span[2] or len(names))
            if 1 <= first <= last <= len(names):
                found += names[first - 1 : last]
            elif word in names or word.strip("/") in names:
                found.append(word if word in names else word.strip("/"))
            else:
                listed = ", ".join(names[:40] + ["..."] * (len(names) > 40))
                raise UsageError(f"{flag} {word}: the columns, 1 to {len(names)}, are {listed}.")
        if len(set(found)) < len(found):
            raise UsageError(f"{flag} {wanted} names a column twice.")
        return found


class ArrayColumns(Columns):
    """Each dataset is a column; or, if there is one of a compound type, each of its fields."""

    def __init__(self, source: "ArraySource") -> None:
        self._source = source
        samples = source.samples()
        name, first = next(iter(samples.items()))
        self._compound = name if len(samples) == 1 and first.dtype.names else None
        if self._compound:
            samples = {field: first[field] for field in first.dtype.names}
        self.stackable = bool(self._compound)
        self.shown = {name: f"{name} {list(row.shape[1:])}" for name, row in samples.items()}

    def batches(
        self, index: int, size: int, groups: Groups, numeric: Sequence[bool], kept: Sequence[str]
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
