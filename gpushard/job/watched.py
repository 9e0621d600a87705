"""Files that a worker's results depend on, though the user did not say so.

These are the modules that a script imports, and the files that a command names. They are not part
of the worker's identity, so that a job that was begun before they were watched can go on. The first
run of a generation fixes the list, so a file that the command makes later is never on it.
"""

from collections.abc import Mapping
from contextlib import suppress

from gpushard.base import storage
from gpushard.job.paths import Job


def remember(job: Job, generation: int, checksums: Mapping[str, str]) -> None:
    if not storage.exists(job.watched(generation)):
        storage.create_json(job.watched(generation), checksums)


def names(job: Job, generation: int) -> set[str]:
    return {name for name in _saved(job, generation) if not is_written(job, name)}


def changes(job: Job, generation: int, checksums: Mapping[str, str | None]) -> list[str]:
    """`checksums` has None for a file that the user does not want watched."""
    return [
        f"the content of {name} differs" if name in checksums else f"{name} is gone or empty"
        for name, checksum in _saved(job, generation).items()
        if checksums.get(name, "") not in (checksum, None) and not is_written(job, name)
    ]


def mark_written(job: Job, name: str) -> None:
    """Note that the command itself writes this file, as it would a log."""
    job.all_written.mkdir(exist_ok=True)
    storage.replace_json(job.written(name), {"name": name})


def is_written(job: Job, name: str) -> bool:
    return storage.exists(job.written(name))


def notes(job: Job) -> list[str]:
    return [
        f"{name} changed whenever the command ran, so it is taken for a log and is not watched."
        for name in sorted(storage.read_each(job.all_written, lambda name: str(name)))
    ]


def _saved(job: Job, generation: int) -> dict[str, str]:
    with suppress(FileNotFoundError, ValueError):
        return dict(storage.read_json(job.watched(generation)))
    return {}
