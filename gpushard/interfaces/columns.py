"""A job's records as named columns, such as HDF5 datasets or the columns of a CSV file."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gpushard.base import UsageError
from gpushard.interfaces.batch import Batch

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray
    from gpushard.formats.numpy_types import Dtype

#: For each of a model's inputs, the names of the columns that feed that input.
Groups = Sequence[Sequence[str]]
#: The data for a model: one array for each group, keyed by the group's position.
Features = dict[int, "NumpyArray"]
#: The data for a Python worker: one array for each column, keyed by the column's name.
NamedArrays = dict[str, "NumpyArray"]

_TEXT_SUFFIX = ":text"
_MAX_NAMES_SHOWN = 40
#: A column number or a range of column numbers: "3", "2-5" or "2-".
_COLUMN_RANGE = re.compile(r"(?P<first>[0-9]+)(?:-(?P<last>[0-9]*))?")


class OpenSelection(list[str]):
    """Column names that were selected with an open range such as `1-`.

    Such a selection also includes columns that first appear later in the input.
    """


class Columns(ABC):
    """The columns of an input, which the user can select by name or number."""

    #: Maps the name of each column to its description in messages.
    descriptions: dict[str, str]
    #: Whether all columns together are the model's features, unless the user selects some.
    stackable = False
    has_header = False
    #: Whether the columns serve only --keep-columns, because a worker gets whole records.
    are_only_kept = False
    #: The number of the first shard that has a record.
    first_shard = 0
    #: The names of the columns that were selected as NAME:text.
    as_text: frozenset[str] = frozenset()
    #: The advice in the error for a missing value.
    nan_advice = "use --allow-nan to pass NaN to a model that takes floats"

    @abstractmethod
    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[Dtype], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        """Read a shard for a model. The columns of each group are joined into one array.

        Args:
            index: The number of the shard.
            size: The number of records in a batch.
            groups: The columns for each of the model's inputs.
            dtypes: The dtype that the model expects for each group.
            kept: The columns to put into each batch's `kept` table.
        """

    @abstractmethod
    def array_batches(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        """Read a shard for a Python worker, as one NumPy array for each column.

        Args:
            index: The number of the shard.
            size: The preferred number of records. A batch may hold several times as many.
            given: The columns to pass to the worker.
            kept: The columns to put into each batch's `kept` table.
        """

    def has_unlisted(self, name: str) -> bool:
        """Return whether a column of this name exists although `descriptions` omits it."""
        return False

    def select(self, selection: str | None, flag: str) -> list[str]:
        """Return the names of the columns that the user selected, and update `as_text`.

        Args:
            selection: Comma-separated names, numbers (from 1) and ranges, such as "id:text,3-5".
            flag: The flag that gave the selection, for error messages.
        """
        all_names = list(self.descriptions)
        selected: list[str] = []
        as_text = set(self.as_text)
        is_open = False
        items = selection.split(",") if selection else []
        for item in map(str.strip, items):
            is_text = item.endswith(_TEXT_SUFFIX) and item not in self.descriptions
            selector = item.removesuffix(_TEXT_SUFFIX) if is_text else item
            positions = _parse_column_range(selector, len(all_names))
            if positions is None:
                names = [self._resolve_name(selector, flag)]
            else:
                names = all_names[positions]
                if selector.endswith("-"):
                    is_open = True
            selected += names
            if is_text:
                as_text.update(names)
        if len(set(selected)) < len(selected):
            raise UsageError(f"{flag} {selection} names a column twice.")
        self.as_text = frozenset(as_text)
        return OpenSelection(selected) if is_open else selected

    def _resolve_name(self, name: str, flag: str) -> str:
        """Return the column that `name` refers to. Slashes around an HDF5 path are optional."""
        for candidate in (name, name.strip("/")):
            if candidate in self.descriptions:
                return candidate
        if self.has_unlisted(name):
            return name
        listing = ", ".join(list(self.descriptions)[:_MAX_NAMES_SHOWN])
        if len(self.descriptions) > _MAX_NAMES_SHOWN:
            listing += ", ..."
        raise UsageError(
            f"{flag} {name}: the columns, numbered 1 to {len(self.descriptions)}, are {listing}."
        )


def _parse_column_range(text: str, column_count: int) -> slice | None:
    """Convert "3", "2-5" or "2-" to a slice of the columns.

    Return None if `text` has another form, or refers to columns that do not exist.
    """
    match = _COLUMN_RANGE.fullmatch(text)
    if not match:
        return None
    first = int(match["first"])
    last = first if match["last"] is None else int(match["last"] or column_count)
    if not 1 <= first <= last <= column_count:
        return None
    return slice(first - 1, last)
