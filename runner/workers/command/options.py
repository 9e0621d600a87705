"""The flags of a worker that is a command."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, Value, flag
from gpushard.runner.scheduling.spans import AUTO

#: A whole number from 1 to 999,999,999.
_POSITIVE_NUMBER = re.compile(r"0*[1-9][0-9]{0,8}")


def _read_command(_flag: str, arguments: Iterable[object]) -> tuple[str, ...]:
    if isinstance(arguments, str):
        raise UsageError("The command is run without a shell, so give it as a list of arguments.")
    return tuple(map(str, arguments))


def _read_auto_or_number(flag: str, value: object) -> int | str:
    if value == AUTO:
        return AUTO
    if not _POSITIVE_NUMBER.fullmatch(str(value)):
        raise UsageError(f"{flag} takes auto or a whole number from 1, not {value!r}.")
    return int(str(value))


@dataclass(frozen=True)
class CommandOptions(Options):
    """The command to run, and the flags that apply only to a command."""

    heading = "Command"
    command: tuple[str, ...] = flag(
        Value("COMMAND", _read_command, repeated=True),
        "The command to run, with its arguments.",
        default=(),
        also=(flags.REST,),
        changes_results=False,
    )
    output_header: int | None = flag(
        flags.number(0), "Number of header lines that the command writes each time.", harmless=0
    )
    output_suffix: str | None = flag(
        Value("SUFFIX"), "File suffix of {output}. The default is the input's suffix."
    )
    keep_braces: bool = flag(
        SWITCH, "Do not fill in {record} and {name}. Use this if they are the command's own syntax."
    )
    shards_per_start: int | str | None = flag(
        Value("auto|N", _read_auto_or_number, choices=(AUTO,)),
        "Number of consecutive shards for each start of the command. The default is auto where "
        "that is safe, and otherwise 1.",
        changes_results=False,
        harmless=1,
    )

    def __post_init__(self) -> None:
        if self.output_suffix and os.sep in self.output_suffix:
            raise UsageError(
                f"--output-suffix must be a suffix such as .tsv, not {self.output_suffix!r}."
            )
