"""The records of a job as named columns: the datasets of arrays, or the cells of a text table."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from gpushard.base import UsageError
from gpushard.interfaces.source import Batch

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
