"""Format values that are not nested, such as numbers and times, for a text output."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from gpushard.base import UsageError
from gpushard.formats import arrow, number_text
from gpushard.formats.arrow import Array, DataType
from gpushard.merger.tables import byte_columns


def is_formatted_by_python(data_type: DataType) -> bool:
    """Return whether values of this type are formatted with `str`: times, decimals and UUIDs."""
    return bool(
        pa.types.is_temporal(data_type) or pa.types.is_decimal(data_type) or data_type == pa.uuid()
    )


def format_column(column: Array, *, times_as_python: bool) -> Array:
    """Return a binary column with the text of each value. Nulls stay null.

    By default a time has all the digits of its unit, as Arrow formats it. With `times_as_python`, a
    fraction of a second that is 0 is left out.
    """
    column = arrow.decode_dictionary(column)
    data_type = column.type
    if pa.types.is_null(data_type):
        return pa.nulls(len(column), pa.binary())
    if arrow.is_text(data_type) or arrow.is_bytes(data_type):
        return byte_columns.from_text(column)
    if arrow.is_number(data_type) or arrow.numpy_only_dtype(data_type):
        return byte_columns.from_text(number_text.format_numbers(column))
    if _is_date_or_time(data_type) and not times_as_python:
        return byte_columns.from_text(column.cast(pa.string()))
    if is_formatted_by_python(data_type):
        return _format_like_python(column)
    if isinstance(column, pa.ExtensionArray):
        return format_column(column.storage, times_as_python=times_as_python)
    raise UsageError(
        f"The results contain values of the type {data_type}, which cannot be written as text. The "
        "results are kept: merge them into .parquet."
    )


def as_python_floats(column: Array, *, shorten: bool) -> Array:
    """Convert a column of floats to float64, and return any other column unchanged.

    With `shorten`, the float32 0.1 becomes 0.1, and not 0.10000000149011612.
    """
    if column.type == pa.float32() and shorten:
        return column.cast(pa.string()).cast(pa.float64())
    return column.cast(pa.float64()) if pa.types.is_floating(column.type) else column


def encode(text: str) -> bytes:
    """Encode text as UTF-8. Bytes in a file's name that were not valid UTF-8 are restored."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise UsageError(
            "The results contain half of a surrogate pair, which UTF-8 cannot encode. The results "
            "are kept: merge them into .jsonl or .parquet."
        ) from None


def _is_date_or_time(data_type: DataType) -> bool:
    return bool(
        pa.types.is_timestamp(data_type)
        or pa.types.is_time(data_type)
        or pa.types.is_date(data_type)
    )


def _format_like_python(column: Array) -> Array:
    """Format each value with `str`, or with Arrow or NumPy if Python cannot hold the value.

    Python's times have no nanoseconds, and end with the year 9999.
    """
    with suppress(ValueError, OverflowError):
        return _format_with_str(column)
    texts = []
    for row in range(len(column)):
        single_value = column[row : row + 1]
        try:
            texts.append(_format_with_str(single_value))
        except (ValueError, OverflowError):
            texts.append(_format_with_library(single_value))
    return pa.concat_arrays(texts)


def _format_with_str(column: Array) -> Array:
    values = _without_nanoseconds(column).to_pylist()
    return byte_columns.from_values(
        [None if value is None else str(value).encode() for value in values]
    )


def _format_with_library(single_value: Array) -> Array:
    if pa.types.is_duration(single_value.type):
        duration = np.timedelta64(single_value[0].value, single_value.type.unit)
        return arrow.from_bytes([str(duration).encode()])
    return byte_columns.from_text(single_value.cast(pa.string()))


def _without_nanoseconds(column: Array) -> Array:
    """Cast a column in nanoseconds to microseconds. Raise ValueError if that loses digits."""
    data_type = column.type
    if getattr(data_type, "unit", None) != "ns":
        return column
    if pa.types.is_timestamp(data_type):
        return column.cast(pa.timestamp("us", data_type.tz))
    if pa.types.is_duration(data_type):
        return column.cast(pa.duration("us"))
    return column.cast(pa.time64("us"))
