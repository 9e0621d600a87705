"""Build text one whole column at a time, which is far quicker than row by row.

Unless stated otherwise, a column here is a binary Arrow array with a piece of text for each row.
Where a function accepts `bytes` in place of a column, that text is used for every row.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow
from gpushard.formats.arrow import Array, NumpyArray


@cache
def _scalar(text: bytes) -> pa.Scalar:
    return arrow.from_bytes([text])[0]


def _operand(part: Array | bytes) -> Array:
    return _scalar(part) if isinstance(part, bytes) else part


def repeat(text: bytes, row_count: int) -> Array:
    """Return a column that has the same text in every row."""
    return pa.repeat(_scalar(text), row_count)


def from_text(column: Array) -> Array:
    """Convert a column of any text or bytes type to binary."""
    return arrow.decode_dictionary(column).cast(pa.binary())


def from_values(values: Sequence[bytes | None]) -> Array:
    """Return a column of the values, with a null for each None."""
    is_null = np.array([value is None for value in values], bool)
    return arrow.from_bytes([value or b"" for value in values], is_null)


def join(parts: Sequence[Array | bytes], separator: bytes = b"") -> Array:
    """Join the parts within each row. A row is null if any of its parts is null."""
    return pc.binary_join_element_wise(*map(_operand, parts), _scalar(separator))


def join_groups(items: Array, lengths: NumpyArray, separator: bytes) -> Array:
    """Join consecutive items into rows. `lengths` has the number of items for each row."""
    return pc.binary_join(arrow.group_into_lists(items, lengths), _scalar(separator))


def fill_nulls(column: Array, text: bytes) -> Array:
    """Replace each null with `text`."""
    return pc.coalesce(column, _scalar(text)) if column.null_count else column


def where(condition: Array, then: Array | bytes, otherwise: Array | bytes) -> Array:
    """Take each row from `then` or `otherwise`, according to the boolean column `condition`."""
    return pc.if_else(condition, _operand(then), _operand(otherwise))


def with_nulls_of(source: Array, column: Array) -> Array:
    """Return `column` with a null in each row where `source`, which can have any type, is null."""
    if not source.null_count:
        return column
    return pc.if_else(source.is_valid(), column, pa.nulls(len(column), pa.binary()))


def replace_matching(column: Array, pattern: str, change: Callable[[Array], Array]) -> Array:
    """Apply `change` to the rows that match a regular expression, and keep the other rows."""
    matches = pc.match_substring_regex(column, pattern)
    if not matches.true_count:
        return column
    return pc.replace_with_mask(column, matches, change(column.filter(matches)))


def row_wise(change: Callable[[bytes], bytes]) -> Callable[[Array], Array]:
    """Turn a function that changes one row into a function for a column without nulls."""
    return lambda column: arrow.from_bytes(list(map(change, column.to_pylist())))


def to_lines(column: Array) -> bytes:
    """Return the text of a column without nulls, with a line end after each row."""
    if not len(column):
        return b""
    assert not column.null_count
    text = join_groups(column, np.array([len(column)]), b"\n")[0]
    return bytes(text.as_buffer()) + b"\n"
