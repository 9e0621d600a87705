"""Resolve the inputs that the user named: files, datasets within HDF5 files, folders or a pipe."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import InputError, UsageError, flags
from gpushard.base.storage import PIPE


@dataclass(frozen=True)
class NamedInput:
    """An input that the user named."""

    path: Path
    #: "file", "folder" or "pipe".
    kind: str
    #: The path within the file: "/signals" for the input `reads.h5:/signals`.
    inner: str | None = None

    def __str__(self) -> str:
        return PIPE if self.kind == "pipe" else str(self.path)


def resolve_inputs(names: Sequence[str]) -> list[NamedInput]:
    """Resolve the input arguments. Reject an input that is missing, unreadable or repeated."""
    if not names:
        raise UsageError("Name an input to split.")
    resolved = [_resolve(name) for name in names]
    distinct = {(os.path.realpath(named.path), named.inner) for named in resolved}
    if len(distinct) < len(resolved):
        raise UsageError("An input is named twice, which would repeat its records.")
    return resolved


def _resolve(name: str) -> NamedInput:
    if name == PIPE:
        if os.isatty(0):
            raise UsageError("The input - is standard input, but nothing is piped into it.")
        return NamedInput(Path(PIPE), "pipe")
    path = Path(flags.require_local("The input", name)).absolute()
    inner = None
    if not name or not path.exists():
        path, inner = _split_inner_path(name)
    if not os.access(path, os.R_OK):
        raise InputError(f"The input {name} cannot be read. Check its permissions.")
    if path.is_fifo() or name == "/dev/stdin":
        return NamedInput(path, "pipe")
    if not path.is_file() and not path.is_dir():
        raise InputError(f"The input {name} is not a file, a folder or a pipe.")
    return NamedInput(path, "folder" if path.is_dir() else "file", inner)


def _split_inner_path(name: str) -> tuple[Path, str]:
    """Split a name such as `reads.h5:/signals` at the first colon that follows an existing file."""
    for colon in re.finditer(":", name):
        file_name = name[: colon.start()]
        if os.path.isfile(file_name):
            return Path(file_name).absolute(), "/" + name[colon.end() :].strip("/")
    raise InputError(f"The input {name} does not exist.")
