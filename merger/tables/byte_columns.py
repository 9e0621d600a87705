"""Build text a column at a time. Each column here is binary, with a piece of text for each row."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow
from gpushard.formats.arrow import Array, NumpyArray


@cache
def _scalar(text: bytes) -> pa.Scalar:
    return arrow.of_bytes([text])[0]


def _operand(part: Array | bytes) -> Array:
    return _scalar(part) if isinstance(part, bytes) else part


def repeated(text: bytes, rows: int) -> Array:
    return pa.repeat(_scalar(text), rows)


def of_text(column: Array) -> Array:
    """Convert a column of any type of text or bytes."""
    return arrow.decoded(column).cast(pa.binary())


def of_values(values: Sequence[bytes | None]) -> Array:
    is_null = np.array([value is None for value in values], bool)
    return arrow.of_bytes([value or b"" for value in values], is_null)


def joined(parts: Sequence[Array | bytes], separator: bytes = b"") -> Array:
    """Join each row's parts. A row is null if any of its parts is."""
    return pc.binary_join_element_wise(*map(_operand, parts), _scalar(separator))


def joined_items(items: Array, lengths: NumpyArray, separator: bytes) -> Array:
    """Join so many consecutive items for each row."""
    return pc.binary_join(arrow.as_lists(items, lengths), _scalar(separator))


def filled(column: Array, text: bytes) -> Array:
    return pc.coalesce(column, _scalar(text)) if column.null_count else column


def where(condition: Array, then: Array | bytes, otherwise: Array | bytes) -> Array:
    return pc.if_else(condition, _operand(then), _operand(otherwise))


def with_nulls_of(source: Array, column: Array) -> Array:
    if not source.null_count:
        return column
    return pc.if_else(source.is_valid(), column, pa.nulls(len(column), pa.binary()))


def patched(column: Array, pattern: str, change: Callable[[Array], Array]) -> Array:
    """Replace the rows that match a regular expression with what `change` makes of them."""
    matches = pc.match_substring_regex(column, pattern)
    if not matches.true_count:
        return column
    return pc.replace_with_mask(column, matches, change(column.filter(matches)))


def each(change: Callable[[bytes], bytes]) -> Callable[[Array], Array]:
    """Return a function that changes a column without nulls, a row at a time."""
    return lambda column: arrow.of_bytes(list(map(change, column.to_pylist())))


def as_lines(column: Array) -> bytes:
    """Return the rows of a column without nulls, each with a line end."""
    if not len(column):
        return b""
    assert not column.null_count
    text = joined_items(column, np.array([len(column)]), b"\n")[0]
    return bytes(text.as_buffer()) + b"\n"
