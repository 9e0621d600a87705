"""Decide whether a column of a text table holds integers, floats or text, and convert its cells.

`cells` is an Arrow column of bytes unless it is annotated otherwise.
"""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.formats import mixed_columns
from gpushard.formats.arrow import Array, DataType
from gpushard.formats.number_text import parse_exactly
from gpushard.formats.text import MISSING_VALUES, NUMBER

#: Given the position of a row in its batch, describes where that row is in the input.
Locate = Callable[[int], str]

#: A float64 holds every integer up to this value exactly.
MAX_EXACT_INTEGER = 2**53
#: The length of the longest int64, with its sign.
_MAX_INT64_LENGTH = 20
_INTEGER = re.compile(r"[-+]?[0-9]+")
_LEADING_ZERO = re.compile(r"[-+]?0[0-9]")


def infer_type(cells: Sequence[str], *, decimal_comma: bool) -> DataType:
    """Return string, int64 or float64 for a column, judging by some of its cells.

    A column is numeric if at least half of the cells that have a value are numbers, and no number
    looks like an identifier.
    """
    values = [cell.strip() for cell in cells if cell.strip().lower() not in MISSING_VALUES]
    numbers = [value for value in values if NUMBER.fullmatch(value)]
    if not numbers or 2 * len(numbers) < len(values) or any(map(_is_identifier, numbers)):
        return pa.string()
    parsable = (number for number in numbers if _is_number(number, decimal_comma=decimal_comma))
    return pa.int64() if all(map(_INTEGER.fullmatch, parsable)) else pa.float64()


def parse_losslessly(cells: Array, data_type: DataType, locate: Locate) -> Array:
    """Return numbers if every cell would be written back unchanged, and otherwise return text.

    Among numbers, a cell such as NA becomes null in a typed output, and stays NA in CSV or TSV.
    """
    text = _decode(cells, locate)
    if data_type == pa.string():
        return text
    numbers = parse_exactly(text, data_type)
    if numbers is not None:
        return numbers
    is_missing = _is_missing(pc.utf8_trim_whitespace(text))
    text_with_nulls = pc.if_else(is_missing, None, text)
    numbers = parse_exactly(text_with_nulls, data_type)
    typed = text_with_nulls if numbers is None else numbers
    longest_missing = pc.max(pc.binary_length(text.filter(is_missing))).as_py()
    if not longest_missing:  # Any missing values are empty cells, so no spelling must be kept.
        return typed
    return mixed_columns.from_values(text.to_pylist(), typed)


def parse(name: str, cells: Array, data_type: DataType, locate: Locate) -> Array:
    """Parse a column's cells as the type that `infer_type` chose.

    Later cells can contradict the choice of int64. The result is then floats, or text if floats
    would change a value. A cell that is not a number in a column of floats raises InputError.
    """
    text = _decode(cells, locate)
    if data_type == pa.string():
        return text
    if data_type == pa.int64():
        numbers = parse_exactly(text, data_type)
        if numbers is not None:
            return numbers
    trimmed = pc.utf8_trim_whitespace(text)
    trimmed = pc.if_else(_is_missing(trimmed), None, trimmed)
    if data_type == pa.int64():
        values = [value for value in trimmed.to_pylist() if value is not None]
        if not all(map(_is_number, values)):
            return text
        if all(map(_INTEGER.fullmatch, values)):
            return pc.utf8_ltrim(trimmed, "+").cast(data_type)
        integers = filter(_INTEGER.fullmatch, values)
        if any(abs(int(integer)) > MAX_EXACT_INTEGER for integer in integers):
            return text
    try:
        return trimmed.cast(pa.float64())
    except pa.ArrowInvalid:
        raise not_a_number_error(name, text, locate) from None


def check_not_rounded(name: str, cells: Array, locate: Locate) -> None:
    """Reject an integer that a column of floats cannot hold exactly."""
    for row, cell in enumerate(_decode(cells, locate).to_pylist()):
        if cell and _INTEGER.fullmatch(cell.strip()) and Decimal(cell) != Decimal(float(cell)):
            raise InputError(
                f"{locate(row)}: {name} is {excerpt(cell)}, which would be rounded among the "
                f"column's floats. Select it as {name}:text, and parse it in the worker."
            )


def not_a_number_error(name: str, text: Array, locate: Locate) -> InputError:
    """Return the error for the first cell of a numeric column that is not a number."""
    values = [(cell or "").strip() for cell in text.to_pylist()]
    bad_rows = (
        row
        for row, value in enumerate(values)
        if value.lower() not in MISSING_VALUES and not _is_number(value)
    )
    row = next(bad_rows, 0)
    return InputError(
        f"{locate(row)}: {name} is {excerpt(values[row])}, but elsewhere the column holds numbers. "
        f"Correct the value. If the column is text, select it as {name}:text."
    )


def _decode(cells: Array, locate: Locate) -> Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        row = next(row for row, cell in enumerate(cells.to_pylist()) if not _is_utf8(cell))
        raise InputError(
            f"{locate(row)}: the text is not UTF-8. Convert the file, for example with "
            "`iconv -f WINDOWS-1252 -t UTF-8`."
        ) from None


def _is_missing(trimmed_text: Array) -> Array:
    """Return a boolean column that marks the missing values, such as "" and "NA"."""
    return pc.is_in(pc.utf8_lower(trimmed_text), pa.array(sorted(MISSING_VALUES)))


def _is_identifier(number: str) -> bool:
    """Return whether a number has leading zeros, such as 007, or is an integer beyond int64."""
    if _LEADING_ZERO.match(number):
        return True
    if not _INTEGER.fullmatch(number):
        return False
    return len(number) > _MAX_INT64_LENGTH or not -(2**63) <= int(number) < 2**63


def _is_number(value: str, *, decimal_comma: bool = False) -> bool:
    if not value.isascii() or ("," in value and not decimal_comma):
        return False
    return bool(NUMBER.fullmatch(value)) and not _is_identifier(value)


def _is_utf8(cell: bytes) -> bool:
    return cell.decode(errors="ignore").encode() == cell
