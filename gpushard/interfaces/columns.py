"""The records of a job as named columns: the datasets of arrays, or the cells of a text table."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpushard.base import UsageError
from gpushard.interfaces.source import Batch

#: In a batch, a group of features goes by its position, and a kept column by its name.
Groups = Sequence[Sequence[str]]
_TEXT = ":text"


class Kept(NamedTuple):
    """The key of a column that passes by a Python worker, into the output."""

    name: str


def without_kept(data: Any) -> Any:
    """What a Python worker is given of a batch."""
    if not isinstance(data, dict):
        return data
    return {name: column for name, column in data.items() if not isinstance(name, Kept)}


class Columns(ABC):
    shown: dict[str, str]  # each name, and how to show it in a message
    stackable = False  # whether together they are the features, unless the user picks
    has_header = False
    first_shard = 0  # that has a record
    as_text: frozenset[str] = frozenset()  # the names that were selected as NAME:text
    way_round_nan = "say --allow-nan to give a model that takes floats NaN"  # advice in an error

    @abstractmethod
    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[Any], kept: Sequence[str]
    ) -> Iterator[Batch]:
        """For a model. A group's columns come side by side in one array, meant for its dtype."""

    @abstractmethod
    def typed(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch]:
        """For a Python worker: a NumPy array for each `given` name, and `Kept(name)` for the rest.

        A batch may hold several times `size` records.
        """

    def select(self, wanted: str | None, flag: str) -> list[str]:
        """From a list of names, numbers from 1, and ranges of those."""
        names, found = list(self.shown), list[str]()
        for word in (word.strip() for word in wanted.split(",")) if wanted else ():
            is_text = word.endswith(_TEXT) and word not in names
            word, before = word.removesuffix(_TEXT) if is_text else word, len(found)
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
            self.as_text |= {*found[before:]} if is_text else set()
        if len(set(found)) < len(found):
            raise UsageError(f"{flag} {wanted} names a column twice.")
        return found
