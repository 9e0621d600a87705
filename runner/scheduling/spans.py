"""How many shards one start of a command takes. No I/O.

A device begins with one shard, and then takes a few. The two times give the start-up and the time
for each shard. From then on a span is long enough to make the start-up small, but no longer than
the worker's share of what is left.
"""

import heapq
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from gpushard.job import Receipt, Shard

AUTO = "auto"
_START_SHARE = 0.02  # of a span's time, below which the start-up is small
_MOST_SECONDS = 3600.0  # of work that one fault may lose
_FIRST_GROWTH = 8
_GROWTH = 16
_UNCERTAINTY = 0.15  # of a predicted time
_CAUTIOUS_SHARE = 0.7


@dataclass(frozen=True)
class SpanRules:
    shards: Sequence[Shard] = ()
    asked: int | str = 1  # a number, or AUTO
    waits_for: Callable[[Receipt], bool] | None = None  # spans begin only after such a result
    most_weight: float = math.inf  # that a worker's part of the scratch space holds
    seconds_left: Callable[[], float] = lambda: math.inf  # before a scheduler ends the run
    workers: int = 1  # that are expected, in all runs


class Timing(NamedTuple):
    size: float  # in shards of the mean weight
    seconds: float


class Pace(NamedTuple):
    start_up: float
    per_shard: float

    def seconds(self, size: float) -> float:
        return self.start_up + size * self.per_shard


class Peer(NamedTuple):
    """Another worker, and what it is doing."""

    device: str | None  # None for one of another run
    shards: float = 0
    elapsed: float = 0


def pace_of(timings: Sequence[Timing]) -> Pace:
    """From the smallest and the largest attempt. A first start may be slow for a cold cache."""
    small, large = min(timings), max(timings)
    slope = (large.seconds - small.seconds) / ((large.size - small.size) or math.inf)
    most = min(one.seconds / one.size for one in timings)
    slope = min(max(slope, most / 100), most)
    return Pace(max(0.0, min(one.seconds - slope * one.size for one in timings)), slope)


class Spans:
    def __init__(self, rules: SpanRules) -> None:
        self._rules = rules
        self._waiting = rules.waits_for is not None
        shards = rules.shards if self.are_possible else ()
        self._weights = [0, *accumulate(shard.weight for shard in shards)]
        self._timings: dict[str, dict[int, Timing]] = defaultdict(dict)  # the best of each length
        self._starts: Counter[str] = Counter()
        self._cuts: set[int] = set()  # no span reaches across the start of these shards
        self._failed: list[range] = []

    @property
    def are_possible(self) -> bool:
        return self._rules.asked != 1

    @property
    def adapts(self) -> bool:
        return self._rules.asked == AUTO

    @property
    def start_up(self) -> float | None:
        """In seconds, once it has been learned."""
        known = [self._pace(device) for device, found in self._timings.items() if len(found) > 1]
        return statistics.median(pace.start_up for pace in known) if known else None

    def finished(self, receipt: Receipt, device: str, seconds: float) -> None:
        if not self.are_possible:
            return
        self._waiting = bool(
            self._waiting and self._rules.waits_for and not self._rules.waits_for(receipt)
        )
        self._starts[device] += 1
        timing, known = Timing(self._size(receipt.span), max(seconds, 1e-6)), self._timings[device]
        best = known.get(receipt.shards, timing)
        known[receipt.shards] = min(timing, best, key=lambda one: one.seconds / one.size)

    def failed(self, span: range) -> None:
        """Its halves are tried apart. A shard that fails alone explains the spans that held it."""
        if len(span) == 1:
            self._failed = [other for other in self._failed if span.start not in other]
        else:
            self._failed.append(span)
            self._cuts |= {span.start, span[len(span) // 2], span.stop}

    def longest(self, first: int, device: str) -> range:
        """The span from `first` on that is worth taking, and that every limit allows."""
        rules, stop = self._rules, first + 1
        most = min(self._wanted(device), self._ceiling())
        most_size = self._most_size(device) if most > 1 and self.adapts else math.inf
        while (
            stop - first < most
            and stop < len(rules.shards)
            and stop not in self._cuts
            and rules.shards[stop].input == rules.shards[first].input
            and self._weights[stop + 1] - self._weights[first] <= rules.most_weight
            and self._size(range(first, stop + 1)) <= most_size
        ):
            stop += 1
        return range(first, stop)

    def share(self, device: str, left: int, peers: Sequence[Peer]) -> int:
        """How many of the shards that are left to take, so that all workers end together."""
        own = self._pace(device)
        # Tasks that are still queued get a share too, but ever less as they fail to appear.
        queued = max(0, self._rules.workers - 1 - len(peers))
        absent = [Peer(None)] * (queued >> max(0, self._starts[device] - 2))
        workers = [(own.start_up, own.per_shard)]  # when each can begin to compute, and how fast
        for peer in (*peers, *absent):
            is_known = peer.device is not None and len(self._timings[peer.device]) > 1
            pace = self._pace(peer.device) if is_known and peer.device else own
            busy = max(0.0, pace.seconds(peer.shards) - peer.elapsed) if peer.shards else 0.0
            workers.append((busy + pace.start_up, pace.per_shard))
        seconds = _common_end(workers, left) - own.start_up
        if len(self._timings[device]) < 2:
            seconds /= 2  # a third start will know better
        elif len(workers) > 1 and seconds * _UNCERTAINTY > own.start_up:
            seconds *= _CAUTIOUS_SHARE  # one more start costs less than a wrong guess would
        return max(1, math.ceil(seconds / own.per_shard - 1e-6))

    def _wanted(self, device: str) -> int:
        if isinstance(self._rules.asked, int):
            return self._rules.asked
        if self._waiting or not (known := self._timings[device]):
            return 1
        if len(known) == 1:
            return _FIRST_GROWTH * max(known)
        pace = self._pace(device)
        return min(math.ceil(pace.start_up / _START_SHARE / pace.per_shard), _GROWTH * max(known))

    def _most_size(self, device: str) -> float:
        """Taking the start-up for work too, so that a wrong estimate of it cannot overrun."""
        size, seconds = max(self._timings[device].values())
        hour = max(_MOST_SECONDS, 2.1 * seconds if size < 1.5 and seconds < _MOST_SECONDS else 0)
        return min(hour, self._rules.seconds_left()) * size / seconds

    def _ceiling(self) -> float:
        """Two failures of spans longer than any that worked show that such spans are too long."""
        worked = max((max(known, default=1) for known in self._timings.values()), default=1)
        longer = [len(span) for span in self._failed if len(span) > worked]
        return max(worked, min(longer) // 2) if len(longer) > 1 and self.adapts else math.inf

    def _pace(self, device: str) -> Pace:
        timings = list(self._timings[device].values())
        return pace_of(timings) if timings[1:] else Pace(0.0, timings[0].seconds / timings[0].size)

    def _size(self, span: range) -> float:
        weights = self._weights
        return (weights[span.stop] - weights[span.start]) * (len(weights) - 1) / weights[-1]


def simulate(rules: SpanRules, pace: Pace, like: Receipt) -> tuple[float, int]:
    """The seconds and the starts that a job would take, if its results were `like` this one."""
    spans, mean = Spans(rules), statistics.fmean(shard.weight for shard in rules.shards)
    # For each worker: when it is free, its name, and its span with the time when that began.
    workers = [(0.0, str(number), range(0), 0.0) for number in range(rules.workers)]
    heapq.heapify(workers)
    first = starts = 0
    while first < len(rules.shards):
        now, name, done, began = heapq.heappop(workers)
        if done and spans.are_possible:
            receipt = replace(like, shard=done.start, shards=len(done), seconds=now - began)
            spans.finished(receipt, name, receipt.seconds)
        span = spans.longest(first, name)
        if len(span) > 1 and spans.adapts:
            peers = [Peer(other, len(held), now - since) for _, other, held, since in workers]
            span = span[: spans.share(name, len(rules.shards) - first, peers)]
        size = sum(rules.shards[shard].weight for shard in span) / mean
        heapq.heappush(workers, (now + pace.seconds(size), name, span, now))
        first, starts = span.stop, starts + 1
    return max(free for free, *_ in workers), starts


def _common_end(workers: list[tuple[float, float]], shards: int) -> float:
    """When the shards are done, if each worker that can begin before then computes until then."""
    end, speed, lost = math.inf, 0.0, 0.0
    for begins, per_shard in sorted(workers):
        if begins < end:
            speed, lost = speed + 1 / per_shard, lost + begins / per_shard
            end = (shards + lost) / speed
    return end
