"""What an input offers to a trial: a plan for a small part of it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from gpushard.interfaces.reading import Reader
from gpushard.job import Plan, Shard

if TYPE_CHECKING:
    pass


class Sampler(Reader):
    """Plans the part of the input that a trial computes."""

    def sample(self, ends: Sequence[int]) -> Plan:
        """A plan for the start of the largest input, with shards that end after so many records.

        It has fewer shards if the input ends first, or if records that stay together lie between.
        """
        whole = self._largest_input()
        bounds = sorted({whole.start, *(min(whole.start + end, whole.stop) for end in ends)})
        each = whole.weight / (whole.stop - whole.start)
        shards = (Shard(whole.input, a, b, math.ceil((b - a) * each)) for a, b in pairwise(bounds))
        return replace(self.plan, shards=tuple(shards))

    def _largest_input(self) -> Shard:
        """All of it, as one shard."""
        weights: Counter[int] = Counter()
        for shard in self.plan.shards:
            weights[shard.input] += shard.weight
        number, weight = weights.most_common(1)[0]
        own = [shard for shard in self.plan.shards if shard.input == number]
        return Shard(number, own[0].start, own[-1].stop, weight)
