"""--param NAME=VALUE: keyword arguments for a Python worker, kept as words with JSON values."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from gpushard.base import UsageError, console


def read(flag: str, given: Mapping[str, object] | Iterable[str]) -> tuple[str, ...]:
    """The words are sorted and spelled in one way, so that equal parameters are one identity."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [_pair(flag, word) for word in ([given] if isinstance(given, str) else given)]
    names = [name for name, _ in pairs]
    for name in names:
        if not isinstance(name, str) or not name.isidentifier():
            raise UsageError(f"{flag}: {name!r} cannot be the name of a Python argument.")
        if names.count(name) > 1:
            raise UsageError(f"{flag} {name} is given twice.")
    return tuple(sorted(f"{name}={_json(flag, name, value)}" for name, value in pairs))


def values(words: Iterable[str]) -> dict[str, Any]:
    return dict(_pair("--param", word) for word in words)


def _pair(flag: str, word: str) -> tuple[str, Any]:
    name, equals, text = str(word).partition("=")
    if not equals:
        raise UsageError(f"{flag} takes NAME=VALUE, not {console.excerpt(name)}.")
    try:
        return name, json.loads(text, parse_constant=_refuse, parse_float=_finite)
    except (ValueError, RecursionError):
        return name, text


def _refuse(text: str) -> NoReturn:
    raise ValueError(text)  # NaN and Infinity are Python's, not JSON's


def _finite(text: str) -> float:
    return _refuse(text) if abs(float(text)) == float("inf") else float(text)


def _json(flag: str, name: str, value: object) -> str:
    try:
        return json.dumps(_plain(value), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{flag} {name} must be what JSON can hold ({error}). For anything else, give "
            "python= a function that captures it."
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("a key is not text")
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if getattr(value, "shape", None) == ():  # a number of NumPy's
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
