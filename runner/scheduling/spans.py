"""Decide how many shards one start of a command takes. This module does no I/O.

A device first gets one shard, and then a span of a few shards. Those two timings give the command's
start-up time and its time per shard. From then on, each span is long enough to make the start-up
negligible, but no longer than the worker's fair share of the remaining shards.

A span's length is its number of shards. Its size is its weight, measured in shards of mean weight.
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

#: The value of --shards-per-start that lets the length of spans adapt.
AUTO = "auto"
#: The start-up is negligible if it takes this fraction of a span's computing time.
_START_UP_FRACTION = 0.02
#: The longest time that a span should take, which limits the work that one fault can lose.
_MAX_SPAN_SECONDS = 3600.0
#: The length of a device's second span, as a multiple of the length of its first span.
_FIRST_GROWTH = 8
#: Later spans are at most this many times as long as the device's longest span so far.
_MAX_GROWTH = 16
#: The relative error that a predicted time is assumed to have.
_UNCERTAINTY = 0.15
#: The fraction of its fair share that a worker takes if that error costs more than a start-up.
_CAUTIOUS_FRACTION = 0.7
#: A span below this size is treated as a single shard.
_SINGLE_SHARD_SIZE = 1.5
#: Two shards, with a margin for shards of unequal weight.
_TWO_SHARDS = 2.1
#: Keeps times above zero, and keeps rounding errors from adding a shard.
_EPSILON = 1e-6


@dataclass(frozen=True)
class SpanRules:
    """The limits on a run's spans. With the defaults, every span is a single shard."""

    shards: Sequence[Shard] = ()
    #: The number of shards for each start, or AUTO.
    asked: int | str = 1
    #: If set, adaptive spans begin only after a result for which this function returns True.
    waits_for: Callable[[Receipt], bool] | None = None
    #: The largest total weight that fits in one worker's part of the scratch space.
    max_weight: float = math.inf
    #: Returns the time that remains before a batch scheduler ends the run.
    seconds_left: Callable[[], float] = lambda: math.inf
    #: The number of workers that are expected, in all runs together.
    workers: int = 1


class Timing(NamedTuple):
    """How long one attempt took."""

    size: float  # In shards of mean weight.
    seconds: float


class Pace(NamedTuple):
    """A linear model of the time that a command takes, in seconds."""

    start_up: float
    per_shard: float

    def seconds(self, size: float) -> float:
        """Predict the time for a span of the given size."""
        return self.start_up + size * self.per_shard


class Peer(NamedTuple):
    """Another worker, and the span that it is computing."""

    device: str | None  # None for a worker of another run.
    shards: float = 0  # The length of the worker's span, or 0 if the worker is free.
    elapsed: float = 0  # The seconds that the worker has spent on that span.


def fit_pace(timings: Sequence[Timing]) -> Pace:
    """Fit a pace to the timings, from the slope between the smallest and the largest attempt.

    A first start may be slow because of a cold cache. The slope is therefore kept within bounds,
    and the start-up is the lowest value that any timing gives with that slope.
    """
    smallest = min(timings)
    largest = max(timings)
    slope = 0.0
    if largest.size != smallest.size:
        slope = (largest.seconds - smallest.seconds) / (largest.size - smallest.size)
    max_per_shard = min(timing.seconds / timing.size for timing in timings)
    min_per_shard = max_per_shard / 100
    per_shard = min(max(slope, min_per_shard), max_per_shard)
    start_up = min(timing.seconds - per_shard * timing.size for timing in timings)
    return Pace(max(0.0, start_up), per_shard)


class Spans:
    """The policy for the length of spans, which learns from finished and failed attempts."""

    def __init__(self, rules: SpanRules) -> None:
        self._rules = rules
        self._is_waiting = rules.waits_for is not None
        shards = rules.shards if self.are_possible else ()
        self._cumulative_weights = [0, *accumulate(shard.weight for shard in shards)]
        # For each device, the fastest timing of each span length.
        self._timings: dict[str, dict[int, Timing]] = defaultdict(dict)
        self._start_counts: Counter[str] = Counter()  # The successful starts on each device.
        self._cuts: set[int] = set()  # A span may begin at these shards, but not extend into them.
        self._failed_spans: list[range] = []  # Failed spans with no known faulty shard.

    @property
    def are_possible(self) -> bool:
        """Whether a span may have more than one shard."""
        return self._rules.asked != 1

    @property
    def is_adaptive(self) -> bool:
        """Whether the length of spans is chosen from timings, and not fixed by the user."""
        return self._rules.asked == AUTO

    @property
    def start_up(self) -> float | None:
        """The command's start-up time in seconds, or None if that has not been learned yet."""
        devices = [device for device in self._timings if self._knows_pace(device)]
        if not devices:
            return None
        return statistics.median(self._pace(device).start_up for device in devices)

    def finished(self, receipt: Receipt, device: str, seconds: float) -> None:
        """Learn from a successful attempt that took `seconds`."""
        if not self.are_possible:
            return
        if self._is_waiting and self._rules.waits_for and self._rules.waits_for(receipt):
            self._is_waiting = False
        self._start_counts[device] += 1
        timing = Timing(self._size(receipt.span), max(seconds, _EPSILON))
        best = self._timings[device].get(receipt.shards)
        if best is None or timing.seconds / timing.size <= best.seconds / best.size:
            self._timings[device][receipt.shards] = timing

    def failed(self, span: range) -> None:
        """Learn from a failed attempt. A span of several shards will be tried in two halves."""
        if len(span) == 1:
            # This shard explains the failure of every span that contained it.
            self._failed_spans = [other for other in self._failed_spans if span.start not in other]
        else:
            self._failed_spans.append(span)
            middle = span[len(span) // 2]
            self._cuts |= {span.start, middle, span.stop}

    def longest(self, first: int, device: str) -> range:
        """Return the longest useful span that begins at `first` and is within every limit."""
        rules = self._rules
        max_length = min(self._desired_length(device), self._max_length_after_failures())
        max_size = self._max_size(device) if max_length > 1 and self.is_adaptive else math.inf
        stop = first + 1
        while (
            stop - first < max_length
            and stop < len(rules.shards)
            and stop not in self._cuts
            and rules.shards[stop].input == rules.shards[first].input
            and self._weight(range(first, stop + 1)) <= rules.max_weight
            and self._size(range(first, stop + 1)) <= max_size
        ):
            stop += 1
        return range(first, stop)

    def fair_share(self, device: str, shards_left: int, peers: Sequence[Peer]) -> int:
        """Return how many shards a worker should take, so that all workers finish together."""
        pace = self._pace(device)
        # Array tasks that are still queued get a share too. Their number is halved for each start
        # after this device's second, since they become ever less likely to appear.
        queued = max(0, self._rules.workers - 1 - len(peers))
        halvings = max(0, self._start_counts[device] - 2)
        queued_peers = [Peer(None)] * (queued >> halvings)
        # The pace of each worker, with a start-up that includes the rest of its present span.
        paces = [pace]
        for peer in (*peers, *queued_peers):
            peer_pace = pace
            if peer.device and self._knows_pace(peer.device):
                peer_pace = self._pace(peer.device)
            busy_seconds = 0.0
            if peer.shards:
                busy_seconds = max(0.0, peer_pace.seconds(peer.shards) - peer.elapsed)
            paces.append(Pace(busy_seconds + peer_pace.start_up, peer_pace.per_shard))
        seconds = _common_finish_time(paces, shards_left) - pace.start_up
        if not self._knows_pace(device):
            seconds /= 2  # Leave work for a third start, which will have a better estimate.
        elif len(paces) > 1 and seconds * _UNCERTAINTY > pace.start_up:
            seconds *= _CAUTIOUS_FRACTION  # One more start costs less than a wrong estimate would.
        return max(1, math.ceil(seconds / pace.per_shard - _EPSILON))

    def _desired_length(self, device: str) -> int:
        """Return the length that the device's next span would have if there were no limits."""
        if isinstance(self._rules.asked, int):
            return self._rules.asked
        if self._is_waiting or not self._timings[device]:
            return 1
        longest_so_far = max(self._timings[device])
        if not self._knows_pace(device):
            return _FIRST_GROWTH * longest_so_far
        pace = self._pace(device)
        long_enough = math.ceil(pace.start_up / _START_UP_FRACTION / pace.per_shard)
        return min(long_enough, _MAX_GROWTH * longest_so_far)

    def _max_size(self, device: str) -> float:
        """Return the size of the largest span that fits in the time limits.

        The start-up is counted as work, so that a wrong estimate of the start-up cannot cause an
        overrun.
        """
        size, seconds = max(self._timings[device].values())
        max_seconds = _MAX_SPAN_SECONDS
        if size < _SINGLE_SHARD_SIZE and seconds < _MAX_SPAN_SECONDS:
            # Allow a span of two shards, without which the start-up could never be measured.
            max_seconds = max(max_seconds, _TWO_SHARDS * seconds)
        return min(max_seconds, self._rules.seconds_left()) * size / seconds

    def _max_length_after_failures(self) -> float:
        """Return a limit on the length of spans, if spans seem to fail because they are too long.

        The limit applies once two spans have failed that were longer than every successful span.
        Until then, or if the user has fixed the length, return infinity.
        """
        lengths = (length for timings in self._timings.values() for length in timings)
        longest_success = max(lengths, default=1)
        too_long = [len(span) for span in self._failed_spans if len(span) > longest_success]
        if len(too_long) > 1 and self.is_adaptive:
            return max(longest_success, min(too_long) // 2)
        return math.inf

    def _knows_pace(self, device: str) -> bool:
        """Return whether spans of two lengths have been timed, which reveals the start-up."""
        return len(self._timings[device]) > 1

    def _pace(self, device: str) -> Pace:
        """Return the device's pace. With only one timing, assume that there is no start-up."""
        timings = list(self._timings[device].values())
        if len(timings) > 1:
            return fit_pace(timings)
        return Pace(0.0, timings[0].seconds / timings[0].size)

    def _weight(self, span: range) -> int:
        return self._cumulative_weights[span.stop] - self._cumulative_weights[span.start]

    def _size(self, span: range) -> float:
        total_weight = self._cumulative_weights[-1]
        return self._weight(span) * len(self._rules.shards) / total_weight


class _SimulatedWorker(NamedTuple):
    """A worker in `simulate`. Workers sort by the time at which they become free."""

    free_at: float
    name: str
    span: range
    began_at: float


def simulate(rules: SpanRules, pace: Pace, like: Receipt) -> tuple[float, int]:
    """Predict how many seconds, and how many starts of the command, a whole job would take.

    `like` is a typical receipt, from which the simulated receipts are copied.
    """
    spans = Spans(rules)
    mean_weight = statistics.fmean(shard.weight for shard in rules.shards)
    workers = [_SimulatedWorker(0.0, str(number), range(0), 0.0) for number in range(rules.workers)]
    heapq.heapify(workers)
    next_shard = 0
    starts = 0
    while next_shard < len(rules.shards):
        worker = heapq.heappop(workers)
        now = worker.free_at
        if worker.span and spans.are_possible:
            seconds = now - worker.began_at
            receipt = replace(
                like, shard=worker.span.start, shards=len(worker.span), seconds=seconds
            )
            spans.finished(receipt, worker.name, seconds)
        span = spans.longest(next_shard, worker.name)
        if len(span) > 1 and spans.is_adaptive:
            peers = [Peer(other.name, len(other.span), now - other.began_at) for other in workers]
            share = spans.fair_share(worker.name, len(rules.shards) - next_shard, peers)
            span = span[:share]
        size = sum(rules.shards[shard].weight for shard in span) / mean_weight
        heapq.heappush(workers, _SimulatedWorker(now + pace.seconds(size), worker.name, span, now))
        next_shard = span.stop
        starts += 1
    return max(worker.free_at for worker in workers), starts


def _common_finish_time(paces: list[Pace], shards: int) -> float:
    """Return the time at which the shards are done, if the workers all finish together.

    Each pace stands for one worker. A worker is left out if its start-up would end after that time.
    """
    finish_time = math.inf
    shards_per_second = 0.0
    shards_lost = 0.0  # The shards that the workers could have computed during their start-ups.
    for start_up, per_shard in sorted(paces):
        if start_up < finish_time:
            shards_per_second += 1 / per_shard
            shards_lost += start_up / per_shard
            finish_time = (shards + shards_lost) / shards_per_second
    return finish_time
