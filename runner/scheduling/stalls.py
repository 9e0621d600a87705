"""How long a worker may be silent. No I/O."""

import math
from collections import Counter

_FLOOR_SECONDS = 120.0
_LONGEST_SHARDS = 10
_START_FACTOR = 5
_LOAD_SECONDS = 3600.0


class Stalls:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._longest: float | None = None
        self._stalled: Counter[int] = Counter()

    def finished(self, seconds: float) -> None:
        self._longest = max(seconds, self._longest or 0.0)

    def stalled(self, shard: int) -> None:
        self._stalled[shard] += 1

    def limit(self, shard: int, *, started: bool, loading: bool) -> float:
        """`started`: there are results. `loading`: a model is yet to finish its first batch."""
        factor = 1 if started else _START_FACTOR
        if self._timeout is not None:
            return self._timeout * factor if self._timeout else math.inf  # 0 stands for never
        if self._longest is None:
            return math.inf  # nothing to go by
        usual = max(_FLOOR_SECONDS, _LONGEST_SHARDS * self._longest)
        # Doubled after each stall, in case the shard is only slow.
        return max(usual * factor, _LOAD_SECONDS if loading else 0) * float(
            2 ** self._stalled[shard]
        )
