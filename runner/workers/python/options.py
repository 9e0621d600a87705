"""The flags of a --python worker."""

import shlex
from dataclasses import dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, Value, flag
from gpushard.runner.workers.python import params


def _command_line(flag: str, given: object) -> str | None:
    if isinstance(given, list | tuple):
        return shlex.join(map(str, given)) or None
    return flags.text(flag, given) or None


@dataclass(frozen=True)
class PythonOptions(Options):
    heading = "Worker"
    python: str | None = flag(
        Value("FILE.py:NAME", on_repeat=flags.OnRepeat.REFUSED),
        "A function or class to call with each batch.",
        changes_results=False,
    )
    params: tuple[str, ...] = flag(
        Value("NAME=VALUE", params.read, repeated=True),
        "A keyword argument for it, read as JSON where that parses. Repeat for more.",
        default=(),
        called="param",
    )
    interpreter: str | None = flag(
        Value("PYTHON", _command_line),
        "Another Python for it: an executable, an environment's folder, or a command line.",
    )
    explode: bool = flag(SWITCH, "It returns a list for each record. Make a row of each item.")

    def __post_init__(self) -> None:
        if self.python and not all(self.python.rpartition(":")):
            raise UsageError(f"--python takes FILE.py:NAME or MODULE:NAME, not {self.python!r}.")
