"""Put a failure into words: from an exit status or the end of a log."""

import os
import re
import signal
from pathlib import Path

from gpushard.models.runtimes.faults import is_out_of_memory, is_taken
from gpushard.runner.messages import Failed

_TAIL_LINES = 12
_TAIL_BYTES = 2000


def describe_exit(who: str, status: int) -> str:
    """`status` is an exit status, or minus a signal."""
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):  # the second is how a shell reports it
        return (
            f"{who} was killed (SIGKILL). The likely cause is the host's out-of-memory (OOM) "
            "killer or the job's memory limit: use fewer workers or a smaller --batch-size, "
            "or ask for more memory"
        )
    if status >= 0:
        return f"{who} exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"{who} was ended by {name}"


def log_tail(log: Path, start: int = 0) -> str:
    try:
        with open(log, "rb") as file:
            file.seek(max(start, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            text = file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
    return "\n".join([line for line in text.splitlines() if line.strip()][-_TAIL_LINES:])


def kind_of(cause: str) -> str:
    """The same for causes that differ only in their numbers, quoted values and attempt names."""
    return re.sub(r"[0-9a-f]{8}|\d[\d,]*|'[^']*'", "#", cause)


def may_lack_memory(status: int, tail: str) -> bool:
    """Whether a worker that ended so, with this in its log, may have run out of GPU memory."""
    return status == -signal.SIGABRT or is_out_of_memory(tail)


def is_crowded_out(failed: Failed, *, loaded: bool) -> bool:
    """Whether the worker may have failed only because another worker has its GPU."""
    text = f"{failed.cause}\n{failed.log_tail}"
    return is_taken(text) or (not loaded and is_out_of_memory(text))
