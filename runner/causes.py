"""Explain a failure from an exit status or from the end of a log."""

import os
import re
import signal
from pathlib import Path

from gpushard.models.runtimes.faults import is_gpu_taken, is_out_of_memory
from gpushard.runner.messages import Failed

#: If signal N ends a command, a shell exits with the status 128 + N.
SHELL_SIGNAL_OFFSET = 128
_TAIL_LINES = 12
_TAIL_BYTES = 2000
_VARIABLE_PARTS = re.compile(
    r"""
      [0-9a-f]{8}  # part of an attempt's name
    | \d[\d,]*     # a number, such as 1,024
    | '[^']*'      # a quoted value
    """,
    re.VERBOSE,
)


def describe_exit(who: str, status: int) -> str:
    """Return a clause that says how a process ended.

    Args:
        who: The subject of the clause, such as "the worker".
        status: The exit status, or a negated signal number.
    """
    if status in (-signal.SIGKILL, SHELL_SIGNAL_OFFSET + signal.SIGKILL):
        return (
            f"{who} was killed (SIGKILL). The likely cause is the host's out-of-memory (OOM) "
            "killer or the job's memory limit: use fewer workers or a smaller --batch-size, "
            "or ask for more memory"
        )
    if status >= 0:
        return f"{who} exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"{who} was ended by {name}"


def log_tail(log: Path, start: int = 0) -> str:
    """Return a log's last few non-blank lines, ignoring everything before the offset `start`.

    Return an empty string if the log cannot be read.
    """
    try:
        with open(log, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(start, size - _TAIL_BYTES))
            text = file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
    lines = [line for line in text.splitlines() if line.strip()]
    return "\n".join(lines[-_TAIL_LINES:])


def grouping_key(cause: str) -> str:
    """Return a key shared by causes that differ only in numbers, quoted values or attempt names."""
    return _VARIABLE_PARTS.sub("#", cause)


def may_lack_memory(status: int, tail: str) -> bool:
    """Return whether a worker's exit status or log suggests that it ran out of GPU memory."""
    return status == -signal.SIGABRT or is_out_of_memory(tail)


def is_crowded_out(failed: Failed, *, loaded: bool) -> bool:
    """Return whether a worker may have failed only because another worker is using its GPU.

    Running out of memory counts as such a failure only if `loaded` is False.
    """
    text = f"{failed.cause}\n{failed.log_tail}"
    return is_gpu_taken(text) or (not loaded and is_out_of_memory(text))
