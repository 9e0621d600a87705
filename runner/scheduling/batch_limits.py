"""The largest batch that each device can take, as learned from workers that have aborted.

A worker that survives running out of memory adjusts its own batches. But some libraries abort the
process instead, and only the run can then remember what happened.
"""

from collections import Counter

from gpushard.base import console
from gpushard.runner.messages import BatchSize

#: A limit is doubled after this many shards have succeeded. Each further abort costs the time to
#: load a worker, so the number is multiplied by `_BACKOFF` whenever a doubled limit fails.
_PATIENCE = 4
_BACKOFF = 4


class BatchLimits:
    """An upper limit on the batch size, or on the batch budget, for each device."""

    def __init__(self) -> None:
        self._limits: dict[str, int] = {}
        self._first_failed: dict[str, int] = {}  # The size at which each device's halving began.
        self._successes: Counter[str] = Counter()  # The shards since the limit last changed.
        self._failed_doublings: Counter[str] = Counter()
        self._has_doubled: set[str] = set()  # The devices whose last change was a doubling.
        self._smallest_shown: dict[str, int] = {}
        self._halving_is_futile = False

    def get(self, device: str) -> int | None:
        """Return the device's limit, or None if the device has no limit."""
        return self._limits.get(device)

    def show_halving(self, device: str, halved: BatchSize) -> None:
        """Tell the user about a halving, unless the device's batches have been as small before."""
        if device not in self._smallest_shown or halved.size < self._smallest_shown[device]:
            self._smallest_shown[device] = halved.size
            unit = "budget" if halved.is_budget else "size"
            console.info(
                f"{device} seems to be out of memory: the batch {unit} is halved to {halved.size}."
            )

    def try_halving(self, device: str, last: BatchSize | None) -> bool:
        """Halve the limit after a worker died, and return whether a new attempt is worthwhile.

        `last` is the worker's last report of its batch size, if it made any.
        """
        if last is None or self._halving_is_futile:
            return False
        if last.size == 1:
            # Even a single record failed, so the cause was not memory.
            self._halving_is_futile = True
            self._limits.pop(device, None)
            return False
        if device not in self._limits:
            self._first_failed[device] = last.size
        if device in self._has_doubled:
            self._has_doubled.remove(device)
            self._failed_doublings[device] += 1
        half = last.size // 2
        self._limits[device] = min(half, self._limits.get(device, half))
        self._successes[device] = 0
        self.show_halving(device, BatchSize(half, halved=True, is_budget=last.is_budget))
        return True

    def record_success(self, device: str) -> None:
        """Note that a shard has succeeded, and double the device's limit if it is time to try."""
        self._halving_is_futile = False
        if device not in self._limits:
            return
        self._successes[device] += 1
        if self._successes[device] >= _PATIENCE * _BACKOFF ** self._failed_doublings[device]:
            self._successes[device] = 0
            self._has_doubled.add(device)
            self._limits[device] *= 2
            if self._limits[device] >= self._first_failed[device]:
                del self._limits[device]
