"""Decide how long a worker may be silent before it counts as stalled. This module does no I/O.

A worker is silent while no batch finishes and neither its output nor its log grows. A silent worker
is also idle if it uses no CPU or GPU. An idle worker is ended much sooner than a busy worker.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from gpushard.base import console
from gpushard.runner.scheduling.slots import Attempt

#: A worker may always be idle for at least this long.
_IDLE_SECONDS = 1800.0
#: The same minimum for a worker that is still loading, and for the time before any shard is done.
_LOADING_SECONDS = 3600.0
#: A busy worker may always be silent for at least this long.
_BUSY_SECONDS = 6 * 3600.0
#: The limits are at least this multiple of the time that the slowest shard took.
_SLOWEST_SHARD_FACTOR = 10
#: The time allowed for each shard is multiplied by this factor until the worker has results.
_START_FACTOR = 5
#: A longer gap between two readings of the clock is treated as a suspension.
_LONGEST_TICK_SECONDS = 1.0


def waking_clock() -> Callable[[], float]:
    """Return a clock that stands still while the run is suspended. The clock must be read often."""
    last_reading = time.monotonic()
    waking_time = last_reading

    def read() -> float:
        nonlocal last_reading, waking_time
        reading = time.monotonic()
        waking_time += min(reading - last_reading, _LONGEST_TICK_SECONDS)
        last_reading = reading
        return waking_time

    return read


class _Limits(NamedTuple):
    """For how many seconds an attempt may be silent, and both silent and idle."""

    silent: float
    idle: float


class Stalls:
    """The policy for ending silent workers."""

    def __init__(self, timeout: float | None) -> None:
        """`timeout` is --stall-timeout. If it is None, the limits adapt to the shards' times."""
        self._timeout = timeout
        self._slowest_shard_seconds: float | None = None
        self._stall_counts: Counter[int] = Counter()  # How often each shard has stalled.

    def finished(self, seconds: float) -> None:
        """Record that one shard took `seconds`."""
        self._slowest_shard_seconds = max(seconds, self._slowest_shard_seconds or 0.0)

    def judge(self, attempt: Attempt, now: float, *, started: bool, loading: bool) -> str | None:
        """Set `attempt.verdict` if the attempt has stalled.

        Args:
            attempt: The running attempt.
            now: The time on the pool's clock.
            started: Whether the worker has produced any results.
            loading: Whether the worker stays loaded, and has yet to finish its first batch.

        Returns:
            A warning for the user when the attempt first gets halfway to a limit, or else None.
        """
        silent_seconds = now - attempt.active_at
        idle_seconds = now - max(attempt.active_at, attempt.busy_at)
        limits = self._limits(attempt.span, started=started, loading=loading)
        if silent_seconds > limits.silent or idle_seconds > limits.idle:
            self._stall_counts[attempt.shard] += 1
            idle_clause = ", and it was idle" if idle_seconds > limits.idle else ""
            attempt.verdict = (
                "the worker stalled: no batch finished and neither its output nor its log grew for "
                f"{console.duration(silent_seconds)}{idle_clause}. If the worker is only slow, "
                "raise --stall-timeout"
            )
            return None
        if self._timeout is not None or attempt.warned:
            return None
        if idle_seconds > limits.idle / 2:
            outlook = f"and is idle. It will be ended after {console.duration(limits.idle)}"
        elif limits.silent == math.inf and silent_seconds > _IDLE_SECONDS / 2:
            outlook = (
                "but is busy. It will not be ended, because the time that a shard takes is not "
                "known yet"
            )
        elif silent_seconds > limits.silent / 2:
            outlook = f"but is busy. It will be ended after {console.duration(limits.silent)}"
        else:
            return None
        attempt.warned = True
        return (
            f"the worker on {console.shards(attempt.span)} has been silent for "
            f"{console.duration(silent_seconds)} {outlook}. Use --stall-timeout to set a different "
            "limit."
        )

    def _limits(self, span: range, *, started: bool, loading: bool) -> _Limits:
        factor = len(span) if started else len(span) * _START_FACTOR
        if self._timeout == 0:  # --stall-timeout 0 means that a worker is never ended.
            return _Limits(silent=math.inf, idle=math.inf)
        if self._timeout is not None:
            return _Limits(silent=self._timeout * factor, idle=math.inf)
        if self._slowest_shard_seconds is None:
            silent = math.inf
            idle = _LOADING_SECONDS
        else:
            from_timings = _SLOWEST_SHARD_FACTOR * factor * self._slowest_shard_seconds
            silent = max(from_timings, _BUSY_SECONDS)
            idle = max(from_timings, _LOADING_SECONDS if loading else _IDLE_SECONDS)
        # Each stall doubles the shard's limits, in case the shard is only slow.
        backoff = float(2 ** self._stall_counts[span.start])
        return _Limits(silent * backoff, idle * backoff)
