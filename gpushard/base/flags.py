"""Declare a flag once, as a field of a frozen dataclass.

Such a dataclass is called a group of options. The command line, a worker's identity, its saved
settings and the scripts for Slurm are all derived from these fields.
"""

import math
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import Any, ClassVar, Literal, TypeVar

from gpushard.base import console
from gpushard.base.errors import UsageError

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

#: How the flag is spelled whose words end the command line.
REST = "--"
#: pathlib turns s3://bucket into s3:/bucket, so one slash is enough after a plain scheme.
_URL = re.compile(r"[A-Za-z][\w+.:-]*://|[A-Za-z][\w+-]*:/")


@dataclass(frozen=True)
class Options:
    """The base of every group of options."""

    heading: ClassVar[str]  # under which --help lists them
    #: The names of the flags that the user gave, even if with their default values.
    given_names: frozenset[str] = field(
        default=frozenset(), compare=False, repr=False, kw_only=True
    )


Group = TypeVar("Group", bound=Options)


class OnRepeat(Enum):
    """What it means if a flag that takes one word is given twice, with different words."""

    LAST_WINS = auto()  # with a warning, so that a wrapper script's default can be overridden
    ADDS_UP = auto()  # the words are lists with commas
    REFUSED = auto()


@dataclass(frozen=True)
class Value:
    """A kind of value. `read` gets a flag's spelling and value, and checks and converts it."""

    metavar: str
    read: Callable[[str, Any], Any] = lambda flag, given: text(flag, given)
    word_type: type = str  # what the command line makes of each word
    repeated: bool = False
    names_files: bool = False  # whose content, not their name, decides a worker's results
    on_repeat: OnRepeat = OnRepeat.LAST_WINS  # unless it is `repeated`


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
        return REST if REST in self.also else flag_name(self.called or self.name)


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


def flag_name(name: str) -> str:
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
    values = {}
    for one in declared(group):
        if keywords.get(one.name) is None:
            continue
        value = one.value.read(one.spelled, _from_numpy(keywords[one.name]))
        is_switched_off = one.value is SWITCH and not value
        if value not in (None, ()) and not is_switched_off:
            values[one.name] = value
    return group(**values, given_names=frozenset(values))


def _from_numpy(value: Any) -> Any:
    """Return a NumPy scalar as the Python value that it equals, and anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def resolve_repeats(one: Flag, words: Sequence[Any]) -> Any:
    """Return the value of a flag that takes one word, from all of the words it was given."""
    distinct = list(dict.fromkeys(words))
    if len(distinct) == 1:
        return distinct[0]
    if one.value.on_repeat is OnRepeat.ADDS_UP:
        return ",".join(distinct)
    repeat = f"{one.spelled} is given more than once ({', '.join(map(str, distinct))})"
    if one.value.on_repeat is OnRepeat.REFUSED:
        raise UsageError(
            f"{repeat}, and a job has one worker. For several stages, call them from one function, "
            "or run a job for each."
        )
    console.warn(f"{repeat}. Only the last counts: {words[-1]}.")
    return words[-1]


def changed(*groups: Options) -> Iterator[tuple[Flag, Any]]:
    """The flags that differ from their defaults, with their values."""
    for group in groups:
        for one in declared(type(group)):
            if getattr(group, one.name) != one.default:
                yield one, getattr(group, one.name)


def given(group: Options) -> Iterator[tuple[Flag, Any]]:
    """The flags that the user gave, with their values. A value may be the flag's default."""
    for one in declared(type(group)):
        value = getattr(group, one.name)
        if one.name in group.given_names or value != one.default:
            yield one, value


def find_inapplicable(
    groups: Iterable[Options], own: Container[type[Options]]
) -> tuple[Flag, type] | None:
    """A flag that was given outside the `own` groups, and the group that it belongs to."""
    for group in groups:
        if type(group) in own:
            continue
        for one, value in changed(group):
            if value != one.harmless:
                return one, type(group)
    return None


def to_arguments(*groups: Options) -> list[str]:
    """The words that give a submitted job these options."""
    words, rest = [], []
    for one, value in changed(*groups):
        if one.submit != "passed on":
            continue
        if one.spelled == REST:
            rest = [REST, *value]
        elif isinstance(value, bool):
            words.append(one.spelled if value else flag_name(f"no_{one.name}"))
        else:
            items = value if one.value.repeated else [_commas(one.spelled, value)]
            words += [f"{one.spelled}={item}" for item in items]
    return words + rest


def paths(given: Paths) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str | os.PathLike) else given
    return tuple(os.fspath(path) for path in listed)


def require_local(what: str, path: str) -> str:
    """Return `path`, unless it is a URL. `what` is the flag or role that it was given for."""
    is_dataset = os.path.isfile(path.partition(":")[0])  # as in reads.h5:/signal
    if _URL.match(path) and not is_dataset:
        raise UsageError(
            f"{what} {path} is a URL, and gpushard takes only local paths. Mount the storage, or "
            f"copy the files. For a local path of that name, write ./{path}"
        )
    return path


def local_path(flag: str, given: object) -> str | None:
    path = text(flag, given)
    return path and require_local(flag, path)


def one_path(metavar: str, *, names_files: bool = False) -> Value:
    return Value(metavar, local_path, names_files=names_files)


def several_paths(metavar: str, *, names_files: bool = False) -> Value:
    def read(flag: str, given: Paths) -> tuple[str, ...]:
        return tuple(require_local(flag, path) for path in paths(given))

    return Value(metavar, read, repeated=True, names_files=names_files)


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


def several(metavar: str) -> Value:
    """For a flag that can be repeated."""
    return Value(metavar, lambda _, given: paths(given), repeated=True)


def absolute(metavar: str) -> Value:
    """For a path that must keep its meaning in another directory."""

    def read(flag: str, given: object) -> str | None:
        path = local_path(flag, given)
        return os.path.abspath(path) if path else None

    return Value(metavar, read)


def text(flag: str, given: object) -> str | None:
    if isinstance(given, os.PathLike):
        return str(os.fspath(given))
    if given is True or not isinstance(given, str | int):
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
#: A list that grows when its flag is repeated.
GROWING_LIST = replace(LIST, on_repeat=OnRepeat.ADDS_UP)
#: A file or name that selects the worker.
WORKER = Value("PATH", local_path, on_repeat=OnRepeat.REFUSED)
