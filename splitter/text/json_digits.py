"""Keep all digits of JSON numbers that a float would round, such as a time with nanoseconds."""

import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property

import pyarrow as pa

from gpushard.formats import mixed_columns
from gpushard.formats.arrow import Array, DataType

#: A quick test for a number that may be rounded: 17 digits or points, or a three-digit exponent.
_MAY_BE_ROUNDED = re.compile(rb"[0-9.]{17}|[0-9][eE][-+]?[0-9]{3}")
#: An unsigned number that has a fraction or an exponent, such as 1.5, 1.5e-3 or 2e10.
_FLOAT = re.compile(r"[0-9]+(?:\.[0-9]+(?:[eE][-+]?[0-9]{1,9})?|[eE][-+]?[0-9]{1,9})")
#: What lies between the keys and values of an object, or between the items of an array.
_SEPARATOR = re.compile(r"[\s:,]*")
_DECODER = json.JSONDecoder()


class WrittenValues:
    """The original JSON text of each value in a batch of lines."""

    def __init__(self, lines: Sequence[bytes]) -> None:
        self._lines = lines

    def with_all_digits(self, name: str, column: Array) -> Array:
        """Return `column`, or a mixed column of the original text if any number was rounded."""
        if not _may_hold_floats(column.type) or not self._texts_by_line:
            return column
        texts = [line.get(name) for line in self._texts_by_line]
        numbers = [number for text in texts for number in _FLOAT.findall(text or "")]
        if not any(map(_is_rounded, numbers)):
            return column
        overflows = any(math.isinf(float(number)) for number in numbers)
        written = pa.array([None if text == "null" else text for text in texts], pa.string())
        return mixed_columns.from_json(
            written, None if overflows else mixed_columns.typed_values(column)
        )

    @cached_property
    def _texts_by_line(self) -> list[dict[str, str]]:
        """Each line's values as text. The list is empty if no number is long enough to round."""
        if not any(map(_MAY_BE_ROUNDED.search, self._lines)):
            return []
        return [_value_texts(line.decode("utf-8-sig", "replace").strip()) for line in self._lines]


def _may_hold_floats(data_type: DataType) -> bool:
    if pa.types.is_floating(data_type) or mixed_columns.is_mixed(data_type):
        return True
    nested_types = (data_type.field(number).type for number in range(data_type.num_fields))
    return any(map(_may_hold_floats, nested_types))


def _is_rounded(number: str) -> bool:
    """Return whether parsing the number as a float and printing it would change its value."""
    printed = repr(float(number))
    return printed != number and Decimal(printed) != Decimal(number)


def _value_texts(line: str) -> dict[str, str]:
    """Map each column of a valid JSON object or array to the original text of its value."""
    pieces = []
    position = 1  # Start after the opening bracket.
    closing_bracket = len(line) - 1
    while separator := _SEPARATOR.match(line, position):
        start = separator.end()
        if start >= closing_bracket:
            break
        _, position = _DECODER.raw_decode(line, start)
        pieces.append(line[start:position])
    if line.startswith("["):
        return {f"column_{number}": piece for number, piece in enumerate(pieces, 1)}
    keys = map(json.loads, pieces[::2])
    return dict(zip(keys, pieces[1::2], strict=True))
