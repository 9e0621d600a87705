"""Work out a worker's identity: the flags that affect its results, and its files' checksums."""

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

#: The variable in which a batch script holds the digest of the worker that was submitted.
SUBMITTED_WORKER_VARIABLE = "GPUSHARD_SUBMITTED_WORKER"


@dataclass(frozen=True)
class IdentifiedWorker:
    """A worker together with its identity and dependencies, as they are when a run begins."""

    spec: WorkerSpec
    identity: Identity
    dependencies: Dependencies
    #: The names of the dependencies that --no-track exempts.
    untracked: set[str]
    #: The folders and patterns that the worker names, but that are not watched. Each is paired with
    #: a path to suggest for --track, as in ("refs/*.fa", "refs").
    unwatched: list[tuple[str, str]]
    #: False if the worker will run in another environment, where it may find other files.
    sees_all_files: bool

    @property
    def incoming(self) -> IncomingWorker:
        """The worker in the form that `generations.enter` takes."""
        return IncomingWorker(
            self.spec,
            self.identity,
            self.dependencies,
            ignored=frozenset(self.untracked),
            sees_all_files=self.sees_all_files,
        )

    @property
    def files(self) -> Sequence[Dependency]:
        """The files that the worker is known to read, except for those that --no-track exempts."""
        return self.dependencies.without(self.untracked).files

    @property
    def digest(self) -> str:
        """A digest of the identity that is the same on a login node and on a compute node."""
        return _portable_digest(self.identity, self.spec)


def identify(worker: WorkerSpec, *, elsewhere: bool = False) -> IdentifiedWorker:
    """Find and hash the worker's files. Raise UsageError if the worker cannot possibly start.

    Set `elsewhere` if the worker will run in another environment, whose programs and modules cannot
    be looked up from here.
    """
    kind = worker_table.kind_of(worker)
    arguments: dict[str, object] = {
        "the kind of worker": kind.title,
        **worker_table.describe(worker).arguments,
    }
    if not os.path.isdir(worker.directory):
        raise UsageError(
            f"The worker's directory {worker.directory} is gone. Specify the worker again."
        )
    discovered = kind.module().files(worker, look_up=not elsewhere)
    files = list(discovered.files)
    for flag, value in flags.changed(*worker.groups):
        if not flag.changes_results or value == flag.usual:
            continue
        if flag.value.names_files:
            for name in flags.paths(value):
                files.append(_flag_dependency(worker, flag, name))
                files.extend(_linked_folders(worker, name))
        else:
            arguments[flag.spelled] = list(value) if isinstance(value, tuple) else value
    checksums = {file.name: file.checksum for file in files if file.role is Role.IDENTITY}
    dependencies = words.dependencies_of(words.Discovered(files, discovered.words), worker)
    no_track = worker.common.no_track
    return IdentifiedWorker(
        spec=worker,
        identity=Identity(arguments, checksums),
        dependencies=dependencies,
        untracked=dependencies.names_of(map(worker.path, no_track)) | set(no_track),
        unwatched=list(words.unwatched_words(discovered.words, worker)),
        sees_all_files=not elsewhere,
    )


def generation_digest(generation: Generation) -> str:
    """Return the digest of a generation's worker, to compare with `IdentifiedWorker.digest`."""
    return _portable_digest(generation.identity, worker_table.restore(generation.worker))


def check_submitted(digest: str) -> None:
    """Raise ChangedError if this queued task or merge was submitted for a different worker."""
    submitted_digest = os.environ.get(SUBMITTED_WORKER_VARIABLE)
    if submitted_digest is not None and submitted_digest != digest:
        raise ChangedError(
            "The job's worker has been changed or replaced since this batch job was submitted, so "
            "the batch job will not run. Submit again, unless a later submission is already queued."
        )


def _portable_digest(identity: Identity, worker: WorkerSpec) -> str:
    """Return a digest of an identity that is the same on a login node and on a compute node.

    A file that is found through a search path is left out, as the nodes' search paths may differ.
    """
    looked_up = worker_table.describe(worker).looked_up
    files = {name: checksum for name, checksum in identity.files.items() if name not in looked_up}
    return storage.digest([identity.arguments, files])


def _flag_dependency(worker: WorkerSpec, flag: Flag, name: str) -> Dependency:
    """Return the dependency on a path that was given to a flag.

    A repeatable flag, such as --track, may name any file or folder. Any other flag names a single
    file, which the worker reads while it loads.
    """
    path = worker.path(name)
    if flag.value.repeated:
        if not path.exists():
            raise UsageError(f"{flag.spelled} {name}: there is no such file or folder.")
        return Dependency.from_paths(name, [path])
    if not path.is_file():
        raise UsageError(f"{flag.spelled} {name}: there is no such file.")
    return Dependency.from_paths(flag.spelled, [path], loaded_once=True)


def _linked_folders(worker: WorkerSpec, name: str) -> Iterator[Dependency]:
    """Yield a dependency for each symbolic link to a folder within a tracked folder.

    The checksum of the tracked folder does not cover what such links lead to.
    """
    root = worker.path(name)
    visited = set(root.resolve().parents)
    for folder, subfolders, _ in os.walk(root, followlinks=True):
        real_path = Path(folder).resolve()
        if real_path in visited:
            # The link leads back to a parent folder, or to a folder that was already visited.
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders.sort()
        if folder != str(root) and os.path.islink(folder):
            link_name = os.path.join(name, os.path.relpath(folder, root))
            yield Dependency.from_paths(link_name, [Path(folder)], Role.CODE)
