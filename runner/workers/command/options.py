"""The flags of a worker that is a command."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, Value, flag
from gpushard.runner.scheduling.spans import AUTO


def _words(_flag: str, given: Iterable[object]) -> tuple[str, ...]:
    if isinstance(given, str):
        raise UsageError("The command is run without a shell, so give it as a list of words.")
    return tuple(map(str, given))


def _auto_or_number(flag: str, given: object) -> int | str:
    if given == AUTO:
        return AUTO
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", str(given)):
        raise UsageError(f"{flag} takes auto or a whole number from 1, not {given!r}.")
    return int(str(given))


@dataclass(frozen=True)
class CommandOptions(Options):
    heading = "Command"
    command: tuple[str, ...] = flag(
        Value("COMMAND", _words, repeated=True),
        "What to run.",
        default=(),
        also=(flags.REST,),
        changes_results=False,
    )
    output_header: int | None = flag(
        flags.number(0), "Header lines that begin each of its outputs.", harmless=0
    )
    output_suffix: str | None = flag(
        Value("SUFFIX"), "The suffix of {output}; by default the input's."
    )
    keep_braces: bool = flag(
        SWITCH, "Leave {record} and {name} in the command as they are: they are its own syntax."
    )
    shards_per_start: int | str | None = flag(
        Value("auto|N", _auto_or_number),
        "Consecutive shards that one start takes. By default auto where that is safe, else 1.",
        changes_results=False,
        harmless=1,
    )

    def __post_init__(self) -> None:
        if self.output_suffix and os.sep in self.output_suffix:
            raise UsageError(f"--output-suffix is like .tsv, not {self.output_suffix!r}.")
