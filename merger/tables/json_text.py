"""Spell each value of a column as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import UsageError
from gpushard.formats import arrow, mixed_columns
from gpushard.formats.arrow import Array
from gpushard.merger.tables import byte_columns, scalar_text

_WITHIN_OBJECT = 2  # the least depth of an object's values


@dataclass(frozen=True)
class _Place:
    """Where a value lies.

    As every release has done, a float32 is shortened only down to the items of a list, and a time
    has all digits of its unit only at the top. The spellings deeper down are Python's.
    """

    is_strict: bool
    depth: int = 0
    is_for_mixed: bool = False  # whether to spell all as a mixed column has it, at any depth

    def inner(self, least: int = 0) -> "_Place":
        return replace(self, depth=max(least, self.depth + 1))


def of_column(column: Array, *, is_strict: bool) -> Array:
    """Return a binary column, in which nulls stay null.

    JSON has neither NaN nor infinity. If it `is_strict`, NaN is null, as pandas writes it, and
    infinity is refused. Otherwise both are spelled as Python's json module has them.
    """
    return _texts(column, _Place(is_strict))


def as_mixed(column: Array) -> Array:
    """Return any column as a mixed one, which has only its JSON."""
    texts = _texts(column, _Place(is_strict=False, is_for_mixed=True))
    return mixed_columns.of_json(texts.cast(pa.string()))


def objects(names: Sequence[str], columns: Sequence[Array], rows: int) -> Array:
    """Make an object for each row, of columns that are JSON already."""
    if not columns:
        return byte_columns.repeated(b"{}", rows)
    parts: list[Array | bytes] = []
    for name, column in zip(names, columns, strict=True):
        opening = ", " if parts else "{"
        parts.append(f"{opening}{mixed_columns.dumps(name)}: ".encode())
        parts.append(byte_columns.filled(column, b"null"))
    return byte_columns.joined([*parts, b"}"])


def _texts(column: Array, place: _Place) -> Array:
    column = arrow.decoded(column)
    kind = column.type
    if mixed_columns.is_mixed(kind):
        texts = byte_columns.of_text(mixed_columns.json_texts(column))
        if not place.is_strict:
            return texts
        return byte_columns.patched(texts, "NaN|Infinity", byte_columns.each(_without_nan))
    if isinstance(kind, pa.JsonType):
        texts = byte_columns.of_text(column.storage)
        return byte_columns.patched(texts, "", byte_columns.each(_on_one_line))
    if isinstance(kind, pa.FixedShapeTensorType):
        return byte_columns.with_nulls_of(column, _texts(arrow.tensor_axes(column), place))
    if arrow.is_list(kind):
        return _arrays(column, _texts(column.flatten(), place.inner()))
    if pa.types.is_map(kind):
        return _pairs(column, place.inner(_WITHIN_OBJECT))
    if pa.types.is_struct(kind):
        values = [_texts(child, place.inner(_WITHIN_OBJECT)) for child in column.flatten()]
        return byte_columns.with_nulls_of(column, objects(kind.names, values, len(column)))
    if arrow.numpy_only_dtype(kind):
        raise _cannot_hold(f"numbers of the type {arrow.numpy_only_dtype(kind)}", ".h5")
    if isinstance(column, pa.ExtensionArray) and kind != pa.uuid():
        return _texts(column.storage, place)
    return _scalars(column, place)


def _arrays(lists: Array, items: Array) -> Array:
    items = byte_columns.filled(items, b"null")
    inner = byte_columns.joined_items(items, arrow.list_lengths(lists), b", ")
    return byte_columns.with_nulls_of(lists, byte_columns.joined([b"[", inner, b"]"]))


def _pairs(column: Array, place: _Place) -> Array:
    """A map's keys may repeat, and need not be text. So it is an array of pairs."""
    lists = pa.ListArray.from_arrays(column.offsets, column.values)
    keys, items = (_texts(child, place) for child in lists.flatten().flatten())
    items = byte_columns.filled(items, b"null")
    pairs = byte_columns.joined([b"[", keys, b", ", items, b"]"])
    return byte_columns.with_nulls_of(column, _arrays(lists, pairs))


def _scalars(column: Array, place: _Place) -> Array:
    if pa.types.is_boolean(column.type) or pa.types.is_integer(column.type):
        return byte_columns.of_text(column.cast(pa.string()))
    if pa.types.is_floating(column.type):
        shortens = place.is_for_mixed or place.depth < _WITHIN_OBJECT
        column = scalar_text.as_python_floats(column, shortens=shortens)
        texts = scalar_text.of_column(column, times_as_python=False)
        return _finite(texts, column, place)
    texts = scalar_text.of_column(column, times_as_python=place.is_for_mixed or place.depth > 0)
    if not arrow.is_text(column.type) and not arrow.is_text(arrow.text_if_valid(texts).type):
        raise _cannot_hold("bytes that are not text")
    escaped = byte_columns.patched(texts, r'["\\\x00-\x1f]', byte_columns.each(_escaped))
    return byte_columns.joined([b'"', escaped, b'"'])


def _escaped(text: bytes) -> bytes:
    return json.dumps(text.decode(), ensure_ascii=False)[1:-1].encode()


def _finite(texts: Array, floats: Array, place: _Place) -> Array:
    if not pc.is_finite(floats).false_count:
        return texts
    if place.is_strict and pc.is_inf(floats).true_count:
        raise _cannot_hold("infinity")
    texts = pc.replace_substring(texts, "nan", "null" if place.is_strict else "NaN")
    return pc.replace_substring(texts, "inf", "Infinity")


def _without_nan(text: bytes) -> bytes:
    def constant(name: str) -> Any:
        if not math.isnan(float(name)):
            raise _cannot_hold("infinity")
        return None

    return mixed_columns.dumps(json.loads(text, parse_constant=constant)).encode()


def _on_one_line(text: bytes) -> bytes:
    """A line end in valid JSON is only white space. What is not valid stays a string."""
    try:
        json.loads(text.decode())
    except (ValueError, RecursionError):
        return b'"%b"' % _escaped(text)
    return text.replace(b"\n", b" ").replace(b"\r", b" ")


def _cannot_hold(what: str, suffix: str = ".parquet") -> UsageError:
    return UsageError(
        f"The results hold {what}, which JSON cannot. They are kept: merge them into {suffix}."
    )
