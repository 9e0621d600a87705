"""Save a generation's baseline, and compare the worker's dependencies with it.

The baseline covers the watched files. These are the files that results depend on, but that are not
part of the worker's identity. The first run of a generation saves the checksum of each watched file
that exists. A file is exempt from the comparison only once the worker has been seen to write the
file, as with a log. The exemption ends with the generation.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from gpushard.base import InputError, storage
from gpushard.job import dependencies
from gpushard.job.dependencies import Change, Dependencies, Dependency, Role
from gpushard.job.paths import Job


def save_if_missing(job: Job, generation: int, current: Dependencies) -> None:
    """Save the current checksums as the generation's baseline, unless a baseline exists."""
    if not storage.exists(job.baseline(generation)):
        storage.create_json(job.baseline(generation), current.checksums)


def load(job: Job, generation: int) -> dict[str, str] | None:
    """Return the baseline's checksum for each dependency, by name.

    Return None if there is no baseline, because no run of this release has entered the generation.
    """
    try:
        return dict(storage.read_json(job.baseline(generation)))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{job.baseline(generation)} is damaged, so gpushard cannot tell whether the worker's "
            "files have changed. If none of them has changed, delete the damaged file."
        ) from error


def list_changes(job: Job, generation: int, current: Dependencies) -> list[Change]:
    """List the files that differ from the baseline, except for files that the worker writes."""
    baseline = load(job, generation)
    checksums = current.checksums
    if baseline is None:
        # Earlier releases watched fewer files, so only the files that they listed are compared.
        baseline = _load_legacy(job, generation)
        checksums = {name: value for name, value in checksums.items() if name in baseline}
    roles = {file.name: file.role for file in current.files}
    differences = []
    for change in dependencies.compare(baseline, checksums):
        if is_written(job, generation, change.name):
            continue
        role = Role.DATA if change.name in current.absent else roles.get(change.name, Role.CODE)
        differences.append(replace(change, role=role))
    return differences


def expected_dependencies(job: Job, generation: int, current: Dependencies) -> Dependencies:
    """Return the current dependencies, with their checksums taken from the baseline.

    A running worker compares the files on disk with these checksums.
    """
    baseline = load(job, generation) or {}
    files = []
    for file in current.files:
        if file.role is Role.IDENTITY or baseline.get(file.name) == file.checksum:
            files.append(file)
        else:
            # An empty stamp matches no file, so the worker will compare the content.
            checksum = baseline.get(file.name, dependencies.ABSENT)
            files.append(replace(file, checksum=checksum, stamp=""))
    absent = dict(current.absent)
    for name in baseline.keys() & absent.keys():
        path = absent.pop(name)
        files.append(Dependency(name, [path], baseline[name], stamp="", role=Role.DATA))
    return Dependencies(files, absent)


def mark_written(job: Job, generation: int, names: Iterable[str]) -> None:
    """Record that the worker itself writes the named files, so that they are no longer watched."""
    for name in names:
        if not is_written(job, generation, name):
            job.all_written(generation).mkdir(exist_ok=True)
            storage.replace_json(job.written(generation, name), {"name": name})


def is_written(job: Job, generation: int, name: str) -> bool:
    """Return whether a worker of this generation has been seen to write the named file."""
    return storage.exists(job.written(generation, name))


def notes(job: Job, generation: int) -> list[str]:
    """Return a note for the user about each file that the worker itself writes."""
    names = storage.read_each(job.all_written(generation), lambda name: str(name))
    return [f"the run itself writes {name}, so that file is not watched." for name in sorted(names)]


def _load_legacy(job: Job, generation: int) -> dict[str, str]:
    """Return the baseline that job formats 1 to 4 saved, or an empty dict if there is none.

    Those formats kept one list, for all generations, of the files that the worker writes. The files
    on that list are left out.
    """
    with suppress(FileNotFoundError, ValueError):
        baseline = dict(storage.read_json(job.legacy_watched(generation)))
        written = set(storage.read_each(job.legacy_written, lambda name: str(name)))
        return {name: checksum for name, checksum in baseline.items() if name not in written}
    return {}
