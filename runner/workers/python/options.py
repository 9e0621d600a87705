"""The flags of a --python worker."""

import shlex
from dataclasses import dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, Value, flag
from gpushard.runner.workers.python import params


def _read_command_line(flag: str, value: object) -> str | None:
    """Return a command line as one string, or None if it is empty. The API may pass a list."""
    if isinstance(value, list | tuple):
        return shlex.join(map(str, value)) or None
    return flags.text(flag, value) or None


@dataclass(frozen=True)
class PythonOptions(Options):
    """The function or class to call, and the flags that apply only to a Python worker."""

    heading = "Worker"
    python: str | None = flag(
        Value("FILE.py:NAME", on_repeat=flags.OnRepeat.REFUSED),
        "A Python function or class to call with each batch.",
        changes_results=False,
    )
    params: tuple[str, ...] = flag(
        Value("NAME=VALUE", params.read, repeated=True),
        "A keyword argument for the Python worker, parsed as JSON if possible. Can be repeated.",
        default=(),
        called="param",
    )
    interpreter: str | None = flag(
        Value("PYTHON", _read_command_line),
        "Run the Python worker in another interpreter: an executable, an environment's folder, or "
        "a command line.",
    )
    explode: bool = flag(
        SWITCH, "Expect a list for each record from the Python worker, and make a row of each item."
    )

    def __post_init__(self) -> None:
        if not self.python:
            return
        target, _, name = self.python.rpartition(":")
        if not target or not name:
            raise UsageError(f"--python takes FILE.py:NAME or MODULE:NAME, not {self.python!r}.")
