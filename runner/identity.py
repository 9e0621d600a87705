"""A worker's identity: the flags that change its results, and the content of its files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import ChangedError, UsageError, flags, storage
from gpushard.base.flags import Flag
from gpushard.job import Generation, Identity, WorkerSpec
from gpushard.job.dependencies import Dependencies, Dependency, Role
from gpushard.job.generations import IncomingWorker
from gpushard.runner.workers import worker_table
from gpushard.runner.workers.discovery import words

#: The variable in which a batch script holds the digest of the worker that it was submitted for.
SUBMITTED = "GPUSHARD_SUBMITTED_WORKER"


@dataclass(frozen=True)
class Identified:
    """A worker as it is when a run begins."""

    spec: WorkerSpec
    identity: Identity
    dependencies: Dependencies
    untracked: set[str]  # the names of those that --no-track exempts
    unwatched: list[tuple[str, str]]  # each folder or pattern that it names, and a path to track
    sees_all_files: bool  # False if it is to run in another environment

    @property
    def incoming(self) -> IncomingWorker:
        ignored = frozenset(self.untracked)
        return IncomingWorker(
            self.spec, self.identity, self.dependencies, ignored, self.sees_all_files
        )

    @property
    def files(self) -> Sequence[Dependency]:
        """The files that it reads, as far as is known."""
        return self.dependencies.without(self.untracked).files

    @property
    def digest(self) -> str:
        return _digest(self.identity, self.spec)


def identify(worker: WorkerSpec, *, elsewhere: bool = False) -> Identified:
    """This is also where a worker that cannot possibly start is refused.

    With `elsewhere`, it is to run in another environment, whose programs and modules are unknown.
    """
    kind = worker_table.kind_of(worker)
    arguments: dict[str, object] = {
        "the kind of worker": kind.title,
        **worker_table.describe(worker).arguments,
    }
    if not os.path.isdir(worker.directory):
        raise UsageError(
            f"The worker's directory {worker.directory} is gone. Name the worker anew."
        )
    named = kind.module().files(worker, look_up=not elsewhere)
    files = list(named.files)
    for flag, value in flags.changed(*worker.groups):
        if not flag.changes_results or value == flag.usual:
            continue
        if flag.value.names_files:
            for name in flags.paths(value):
                files += [_named_file(worker, flag, name), *_linked_folders(worker, name)]
        else:
            arguments[flag.spelled] = list(value) if isinstance(value, tuple) else value
    checksums = {file.name: file.checksum for file in files if file.role is Role.IDENTITY}
    found = words.dependencies_of(words.Discovered(files, named.words), worker)
    no_track = worker.common.no_track
    untracked = found.names_of(map(worker.path, no_track)) | set(no_track)
    unwatched = list(words.unwatched(named.words, worker))
    identity = Identity(arguments, checksums)
    return Identified(worker, identity, found, untracked, unwatched, not elsewhere)


def digest_of(generation: Generation) -> str:
    return _digest(generation.identity, worker_table.restore(generation.worker))


def check_submitted(digest: str) -> None:
    """A queued task or merge must not serve another worker than the one that it was queued for."""
    if os.environ.get(SUBMITTED) not in (None, digest):
        raise ChangedError(
            "The job's worker has been changed or replaced since this was submitted, so it stops. "
            "If no later submission is queued, submit again."
        )


def _digest(identity: Identity, worker: WorkerSpec) -> str:
    """A digest of an identity that a login node and a compute node agree on.

    It leaves out a file that is found through a search path, as their paths may differ.
    """
    looked_up = worker_table.describe(worker).looked_up
    files = {name: value for name, value in identity.files.items() if name != looked_up}
    return storage.digest([identity.arguments, files])


def _named_file(worker: WorkerSpec, flag: Flag, name: str) -> Dependency:
    """A flag for one file names what the worker loads. A repeated one may name anything."""
    path = worker.path(name)
    if flag.value.repeated:
        if not path.exists():
            raise UsageError(f"{flag.spelled} {name}: there is no such file or folder.")
        return Dependency.of(name, [path])
    if not path.is_file():
        raise UsageError(f"{flag.spelled} {name}: there is no such file.")
    return Dependency.of(flag.spelled, [path], loaded_once=True)


def _linked_folders(worker: WorkerSpec, name: str) -> Iterator[Dependency]:
    """Yield the folders that a tracked folder links to, which its own checksum does not cover."""
    root = worker.path(name)
    seen = set(root.resolve().parents)
    for folder, subfolders, _ in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        if real in seen:
            subfolders.clear()  # a link that leads back
            continue
        seen.add(real)
        subfolders.sort()
        if folder != str(root) and os.path.islink(folder):
            link = os.path.join(name, os.path.relpath(folder, root))
            yield Dependency.of(link, [Path(folder)], Role.CODE)
