"""Check the values that the command line and the Python API are given."""

import math
import os
from collections.abc import Iterable, Mapping

from gpushard.base.errors import UsageError

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]


def at_least(minimum: int, **values: object) -> None:
    """Each value is None, or a whole number of at least `minimum`."""
    for name, value in values.items():
        if value is not None and (not isinstance(value, int) or value < minimum):
            raise UsageError(f"{_flag(name)} takes a whole number from {minimum}, not {value!r}.")


def seconds(**values: object) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise UsageError(f"{_flag(name)} takes a number of seconds, not {value!r}.")


def paths(given: Paths | None) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str | os.PathLike):
        return (os.fspath(given),)
    return tuple(os.fspath(path) for path in given)


def text(given: object) -> str | None:
    return None if given is None else str(given)


def comma_list(given: str | int | Iterable[str | int] | None) -> str | None:
    if given is None or isinstance(given, str | int):
        return text(given)
    return ",".join(map(str, given))


def command(given: Iterable[PathLike] | None) -> tuple[str, ...]:
    if isinstance(given, str):
        raise UsageError("The command is run without a shell, so give it as a list of words.")
    return tuple(map(str, given or ()))


def words(flags: Mapping[str, object]) -> list[str]:
    """The command line that gives the API these arguments."""
    found: list[str] = []
    for name, value in flags.items():
        values = value if isinstance(value, tuple) else () if value is None else (value,)
        if name == "command":
            found += ["--", *values] if values else []
        elif isinstance(value, bool):
            found += [_flag(name)] * value
        else:
            found += [f"{_flag(name)}={item}" for item in values]
    return found


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
