"""Declare a flag once, as a field of a frozen dataclass.

Such a dataclass is called an option group. The command line, the reference, a worker's identity,
its saved settings and the Slurm scripts are all derived from the fields of the option groups.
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
from gpushard.base.remote import urls

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
#: The keyword arguments of an API call, or the parsed flags of a command line.
Keywords = Mapping[str, Any]

#: The separator after which the rest of the command line is the worker's command.
REST = "--"
#: Matches s3://bucket and zip::gs://bucket. It also matches s3:/bucket, as pathlib spells it.
_URL = re.compile(r"[A-Za-z][\w+.:-]*://|[A-Za-z][\w+-]*:/")
#: A size in lower case, such as "512mb", "2 gib", "1.5k" or "100".
_SIZE = re.compile(
    r"""
    \s* (?P<number> \d+\.?\d* | \.\d+ ) \s*
    (?: (?P<prefix> [kmgt] ) (?P<binary> i? ) )? b? \s*
    """,
    re.VERBOSE,
)
_PREFIX_EXPONENTS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Options:
    """The base class of every option group."""

    heading: ClassVar[str]  # the topic under which --help-all lists the group's flags
    #: The names of the flags that the user gave, even if the value was the same as the default.
    given_names: frozenset[str] = field(
        default=frozenset(), compare=False, repr=False, kw_only=True
    )


Group = TypeVar("Group", bound=Options)


class OnRepeat(Enum):
    """What to do if a flag that takes one value is given twice, with different values."""

    LAST_WINS = auto()  # warn and use the last value, so that users can override a wrapper script
    ADDS_UP = auto()  # join the values, which are comma-separated lists
    REFUSED = auto()  # raise an error


def text(flag: str, value: object) -> str | None:
    """Convert a string, path or integer to a string. Return None for False, which means unset."""
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    if value is False:
        return None
    if value is True or not isinstance(value, str | int):
        raise UsageError(f"{flag} takes a single string, not {value!r}.")
    return str(value)


@dataclass(frozen=True)
class Value:
    """The kind of value that a flag takes."""

    metavar: str  # the value's placeholder in --help
    #: Checks and converts a value. It is called with the flag's name, for errors, and the value.
    read: Callable[[str, Any], object] = text
    word_type: type = str  # the type to which the command line converts each argument
    repeated: bool = False  # whether the flag may be repeated to give a list
    names_files: bool = False  # whether results depend on the files' content, not on their names
    on_repeat: OnRepeat = OnRepeat.LAST_WINS  # applies only if `repeated` is False
    choices: tuple[str, ...] = ()  # the values that shell completion offers


@dataclass(frozen=True)
class Flag:
    """The declaration of one flag. The function `flag` describes the fields."""

    value: Value
    help: str
    also: tuple[str, ...]
    changes_results: bool
    submit: str
    usual: object
    harmless: object
    called: str
    name: str = ""  # the name of the dataclass field, and of the API's keyword
    default: object = None

    @property
    def spelled(self) -> str:
        """The flag as it is typed, such as `--batch-size`."""
        if REST in self.also:
            return REST
        return flag_name(self.called or self.name)


#: Caches the result of `declared`, which a worker calls for every shard.
_FLAGS_BY_GROUP: dict[type, list[Flag]] = {}


def flag(
    value: Value,
    help: str,
    *,
    default: object = None,
    also: tuple[str, ...] = (),
    changes_results: bool = True,
    submit: Literal["passed on", "applied", "not offered"] = "passed on",
    usual: object = None,
    harmless: object = "",
    called: str = "",
) -> Any:
    """Return a dataclass field that is also a flag.

    The defaults are the safe choice: changing the flag invalidates results, and `submit` passes the
    flag on to its jobs.

    Args:
        value: The kind of value that the flag takes.
        help: The text for --help and the reference.
        default: The value if the flag is not given. `dataclasses.MISSING` makes it required.
        also: Other spellings of the flag, such as "-o".
        changes_results: If True, a new value of a worker's flag invalidates finished shards, and
            a new value of a merge's flag makes an existing output out of date.
        submit: What the `submit` command does with the flag. "passed on": its Slurm jobs get the
            flag. "applied": `submit` acts on the flag itself. "not offered": it rejects the flag.
        usual: A value that means the same as the default, and so is not part of the identity.
        harmless: A value that is accepted even with a kind of worker that has no use for the flag.
        called: The flag's name on the command line, if that differs from the field's name.
    """
    declaration = Flag(value, help, also, changes_results, submit, usual, harmless, called)
    if value is SWITCH:
        default = False
    return field(default=default, metadata={"flag": declaration})


def flag_name(name: str) -> str:
    """Convert a keyword such as `batch_size` to a flag such as `--batch-size`."""
    return "--" + name.replace("_", "-")


def declared(group: type[Options]) -> list[Flag]:
    """Return the flags of an option group, in the order of its fields."""
    if group not in _FLAGS_BY_GROUP:
        _FLAGS_BY_GROUP[group] = [
            replace(member.metadata["flag"], name=member.name, default=member.default)
            for member in fields(group)
            if "flag" in member.metadata
        ]
    return _FLAGS_BY_GROUP[group]


def build(group: type[Group], keywords: Keywords) -> Group:
    """Build an option group from the keywords that belong to it. None stands for the default."""
    values = {}
    for declaration in declared(group):
        raw_value = keywords.get(declaration.name)
        if raw_value is None:
            continue
        value = declaration.value.read(declaration.spelled, _from_numpy(raw_value))
        is_switched_off = declaration.value is SWITCH and not value
        if value not in (None, ()) and not is_switched_off:
            values[declaration.name] = value
    return group(**values, given_names=frozenset(values))


def _from_numpy(value: Any) -> object:
    """Convert a NumPy scalar to the equal Python value. Return any other value unchanged."""
    if getattr(value, "shape", None) == ():
        return value.item()
    return value


def resolve_repeats(declaration: Flag, values: Sequence[object]) -> object:
    """Return the one value of a flag that the command line may have given several times."""
    distinct = list(dict.fromkeys(values))
    if len(distinct) == 1:
        return distinct[0]
    if declaration.value.on_repeat is OnRepeat.ADDS_UP:
        return ",".join(map(str, distinct))
    problem = f"{declaration.spelled} is given more than once ({', '.join(map(str, distinct))})"
    if declaration.value.on_repeat is OnRepeat.REFUSED:
        raise UsageError(
            f"{problem}, but a job has one worker. To run several stages, call them from one "
            "function, or run a job for each."
        )
    console.warn(f"{problem}. Only the last value is used: {values[-1]}.")
    return values[-1]


def changed(*groups: Options) -> Iterator[tuple[Flag, Any]]:
    """Yield each flag that differs from its default, with its value."""
    for group in groups:
        for declaration in declared(type(group)):
            value = getattr(group, declaration.name)
            if value != declaration.default:
                yield declaration, value


def first_changed(*groups: Options) -> Flag | None:
    """Return the first flag that differs from its default, or None if no flag does."""
    return next((declaration for declaration, _ in changed(*groups)), None)


def given(group: Options) -> Iterator[tuple[Flag, Any]]:
    """Yield each flag that the user gave, with its value, even if that value is the default."""
    for declaration in declared(type(group)):
        value = getattr(group, declaration.name)
        if declaration.name in group.given_names or value != declaration.default:
            yield declaration, value


def find_inapplicable(
    groups: Iterable[Options], applicable: Container[type[Options]]
) -> tuple[Flag, type] | None:
    """Return the first flag that is set outside the `applicable` groups, with its group's class.

    A flag that is set to its `harmless` value does not count. Return None if there is no such flag.
    """
    for group in groups:
        if type(group) in applicable:
            continue
        for declaration, value in changed(group):
            if value != declaration.harmless:
                return declaration, type(group)
    return None


def to_arguments(*groups: Options, include_applied: bool = False) -> list[str]:
    """Return the command-line arguments that give a submitted job these options.

    With `include_applied`, also return the flags that `submit` applies itself.
    """
    arguments = []
    command = []
    for declaration, value in changed(*groups):
        if declaration.submit != "passed on" and not include_applied:
            continue
        name = declaration.spelled
        if name == REST:
            command = [REST, *value]
        elif value is True:
            arguments.append(name)
        elif value is False:
            arguments.append(flag_name(f"no_{declaration.name}"))
        elif declaration.value.repeated:
            arguments += [f"{name}={item}" for item in value]
        else:
            arguments.append(f"{name}={_comma_separated(name, value)}")
    return arguments + command


def paths(value: Paths) -> tuple[str, ...]:
    """Convert one path or several to a tuple of strings."""
    if isinstance(value, str | os.PathLike):
        return (os.fspath(value),)
    return tuple(os.fspath(path) for path in value)


def require_local(role: str, path: str) -> str:
    """Return `path`, or raise if it is a URL. `role` names the flag or argument in the error."""
    is_hdf5_dataset = os.path.isfile(path.partition(":")[0])  # as in reads.h5:/signal
    if _URL.match(path) and not is_hdf5_dataset:
        shown = urls.without_credentials(path)
        raise UsageError(
            f"{role} {shown} is a URL, but must be a path on a disk. For a local path of that "
            f"name, write ./{shown}"
        )
    return path


def check_location(role: str, name: str) -> str:
    """Return `name`, which is a local path or a URL that may be saved in a job."""
    if urls.is_url(name):
        return urls.check(role, name)
    if _URL.match(name) and not os.path.isfile(name.partition(":")[0]):
        raise UsageError(
            f"{role} {name} looks like a URL that has lost a slash, as it does in pathlib. Give "
            f"the URL as a string. For a local path of that name, write ./{name}"
        )
    return name


def local_path(flag: str, value: object) -> str | None:
    """Convert a flag's value to a path, and reject a URL."""
    path = text(flag, value)
    if not path:
        return path
    return require_local(flag, path)


def check_function_name(flag: str, value: str | None) -> None:
    """Raise UsageError unless the value is empty, or has the form TARGET:NAME."""
    if value:
        target, _, name = value.rpartition(":")
        if not target or not name:
            raise UsageError(f"{flag} takes FILE.py:NAME or MODULE:NAME, not {value!r}.")


def one_path(metavar: str, *, names_files: bool = False) -> Value:
    """Return the kind of value for one local path."""
    return Value(metavar, local_path, names_files=names_files)


def several_paths(metavar: str, *, names_files: bool = False) -> Value:
    """Return the kind of value for a repeatable flag that takes local paths."""

    def read(flag: str, value: Paths) -> tuple[str, ...]:
        return tuple(require_local(flag, path) for path in paths(value))

    return Value(metavar, read, repeated=True, names_files=names_files)


def one_location(metavar: str) -> Value:
    """Return the kind of value for one local path or URL."""

    def read(flag: str, value: object) -> str | None:
        name = text(flag, value)
        return check_location(flag, name) if name else name

    return Value(metavar, read)


def several_locations(metavar: str) -> Value:
    """Return the kind of value for a repeatable flag that takes local paths or URLs."""

    def read(flag: str, value: Paths) -> tuple[str, ...]:
        return tuple(check_location(flag, name) for name in paths(value))

    return Value(metavar, read, repeated=True)


def parse_size(flag: str, value: object) -> int:
    """Return the bytes in a size such as 512MB (powers of 1000) or 2GiB (powers of 1024)."""
    size = 0
    if match := _SIZE.fullmatch(str(value).lower()):
        base = 1024 if match["binary"] else 1000
        exponent = _PREFIX_EXPONENTS[match["prefix"] or ""]
        size = int(float(match["number"]) * base**exponent)
    if size < 1:
        raise UsageError(f"{flag} takes a size such as 512MB or 2GiB, not {value!r}.")
    return size


def number(minimum: int) -> Value:
    """Return the kind of value for an integer of at least `minimum`."""

    def read(flag: str, value: object) -> int:
        if not isinstance(value, int) or value < minimum:
            raise UsageError(f"{flag} must be a whole number of at least {minimum}, not {value!r}.")
        return value

    return Value("N", read, int)


def choice(metavar: str, *choices: str) -> Value:
    """Return the kind of value for one of a fixed set of strings."""

    def read(flag: str, value: object) -> object:
        if value is False:
            return None
        if value not in choices:
            raise UsageError(f"{flag} takes {', '.join(choices)}, not {value!r}.")
        return value

    return Value(metavar, read, choices=choices)


def several(metavar: str) -> Value:
    """Return the kind of value for a repeatable flag that takes strings."""
    return Value(metavar, lambda _flag, value: paths(value), repeated=True)


def absolute(metavar: str) -> Value:
    """Return the kind of value for a path that is made absolute, for use in another directory."""

    def read(flag: str, value: object) -> str | None:
        path = local_path(flag, value)
        return os.path.abspath(path) if path else None

    return Value(metavar, read)


def _comma_separated(_flag: str, value: object) -> str:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return str(value)
    return ",".join(map(str, value))


def _seconds(flag: str, value: object) -> float:
    if not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise UsageError(f"{flag} takes a number of seconds, not {value!r}.")
    return value


#: A flag that takes no value, and is off by default.
SWITCH = Value("", lambda _flag, value: bool(value), bool)
#: A pair of switches with no default, such as --header and --no-header.
YES_OR_NO = replace(SWITCH, metavar="yes or no")
SECONDS = Value("SECONDS", _seconds, float)
SIZE = Value("SIZE", parse_size)
#: A comma-separated list.
LIST = Value("LIST", _comma_separated)
#: A comma-separated list that grows when its flag is repeated.
GROWING_LIST = replace(LIST, on_repeat=OnRepeat.ADDS_UP)
#: A path that selects the worker, and so may be given only once.
WORKER = Value("PATH", local_path, on_repeat=OnRepeat.REFUSED)
#: The name of a Python function or class.
FUNCTION = Value("FILE.py:NAME", on_repeat=OnRepeat.REFUSED)
