"""Leases: marker files that their holders keep renewing.

Leases exist only to avoid duplicate work. Nothing goes wrong if two processes hold the same lease
at once.
"""

import errno
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import LeaseSettingsMismatch, SoftFileLease, Timeout

from gpushard.base import UsageError, storage
from gpushard.base.console import info

# A process that waits for a lease tries again at intervals that grow exponentially, up to a limit.
_FIRST_WAIT_SECONDS = 0.05
_WAIT_GROWTH = 1.4
_LONGEST_WAIT_SECONDS = 2.0
#: After this many waits, the user is told what the process is waiting for.
_SILENT_WAITS = 8


def lease_seconds() -> float:
    """Return how long a lease lasts without renewal."""
    text = os.environ.get("GPUSHARD_LEASE_SECONDS", "30")
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"GPUSHARD_LEASE_SECONDS must be a positive number, not {text!r}.")


class Lease:
    """A lease on one path.

    If the holder died on this host, the lease can be taken at once. A holder on another host loses
    the lease after a whole lease period without renewal. Each `Lease` object measures that period
    on the local clock, so use the same object for every try at one path.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = self._make_lock(lease_seconds())
        self._ownerless_since: float | None = None  # When the marker was first seen to be empty.
        self._links: list[Path] = []  # The further paths that `extend_to` has taken.

    def try_acquire(self) -> bool:
        """Try to take the lease without waiting, and return whether that succeeded."""
        try:
            return self._acquire_or_break()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return False  # Another host has just replaced the marker.

    def _acquire_or_break(self) -> bool:
        """Try to take the lease, removing a marker that has been empty for a whole lease period."""
        if self._try_lock():
            return True
        if self._lock.owner is not None:
            self._ownerless_since = None
        elif self._ownerless_since is None:
            self._ownerless_since = time.monotonic()
        elif time.monotonic() - self._ownerless_since > lease_seconds():
            # A kill or a full disk can leave an empty marker, which filelock never expires. Wait a
            # whole period before removing it, as NFS may be slow to show what a live holder wrote.
            self._path.unlink(missing_ok=True)
            self._ownerless_since = None
        # If the file system cannot swap two files atomically, breaking a lease only removes the
        # marker. Taking the lease then needs a second try.
        return not self._path.exists() and self._try_lock()

    def extend_to(self, path: Path) -> bool:
        """Try to take another path under this lease, and return whether that succeeded.

        The path becomes a hard link to the marker, so the path needs no renewal of its own.
        """
        try:
            os.link(self._path, path)
        except OSError:
            return False
        self._links.append(path)
        return True

    def release(self) -> None:
        """Give up the lease, and every further path that is still linked to its marker."""
        while self._links:
            link = self._links.pop()
            with suppress(OSError):
                if link.samefile(self._path):
                    link.unlink()
        with suppress(OSError):
            self._lock.release()

    def _try_lock(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        except LeaseSettingsMismatch:
            # The holder uses a different lease period. Adopt that period for the next try.
            holder = self._lock.owner
            if holder and holder.lease_duration:
                self._lock = self._make_lock(holder.lease_duration)
            return False
        # NFS delays writing the marker's content. Opening the file flushes the content to the
        # server.
        with suppress(OSError):
            storage.fresh_stat(self._path)
        return True

    def _make_lock(self, seconds: float) -> SoftFileLease:
        return SoftFileLease(self._path, lease_duration=seconds, thread_local=False)


@contextmanager
def hold_lease(path: Path, activity: str) -> Iterator[None]:
    """Wait for the lease at `path`, and hold it for the length of the `with` block.

    `activity`, such as "merging", is shown to the user during a long wait. If the job folder is
    read-only, the block runs at once without a lease.
    """
    job_root = path.parent.parent
    if not os.access(job_root, os.W_OK):
        yield
        return
    lease = Lease(path)
    waits = 0
    delay = _FIRST_WAIT_SECONDS
    while not lease.try_acquire():
        if waits == _SILENT_WAITS:
            info(f"Waiting for another gpushard to finish {activity}.")
        time.sleep(delay)
        delay = min(delay * _WAIT_GROWTH, _LONGEST_WAIT_SECONDS)
        waits += 1
    try:
        yield
    finally:
        lease.release()
