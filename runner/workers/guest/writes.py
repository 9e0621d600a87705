"""Tell which of some files the Python code in this process opens for writing, or replaces."""

from __future__ import annotations

import builtins
import io
import os
import sys
from typing import Any, Callable, Iterable

_WRITING = os.O_WRONLY | os.O_APPEND | os.O_TRUNC | os.O_EXCL


class _Observer:
    """A process has one, as an audit hook cannot be removed."""

    def __init__(self) -> None:
        self.paths: dict[str, list[str]] = {}  # by their base names, which are quick to compare
        self.on_write: Callable[[str], None] = lambda _: None
        self.is_installed = False

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITING:
            self._note(arguments[0])
        elif event == "open" and arguments[2] & os.O_CREAT:
            self._note_if_missing(arguments[0])
        elif event == "os.rename":
            self._note(arguments[1])
        elif event == "sqlite3.connect":  # which opens a database alike for reading and writing
            self._note_if_missing(arguments[0])

    def _note_if_missing(self, path: Any) -> None:
        if not os.path.exists(path):
            self._note(path)

    def _note(self, path: Any) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)):  # a file descriptor
            return
        name = os.fsdecode(path)
        for known in self.paths.get(os.path.basename(name), ()):
            if os.path.realpath(known) == os.path.realpath(name):
                self.on_write(known)


_observer = _Observer()


def observe(paths: Iterable[str], on_write: Callable[[str], None]) -> None:
    """From now on, call `on_write` with each of these paths just before it is written."""
    by_name: dict[str, list[str]] = {}
    for path in paths:
        by_name.setdefault(os.path.basename(path), []).append(path)
    _observer.paths, _observer.on_write = by_name, on_write
    if by_name and not _observer.is_installed:
        _observer.is_installed = True
        if hasattr(sys, "addaudithook"):
            sys.addaudithook(_observer.audit)
        else:
            _wrap_open()


def _wrap_open() -> None:
    """Python 3.7 has no audit hooks."""
    plain_open = builtins.open

    def observed_open(file: Any, mode: str = "r", *others: Any, **keywords: Any) -> Any:
        if set(mode) & set("wax"):
            _observer.audit("open", (file, mode, os.O_WRONLY))
        return plain_open(file, mode, *others, **keywords)

    builtins.open = io.open = observed_open
