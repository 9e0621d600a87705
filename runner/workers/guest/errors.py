"""Tell of an exception from a user's code."""

from __future__ import annotations

import sysconfig
import traceback
from types import FrameType

_MESSAGE_CHARACTERS = 600
_OURS = ("gpushard", "_gpushard")


def summary(error: BaseException) -> str:
    """The last place in the user's own files, the exception's class, and its message."""
    text = f"{type(error).__name__}: {error}".strip(": ")[:_MESSAGE_CHARACTERS]
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
    frames = [
        f"{frame.f_code.co_filename}, line {line}: "
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(libraries) and not _is_ours(frame)
    ]
    return "".join(frames[-1:]) + text


def log(error: BaseException) -> None:
    """Print the traceback from where the user's code begins; all of it if that never ran."""
    start = error.__traceback__
    while start and _is_ours(start.tb_frame):
        start = start.tb_next
    traceback.print_exception(type(error), error, start or error.__traceback__)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__package__")).startswith(_OURS)
