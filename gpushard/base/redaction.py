"""Remove secrets from a text before it is recorded in a job's history, a report or an output."""

import json
import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

from gpushard.base.remote import urls

_MASK = "***"
#: The end of a secret's name. The plural "tokens" is left out, because it is nearly always a count.
_SECRET_NAME = (
    r"(?i:token|(?:secret|passw(?:or)?d|credential|(?:api|access|secret|private)[_-]?key)s?"
    r"|key_id|authorization)"
)
_QUOTED = "|".join([r'"[^"]*"', r"'[^']*'"])
_VALUE = rf"""(?:{_QUOTED}|\[[^\]]*\]|\{{[^}}]*\}}|(?:(?:Bearer|Basic) )?[^\s,;&|"'}}]+)"""
#: A secret that is given by name, as in api_key=abc, "password": "abc" or --token abc.
_NAMED_SECRET = re.compile(
    rf"""(?P<name>{_SECRET_NAME}["']? ?[=:] ?|--[\w-]*{_SECRET_NAME} )(?P<value>{_VALUE})"""
)
_SECRET_FLAG = re.compile(rf"--?[\w-]*{_SECRET_NAME}")
#: A whole argument such as --password=a b, or --param=token=a&b. The value reaches to its end.
_SECRET_ARGUMENT = re.compile(rf"(?P<name>[\w.=-]*{_SECRET_NAME}=)(?P<value>.+)", re.DOTALL)
_VARIABLE = r"(?:--env=)?[A-Z_][A-Z0-9_]{2,}="
#: An argument that sets an environment variable, as for `env` or `docker run -e`.
_VARIABLE_ARGUMENT = re.compile(_VARIABLE)
_VARIABLE_IN_SCRIPT = re.compile(rf"""(?<![^\s;&|(])({_VARIABLE})(?:{_QUOTED}|[^\s;&|]+)""")
_SECRET_VARIABLE_NAME = re.compile(rf"{_SECRET_NAME}(?:$|_)|_KEY$")
#: A shorter value is too likely to occur in a text by chance.
_MIN_SECRET_LENGTH = 8


def known_secrets(arguments: Iterable[str] = ()) -> list[str]:
    """Return the secrets that this process's variables, or a command's arguments, give by name."""
    values = [value for name, value in os.environ.items() if _SECRET_VARIABLE_NAME.search(name)]
    arguments = list(arguments)
    values += [value for flag, value in pairwise(arguments) if _SECRET_FLAG.fullmatch(flag)]
    values += [match["value"] for match in map(_SECRET_ARGUMENT.fullmatch, arguments) if match]
    for match in _NAMED_SECRET.finditer(" ".join(arguments)):
        values += re.findall(r"""[^\s,:"'\[\]{}]+""", match["value"])
    for value in list(values):  # A parameter is saved as JSON, which escapes such letters as ö.
        with suppress(ValueError):
            values.append(json.loads(f'"{value}"'))
    long_values = {value for value in values if len(value) >= _MIN_SECRET_LENGTH}
    return sorted(long_values, key=len, reverse=True)  # One secret may be a part of another.


def mask(text: str, secrets: Iterable[str]) -> str:
    """Replace each of the secrets in a text."""
    for secret in secrets:
        text = text.replace(secret, _MASK)
    return text


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask the credentials of URLs, the secrets that the text names, and the given `secrets`."""
    return _NAMED_SECRET.sub(rf"\g<name>{_MASK}", urls.without_credentials(mask(text, secrets)))


def redact_arguments(arguments: Iterable[str]) -> list[str]:
    """Mask the secrets that a command's arguments name, and the credentials of their URLs."""
    shown: list[str] = []
    for argument in arguments:
        if shown and _SECRET_FLAG.fullmatch(shown[-1]):
            argument = _MASK
        elif not _is_script(shown) and (match := _SECRET_ARGUMENT.fullmatch(argument)):
            argument = match["name"] + _MASK
        shown.append(redact(argument))
    return shown


def redact_flag_value(value: object) -> object:
    """Mask the secrets in the value of a worker's flag, which may be a list or a command line."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return redact_arguments(value)
    if not isinstance(value, str):
        return value
    with suppress(ValueError):  # The text has an unmatched quote, so it is no command line.
        arguments = shlex.split(value)
        masked = redact_arguments(arguments)
        return value if masked == arguments else shlex.join(masked)
    return redact(value)


def redact_command(arguments: Iterable[str]) -> str:
    """Return a command line without secrets, and without the values of the variables it sets."""
    secrets = known_secrets()
    shown: list[str] = []
    for argument in redact_arguments(arguments):
        if not _is_script(shown) and (match := _VARIABLE_ARGUMENT.match(argument)):
            argument = match[0] + _MASK
        shown.append(mask(_VARIABLE_IN_SCRIPT.sub(rf"\1{_MASK}", argument), secrets))
    return shlex.join(shown)


def _is_script(earlier_arguments: list[str]) -> bool:
    """Return whether the next argument is code, as after `sh -c` or `bash -ec`."""
    return bool(earlier_arguments and re.fullmatch(r"-[a-z]*c", earlier_arguments[-1]))
