"""What a worker's results depend on, and the one comparison that finds what has changed.

`run` and `train` both describe their files as `Dependency` values, list the `Change`s since the
saved results were made, and let `decide` say what follows.
"""

import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import Any, Self

from gpushard.base import storage
from gpushard.base.errors import ChangedError, UnexplainedChangeError
from gpushard.job import inputs

#: The checksum of a file that is missing or empty. No result can depend on what it holds.
ABSENT = ""
#: In the checksum of a file that is only sampled, this comes before its modification time.
TIME_MARK = "@"


class Role(StrEnum):
    IDENTITY = "identity"  # a script, model or tracked path, which is part of the worker's identity
    CODE = "code"  # a module or script that one of those imports or calls
    DATA = "data"  # any other file that the worker names. It may turn out to be the worker's log.


@dataclass(frozen=True)
class Dependency:
    """A file, a folder, or the files of one model, with the content that results rest on."""

    name: str
    paths: Sequence[str]
    checksum: str
    stamp: str | None  # of the sizes and times, which are quicker to compare than the content
    role: Role = Role.IDENTITY
    loaded_once: bool = False  # after which a change no longer affects a running worker

    @classmethod
    def of(
        cls,
        name: str,
        paths: Iterable[Path],
        role: Role = Role.IDENTITY,
        *,
        loaded_once: bool = False,
    ) -> Self:
        """Describe the files as they are now."""
        names = [str(path) for path in paths]
        stamp = _stamp(names)  # first, so that a change while hashing is noticed later
        return cls(name, names, _checksum(names, role), stamp, role, loaded_once)

    def stamp_now(self) -> str | None:
        """None if a file is gone."""
        return _stamp(self.paths)

    def has_same_content(self) -> bool:
        try:
            return _checksum(self.paths, self.role) == self.checksum
        except FileNotFoundError:
            return False

    def check(self) -> None:
        if self.stamp_now() != self.stamp and not self.has_same_content():
            raise self.changed_error()

    def changed_error(self) -> ChangedError:
        message = (
            f"{self.paths[0]} changed during the run, so the run stops; what is finished is kept. "
            "Restore it, or go on with --keep-results or --restart."
        )
        if self.role is Role.IDENTITY:
            return ChangedError(message)
        message += f" If results do not depend on it, as with a log, say --no-track {self.name}."
        return (UnexplainedChangeError if self.role is Role.DATA else ChangedError)(message)


@dataclass(frozen=True)
class Dependencies:
    """All of a worker's dependencies."""

    files: Sequence[Dependency] = ()
    #: Each word that could name a file and does not yet, with the path that it would name. They
    #: are kept apart from `files`, as a function may capture millions of words.
    absent: Mapping[str, str] = field(default_factory=dict)

    @property
    def checksums(self) -> dict[str, str]:
        """Those of the files that are not part of the worker's identity."""
        return {file.name: file.checksum for file in self.files if file.role is not Role.IDENTITY}

    def without(self, names: set[str]) -> "Dependencies":
        """Leave out these names. A file of the worker's identity cannot be left out."""
        files = [one for one in self.files if one.role is Role.IDENTITY or one.name not in names]
        absent = {name: path for name, path in self.absent.items() if name not in names}
        return Dependencies(files, absent)

    def names_of(self, paths: Iterable[str | Path]) -> set[str]:
        """Return the names under which the worker knows any of these files."""
        wanted = {os.path.realpath(path) for path in paths}
        if not wanted:
            return set()
        others = (file for file in self.files if file.role is not Role.IDENTITY)
        names = {file.name for file in others if os.path.realpath(file.paths[0]) in wanted}
        base_names = set(map(os.path.basename, wanted))  # which spares most words a look-up
        for name, path in self.absent.items():
            if os.path.basename(path) in base_names and os.path.realpath(path) in wanted:
                names.add(name)
        return names

    def to_json(self) -> dict[str, Any]:
        return {"files": [vars(file) for file in self.files], "absent": self.absent}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        files = [Dependency(**file | {"role": Role(file["role"])}) for file in saved["files"]]
        return cls(files, saved["absent"])


@dataclass(frozen=True)
class Change:
    name: str
    text: str  # a clause for a message
    role: Role = Role.IDENTITY


@dataclass(frozen=True)
class Identity:
    """The flags and files that make a worker, or a training, the one that it is."""

    arguments: dict[str, Any]
    files: dict[str, str]  # the role or name of each script and model, and its checksum

    def changes_since(self, old: "Identity") -> list[Change]:
        changes = []
        for name in sorted(self.arguments.keys() | old.arguments.keys()):
            before, now = old.arguments.get(name), self.arguments.get(name)
            if before != now:
                changes.append(Change(name, f"{name} was {before!r} and is now {now!r}"))
        files = compare(old.files, self.files)
        if changes:  # another command has other files, which goes without saying
            files = [one for one in files if one.name in old.files and one.name in self.files]
        return changes + files


def compare(old: Mapping[str, str], new: Mapping[str, str]) -> list[Change]:
    """Compare two lists of checksums. A file that is not listed is absent."""
    changes = []
    for name in sorted(old.keys() | new.keys()):
        if name not in old:
            changes.append(Change(name, f"{name} was missing or empty, and now has content"))
        elif name not in new:
            changes.append(Change(name, f"{name} is gone or empty"))
        elif old[name].partition(TIME_MARK)[0] != new[name].partition(TIME_MARK)[0]:
            changes.append(Change(name, f"the content of {name} differs"))
        elif TIME_MARK in old[name] and old[name] != new[name]:
            changes.append(Change(name, f"{name}, which is too large to compare, was modified"))
    return changes


def listed(changes: Iterable[Change]) -> str:
    return "; ".join(change.text for change in changes)


@dataclass(frozen=True)
class Policy:
    """What the user has said should happen to the results if something has changed."""

    restart: bool = False
    keep_results: bool = False
    rerun_changed: bool = False


class Decision(Enum):
    RESUME = auto()
    START_AFRESH = auto()
    KEEP_RESULTS = auto()  # under the new worker
    REFUSE = auto()


def decide(
    changes: Sequence[Change], policy: Policy, *, has_results: bool, has_peers: bool = False
) -> Decision:
    """`has_peers` says whether other runs are at work on the same results."""
    if policy.restart:
        return Decision.START_AFRESH
    if not changes:
        return Decision.RESUME
    if not has_results:
        # A peer's first shard may be writing its log. If not, no worker will publish a result.
        may_be_logs = has_peers and all(change.role is Role.DATA for change in changes)
        return Decision.RESUME if may_be_logs else Decision.START_AFRESH
    if policy.keep_results:
        return Decision.KEEP_RESULTS
    return Decision.START_AFRESH if policy.rerun_changed else Decision.REFUSE


def has_data(path: str | Path) -> bool:
    """Whether this is a readable file that is not empty."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # most words are not paths at all
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size > 0 and os.access(path, os.R_OK)


def _checksum(paths: Sequence[str], role: Role) -> str:
    if role is Role.DATA and not has_data(paths[0]):
        return ABSENT
    paths = _with_journals(paths)
    if role is Role.DATA and os.path.getsize(paths[0]) > inputs.HASHED_WHOLE:
        status, sampled = inputs.sample(Path(paths[0]))
        journals = [storage.measure(Path(path)) for path in paths[1:]]
        digest = storage.digest([status.st_size, sampled, *journals])
        return f"{digest}{TIME_MARK}{status.st_mtime_ns}"
    return storage.digest([storage.measure(Path(path)) for path in paths])


def _with_journals(paths: Sequence[str]) -> list[str]:
    """Add SQLite's write-ahead logs, which hold changes that a database's own file lacks."""
    journals = (f"{path}-wal" for path in paths)
    return [*paths, *filter(has_data, journals)]


def _stamp(paths: Sequence[str]) -> str | None:
    paths = _with_journals(paths)
    try:
        stats = [file.stat() for path in paths for file in storage.files_under(Path(path))]
    except (FileNotFoundError, NotADirectoryError):
        return None
    return storage.digest([(one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in stats])
