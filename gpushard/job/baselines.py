"""A generation's baseline: the content that its results rest on, beside the worker's identity.

The first run of a generation saves the checksum of every dependency that exists. A file is exempt
only once the worker has been seen to write it, as it would a log. That ends with the generation.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from gpushard.base import InputError, storage
from gpushard.job import dependencies
from gpushard.job.dependencies import Change, Dependencies, Dependency, Role
from gpushard.job.paths import Job


def remember(job: Job, generation: int, now: Dependencies) -> None:
    if not storage.exists(job.baseline(generation)):
        storage.create_json(job.baseline(generation), now.checksums)


def load(job: Job, generation: int) -> dict[str, str] | None:
    """None if no run of this release has entered the generation."""
    try:
        return dict(storage.read_json(job.baseline(generation)))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{job.baseline(generation)} is damaged, so changed files cannot be told. If none has "
            "changed, delete it."
        ) from error


def changes(job: Job, generation: int, now: Dependencies) -> list[Change]:
    """List the files that differ from the baseline, but for those that the worker writes."""
    saved, checksums = load(job, generation), now.checksums
    if saved is None:  # an earlier release's list has only some of the files
        saved = _of_earlier_release(job, generation)
        checksums = {name: value for name, value in checksums.items() if name in saved}
    roles = {file.name: file.role for file in now.files}
    return [
        replace(
            change,
            role=Role.DATA if change.name in now.absent else roles.get(change.name, Role.CODE),
        )
        for change in dependencies.compare(saved, checksums)
        if not is_written(job, generation, change.name)
    ]


def expected(job: Job, generation: int, now: Dependencies) -> Dependencies:
    """Return the dependencies with the baseline's content, which workers hold the files against."""
    saved = load(job, generation) or {}
    files, absent = [], dict(now.absent)
    for file in now.files:
        if file.role is Role.IDENTITY or saved.get(file.name) == file.checksum:
            files.append(file)
        else:
            checksum = saved.get(file.name, dependencies.ABSENT)
            files.append(replace(file, checksum=checksum, stamp=""))
    for name in saved.keys() & absent.keys():
        files.append(Dependency(name, [absent.pop(name)], saved[name], "", Role.DATA))
    return Dependencies(files, absent)


def mark_written(job: Job, generation: int, names: Iterable[str]) -> None:
    """Note that the worker itself writes these files."""
    for name in names:
        if not is_written(job, generation, name):
            job.all_written(generation).mkdir(exist_ok=True)
            storage.replace_json(job.written(generation, name), {"name": name})


def is_written(job: Job, generation: int, name: str) -> bool:
    return storage.exists(job.written(generation, name))


def notes(job: Job, generation: int) -> list[str]:
    names = storage.read_each(job.all_written(generation), lambda name: str(name))
    return [f"the run itself writes {name}, so that file is not watched." for name in sorted(names)]


def _of_earlier_release(job: Job, generation: int) -> dict[str, str]:
    """Formats 1 to 4 kept their own list, and beside it the names of all generations' logs."""
    with suppress(FileNotFoundError, ValueError):
        saved = dict(storage.read_json(job.legacy_watched(generation)))
        logs = set(storage.read_each(job.legacy_written, lambda name: str(name)))
        return {name: checksum for name, checksum in saved.items() if name not in logs}
    return {}
