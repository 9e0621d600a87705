"""Report when the Python code in this process is about to write or replace a watched file."""

from __future__ import annotations

import builtins
import io
import os
import sys
from typing import Any, Callable, Iterable

#: Any of these flags of open(2) shows that a file will be written.
_WRITING_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_TRUNC | os.O_EXCL


class _Observer:
    """An audit hook and its state. A process has only one, because a hook cannot be removed."""

    def __init__(self) -> None:
        #: The watched paths, grouped by base name so that most other files are dismissed quickly.
        self.paths: dict[str, list[str]] = {}
        self.on_write: Callable[[str], None] = lambda _: None
        self.is_installed = False

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Handle one audit event. See `sys.addaudithook`."""
        if event == "open":  # The arguments are the path, the mode and the flags.
            path = arguments[0]
            flags = arguments[2]
            if flags & _WRITING_FLAGS or (flags & os.O_CREAT and not os.path.exists(path)):
                self._report(path)
        elif event == "os.rename":
            destination = arguments[1]
            self._report(destination)
        elif event == "sqlite3.connect":
            # SQLite opens a database in the same way for reading and for writing. So only the
            # creation of a database is certain to be a write.
            database = arguments[0]
            if not os.path.exists(database):
                self._report(database)

    def _report(self, path: object) -> None:
        """Call `on_write` if `path` is one of the watched files."""
        if not isinstance(path, (str, bytes, os.PathLike)):  # It is a file descriptor.
            return
        name = os.fsdecode(path)
        for watched in self.paths.get(os.path.basename(name), ()):
            if os.path.realpath(watched) == os.path.realpath(name):
                self.on_write(watched)


_observer = _Observer()


def observe(paths: Iterable[str], on_write: Callable[[str], None]) -> None:
    """From now on, call `on_write` with any of these paths just before that file is written.

    The paths and the callback replace those of an earlier call.
    """
    paths_by_name: dict[str, list[str]] = {}
    for path in paths:
        paths_by_name.setdefault(os.path.basename(path), []).append(path)
    _observer.paths = paths_by_name
    _observer.on_write = on_write
    if paths_by_name and not _observer.is_installed:
        _observer.is_installed = True
        if hasattr(sys, "addaudithook"):
            sys.addaudithook(_observer.audit)
        else:
            _wrap_open()


def _wrap_open() -> None:
    """Make the built-in `open` report writes, because Python 3.7 has no audit hooks."""
    plain_open = builtins.open

    def observed_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax"):
            _observer.audit("open", (file, mode, os.O_WRONLY))
        return plain_open(file, mode, *args, **kwargs)

    builtins.open = observed_open
    io.open = observed_open
