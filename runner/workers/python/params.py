"""Parse --param, the keyword arguments of a Python worker. Each is stored as "NAME=JSON"."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from gpushard.base import UsageError, console
from gpushard.job import sheet_rows

#: A number as a spreadsheet may write it, but JSON does not: 0,5 or 1,200.5 or 1 200 or 1.200.000.
_LOCAL_NUMBER = re.compile(r"[-+]?\d[\d.]*(?:[,'\s][\d.]+)+|[-+]?\d{1,3}(?:\.\d{3}){2,}")


def read(flag: str, params: Mapping[str, object] | Iterable[str]) -> tuple[str, ...]:
    """Convert a dict, or strings of the form NAME=VALUE, to the stored form.

    The result is sorted and its JSON is normalised, so that equal parameters give equal identities.
    """
    if isinstance(params, Mapping):
        pairs = list(params.items())
    elif isinstance(params, str):
        pairs = [_parse(flag, params)]
    else:
        pairs = [_parse(flag, param) for param in params]
    names = [name for name, _ in pairs]
    for name in names:
        if not isinstance(name, str) or not name.isidentifier():
            raise UsageError(f"{flag}: {name!r} cannot be the name of a Python argument.")
        if names.count(name) > 1:
            raise UsageError(f"{flag} {name} is given twice.")
    return tuple(sorted(f"{name}={_to_json(flag, name, value)}" for name, value in pairs))


def to_keywords(params: Iterable[str]) -> dict[str, object]:
    """Convert the stored form to keyword arguments, apart from those that come from a sheet."""
    return dict(_parse("--param", param) for param in params if not _is_from_sheet(param))


def names_from_sheet(params: Iterable[str]) -> list[str]:
    """Return the names of the parameters whose values have a placeholder such as {sheet.dose}."""
    return [param.partition("=")[0] for param in params if _is_from_sheet(param)]


def sample_keywords(params: Iterable[str], row: sheet_rows.Row | None) -> dict[str, object]:
    """Return the keyword arguments that come from a sample's row of the sheet."""
    pairs = (_parse("--param", param) for param in params if _is_from_sheet(param))
    return {name: _filled_in(value, row) for name, value in pairs}


def check_sheet_types(params: Sequence[str], rows: Sequence[sheet_rows.Row | None]) -> None:
    """Reject a parameter that would be a number for some samples, but text for others."""
    first_numbers: dict[str, object] = {}
    first_texts: dict[str, str] = {}
    for row in rows:
        for name, value in sample_keywords(params, row).items():
            if isinstance(value, str):
                first_texts.setdefault(name, value)
            elif isinstance(value, int | float):
                first_numbers.setdefault(name, value)
    for name, text in first_texts.items():
        if name in first_numbers:
            raise UsageError(
                f"--param {name} would be {first_numbers[name]} for one sample, but the text "
                f"{text!r} for another. Correct the sheet, or add :text to the placeholder to pass "
                "every cell as text."
            )


def _is_from_sheet(param: str) -> bool:
    return sheet_rows.PLACEHOLDER.search(param) is not None


def _filled_in(value: object, row: sheet_rows.Row | None) -> object:
    """Fill in a value at any depth. A lone placeholder's cell is parsed as any --param would be."""
    if isinstance(value, list):
        return [_filled_in(item, row) for item in value]
    if isinstance(value, dict):
        return {sheet_rows.fill_in(key, row): _filled_in(item, row) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    text = sheet_rows.fill_in(value, row)
    match = sheet_rows.PLACEHOLDER.fullmatch(value)
    if not match or match["as_text"]:
        return text
    if _LOCAL_NUMBER.fullmatch(text):
        raise UsageError(
            f"{value} is {text!r} for a sample, which may be a number with a decimal comma or with "
            f"separators. Write it as in 1234.5, or use {value[:-1]}:text}} to pass it as text."
        )
    _, parsed = _parse("--param", f"cell={text}")
    return parsed


def _parse(flag: str, param: str) -> tuple[str, object]:
    """Split NAME=VALUE. The value is parsed as JSON, and stays a string if it is not valid JSON."""
    name, equals, text = str(param).partition("=")
    if not equals:
        raise UsageError(f"{flag} takes NAME=VALUE, not {console.excerpt(name)}.")
    try:
        return name, json.loads(text, parse_constant=_reject_constant, parse_float=_parse_finite)
    except (ValueError, RecursionError):
        return name, text


def _reject_constant(text: str) -> NoReturn:
    """Reject NaN and Infinity, which Python's parser accepts although they are not JSON."""
    raise ValueError(text)


def _parse_finite(text: str) -> float:
    """Parse a float, but reject a number such as 1e999 that overflows to infinity."""
    number = float(text)
    if math.isinf(number):
        raise ValueError(text)
    return number


def _to_json(flag: str, name: str, value: object) -> str:
    try:
        return json.dumps(_to_builtin_types(value), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{flag} {name} must be a value that JSON can hold ({error}). To use any other value, "
            "pass a function that captures the value as python=."
        ) from None


def _to_builtin_types(value: Any) -> object:
    """Convert mappings, tuples, NumPy scalars and paths at any depth to types that JSON has."""
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("a key is not text")
        return {key: _to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_builtin_types, value))
    is_numpy_scalar = getattr(value, "shape", None) == ()
    if is_numpy_scalar:
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
