"""The records of a job as named columns: the datasets of arrays, or the cells of a text table."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpushard.base import UsageError
from gpushard.interfaces.batch import Batch

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray

#: The columns for each of a model's inputs.
Groups = Sequence[Sequence[str]]
#: What a model is given: an array for each group, by the group's position.
Features = dict[int, "NumpyArray"]
#: What a Python worker is given: an array for each column, by its name.
NamedArrays = dict[str, "NumpyArray"]
_TEXT = ":text"
_NAMES_SHOWN = 40


class OpenSelection(list[str]):
    """Names that were selected with a range such as 1-, which also takes any that turn up later."""


class Columns(ABC):
    shown: dict[str, str]  # each name, and how to show it in a message
    stackable = False  # whether together they are the features, unless the user picks
    has_header = False
    first_shard = 0  # that has a record
    as_text: frozenset[str] = frozenset()  # the names that were selected as NAME:text
    nan_advice = "say --allow-nan to give a model that takes floats NaN"  # advice in an error

    @abstractmethod
    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[Any], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        """For a model. A group's columns come side by side in one array, meant for its dtype."""

    @abstractmethod
    def typed(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        """For a Python worker: a NumPy array for each `given` name, and the `kept` ones apart.

        A batch may hold several times `size` records.
        """

    def has_unlisted(self, name: str) -> bool:
        """Whether there is a column of that name, though it is not among those that are shown."""
        return False

    def select(self, wanted: str | None, flag: str) -> list[str]:
        """Return the columns for a list of names, numbers from 1, and ranges of numbers."""
        names, found = list(self.shown), list[str]()
        as_text, is_open = set(self.as_text), False
        for given in wanted.split(",") if wanted else ():
            word = given.strip()
            is_text = word.endswith(_TEXT) and word not in self.shown
            if is_text:
                word = word.removesuffix(_TEXT)
            if (span := _span(word, len(names))) is not None:
                chosen = names[span]
                is_open = is_open or word.endswith("-")
            else:
                chosen = [self._named(word, flag)]
            found += chosen
            if is_text:
                as_text.update(chosen)
        if len(set(found)) < len(found):
            raise UsageError(f"{flag} {wanted} names a column twice.")
        self.as_text = frozenset(as_text)
        return OpenSelection(found) if is_open else found

    def _named(self, word: str, flag: str) -> str:
        for name in (word, word.strip("/")):
            if name in self.shown:
                return name
        if self.has_unlisted(word):
            return word
        listed = ", ".join(list(self.shown)[:_NAMES_SHOWN])
        if len(self.shown) > _NAMES_SHOWN:
            listed += ", ..."
        raise UsageError(f"{flag} {word}: the columns, 1 to {len(self.shown)}, are {listed}.")


def _span(word: str, columns: int) -> slice | None:
    """Return the columns that a word such as 3, 2-5 or 2- stands for, if there are so many."""
    found = re.fullmatch(r"([0-9]+)(?:-([0-9]*))?", word)
    if not found:
        return None
    first = int(found[1])
    last = first if found[2] is None else int(found[2] or columns)
    return slice(first - 1, last) if 1 <= first <= last <= columns else None
