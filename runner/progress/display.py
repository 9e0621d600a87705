"""A progress bar on a terminal; elsewhere a plain line now and then."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpushard.base import console

_FIRST_LINE_SECONDS = 5.0
_LINE_SECONDS = 300.0


#: Shows the share that is done, and words to go with it.
Display = Callable[[float, str], None]


@contextmanager
def open_display() -> Iterator[Display]:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield _lines()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    terminal = Console(stderr=True, soft_wrap=True)
    with Progress(
        *columns, console=terminal, transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        attempt = bar.add_task("starting", total=1)
        yield lambda done, text: bar.update(attempt, completed=done, description=text, refresh=True)


def _lines() -> Display:
    began = time.monotonic()
    due = began + _FIRST_LINE_SECONDS

    def show(done: float, text: str) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + min(now - began, _LINE_SECONDS)
            console.info(f"{done:.0%}, {text}")

    return show
