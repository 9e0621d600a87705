"""Rows of cells: how a Python worker's tuples are kept as a result, and how a cell is quoted.

A row is a line, with tabs between its items. An item that is itself a sequence has `INNER` between
its values. Each value is its `str`, unless that would be misread: then it is `ESCAPE` and its JSON.
So most results need only their `INNER` replaced to be TSV. The receipt has the items' types.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

INNER, ESCAPE = "\x1f", "\0"
NULL, NO_VALUES, NO_ROW = f"{ESCAPE}null", f"{ESCAPE}[]", f"{ESCAPE}{{}}"
LIST = "list of "
_SPECIAL = re.compile('[\t\n\r\x1f\0]|^"')


@dataclass(frozen=True)
class Types:
    """The type of each of the rows' items: null, bool, int, float32, float, str, line or list."""

    items: Sequence[str] | None = None  # None until there is a row
    ragged: bool = False  # the rows differ in length, so `items` has one type for all their values

    def joined(self, other: "Types") -> "Types":
        if other.items is None or self.items is None or other == self:
            return other if self.items is None else self
        if self.ragged or other.ragged or len(self.items) != len(other.items):
            kind = "null"
            for item in (*self.items, *other.items):
                kind = wider(kind, item.removeprefix(LIST))
            return Types([kind], ragged=True)
        return Types(list(map(wider, self.items, other.items)))


#: The types of rows that are lines. Only where there are tuples too are they cut at their tabs.
LINES = Types(["line"], ragged=True)


def wider(one: str, other: str) -> str:
    """The type that holds the values of both."""
    if one.startswith(LIST) or other.startswith(LIST):
        return LIST + wider(one.removeprefix(LIST), other.removeprefix(LIST))
    if one == other or "null" in (one, other):
        return other if one == "null" else one
    return "float" if {one, other} <= {"int", "float32", "float"} else "str"


def escaped(text: str) -> str:
    return ESCAPE + json.dumps(text) if _SPECIAL.search(text) else text


def values(item: str) -> list[str | None]:
    """The values of one item of a line. None is a missing one."""
    if item == NO_VALUES:
        return []
    words = item.split(INNER)
    return [
        json.loads(word[1:]) if word == NULL or word[:2] == ESCAPE + '"' else word for word in words
    ]


def quoted(cell: bytes, delimiter: bytes) -> bytes:
    """A cell as CSV and TSV readers need it. In TSV, only a quote at its start must be guarded."""
    quote = cell.startswith(b'"') if delimiter == b"\t" else b'"' in cell
    special = quote or delimiter in cell or b"\n" in cell or b"\r" in cell
    return b'"%b"' % cell.replace(b'"', b'""') if special else cell
