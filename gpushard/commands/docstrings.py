"""Add the `Args` section to the docstring of an API function, from the flags' declarations."""

import inspect
import textwrap
from collections.abc import Callable, Iterable
from typing import TypeVar

from gpushard.base import flags
from gpushard.base.flags import Flag, Options

Function = TypeVar("Function", bound=Callable[..., object])

_WIDTH = 88
_NEXT_SECTIONS = ("\n\nReturns:", "\n\nRaises:")


def with_arguments(
    groups: Iterable[type[Options]] = (), **descriptions: str
) -> Callable[[Function], Function]:
    """Return a decorator that documents every parameter of a function.

    Args:
        groups: Option groups. Each flag's help describes the parameter with the same name.
        **descriptions: A description for each parameter that has no flag. A description given
            here also overrides the help of a flag with the same name.
    """
    from_flags = {flag.name: _describe(flag) for group in groups for flag in flags.declared(group)}
    by_name = from_flags | descriptions

    def decorate(function: Function) -> Function:
        if function.__doc__ is None:  # under python -OO
            return function
        lines = ["Args:"]
        for name in inspect.signature(function).parameters:
            lines += textwrap.wrap(
                f"{name}: {by_name[name]}",
                _WIDTH,
                initial_indent=" " * 4,
                subsequent_indent=" " * 8,
                break_on_hyphens=False,
            )
        docstring = inspect.cleandoc(function.__doc__)
        end = min(docstring.index(title) for title in _NEXT_SECTIONS if title in docstring)
        function.__doc__ = docstring[:end] + "\n\n" + "\n".join(lines) + docstring[end:]
        return function

    return decorate


def _describe(flag: Flag) -> str:
    if flag.value.repeated:
        return f"{flag.help} In Python, give several as a list."
    return flag.help
