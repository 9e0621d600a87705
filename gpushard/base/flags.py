"""Declare a flag once, as a field of a frozen dataclass.

Such a dataclass is called a group of options. The command line, a worker's identity, its saved
settings and the scripts for Slurm are all derived from these fields.
"""

import math
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, ClassVar, Literal, TypeVar

from gpushard.base.errors import UsageError

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

#: How the flag is spelled whose words end the command line.
REST = "--"


@dataclass(frozen=True)
class Options:
    """The base of every group of options."""

    heading: ClassVar[str]  # under which --help lists them


Group = TypeVar("Group", bound=Options)


@dataclass(frozen=True)
class Value:
    """A kind of value. `read` gets a flag's spelling and value, and checks and converts it."""

    metavar: str
    read: Callable[[str, Any], Any] = lambda flag, given: text(flag, given)
    word_type: type = str  # what the command line makes of each word
    repeated: bool = False
    names_files: bool = False  # whose content, not their name, decides a worker's results


@dataclass(frozen=True)
class Flag:
    """What `flag` recorded about a field."""

    value: Value
    help: str
    also: tuple[str, ...]
    changes_results: bool
    submit: str
    usual: object
    harmless: object
    called: str
    name: str = ""
    default: Any = None

    @property
    def spelled(self) -> str:
        return REST if REST in self.also else spelling(self.called or self.name)


_DECLARED: dict[type, list[Flag]] = {}  # a cache, as workers ask for each shard


def flag(
    value: Value,
    help: str,
    *,
    default: Any = None,
    also: tuple[str, ...] = (),
    changes_results: bool = True,
    submit: Literal["passed on", "applied", "not offered"] = "passed on",
    usual: object = None,
    harmless: object = "",
    called: str = "",
) -> Any:
    """Declare a field to be a flag. Saying nothing is safe: it is then watched and passed on.

    It is spelled as it is `called`, or else as the field is, and `also` has further spellings.
    `submit` says whether that command passes the flag on to its jobs, applies it itself, or does
    not offer it.

    A worker's flag that `changes_results` is part of its identity, unless it has its `usual` value.
    A merge's makes another output from the same results. A kind of worker that has no use for a
    flag refuses every value but the `harmless` one.
    """
    declared = Flag(value, help, also, changes_results, submit, usual, harmless, called)
    default = False if value is SWITCH else default
    return field(default=default, metadata={"flag": declared})


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared(group: type[Options]) -> list[Flag]:
    if group not in _DECLARED:
        _DECLARED[group] = [
            replace(one.metadata["flag"], name=one.name, default=one.default)
            for one in fields(group)
            if "flag" in one.metadata
        ]
    return _DECLARED[group]


def build(group: type[Group], keywords: Mapping[str, Any]) -> Group:
    """Make a group from those of the keywords that are its own. None stands for the default."""
    values = {
        one.name: one.value.read(one.spelled, keywords[one.name])
        for one in declared(group)
        if keywords.get(one.name) is not None
    }
    return group(**{name: value for name, value in values.items() if value not in (None, ())})


def given(*groups: Options) -> Iterator[tuple[Flag, Any]]:
    """The flags that differ from their defaults, with their values."""
    for group in groups:
        for one in declared(type(group)):
            if getattr(group, one.name) != one.default:
                yield one, getattr(group, one.name)


def foreign(groups: Iterable[Options], own: Container[type[Options]]) -> tuple[Flag, type] | None:
    """A flag that was given outside the `own` groups, and the group that it belongs to."""
    for group in groups:
        for one, value in () if type(group) in own else given(group):
            if value != one.harmless:
                return one, type(group)
    return None


def passed_on(*groups: Options) -> list[str]:
    """The words that give a submitted job these options."""
    words, rest = [], []
    for one, value in given(*groups):
        if one.submit != "passed on":
            continue
        if one.spelled == REST:
            rest = [REST, *value]
        elif isinstance(value, bool):
            words.append(one.spelled if value else spelling(f"no_{one.name}"))
        else:
            items = value if one.value.repeated else [_commas(one.spelled, value)]
            words += [f"{one.spelled}={item}" for item in items]
    return words + rest


def paths(given: Paths) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str | os.PathLike) else given
    return tuple(os.fspath(path) for path in listed)


def number(least: int) -> Value:
    def read(flag: str, given: object) -> int:
        if not isinstance(given, int) or given < least:
            raise UsageError(f"{flag} takes a whole number from {least}, not {given!r}.")
        return given

    return Value("N", read, int)


def choice(metavar: str, *choices: str) -> Value:
    def read(flag: str, given: object) -> object:
        if given is not False and given not in choices:
            raise UsageError(f"{flag} takes {', '.join(choices)}, not {given!r}.")
        return given or None

    return Value(metavar, read)


def several(metavar: str, *, names_files: bool = False) -> Value:
    """For a flag that can be repeated."""
    return Value(metavar, lambda _, given: paths(given), repeated=True, names_files=names_files)


def absolute(metavar: str) -> Value:
    """For a path that must keep its meaning in another directory."""
    return Value(metavar, lambda _, given: os.path.abspath(given) if given else None)


def text(flag: str, given: object) -> str | None:
    if isinstance(given, os.PathLike):
        return str(os.fspath(given))
    if given is True or not isinstance(given, str | int | Integral):
        raise UsageError(f"{flag} takes one name or word, not {given!r}.")
    return None if given is False else str(given)


def _commas(_flag: str, given: object) -> str:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return str(given)
    return ",".join(map(str, given))


def _seconds(flag: str, given: object) -> float:
    if not (isinstance(given, int | float) and 0 <= given < math.inf):
        raise UsageError(f"{flag} takes a number of seconds, not {given!r}.")
    return given


SWITCH = Value("", lambda _, given: bool(given), bool)
#: A switch that has no default, as in --header and --no-header.
YES_OR_NO = replace(SWITCH, metavar="yes or no")
SECONDS = Value("SECONDS", _seconds, float)
LIST = Value("LIST", _commas)
