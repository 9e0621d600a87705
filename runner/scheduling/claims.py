"""Which shard this run takes next, among other runs on the same job."""

import math
import os
import random
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from gpushard.base import storage
from gpushard.job.datasets import Results
from gpushard.job.leases import Lease, lease_seconds
from gpushard.job.span_selection import alone


@dataclass
class _Watch:
    """Another run's claim."""

    lease: Lease
    stamp: tuple[int, int] | None = None
    renewed: bool = False


class Claims:
    """A run walks forward through the plan, and lists the folder only when it meets another run.

    It then moves to the middle of the longest free stretch, so meetings are rare and the file
    operations for a shard do not grow with the number of runs.
    """

    def __init__(
        self,
        results: Results,
        generation: int,
        start: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`start`, from 0 up to 1, is where in the plan an array task begins."""
        total = results.datasets[-1].shards.stop
        self._clock = clock
        self._job = results.job
        self._generation = generation
        self._results = results
        self._mine: dict[int, Lease] = {}
        self._theirs: dict[int, _Watch] = {}
        self._free: deque[int] = deque()
        self._probe_seconds = lease_seconds() / 6
        self._next_probe = self._next_listing = 0.0
        self._idle_since: float | None = None
        self.unfinished = set(range(total))
        self.set_aside: set[int] = set()  # failed here; only `retake` hands these out
        self.refresh()
        self._inherited = bool(self._theirs)
        if start is not None:
            self._begin_at(math.floor(start * total))
        elif self._theirs:
            self.move_on()

    def is_published(self, span: range) -> bool:
        return self._results.has(span)

    def take(self) -> int | None:
        """Claim a shard. None if there is none to be had just now."""
        while self._free:
            shard = self._free.popleft()
            if self._acquire(shard, Lease(self._job.claim(self._generation, shard))):
                return shard
            self.refresh()
            self.move_on()
        return self._take_when_idle()

    def retake(self, shard: int) -> bool:
        """Claim a shard again that failed here. False if another run has taken it since."""
        self.set_aside.remove(shard)
        return self._acquire(shard, Lease(self._job.claim(self._generation, shard)))

    def extend(self, span: range) -> range:
        """Claim as much of a span as is free, when its first shard has just been taken."""
        lease = self._mine[span.start]
        for shard in span[1:]:
            if not self._free or self._free[0] != shard or self._results.has(alone(shard)):
                return range(span.start, shard)
            if not lease.extend_to(self._job.claim(self._generation, shard)):
                return range(span.start, shard)
            self._mine[self._free.popleft()] = lease
        return span

    def survey(self, first: int) -> tuple[int, list[int]]:
        """How many shards are free, and how many each worker of the other runs holds."""
        self.refresh()
        self._begin_at(first)
        held: Counter[int] = Counter()
        with suppress(OSError), os.scandir(self._job.claims(self._generation)) as claims:
            theirs = (one for one in claims if one.name.isdigit() and int(one.name) in self._theirs)
            held.update(claim.inode() for claim in theirs)  # a span's claims are one file
        return len(self._free), list(held.values())

    def free_abandoned(self) -> None:
        """Count as free the shards whose holders are dead, so that spans can reach over them."""
        for shard, watch in list(self._theirs.items()):
            if self._acquire(shard, watch.lease):
                self._mine.pop(shard).release()
                self._free.append(shard)
        first = self._free[0] if self._free else 0
        self._free = deque(sorted(self._free))
        self._begin_at(first)

    def release(self, span: range, *, done: bool) -> None:
        """If it is not done, a single shard is set aside, and a longer span is taken next."""
        self._mine[span.start].release()
        for shard in span:
            del self._mine[shard]
        if done:
            self.unfinished.difference_update(span)
        elif len(span) == 1:
            self.set_aside.add(span.start)
        else:
            self._free.extendleft(reversed(span))
        for watch in self._theirs.values():  # only renewals from now on prove it alive
            watch.stamp, watch.renewed = None, False

    def release_all(self) -> None:
        while self._mine:
            self._mine.popitem()[1].release()

    def nothing_left(self) -> bool:
        return len(self.unfinished) == len(self.set_aside)

    def rest_is_in_live_hands(self) -> bool:
        """Whether every remaining claim was seen renewed since this run's last result."""
        return all(
            shard in self._theirs and self._theirs[shard].renewed
            for shard in self.unfinished - self.set_aside
        )

    def refresh(self) -> None:
        """Learn from the job folder which shards are done, and which other runs hold."""
        # Claims first: a shard that is finished between the two listings is then seen as done.
        names = storage.names(self._job.claims(self._generation))
        listing = self._results.list()
        self.unfinished |= listing.stranded
        self.unfinished -= listing.done - self._mine.keys()
        self.set_aside &= self.unfinished
        waiting = self.unfinished - self.set_aside - self._mine.keys()
        self._theirs = {
            shard: self._theirs.get(shard)
            or _Watch(Lease(self._job.claim(self._generation, shard)))
            for shard in waiting.intersection(int(name) for name in names if name.isdigit())
        }
        self._free = deque(sorted(waiting - self._theirs.keys()))

    def move_on(self) -> None:
        """Go to the middle of a longest stretch of free shards."""
        self._free = deque(sorted(self._free))
        stretches = [
            [shard for _, shard in pairs]
            for _, pairs in groupby(enumerate(self._free), lambda pair: pair[1] - pair[0])
        ]
        if stretches:
            # At random among the long ones, or runs that look at once would meet again.
            longest = max(map(len, stretches))
            chosen = random.choice([found for found in stretches if 2 * len(found) > longest])
            self._begin_at(chosen[int(len(chosen) * random.uniform(0.4, 0.6))])

    def _begin_at(self, first: int) -> None:
        self._free.rotate(-sum(shard < first for shard in self._free))

    def _acquire(self, shard: int, lease: Lease) -> bool:
        if not lease.try_acquire():
            self._theirs.setdefault(shard, _Watch(lease))
            return False
        self._theirs.pop(shard, None)
        if self._results.has(alone(shard)):
            lease.release()
            self.unfinished.discard(shard)
            return False
        self._mine[shard] = lease
        return True

    def _take_when_idle(self) -> int | None:
        """With no free shard known, look now and then for one that was given up or has expired."""
        if len(self.unfinished) == len(self.set_aside) + len(self._mine):
            return None
        now = self._clock()
        if self._idle_since is None:
            self._idle_since = now
            # Claims that were there from the start are likely to be those of a killed run.
            self._next_probe = now + (0 if self._inherited else min(1.0, self._probe_seconds))
        if now >= self._next_listing:
            self._next_listing = now + min(0.1 + (now - self._idle_since) / 4, self._probe_seconds)
            self.refresh()
            if self._free:
                return self.take()
        if now >= self._next_probe:
            for shard, watch in list(self._theirs.items()):
                if self._acquire(shard, watch.lease):
                    self.free_abandoned()
                    return shard
                self._look_for_renewal(shard, watch)
            self._next_probe = self._clock() + self._probe_seconds
        return None

    def _look_for_renewal(self, shard: int, watch: _Watch) -> None:
        """Times are only compared for equality, so the hosts' clocks need not agree."""
        try:
            stat = storage.fresh_stat(self._job.claim(self._generation, shard))
        except FileNotFoundError:
            watch.stamp, watch.renewed = None, False
            return
        stamp = stat.st_ino, stat.st_mtime_ns
        watch.renewed = watch.renewed or watch.stamp not in (None, stamp)
        watch.stamp = stamp
