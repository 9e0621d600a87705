"""How long a worker may be silent. No I/O."""

import math
import time
from collections import Counter
from collections.abc import Callable

from gpushard.base import console
from gpushard.runner.scheduling.slots import Attempt

_IDLE_SECONDS = 1800.0
_LOAD_SECONDS = 3600.0
_BUSY_SECONDS = 6 * 3600.0
_LONGEST_SHARDS = 10
_START_FACTOR = 5
_LONGEST_TICK_SECONDS = 1.0


def waking_clock() -> Callable[[], float]:
    """A clock that stands still while the run is suspended. It must be read often."""
    last = now = time.monotonic()

    def read() -> float:
        nonlocal last, now
        real = time.monotonic()
        last, now = real, now + min(real - last, _LONGEST_TICK_SECONDS)
        return now

    return read


class Stalls:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._longest: float | None = None
        self._stalled: Counter[int] = Counter()

    def finished(self, seconds: float) -> None:
        """`seconds` is what one shard took."""
        self._longest = max(seconds, self._longest or 0.0)

    def judge(self, attempt: Attempt, now: float, *, started: bool, loading: bool) -> str | None:
        """Give a stalled attempt its verdict. Returns a warning, once, for one that is halfway.

        `started` says that there are results, and `loading` that a model is yet to finish a batch.
        """
        silent, idle = now - attempt.active_at, now - max(attempt.active_at, attempt.busy_at)
        most_silent, most_idle = self._limits(attempt.span, started, loading)
        if silent > most_silent or idle > most_idle:
            self._stalled[attempt.shard] += 1
            attempt.verdict = (
                "the worker stalled: no batch finished and neither output nor log grew for "
                f"{console.duration(silent)}{', and it was idle' if idle > most_idle else ''}. "
                "If it is only slow, raise --stall-timeout"
            )
        elif self._timeout is None and not attempt.warned:
            if idle > most_idle / 2:
                fate = f"and idle. It is ended after {console.duration(most_idle)}"
            elif most_silent == math.inf and silent > _IDLE_SECONDS / 2:
                fate = "but busy. It is not ended, as no shard has shown how long one takes"
            elif silent > most_silent / 2:
                fate = f"but busy. It is ended after {console.duration(most_silent)}"
            else:
                return None
            attempt.warned = True
            return (
                f"the worker on {console.shards(attempt.span)} has for {console.duration(silent)} "
                f"been silent {fate}. --stall-timeout sets another limit."
            )
        return None

    def _limits(self, span: range, started: bool, loading: bool) -> tuple[float, float]:
        """How long an attempt may be silent, and how long both silent and idle."""
        factor = len(span) * (1 if started else _START_FACTOR)
        if self._timeout is not None:
            return self._timeout * factor or math.inf, math.inf  # 0 stands for never
        usual = _LONGEST_SHARDS * factor * (self._longest or 0.0)
        idle = _LOAD_SECONDS if loading or self._longest is None else _IDLE_SECONDS
        busy = math.inf if self._longest is None else _BUSY_SECONDS
        patience = float(2 ** self._stalled[span.start])  # in case the shard is only slow
        return max(usual, busy) * patience, max(usual, idle) * patience
