"""Describe what a worker's results depend on, and find out what has changed.

`run` and `train` use the same three steps. They describe their files as `Dependency` values, list
each `Change` since the saved results were made, and call `decide` to learn what to do about it.
"""

import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import Self

from gpushard.base import storage
from gpushard.base.errors import ChangedError, UnexplainedChangeError
from gpushard.base.json_types import JsonObject
from gpushard.job import inputs

#: The checksum of a file that is missing or empty. No result can depend on such a file's content.
ABSENT = ""
#: A file that is too large to hash whole has the checksum `DIGEST@MODIFICATION_TIME`.
TIME_MARK = "@"


class Role(StrEnum):
    """The way in which a worker depends on a file."""

    #: A script, model or tracked path. The file is part of the worker's identity.
    IDENTITY = "identity"
    #: A module or script that a file of the identity imports or calls.
    CODE = "code"
    #: Any other file that the worker names. The file may turn out to be the worker's log.
    DATA = "data"


@dataclass(frozen=True)
class Dependency:
    """A file, a folder or the files of one model, with the checksum that results depend on."""

    name: str  # The name in messages and in the baseline.
    paths: Sequence[str]
    checksum: str
    #: A digest of the files' sizes and times, which are quicker to compare than the content.
    #: None if a file was missing.
    stamp: str | None
    role: Role = Role.IDENTITY
    #: True if the worker reads the files only while loading, so that a later change is harmless.
    loaded_once: bool = False

    @classmethod
    def from_paths(
        cls,
        name: str,
        paths: Iterable[Path],
        role: Role = Role.IDENTITY,
        *,
        loaded_once: bool = False,
    ) -> Self:
        """Describe the files as they are now."""
        path_names = [str(path) for path in paths]
        # The stamp is taken first, so that a change during hashing is noticed later.
        stamp = _stamp(path_names)
        return cls(name, path_names, _checksum(path_names, role), stamp, role, loaded_once)

    def current_stamp(self) -> str | None:
        """Return the files' current stamp, or None if a file is missing."""
        return _stamp(self.paths)

    def has_same_content(self) -> bool:
        """Hash the files again, and return whether the checksum is unchanged."""
        try:
            return _checksum(self.paths, self.role) == self.checksum
        except FileNotFoundError:
            return False

    def check(self) -> None:
        """Raise ChangedError if the content changed. Hash the files only if the stamp differs."""
        if self.current_stamp() != self.stamp and not self.has_same_content():
            raise self.changed_error()

    def changed_error(self) -> ChangedError:
        """Return the error that stops a run because this dependency has changed."""
        message = (
            f"{self.paths[0]} changed during the run, so the run has stopped. The finished shards "
            "are kept. Restore the file, or continue with --keep-results or --restart."
        )
        if self.role is Role.IDENTITY:
            return ChangedError(message)
        message += (
            " If the results do not depend on the file, for example because it is a log, add "
            f"--no-track {self.name}."
        )
        if self.role is Role.DATA:
            return UnexplainedChangeError(message)
        return ChangedError(message)


@dataclass(frozen=True)
class Dependencies:
    """All of a worker's dependencies."""

    files: Sequence[Dependency] = ()
    #: Maps each string that might be a file name to the file's path, if that file does not exist
    #: yet. These strings are separate from `files` because a function may capture millions of them.
    absent: Mapping[str, str] = field(default_factory=dict)

    @property
    def checksums(self) -> dict[str, str]:
        """The checksum of each watched file, by name. Files of the identity are left out."""
        return {file.name: file.checksum for file in self.files if file.role is not Role.IDENTITY}

    def without(self, names: set[str]) -> "Dependencies":
        """Return a copy without the named dependencies. Files of the identity are always kept."""
        files = [
            file for file in self.files if file.role is Role.IDENTITY or file.name not in names
        ]
        absent = {name: path for name, path in self.absent.items() if name not in names}
        return Dependencies(files, absent)

    def names_of(self, paths: Iterable[str | Path]) -> set[str]:
        """Return the names of the watched or absent dependencies that refer to any of `paths`."""
        real_paths = {os.path.realpath(path) for path in paths}
        if not real_paths:
            return set()
        watched = (file for file in self.files if file.role is not Role.IDENTITY)
        names = {file.name for file in watched if os.path.realpath(file.paths[0]) in real_paths}
        # Comparing base names first saves a file system look-up for most absent paths.
        base_names = {os.path.basename(path) for path in real_paths}
        for name, path in self.absent.items():
            if os.path.basename(path) in base_names and os.path.realpath(path) in real_paths:
                names.add(name)
        return names

    def to_json(self) -> JsonObject:
        """Return the dependencies as a JSON object."""
        return {"files": [vars(file) for file in self.files], "absent": self.absent}

    @classmethod
    def from_json(cls, saved: JsonObject) -> Self:
        """Rebuild the dependencies from the output of `to_json`."""
        files = []
        for file in saved["files"]:
            values = file | {"role": Role(file["role"])}
            files.append(Dependency(**values))
        return cls(files, saved["absent"])


@dataclass(frozen=True)
class Change:
    """One difference in a flag or file since the saved results were made."""

    name: str  # The name of the flag or dependency.
    text: str  # A clause for a message, such as "the content of model.py differs".
    role: Role = Role.IDENTITY


@dataclass(frozen=True)
class Identity:
    """The flags and files that decide the results of a worker or of a training run."""

    arguments: JsonObject  # The value of each flag that affects the results.
    files: dict[str, str]  # The checksum of each script and model, by its role or name.

    def changes_since(self, old: "Identity") -> list[Change]:
        """List the arguments, and then the files, in which this identity differs from `old`."""
        argument_changes = []
        for name in sorted(self.arguments.keys() | old.arguments.keys()):
            before = old.arguments.get(name)
            now = self.arguments.get(name)
            if before != now:
                argument_changes.append(Change(name, f"{name} was {before!r} and is now {now!r}"))
        file_changes = compare(old.files, self.files)
        if argument_changes:
            # A different command naturally has different files, so mention only shared files.
            shared = old.files.keys() & self.files.keys()
            file_changes = [change for change in file_changes if change.name in shared]
        return argument_changes + file_changes


def compare(old: Mapping[str, str], new: Mapping[str, str]) -> list[Change]:
    """List the differences between two mappings of names to checksums.

    If a mapping lacks a name, that file was missing or empty.
    """
    changes = []
    for name in sorted(old.keys() | new.keys()):
        if name not in old:
            changes.append(Change(name, f"{name} was missing or empty, and now has content"))
        elif name not in new:
            changes.append(Change(name, f"{name} is gone or empty"))
        elif _without_time(old[name]) != _without_time(new[name]):
            changes.append(Change(name, f"the content of {name} differs"))
        elif TIME_MARK in old[name] and old[name] != new[name]:
            changes.append(Change(name, f"{name}, which is too large to compare, was modified"))
    return changes


def describe_changes(changes: Iterable[Change]) -> str:
    """Join the descriptions of the changes, for use in a message."""
    return "; ".join(change.text for change in changes)


@dataclass(frozen=True)
class Policy:
    """The flags with which the user says what to do with existing results."""

    restart: bool = False
    keep_results: bool = False
    rerun_changed: bool = False


class Decision(Enum):
    """What to do with existing results."""

    RESUME = auto()
    START_AFRESH = auto()
    KEEP_RESULTS = auto()  # Keep the existing results, and compute the rest with the new worker.
    REFUSE = auto()


def decide(
    changes: Sequence[Change], policy: Policy, *, has_results: bool, has_peers: bool = False
) -> Decision:
    """Decide what to do with existing results, given what has changed since they were made.

    Args:
        changes: The differences from the saved identity or baseline.
        policy: What the user asked for.
        has_results: Whether any result has been saved.
        has_peers: Whether other runs are working on the same results.
    """
    if policy.restart:
        return Decision.START_AFRESH
    if not changes:
        return Decision.RESUME
    if not has_results:
        # The changed files may be logs that another run is writing for its first shard. Resuming is
        # safe even if they are not logs, because then no worker will publish a result.
        may_be_logs = has_peers and all(change.role is Role.DATA for change in changes)
        return Decision.RESUME if may_be_logs else Decision.START_AFRESH
    if policy.keep_results:
        return Decision.KEEP_RESULTS
    return Decision.START_AFRESH if policy.rerun_changed else Decision.REFUSE


def has_data(path: str | Path) -> bool:
    """Return whether the path is a readable file that is not empty."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # Most candidate strings are not paths at all.
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size > 0 and os.access(path, os.R_OK)


def _checksum(paths: Sequence[str], role: Role) -> str:
    """Return the checksum of a dependency's files.

    A very large data file is only sampled, so its checksum includes the modification time.
    """
    if role is Role.DATA and not has_data(paths[0]):
        return ABSENT
    paths = _with_journals(paths)
    if role is Role.DATA and os.path.getsize(paths[0]) > inputs.MAX_HASHED_BYTES:
        status, partial_checksum = inputs.hash_probes(Path(paths[0]))
        journals = [storage.measure(Path(path)) for path in paths[1:]]
        digest = storage.digest([status.st_size, partial_checksum, *journals])
        return f"{digest}{TIME_MARK}{status.st_mtime_ns}"
    return storage.digest([storage.measure(Path(path)) for path in paths])


def _without_time(checksum: str) -> str:
    return checksum.partition(TIME_MARK)[0]


def _with_journals(paths: Sequence[str]) -> list[str]:
    """Add any SQLite write-ahead logs, which hold changes that the database file still lacks."""
    journals = (f"{path}-wal" for path in paths)
    return [*paths, *filter(has_data, journals)]


def _stamp(paths: Sequence[str]) -> str | None:
    """Return a digest of the files' sizes and times, or None if a file is missing."""
    paths = _with_journals(paths)
    try:
        statuses = [file.stat() for path in paths for file in storage.files_under(Path(path))]
    except (FileNotFoundError, NotADirectoryError):
        return None
    return storage.digest(
        [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    )
