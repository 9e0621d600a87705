"""Choose the shard that this run computes next, while other runs may be working on the same job."""

import math
import os
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from gpushard.base import storage
from gpushard.job.datasets import Results
from gpushard.job.leases import Lease, lease_seconds
from gpushard.job.span_selection import single_shard

#: How many times in each lease period an idle run tries to take over other runs' claims.
_PROBES_PER_LEASE = 6
#: The longest time for which a run that has become idle waits before it first tries a takeover.
_FIRST_PROBE_SECONDS = 1.0
#: The shortest interval at which an idle run lists the job folder.
_MIN_LISTING_SECONDS = 0.1
#: The listing interval grows by this fraction of the time for which the run has been idle.
_LISTING_BACKOFF = 0.25


@dataclass
class _OtherClaim:
    """A claim that another run holds."""

    lease: Lease
    #: The inode and modification time of the claim's file when the file was last checked.
    stamp: tuple[int, int] | None = None
    #: Whether the stamp has been seen to change, which proves that the holder is alive.
    renewed: bool = False

    def forget_renewals(self) -> None:
        self.stamp = None
        self.renewed = False


class Claims:
    """This run's claims on shards, and what the run knows about the claims of other runs.

    A run takes shards in the order of the plan. It lists the job folder only when it finds a shard
    that another run has claimed. The run then jumps to the middle of a long stretch of free shards.
    Runs therefore meet rarely, and the number of file operations per shard does not grow with the
    number of runs.

    Attributes:
        unfinished: The shards that are not known to be done.
        set_aside: The unfinished shards that failed in this run. Only `retake` claims them again.
    """

    def __init__(
        self,
        results: Results,
        generation: int,
        start: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`start` is where an array task begins in the plan, as a fraction from 0 up to 1."""
        shard_count = results.datasets[-1].shards.stop
        self._clock = clock
        self._job = results.job
        self._generation = generation
        self._results = results
        self._held: dict[int, Lease] = {}  # The shards of a span share one lease.
        self._held_by_others: dict[int, _OtherClaim] = {}
        self._free: deque[int] = deque()  # In the order in which this run will try the shards.
        self._probe_seconds = lease_seconds() / _PROBES_PER_LEASE
        self._next_probe = 0.0
        self._next_listing = 0.0
        self._idle_since: float | None = None
        self.unfinished = set(range(shard_count))
        self.set_aside: set[int] = set()
        self.refresh()
        self._found_claims_at_start = bool(self._held_by_others)
        if start is not None:
            self._continue_at(math.floor(start * shard_count))
        elif self._held_by_others:
            self.jump_to_free_stretch()

    def is_published(self, span: range) -> bool:
        """Return whether every shard of the span has a published result."""
        return self._results.has(span)

    def take(self) -> int | None:
        """Claim a shard and return its number. Return None if no shard is available yet."""
        while self._free:
            shard = self._free.popleft()
            if self._try_claim(shard, self._new_lease(shard)):
                return shard
            self.refresh()
            self.jump_to_free_stretch()
        return self._take_when_idle()

    def free_shards(self) -> Iterator[int]:
        """Yield the shards that seem to be free, in the order in which `take` would try them."""
        return iter(self._free)

    def prefer(self, shard: int) -> None:
        """Make `take` try this shard first, if it still seems to be free."""
        with suppress(ValueError):
            self._free.remove(shard)
            self._free.appendleft(shard)

    def retake(self, shard: int) -> bool:
        """Claim a shard that was set aside. Return False if another run has taken it since."""
        self.set_aside.remove(shard)
        return self._try_claim(shard, self._new_lease(shard))

    def extend(self, span: range) -> range:
        """Claim the rest of a span whose first shard has just been taken.

        Stop at the first shard that is not free, and return the part of the span that is now held.
        """
        lease = self._held[span.start]
        for shard in span[1:]:
            if not self._free or self._free[0] != shard or self._results.has(single_shard(shard)):
                return range(span.start, shard)
            if not lease.extend_to(self._job.claim(self._generation, shard)):
                return range(span.start, shard)
            self._free.popleft()
            self._held[shard] = lease
        return span

    def survey(self, first: int) -> tuple[int, list[int]]:
        """Return the number of free shards, and a list of the lengths of other runs' spans.

        This method lists the job folder. Afterwards the run continues from the shard `first`.
        """
        self.refresh()
        self._continue_at(first)
        # The claims of one span are hard links to one file, so each inode stands for one worker.
        shards_by_inode: Counter[int] = Counter()
        with suppress(OSError), os.scandir(self._job.claims(self._generation)) as claims:
            for claim in claims:
                if claim.name.isdigit() and int(claim.name) in self._held_by_others:
                    shards_by_inode[claim.inode()] += 1
        return len(self._free), list(shards_by_inode.values())

    def free_abandoned(self) -> None:
        """Remove the claims of dead holders, so that a span can include those shards."""
        for shard, claim in list(self._held_by_others.items()):
            if self._try_claim(shard, claim.lease):
                self._held.pop(shard).release()
                self._free.append(shard)
        first = self._free[0] if self._free else 0
        self._free = deque(sorted(self._free))
        self._continue_at(first)

    def release(self, span: range, *, done: bool) -> None:
        """Release the claim on a span.

        If `done` is False, what happens depends on the span's length. A single shard is set aside.
        The shards of a longer span go to the front of the queue.
        """
        self._held[span.start].release()
        for shard in span:
            del self._held[shard]
        if done:
            self.unfinished.difference_update(span)
        elif len(span) == 1:
            self.set_aside.add(span.start)
        else:
            self._free.extendleft(reversed(span))
        # Only a renewal from now on proves that another run is still alive.
        for claim in self._held_by_others.values():
            claim.forget_renewals()

    def release_all(self) -> None:
        """Release every claim that this run holds."""
        while self._held:
            _, lease = self._held.popitem()
            lease.release()

    def nothing_left(self) -> bool:
        """Return whether every shard is either done or set aside."""
        return len(self.unfinished) == len(self.set_aside)

    def others_hold_the_rest(self) -> bool:
        """Return whether live runs hold all remaining shards, apart from shards set aside.

        A run counts as live if it has renewed its claim since this run last released a claim.
        """
        return all(
            shard in self._held_by_others and self._held_by_others[shard].renewed
            for shard in self.unfinished - self.set_aside
        )

    def refresh(self) -> None:
        """List the job folder, to learn which shards are done and which are held by other runs."""
        # List the claims first, so that a shard that finishes between the listings is seen as done.
        claim_names = storage.names(self._job.claims(self._generation))
        listing = self._results.list()
        self.unfinished |= listing.stranded
        self.unfinished -= listing.done - self._held.keys()
        self.set_aside &= self.unfinished
        waiting = self.unfinished - self.set_aside - self._held.keys()
        claimed = waiting.intersection(int(name) for name in claim_names if name.isdigit())
        self._held_by_others = {
            shard: self._held_by_others.get(shard) or _OtherClaim(self._new_lease(shard))
            for shard in claimed
        }
        self._free = deque(sorted(waiting - claimed))

    def jump_to_free_stretch(self) -> None:
        """Continue from about the middle of a long stretch of consecutive free shards."""
        self._free = deque(sorted(self._free))
        stretches: list[list[int]] = []
        for shard in self._free:
            if stretches and stretches[-1][-1] == shard - 1:
                stretches[-1].append(shard)
            else:
                stretches.append([shard])
        if not stretches:
            return
        # The choice is random, because runs that jump at the same time would otherwise meet again.
        longest = max(map(len, stretches))
        stretch = random.choice([stretch for stretch in stretches if len(stretch) > longest / 2])
        near_middle = int(len(stretch) * random.uniform(0.4, 0.6))
        self._continue_at(stretch[near_middle])

    def _continue_at(self, first: int) -> None:
        """Rotate the sorted free shards, so that the shards before `first` come last."""
        earlier_count = sum(shard < first for shard in self._free)
        self._free.rotate(-earlier_count)

    def _new_lease(self, shard: int) -> Lease:
        return Lease(self._job.claim(self._generation, shard))

    def _try_claim(self, shard: int, lease: Lease) -> bool:
        """Try to claim a shard. Return False if another run holds the shard, or has finished it."""
        if not lease.try_acquire():
            self._held_by_others.setdefault(shard, _OtherClaim(lease))
            return False
        self._held_by_others.pop(shard, None)
        if self._results.has(single_shard(shard)):
            lease.release()
            self.unfinished.discard(shard)
            return False
        self._held[shard] = lease
        return True

    def _take_when_idle(self) -> int | None:
        """Look from time to time for a shard that another run has released, or has let expire.

        This method is for when no shard is known to be free.
        """
        if len(self.unfinished) == len(self.set_aside) + len(self._held):
            return None
        now = self._clock()
        if self._idle_since is None:
            self._idle_since = now
            if self._found_claims_at_start:
                self._next_probe = now  # Those claims were probably left by a killed run.
            else:
                self._next_probe = now + min(_FIRST_PROBE_SECONDS, self._probe_seconds)
        if now >= self._next_listing:
            interval = _MIN_LISTING_SECONDS + (now - self._idle_since) * _LISTING_BACKOFF
            self._next_listing = now + min(interval, self._probe_seconds)
            self.refresh()
            if self._free:
                return self.take()
        if now >= self._next_probe:
            for shard, claim in list(self._held_by_others.items()):
                if self._try_claim(shard, claim.lease):
                    self.free_abandoned()
                    return shard
                self._check_for_renewal(shard, claim)
            self._next_probe = self._clock() + self._probe_seconds
        return None

    def _check_for_renewal(self, shard: int, claim: _OtherClaim) -> None:
        """Note whether the claim's file has changed since the last check.

        Times are only compared for equality, so the hosts' clocks need not agree.
        """
        try:
            stat = storage.fresh_stat(self._job.claim(self._generation, shard))
        except FileNotFoundError:
            claim.forget_renewals()
            return
        stamp = (stat.st_ino, stat.st_mtime_ns)
        if claim.stamp is not None and claim.stamp != stamp:
            claim.renewed = True
        claim.stamp = stamp
