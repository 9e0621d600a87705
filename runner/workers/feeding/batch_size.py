"""Halve the batch when the device runs out of memory, and let it grow back. There is no I/O here.

A size is a number of records. With --batch-budget it is a budget instead.
"""

from collections import Counter

#: A halved size is doubled after this many batches have succeeded.
_PATIENCE = 2
#: Each time in a row that a size fails, it is tried again only after this many times more batches.
_BACKOFF = 4
_MAX_PATIENCE = 4096


class BatchSizer:
    """The size of the batches of one worker."""

    def __init__(self) -> None:
        self._usual = 1
        self._halved: int | None = None  # The size, if it is below the usual size.
        self._successes = 0  # The number of batches since the size last changed.
        # How often each size has failed since it last succeeded, by the size's number of bits.
        self._failures: Counter[int] = Counter()

    @property
    def size(self) -> int:
        """The size of the next batch."""
        return min(self._usual, self._halved or self._usual)

    def set_usual(self, size: int) -> None:
        """Set the size to use while there is enough memory."""
        self._usual = size

    def failed(self, cost: int) -> None:
        """Halve the size, because a batch with this `Batch.cost` ran out of memory."""
        half = self.size // 2
        self._halved = max(1, half if half < cost else cost // 2)
        self._failures[(2 * self._halved).bit_length()] += 1
        self._successes = 0

    def succeeded(self, cost: int) -> None:
        """Note a batch that fitted in memory, and double the size if it is time to try that."""
        size = self.size
        if 2 * cost > size:
            self._failures.pop(size.bit_length(), None)
        if self._halved is None:
            return
        self._successes += 1
        repeats = max(0, self._failures[(2 * size).bit_length()] - 1)
        if self._successes >= min(_MAX_PATIENCE, _PATIENCE * _BACKOFF**repeats):
            self._halved = 2 * size if 2 * size < self._usual else None
            self._successes = 0
