"""--config: turn a TOML file into the arguments that the command line has not given itself."""

import difflib
import json
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import click

from gpushard.base import UsageError, console, flags

#: The key for the worker's command, which follows -- on a command line.
COMMAND = "command"
#: The keys that stand for a command's positional arguments, by the names that click gives those.
_POSITIONAL_KEYS = {"inputs": "input", "calls": "calls"}
#: Each set holds flags that exclude each other. If the command line has one, the file loses all.
_ALTERNATIVES = (
    {"gpus", "cpu"},
    {"gpus", "ray"},
    {"cpu", "workers-per-gpu"},
    {"cpu", "gpus-per-worker"},
    {"model", "python", COMMAND},
    {"input", "sheet"},
    {"shards", "shard-size", "shard-records"},
    {"epochs", "steps"},
    {"header", "no-header"},
    {"quiet", "verbose"},
    {"restart", "keep-results"},
)
#: The commands that work towards one output. Any other command makes an output of its own, and so
#: must not take `_OUTPUT_KEYS` that were meant for these.
_JOB_STEPS = ("split", "trial", "run", "submit", "merge")
_OUTPUT_KEYS = {"output", "force"}
#: A command must not ignore these keys, because it would then start a job that was not meant.
_REFUSED_KEYS = dict.fromkeys(("submit", "extract", "train"), ("limit", "debug"))
#: These commands look at the job that `run` makes from the same file, even if that has a limit.
_FOLLOW_LIMIT = ("merge", "status", "report")
_LIMIT = "limit"
_PARAM = "param"


@dataclass(frozen=True)
class Arguments:
    """What a file adds to a command line."""

    options: list[str]
    positionals: list[str]
    command: list[str]
    #: For a command of `_FOLLOW_LIMIT`, the --limit of the job that it should use.
    job_limit: int | None


def keys_of(command: click.Command) -> dict[str, click.Parameter | None]:
    """Return the parameter that each of a command's keys stands for. `COMMAND` has None."""
    keys: dict[str, click.Parameter | None] = {}
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            keys[_POSITIONAL_KEYS[str(parameter.name)]] = parameter
        for spelling in (*parameter.opts, *parameter.secondary_opts):
            if spelling.startswith("--"):
                keys[_key_for(spelling)] = parameter
    if command.context_settings.get("allow_extra_args"):
        keys[COMMAND] = None
    return keys


def _key_for(spelling: str) -> str:
    return spelling.removeprefix("--").replace("_", "-")


def read(
    path: str, name: str, commands: Mapping[str, click.Command], given: Mapping[str, object]
) -> Arguments:
    """Return the arguments that a file has for the command `name`.

    Args:
        path: The value of --config.
        name: The command that is being run.
        commands: All commands, by name. One file can serve several of them.
        given: The value of each key that the command line has.
    """
    keys = keys_of(commands[name])
    settings = _settings_for(path, _load(path), name, commands)
    overruled = set(given) | _alternatives_to(given)
    job_limit = settings.pop(_LIMIT, None) if name in _FOLLOW_LIMIT else None
    if job_limit is not None and type(job_limit) is not int:
        raise UsageError(f"{path}: {_LIMIT} must be a whole number, without quotes.")
    arguments = Arguments([], [], [], job_limit)
    for key, value in settings.items():
        place = f"{path}: {key}"
        parameter = keys[key]
        if key == _PARAM:
            params = _params(place, value, given.get(_PARAM))
            arguments.options.extend(f"--{_PARAM}={param}" for param in params)
        elif key in overruled:
            continue
        elif parameter is None:
            if not isinstance(value, list):
                raise UsageError(f'{place} must be a list of arguments, such as ["tool", "-x"].')
            arguments.command.extend(_words(place, value))
        elif isinstance(parameter, click.Option):
            arguments.options.extend(_option_arguments(place, key, parameter, value))
        else:
            arguments.positionals.extend(_words(place, value))
    return arguments


def _alternatives_to(settings: Mapping[str, object]) -> set[str]:
    """Return all keys of each set in `_ALTERNATIVES` from which `settings` have a key."""
    return set().union(*(group for group in _ALTERNATIVES if group & settings.keys()))


def _load(path: str) -> dict[str, object]:
    try:
        return tomllib.loads(Path(flags.require_local("--config", path)).read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"--config {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"--config {path} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"--config {path} is not valid TOML: {error}.") from None


def _settings_for(
    path: str, document: dict[str, object], name: str, commands: Mapping[str, click.Command]
) -> dict[str, object]:
    """Check all keys of the file. Return the shared keys that apply, and the command's own."""
    keys = {each: keys_of(command).keys() for each, command in commands.items()}
    tables = {
        title: _checked(f"{path}, in [{title}]", table, keys[title])
        for title, table in document.items()
        if title in commands and isinstance(table, dict)
    }
    top_level = {key: value for key, value in document.items() if key not in tables}
    shared = _checked(path, top_level, set().union(*keys.values()), titles=commands.keys())
    if refused := sorted(key for key in _REFUSED_KEYS.get(name, ()) if shared.get(key)):
        raise UsageError(f"{path}: `{name}` has no --{refused[0]}. Move the key into [run].")
    applicable = set(keys[name])
    if name == "report" or (name not in _JOB_STEPS and not applicable.issuperset(shared)):
        applicable -= _OUTPUT_KEYS
    if name in _FOLLOW_LIMIT:
        applicable.add(_LIMIT)
    if ignored := [key for key in shared if key not in applicable]:
        console.info(
            f"`{name}` leaves these keys of {path} to other commands: {', '.join(ignored)}."
        )
    own = tables.get(name, {})
    replaced = _alternatives_to(own)
    settings = {key: value for key, value in shared.items() if key in applicable - replaced} | own
    if _PARAM in own and _PARAM in shared:
        own_params = list(_params(f"{path}: {_PARAM}", own[_PARAM], given=None))
        settings[_PARAM] = [*_params(f"{path}: {_PARAM}", shared[_PARAM], own_params), *own_params]
    if name in _FOLLOW_LIMIT and _LIMIT in tables.get("run", {}):
        settings[_LIMIT] = tables["run"][_LIMIT]
    return settings


def _checked(
    place: str, table: Mapping[str, object], known: Collection[str], titles: Collection[str] = ()
) -> dict[str, object]:
    """Return a table with its keys spelled as flags are. Reject an unknown or repeated key."""
    settings = {}
    for written_key, value in table.items():
        key = _PARAM if written_key == "params" else written_key.replace("_", "-")
        if key not in known:
            candidates = [*known, *titles] if isinstance(value, dict) else list(known)
            (nearest,) = difflib.get_close_matches(key.lower(), candidates, n=1, cutoff=0)
            raise UsageError(f"{place}: {written_key!r} is unknown. The nearest key is {nearest}.")
        if key in settings:
            raise UsageError(f"{place}: {key} is set twice. Remove one of its spellings.")
        settings[key] = value
    if {"header", "no-header"} <= settings.keys():
        raise UsageError(f"{place}: set only one of header and no-header.")
    return settings


def _option_arguments(place: str, key: str, option: click.Option, value: object) -> list[str]:
    spelling = next(
        each for each in (*option.opts, *option.secondary_opts) if _key_for(each) == key
    )
    if option.is_flag:
        if not isinstance(value, bool):
            raise UsageError(f"{place} must be true or false, without quotes, not {value!r}.")
        if value:
            return [spelling]
        # `header = false` means --no-header, but `no-header = false` only leaves that flag out.
        return option.secondary_opts[:1] if spelling in option.opts else []
    words = _words(place, value)
    declaration = getattr(option, "flag", None)
    if isinstance(value, list) and not (declaration and declaration.value.repeated):
        if not words:
            raise UsageError(f"{place} is an empty list. Remove the key.")
        if not any(mark in str(option.metavar) for mark in ("LIST", ",")):
            raise UsageError(f"{place} takes a single value, not the list {value!r}.")
        words = [",".join(words)]
    return [f"{spelling}={word}" for word in words]


def _words(place: str, value: object) -> list[str]:
    """Return a text, a number or a list of those as arguments."""
    items = value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | int | float) or "\0" in str(item):
            raise UsageError(f"{place} takes text in quotes or a number, not {item}.")
    return list(map(str, items))


def _params(place: str, value: object, given: object) -> Iterator[str]:
    """Yield the NAME=VALUE of each parameter that the command line does not set."""
    given_names = {param.partition("=")[0] for param in given} if isinstance(given, list) else set()
    if isinstance(value, dict):
        try:
            params = [f"{name}={json.dumps(item, allow_nan=False)}" for name, item in value.items()]
        except (TypeError, ValueError):
            raise UsageError(f"{place} has a date, a time, inf or nan. Put it in quotes.") from None
    else:
        params = _words(place, value)
    return (param for param in params if param.partition("=")[0] not in given_names)
