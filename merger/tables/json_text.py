"""Format each value of a column as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import UsageError
from gpushard.formats import arrow, mixed_columns
from gpushard.formats.arrow import Array
from gpushard.merger.tables import byte_columns, scalar_text

#: The values of an object or a map always count as being at least this deep.
_OBJECT_DEPTH = 2
#: The characters that must be escaped in a JSON string.
_NEEDS_ESCAPE = r'["\\\x00-\x1f]'


@dataclass(frozen=True)
class _JsonStyle:
    """How to format the values at one level of nesting.

    The depth affects two types, because the output must match that of earlier releases. A float32
    is shortened only at the top level and directly within a list. A time has all the digits of its
    unit only at the top level. Deeper down, both are formatted as Python would format them.
    """

    #: See `format_column`.
    is_strict: bool
    depth: int = 0
    #: Whether to ignore the depth, and format every value as a mixed column stores it.
    is_for_mixed: bool = False

    def nested(self, min_depth: int = 0) -> "_JsonStyle":
        """Return the style for the values one level further down."""
        return replace(self, depth=max(min_depth, self.depth + 1))


def format_column(column: Array, *, is_strict: bool) -> Array:
    """Return a binary column with the JSON of each value. Nulls stay null.

    JSON has neither NaN nor infinity. With `is_strict`, NaN becomes null, as in pandas, and
    infinity raises UsageError. Otherwise both are written as Python's json module writes them.
    """
    return _format(column, _JsonStyle(is_strict=is_strict))


def as_mixed(column: Array) -> Array:
    """Convert any column to a mixed column that holds only the JSON of each value."""
    texts = _format(column, _JsonStyle(is_strict=False, is_for_mixed=True))
    return mixed_columns.from_json(texts.cast(pa.string()))


def format_objects(names: Sequence[str], columns: Sequence[Array], row_count: int) -> Array:
    """Return a JSON object for each row. The columns must already be formatted as JSON."""
    if not columns:
        return byte_columns.repeat(b"{}", row_count)
    parts: list[Array | bytes] = []
    for name, column in zip(names, columns, strict=True):
        prefix = ", " if parts else "{"
        parts.append(f"{prefix}{mixed_columns.dumps(name)}: ".encode())
        parts.append(byte_columns.fill_nulls(column, b"null"))
    return byte_columns.join([*parts, b"}"])


def _format(column: Array, style: _JsonStyle) -> Array:
    column = arrow.decode_dictionary(column)
    data_type = column.type
    if mixed_columns.is_mixed(data_type):
        texts = byte_columns.from_text(mixed_columns.json_texts(column))
        if not style.is_strict:
            return texts
        make_strict = byte_columns.row_wise(_make_strict)
        return byte_columns.replace_matching(texts, "NaN|Infinity", make_strict)
    if isinstance(data_type, pa.JsonType):
        texts = byte_columns.from_text(column.storage)
        # The empty pattern matches every row that is not null.
        return byte_columns.replace_matching(texts, "", byte_columns.row_wise(_on_one_line))
    if isinstance(data_type, pa.FixedShapeTensorType):
        return byte_columns.with_nulls_of(column, _format(arrow.tensor_to_lists(column), style))
    if arrow.is_list(data_type):
        return _format_lists(column, _format(column.flatten(), style.nested()))
    if pa.types.is_map(data_type):
        return _format_maps(column, style.nested(_OBJECT_DEPTH))
    if pa.types.is_struct(data_type):
        values = [_format(child, style.nested(_OBJECT_DEPTH)) for child in column.flatten()]
        objects = format_objects(data_type.names, values, len(column))
        return byte_columns.with_nulls_of(column, objects)
    if dtype := arrow.numpy_only_dtype(data_type):
        raise _unsupported_error(f"numbers of the type {dtype}", ".h5")
    if isinstance(column, pa.ExtensionArray) and data_type != pa.uuid():
        return _format(column.storage, style)
    return _format_scalars(column, style)


def _format_lists(lists: Array, formatted_items: Array) -> Array:
    """Return a JSON array for each list, given the JSON of the items of all lists."""
    items = byte_columns.fill_nulls(formatted_items, b"null")
    contents = byte_columns.join_groups(items, arrow.list_lengths(lists), b", ")
    return byte_columns.with_nulls_of(lists, byte_columns.join([b"[", contents, b"]"]))


def _format_maps(column: Array, style: _JsonStyle) -> Array:
    """Format each map as an array of pairs, because its keys may repeat and need not be text."""
    lists_of_entries = pa.ListArray.from_arrays(column.offsets, column.values)
    entries = lists_of_entries.flatten()
    keys, values = (_format(child, style) for child in entries.flatten())
    pairs = byte_columns.join([b"[", keys, b", ", byte_columns.fill_nulls(values, b"null"), b"]"])
    return byte_columns.with_nulls_of(column, _format_lists(lists_of_entries, pairs))


def _format_scalars(column: Array, style: _JsonStyle) -> Array:
    if pa.types.is_boolean(column.type) or pa.types.is_integer(column.type):
        return byte_columns.from_text(column.cast(pa.string()))
    if pa.types.is_floating(column.type):
        return _format_floats(column, style)
    times_as_python = style.is_for_mixed or style.depth > 0
    texts = scalar_text.format_column(column, times_as_python=times_as_python)
    if not arrow.is_text(column.type) and not arrow.is_text(arrow.text_if_valid(texts).type):
        raise _unsupported_error("bytes that are not text")
    escaped = byte_columns.replace_matching(texts, _NEEDS_ESCAPE, byte_columns.row_wise(_escape))
    return byte_columns.join([b'"', escaped, b'"'])


def _format_floats(column: Array, style: _JsonStyle) -> Array:
    shorten = style.is_for_mixed or style.depth < _OBJECT_DEPTH
    floats = scalar_text.as_python_floats(column, shorten=shorten)
    texts = scalar_text.format_column(floats, times_as_python=False)
    if pc.is_finite(floats).false_count == 0:
        return texts
    if style.is_strict and pc.is_inf(floats).true_count:
        raise _unsupported_error("infinity")
    texts = pc.replace_substring(texts, "nan", "null" if style.is_strict else "NaN")
    return pc.replace_substring(texts, "inf", "Infinity")


def _escape(text: bytes) -> bytes:
    """Escape text for a JSON string, without adding the quotes around it."""
    return json.dumps(text.decode(), ensure_ascii=False)[1:-1].encode()


def _make_strict(text: bytes) -> bytes:
    """Rewrite JSON with null in place of NaN. Raise UsageError for infinity."""

    def parse_constant(name: str) -> None:
        if not math.isnan(float(name)):
            raise _unsupported_error("infinity")

    return mixed_columns.dumps(json.loads(text, parse_constant=parse_constant)).encode()


def _on_one_line(text: bytes) -> bytes:
    """Replace the line ends in valid JSON with spaces. Turn invalid JSON into a JSON string."""
    try:
        json.loads(text.decode())
    except (ValueError, RecursionError):
        return b'"%b"' % _escape(text)
    return text.replace(b"\n", b" ").replace(b"\r", b" ")


def _unsupported_error(values: str, better_suffix: str = ".parquet") -> UsageError:
    return UsageError(
        f"The results contain {values}, which JSON cannot represent. The results are kept: merge "
        f"them into {better_suffix}."
    )
