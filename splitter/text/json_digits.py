"""Keep the digits of JSON's numbers that a float would round, such as a time in nanoseconds."""

import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property

import pyarrow as pa

from gpushard.formats import mixed_columns
from gpushard.formats.arrow import Array, DataType

_MAY_BE_ROUNDED = re.compile(rb"[0-9.]{17}|[0-9][eE][-+]?[0-9]{3}")
_FLOAT = re.compile(r"[0-9]+(?:\.[0-9]+(?:[eE][-+]?[0-9]{1,9})?|[eE][-+]?[0-9]{1,9})")
_PUNCTUATION = re.compile(r"[\s:,]*")
_DECODER = json.JSONDecoder()


class WrittenValues:
    """The values of a batch's lines, each as the text that it has there."""

    def __init__(self, lines: Sequence[bytes]) -> None:
        self._lines = lines

    def with_all_digits(self, name: str, column: Array) -> Array:
        """Return the parsed column, or a mixed one if parsing has rounded any of its numbers."""
        if not _may_hold_floats(column.type) or not self._texts:
            return column
        texts = [line.get(name) for line in self._texts]
        numbers = [number for text in texts for number in _FLOAT.findall(text or "")]
        if not any(map(_is_rounded, numbers)):
            return column
        overflows = any(math.isinf(float(number)) for number in numbers)
        written = pa.array([None if text == "null" else text for text in texts], pa.string())
        return mixed_columns.of_json(written, None if overflows else mixed_columns.typed(column))

    @cached_property
    def _texts(self) -> list[dict[str, str]]:
        """It is empty if no line has a number that is long enough to be rounded."""
        if not any(map(_MAY_BE_ROUNDED.search, self._lines)):
            return []
        return [_members(line.decode("utf-8-sig", "replace").strip()) for line in self._lines]


def _may_hold_floats(kind: DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    is_own = pa.types.is_floating(kind) or mixed_columns.is_mixed(kind)
    return is_own or any(map(_may_hold_floats, inner))


def _is_rounded(number: str) -> bool:
    shortest = repr(float(number))
    return shortest != number and Decimal(shortest) != Decimal(number)


def _members(line: str) -> dict[str, str]:
    """Return the text of each value of a valid object, or of each item of a valid array."""
    pieces, start = [], 1
    while (found := _PUNCTUATION.match(line, start)) and found.end() < len(line) - 1:
        start = _DECODER.raw_decode(line, found.end())[1]
        pieces.append(line[found.end() : start])
    if line.startswith("["):
        return {f"column_{number}": piece for number, piece in enumerate(pieces, 1)}
    return dict(zip(map(json.loads, pieces[::2]), pieces[1::2], strict=True))
