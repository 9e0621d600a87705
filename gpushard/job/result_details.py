"""The kinds of result, and the part of a receipt (`details`) that depends on the kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from gpushard.base.json_types import JsonObject
from gpushard.job.json_fields import JsonFields


class ResultKind(StrEnum):
    """The form in which a result is stored.

    If a command writes a file of a known format, the kind is the name of that format instead.
    """

    TEXT = "text"
    BYTES = "bytes"
    TILE = "tile"
    FOLDER = "folder"
    RECORDS = "records"  # A folder with one result for each record. See `RecordDetails`.
    ARROW = "arrow streams"  # Any result of a loaded worker that is not plain lines.
    # Only releases before job format 5 wrote the next three kinds.
    ARRAYS = "arrays"
    CELLS = "cells"
    TABLE = "table"


class TableForm(StrEnum):
    """The kind of value that a loaded worker returned for its records."""

    NULLS = "nulls"  # Only None.
    LINES = "lines"  # For each record a str, bytes or None.
    ROWS = "rows"  # Single values or tuples, possibly mixed with lines.
    COLUMNS = "columns"  # Arrays, dicts or tables.
    CALLS = "calls"  # The ten columns of deepsignal's calls.
    FILES = "files"  # With --files: the name and the content of each file.

    def joined(self, other: "TableForm") -> "TableForm | None":
        """Return the form of two results together, or None if the results cannot be joined."""
        if self is other or other is TableForm.NULLS:
            return self
        if self is TableForm.NULLS:
            return other
        if {self, other} == {TableForm.LINES, TableForm.ROWS}:
            return TableForm.ROWS
        return None


@dataclass(frozen=True)
class ResultDetails(JsonFields):
    """The base class of all result details. A result that has no details uses this class itself."""


@dataclass(frozen=True)
class OrderDetails(ResultDetails):
    """The details of a SAM or BAM result."""

    order: JsonObject  # The sort order that the records were found to have. See formats/sam.py.


@dataclass(frozen=True)
class TileResultDetails(ResultDetails):
    """The details of a tile's result."""

    #: For each axis, the size of the result relative to the tile, as a numerator and a denominator.
    #: Empty if the result has the size of the tile.
    scale: Sequence[Sequence[int]] = ()
    #: Whether the tile's core is exact, so that blending with other tiles could only make it worse.
    exact: bool = False


@dataclass(frozen=True)
class RecordDetails(ResultDetails):
    """The details of a result from a command that ran once for each record."""

    records: Sequence[JsonObject]  # For each record: the `Outcome`, the size and the checksum.


@dataclass(frozen=True)
class CellDetails(ResultDetails):
    """The details of a result in the legacy form of cells."""

    #: The type name of each item in a row, or None if there are no rows.
    items: Sequence[str] | None
    #: Whether the rows differ in length. If so, `items` has a single type for all values.
    ragged: bool

    @property
    def are_lines(self) -> bool:
        """Whether each row is a single line of text."""
        return list(self.items or ()) == ["line"]


@dataclass(frozen=True)
class ArrowDetails(ResultDetails):
    """The details of a result that is stored as Arrow streams."""

    #: The value of a `TableForm`.
    form: str
    #: The location in the input of the first record whose result has several lines, or "". A text
    #: output would turn such a result into several records. The field's name is saved in receipts.
    several_lines: str = ""
    #: Warnings about the results, to be shown to the user.
    warnings: Sequence[str] = ()

    @classmethod
    def from_json(cls, saved: JsonObject) -> Self:
        return super().from_json(saved | {"warnings": tuple(saved.get("warnings", ()))})


_BY_KIND: Mapping[str, type[ResultDetails]] = {
    ResultKind.ARROW: ArrowDetails,
    ResultKind.TILE: TileResultDetails,
    ResultKind.RECORDS: RecordDetails,
    ResultKind.CELLS: CellDetails,
}


def from_json(kind: str, saved: JsonObject) -> ResultDetails:
    """Rebuild a receipt's details, using the class that belongs to the result's kind."""
    if kind in _BY_KIND:
        return _BY_KIND[kind].from_json(saved)
    if "order" in saved:
        return OrderDetails.from_json(saved)
    return ResultDetails.from_json(saved)
