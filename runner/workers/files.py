"""The files that decide a worker's results, and whether they are still the same."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import ChangedError, storage
from gpushard.job import inputs


@dataclass(frozen=True)
class WorkerFile:
    """A script, model or tracked path, as it was when the run began."""

    name: str
    paths: Sequence[str]
    checksum: str
    stamp: str  # of the sizes and times, which are quicker to compare than the content
    loaded_once: bool = False  # after which a change no longer affects this worker
    # "identity"; or for what job/watched.py describes, "code", or "data" that might be a log.
    role: str = "identity"

    @classmethod
    def of(
        cls, name: str, paths: Sequence[Path], *, loaded_once: bool = False, role: str = "identity"
    ) -> "WorkerFile":
        names = [str(path) for path in paths]
        stamp = _stamp(names)  # first, so that a change while hashing is noticed later
        return cls(name, names, _checksum(names, role), stamp, loaded_once, role)

    def stamp_now(self) -> str | None:
        with suppress(FileNotFoundError):
            return _stamp(self.paths)
        return None

    def is_same(self) -> bool:
        if (stamp := self.stamp_now()) in (self.stamp, None):
            return stamp is not None
        # A file that was only sampled must not even have been touched.
        with suppress(FileNotFoundError):
            return (
                not _is_sampled(self.paths, self.role)
                and _checksum(self.paths, self.role) == self.checksum
            )
        return False

    def check(self) -> None:
        if not self.is_same():
            unwatch = f" If results do not depend on it, say --no-track {self.name}."
            raise ChangedError(
                f"{self.paths[0]} changed during the run, so the run stops; finished shards are "
                "kept. Restore it, or go on with --keep-results or --restart."
                + unwatch
                * (self.role != "identity")
            )


def _is_sampled(paths: Sequence[str], role: str) -> bool:
    return role == "data" and os.path.getsize(paths[0]) > inputs.HASHED_WHOLE


def _checksum(paths: Sequence[str], role: str) -> str:
    if _is_sampled(paths, role):
        return storage.digest([os.path.getsize(paths[0]), inputs.sample(Path(paths[0]))[1]])
    return storage.digest([storage.measure(Path(path)) for path in paths])


def _stamp(paths: Sequence[str]) -> str:
    stats = [file.stat() for path in paths for file in storage.files_under(Path(path))]
    return storage.digest([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
