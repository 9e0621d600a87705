"""Show progress as a bar on a terminal, or as an occasional plain line anywhere else."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpushard.base import console

_FIRST_LINE_SECONDS = 5.0
_MAX_LINE_INTERVAL_SECONDS = 300.0
_BAR_WIDTH = 20

#: Shows progress, given the fraction that is done and a text to go with it.
Display = Callable[[float, str], None]


@contextmanager
def open_display() -> Iterator[Display]:
    """Provide the kind of display that suits standard error. A bar is removed at the end."""
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    if not is_terminal or not console.shows_progress():
        yield _line_display()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    with Progress(
        BarColumn(_BAR_WIDTH),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda done, text: bar.update(task, completed=done, description=text, refresh=True)


def _line_display() -> Display:
    """Return a display that prints lines, at intervals that double up to a limit."""
    began = time.monotonic()
    next_line_at = began + _FIRST_LINE_SECONDS

    def show(done: float, text: str) -> None:
        nonlocal next_line_at
        now = time.monotonic()
        if now >= next_line_at:
            next_line_at = now + min(now - began, _MAX_LINE_INTERVAL_SECONDS)
            console.info(f"{done:.0%}, {text}")

    return show
