"""Remove secrets from a text before it is recorded in a job's history, or shown in a report."""

import os
import re
import shlex
from collections.abc import Iterable

from gpushard.base.remote import urls

_MASK = "***"
_SECRET_NAME = r"(?i:token|secret|passw(?:or)?d|credentials?|(?:api|access|secret)[_-]?key(?:_id)?)"
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s;&|"']+)"""
#: A secret that is given by name, as in api_key=abc or --token abc.
_NAMED_SECRET = re.compile(rf"({_SECRET_NAME}=|--[\w-]*{_SECRET_NAME} ){_VALUE}")
_SECRET_FLAG = re.compile(rf"--[\w-]*{_SECRET_NAME}")
_VARIABLE = r"(?:--env=)?[A-Z_][A-Z0-9_]{2,}="
#: An argument that sets an environment variable, as for `env` or `docker run -e`.
_VARIABLE_ARGUMENT = re.compile(_VARIABLE)
_VARIABLE_IN_SCRIPT = re.compile(rf"(?<![^\s;&|(])({_VARIABLE}){_VALUE}")
_SECRET_VARIABLE_NAME = re.compile(rf"{_SECRET_NAME}|_KEY$")
#: A shorter value is too likely to occur in a text by chance.
_MIN_SECRET_LENGTH = 8


def redact(text: str) -> str:
    """Mask the credentials of URLs, named secrets, and the values of secret variables."""
    for name, value in os.environ.items():
        if len(value) >= _MIN_SECRET_LENGTH and _SECRET_VARIABLE_NAME.search(name):
            text = text.replace(value, _MASK)
    return _NAMED_SECRET.sub(rf"\1{_MASK}", urls.without_credentials(text))


def redact_command(arguments: Iterable[str]) -> str:
    """Return a command line without secrets, and without the values of the variables it sets."""
    shown: list[str] = []
    for argument in arguments:
        if shown and _SECRET_FLAG.fullmatch(shown[-1]):
            argument = _MASK
        elif not _is_script(shown) and (match := _VARIABLE_ARGUMENT.match(argument)):
            argument = match[0] + _MASK
        shown.append(redact(_VARIABLE_IN_SCRIPT.sub(rf"\1{_MASK}", argument)))
    return shlex.join(shown)


def _is_script(earlier_arguments: list[str]) -> bool:
    """Return whether the next argument is code, as after `sh -c` or `bash -ec`."""
    return bool(earlier_arguments and re.fullmatch(r"-[a-z]*c", earlier_arguments[-1]))
