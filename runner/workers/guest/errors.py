"""Describe and log an exception from the user's code."""

from __future__ import annotations

import sysconfig
import traceback
from types import FrameType

_MAX_MESSAGE_LENGTH = 600
#: In another interpreter, these modules are loaded as the package `_gpushard`.
_GPUSHARD_PACKAGES = ("gpushard", "_gpushard")


def summary(error: BaseException) -> str:
    """Return a text such as "w.py, line 3: KeyError: 'x'".

    The location is the innermost one in the user's own files. It is left out if there is none.
    """
    message = f"{type(error).__name__}: {error}".strip(": ")[:_MAX_MESSAGE_LENGTH]
    # Code that has no file gets a name such as <string>.
    library_prefixes = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
    location = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        filename = frame.f_code.co_filename
        if not filename.startswith(library_prefixes) and not _is_gpushard_frame(frame):
            location = f"{filename}, line {line}: "
    return location + message


def log(error: BaseException) -> None:
    """Print the traceback without gpushard's outer frames, unless it has no other frames."""
    start = error.__traceback__
    while start and _is_gpushard_frame(start.tb_frame):
        start = start.tb_next
    traceback.print_exception(type(error), error, start or error.__traceback__)


def _is_gpushard_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__package__")).startswith(_GPUSHARD_PACKAGES)
