"""Spell single values for a text output."""

import numpy as np
import pyarrow as pa

from gpushard.base import UsageError
from gpushard.formats import arrow, number_text
from gpushard.formats.arrow import Array, DataType
from gpushard.merger.tables import byte_columns


def is_spelled_by_python(kind: DataType) -> bool:
    """Whether values of this type are neither text nor numbers, but have one usual spelling."""
    return bool(pa.types.is_temporal(kind) or pa.types.is_decimal(kind) or kind == pa.uuid())


def of_column(column: Array, *, times_as_python: bool) -> Array:
    """Return a column of single values as binary. Nulls stay null.

    Arrow spells a time with all digits of its unit, and Python leaves out a fraction that is 0.
    """
    column = arrow.decoded(column)
    kind = column.type
    if pa.types.is_null(kind):
        return pa.nulls(len(column), pa.binary())
    if arrow.is_text(kind) or arrow.is_bytes(kind):
        return byte_columns.of_text(column)
    if arrow.is_number(kind) or arrow.numpy_only_dtype(kind):
        return byte_columns.of_text(number_text.spelled(column))
    is_time = pa.types.is_timestamp(kind) or pa.types.is_time(kind) or pa.types.is_date(kind)
    if is_time and not times_as_python:
        return byte_columns.of_text(column.cast(pa.string()))
    if is_spelled_by_python(kind):
        return _as_python(column)
    if isinstance(column, pa.ExtensionArray):
        return of_column(column.storage, times_as_python=times_as_python)
    raise UsageError(
        f"The results hold values of the type {kind}, which have no form as text. They are kept: "
        "merge them into .parquet."
    )


def as_python_floats(column: Array, *, shortens: bool) -> Array:
    """Convert narrow floats to Python's. If it `shortens`, a float32 of 0.1 is still 0.1."""
    if column.type == pa.float32() and shortens:
        return column.cast(pa.string()).cast(pa.float64())
    return column.cast(pa.float64()) if pa.types.is_floating(column.type) else column


def encoded(text: str) -> bytes:
    """Encode text. A file's name may have bytes that are not UTF-8, and those are restored."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise UsageError(
            "The results hold half of a surrogate pair, which UTF-8 cannot. They are kept: merge "
            "them into .jsonl or .parquet."
        ) from None


def _as_python(column: Array) -> Array:
    """Python's times end at microseconds and at the year 9999. Others are spelled by a library."""
    try:
        return _spelled_each(_in_microseconds(column))
    except (ValueError, OverflowError):
        pass
    words = []
    for row in range(len(column)):
        value = column[row : row + 1]
        try:
            words.append(_spelled_each(_in_microseconds(value)))
        except (ValueError, OverflowError):
            words.append(_in_full(value))
    return pa.concat_arrays(words)


def _spelled_each(column: Array) -> Array:
    values = column.to_pylist()
    return byte_columns.of_values([None if one is None else str(one).encode() for one in values])


def _in_full(value: Array) -> Array:
    if pa.types.is_duration(value.type):
        return arrow.of_bytes([str(np.timedelta64(value[0].value, value.type.unit)).encode()])
    return byte_columns.of_text(value.cast(pa.string()))


def _in_microseconds(column: Array) -> Array:
    kind = column.type
    if getattr(kind, "unit", None) != "ns":
        return column
    if pa.types.is_timestamp(kind):
        return column.cast(pa.timestamp("us", kind.tz))
    return column.cast(pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us"))
