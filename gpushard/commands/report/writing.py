"""`report` from end to end: check the output's name, make the page, and put it in place."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpushard.base import UsageError, console, extras, permissions, storage, storage_errors
from gpushard.commands.report.options import ReportOptions
from gpushard.commands.snapshots import take_snapshot
from gpushard.job import Job
from gpushard.merger import destination

#: Every report has this near its start. The job is not asked, because it may be read-only.
_MARK = b'<meta name="generator" content="gpushard report">'
_MARK_BYTES = 1024


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the search for cycles, which would go over a large job's receipts again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def write_report(job: Job, options: ReportOptions) -> Path:
    """Write the page, and return its path. The job folder is only read."""
    extras.require("plots", "jinja2", "matplotlib")
    snapshot = take_snapshot(job)
    inputs = snapshot.plan.paths if snapshot.plan else []
    path = destination.check_location(None, inputs, options.output, folder=False)
    assert path
    if destination.is_taken(path) and not options.force and not _is_report(path):
        raise UsageError(
            f"{path} exists, and is not a report. Replace it with --force, or choose another name."
        )
    from gpushard.commands.report import page

    content = page.render(snapshot).encode(errors="replace")
    with storage_errors(path), storage.drafting(path.parent) as draft:
        draft.touch()
        if path.exists():
            permissions.inherit(draft, path)
        else:
            permissions.close_like(draft, [job.root])  # The page quotes results and logs.
        draft.write_bytes(content)
        draft.replace(path)
    console.info(f"Wrote {path}: {console.size(len(content))}.")
    return path


def _is_report(path: Path) -> bool:
    with open(path, "rb") as file:
        return _MARK in file.read(_MARK_BYTES)
