"""What the user named as inputs: files, datasets within them, folders, or a pipe."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import InputError, UsageError, flags
from gpushard.base.storage import PIPE


@dataclass(frozen=True)
class Named:
    path: Path
    kind: str  # file, folder or pipe
    inner: str | None = None  # the /path of file.h5:/path

    def __str__(self) -> str:
        return PIPE if self.kind == "pipe" else str(self.path)


def locate(names: Sequence[str]) -> list[Named]:
    if not names:
        raise UsageError("Name an input to split.")
    found = [_existing(name) for name in names]
    if len({(os.path.realpath(named.path), named.inner) for named in found}) < len(found):
        raise UsageError("An input is named twice, which would repeat its records.")
    return found


def _existing(name: str) -> Named:
    if name == PIPE:
        if os.isatty(0):
            raise UsageError("The input - is standard input, but nothing is piped into it.")
        return Named(Path(PIPE), "pipe")
    path, inner = Path(flags.require_local("The input", name)).absolute(), None
    if not name or not path.exists():
        colons = (found.start() for found in re.finditer(":", name))
        at = next((at for at in colons if os.path.isfile(name[:at])), None)
        if at is None:
            raise InputError(f"The input {name} does not exist.")
        path, inner = Path(name[:at]).absolute(), "/" + name[at + 1 :].strip("/")
    if not os.access(path, os.R_OK):
        raise InputError(f"The input {name} cannot be read. Check its permissions.")
    if path.is_fifo() or name == "/dev/stdin":
        return Named(path, "pipe")
    if not path.is_file() and not path.is_dir():
        raise InputError(f"The input {name} is not a file, a folder or a pipe.")
    return Named(path, "folder" if path.is_dir() else "file", inner)
