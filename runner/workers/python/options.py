"""The flags of a --python worker, and those that it shares with a preparer."""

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
        flags.FUNCTION,
        "A Python function or class to call with each batch.",
        changes_results=False,
    )
    explode: bool = flag(
        SWITCH, "Expect a list for each record from the Python worker, and make a row of each item."
    )

    files: bool = flag(
        SWITCH, "Expect files for each record from the Python worker, and merge them into a folder."
    )

    def __post_init__(self) -> None:
        if self.files and self.explode:
            raise UsageError("--files takes any number of files for a record. Leave out --explode.")
        flags.check_function_name("--python", self.python)


@dataclass(frozen=True)
class CodeOptions(Options):
    """The flags that apply to the user's Python code, which is a worker, a preparer or both."""

    heading = "Worker"
    params: tuple[str, ...] = flag(
        Value("NAME=VALUE", params.read, repeated=True),
        "A keyword argument for the Python worker or the preparer, parsed as JSON if possible. Can "
        "be repeated.",
        default=(),
        called="param",
    )
    interpreter: str | None = flag(
        Value("PYTHON", _read_command_line),
        "Run the Python worker and the preparer in another interpreter: an executable, an "
        "environment's folder, or a command line.",
    )
