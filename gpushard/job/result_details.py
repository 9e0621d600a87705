"""The kinds of result, and what a receipt holds under `details` for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from gpushard.job.json_fields import Json, JsonFields


class ResultKind(StrEnum):
    """What a result is. A command's file of a known format has that format's name instead."""

    TEXT = "text"
    BYTES = "bytes"
    TILE = "tile"
    FOLDER = "folder"
    RECORDS = "records"  # a folder with a result for each record, which its details describe
    ARROW = "arrow streams"  # a loaded worker's result that is not plain lines
    # Only releases before format 5 wrote these three.
    ARRAYS = "arrays"
    CELLS = "cells"
    TABLE = "table"


class TableForm(StrEnum):
    """What a loaded worker gave for its records."""

    NULLS = "nulls"  # only None
    LINES = "lines"  # a str or bytes, or None
    ROWS = "rows"  # values or tuples, with or without lines among them
    COLUMNS = "columns"  # arrays, dicts or tables
    CALLS = "calls"  # deepsignal's ten columns

    def joined(self, other: "TableForm") -> "TableForm | None":
        """Return the form of both results together, or None if they cannot be joined."""
        if self is other or other is TableForm.NULLS:
            return self
        if self is TableForm.NULLS:
            return other
        if {self, other} == {TableForm.LINES, TableForm.ROWS}:
            return TableForm.ROWS
        return None


@dataclass(frozen=True)
class ResultDetails(JsonFields):
    """The base of the details of every kind. It is used itself where there is nothing to say."""


@dataclass(frozen=True)
class OrderDetails(ResultDetails):
    """For SAM and BAM: the order that the records are in. See `sam.survey_spots`."""

    order: Mapping[str, Any]


@dataclass(frozen=True)
class TileResultDetails(ResultDetails):
    scale: Sequence[Sequence[int]] = ()  # if it differs in size from its tile: a fraction an axis
    exact: bool = False  # whether its core is exact, so that blending could only spoil it


@dataclass(frozen=True)
class RecordDetails(ResultDetails):
    """For a command that ran once for each record: each run's `Outcome`, size and checksum."""

    records: Sequence[Json]


@dataclass(frozen=True)
class CellDetails(ResultDetails):
    items: Sequence[str] | None  # the name of the type of each item of a row; None without rows
    ragged: bool  # whether rows differ in length, so that `items` has one type for all values

    @property
    def are_lines(self) -> bool:
        return list(self.items or ()) == ["line"]


@dataclass(frozen=True)
class ArrowDetails(ResultDetails):
    form: str  # a TableForm
    several_lines: str = ""  # the first record whose result a text output cannot hold as one record
    warnings: Sequence[str] = ()

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        return super().from_json(saved | {"warnings": tuple(saved.get("warnings", ()))})


_BY_KIND: dict[str, type[ResultDetails]] = {
    ResultKind.ARROW: ArrowDetails,
    ResultKind.TILE: TileResultDetails,
    ResultKind.RECORDS: RecordDetails,
    ResultKind.CELLS: CellDetails,
}


def from_json(kind: str, saved: Json) -> ResultDetails:
    """Return the details of a result of that kind."""
    if kind in _BY_KIND:
        return _BY_KIND[kind].from_json(saved)
    if "order" in saved:
        return OrderDetails.from_json(saved)
    return ResultDetails.from_json(saved)
