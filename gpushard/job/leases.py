"""Leases on files. They only save duplicate work: nothing goes wrong if two are held at once."""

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


def lease_seconds() -> float:
    text = os.environ.get("GPUSHARD_LEASE_SECONDS", "30")
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"GPUSHARD_LEASE_SECONDS must be a positive number, not {text!r}.")


class Lease:
    """Keep one object for as long as you contend: it times the holder's silence on its own clock.

    A holder that died on this host is displaced at once; one elsewhere after a whole lease
    without renewal.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = self._make(lease_seconds())
        self._unsigned_since: float | None = None
        self._links: list[Path] = []

    def try_acquire(self) -> bool:
        try:
            return self._contend()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return False  # another host has just replaced the marker

    def _contend(self) -> bool:
        if self._attempt():
            return True
        if self._lock.owner is not None:
            self._unsigned_since = None
        elif self._unsigned_since is None:
            self._unsigned_since = time.monotonic()
        elif time.monotonic() - self._unsigned_since > lease_seconds():
            # filelock never expires an empty marker, which a kill or a full disk can leave. It
            # gets a whole lease, as NFS may be slow to show what a living holder wrote.
            self._path.unlink(missing_ok=True)
            self._unsigned_since = None
        # Where the file system cannot swap two names, breaking a lease does not yet take it.
        return not self._path.exists() and self._attempt()

    def extend_to(self, path: Path) -> bool:
        """Hold another path too, unless it is taken. As a hard link, it needs no renewing."""
        try:
            os.link(self._path, path)
        except OSError:
            return False
        self._links.append(path)
        return True

    def release(self) -> None:
        while self._links:
            with suppress(OSError):
                if (link := self._links.pop()).samefile(self._path):
                    link.unlink()
        with suppress(OSError):
            self._lock.release()

    def _attempt(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        except LeaseSettingsMismatch:
            if (holder := self._lock.owner) and holder.lease_duration:
                self._lock = self._make(holder.lease_duration)
            return False
        with suppress(OSError):  # this makes NFS send the marker's content, which it holds back
            storage.fresh_stat(self._path)
        return True

    def _make(self, seconds: float) -> SoftFileLease:
        return SoftFileLease(self._path, lease_duration=seconds, thread_local=False)


@contextmanager
def taking_turns(path: Path, activity: str) -> Iterator[None]:
    """Wait until no other process is at this activity. A read-only job is entered at once."""
    if not os.access(path.parent.parent, os.W_OK):
        yield
        return
    lease = Lease(path)
    waits = 0
    while not lease.try_acquire():
        if waits == 8:
            info(f"Waiting for another gpushard to finish {activity}.")
        time.sleep(min(0.05 * 1.4 ** min(waits, 20), 2.0))
        waits += 1
    try:
        yield
    finally:
        lease.release()
