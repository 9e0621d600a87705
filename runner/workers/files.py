"""The files that decide a worker's results, and whether they are still the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import ChangedError, storage


@dataclass(frozen=True)
class WorkerFile:
    """A script, model or tracked path, as it was when the run began."""

    name: str
    paths: Sequence[str]
    checksum: str
    stamp: str  # of the sizes and times, which are quicker to compare than the content
    loaded_once: bool = False  # after which a change no longer affects this worker

    @classmethod
    def of(cls, name: str, paths: Sequence[Path], *, loaded_once: bool = False) -> "WorkerFile":
        names = [str(path) for path in paths]
        stamp = _stamp(names)  # first, so that a change while hashing is noticed later
        return cls(name, names, _checksum(names), stamp, loaded_once)

    def check(self) -> None:
        try:
            same = _stamp(self.paths) == self.stamp or _checksum(self.paths) == self.checksum
        except FileNotFoundError:
            same = False
        if not same:
            raise ChangedError(
                f"{self.paths[0]} changed during the run, so the run stops; finished shards are "
                "kept. Restore it, or go on with --keep-results or --restart."
            )


def _checksum(paths: Sequence[str]) -> str:
    return storage.digest([storage.measure(Path(path)) for path in paths])


def _stamp(paths: Sequence[str]) -> str:
    stats = [file.stat() for path in paths for file in storage.files_under(Path(path))]
    return storage.digest([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
