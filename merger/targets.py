"""The place that a merge writes its output to, which is a path on a disk or a URL."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Protocol

from gpushard.base import storage
from gpushard.base.remote import urls
from gpushard.job import Job
from gpushard.merger import destination
from gpushard.merger.uploads import RemoteTarget


class OutputTarget(Protocol):
    """An output of one dataset. As a string, it is the output's path or URL."""

    #: The name of the file or folder, which chooses the format.
    name: str

    def recorded_digests(self) -> set[str]:
        """Return the digests of the results from which the job made what is there now, whole."""

    def check_replaceable(self, *, force: bool) -> set[str]:
        """Reject what someone else has put there, unless `force` is set.

        Return `recorded_digests()`.
        """

    def drafting(self) -> AbstractContextManager[Path]:
        """Provide a temporary path on a disk, at which to write the output."""

    def publish(
        self,
        draft: Path,
        record: destination.Content,
        *,
        force: bool,
        is_complete: bool,
        has_workers_files: bool,
        check_current: Callable[[], None],
    ) -> None:
        """Make a finished draft the output.

        Args:
            draft: The path that `drafting` provided.
            record: What the draft holds.
            force: Whether to replace what someone else has put there.
            is_complete: Whether the draft has the results of all shards.
            has_workers_files: Whether the draft is a folder of files that the worker named.
            check_current: Raises an error if those results are out of date.
        """


def open_target(job: Job, output: str) -> OutputTarget:
    """Return the target for an output that is not standard output."""
    if urls.is_url(output):
        return RemoteTarget(job, output)
    return _LocalTarget(job, destination.resolve(output))


class _LocalTarget:
    """An output on a disk, which is put in place by renaming."""

    def __init__(self, job: Job, path: Path) -> None:
        self.name = path.name
        self._job = job
        self._path = path
        self._version_before_draft: tuple[int, int] | None = None

    def __str__(self) -> str:
        return str(self._path)

    def recorded_digests(self) -> set[str]:
        if not self._path.exists():
            return set()
        return destination.recorded_digests(self._job, self._path)

    def check_replaceable(self, *, force: bool) -> set[str]:
        if not destination.is_taken(self._path):
            return set()
        digests = self.recorded_digests()
        if not digests and not force:
            raise destination.not_our_output_error(self._job, self._path)
        return digests

    def drafting(self) -> AbstractContextManager[Path]:
        # With --each, the folder may hold thousands of outputs, and is swept once.
        if not self._job.sample:
            storage.sweep(self._path.parent)
        self._version_before_draft = self._version()
        return destination.temporary_output(self._path)

    def publish(
        self,
        draft: Path,
        record: destination.Content,
        *,
        force: bool,
        is_complete: bool,
        has_workers_files: bool,
        check_current: Callable[[], None],
    ) -> None:
        storage.sync_contents(draft)
        check_current()
        if os.access(self._job.root, os.W_OK):
            destination.record_output(self._job, self._path, *record)
        if self._version() != self._version_before_draft:  # Another process has written there.
            self.check_replaceable(force=force)
        destination.put_in_place(self._job, draft, self._path)
        storage.sync(self._path.parent)

    def _version(self) -> tuple[int, int] | None:
        """Return the output's inode and modification time, or None if it does not exist."""
        with suppress(FileNotFoundError):
            status = self._path.stat()
            return status.st_ino, status.st_mtime_ns
        return None
