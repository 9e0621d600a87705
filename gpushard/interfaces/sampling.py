"""The interface through which a trial and --limit plan a subset of an input."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from gpushard.interfaces.reading import Reader
from gpushard.job import Plan, Shard


class Sampler(Reader):
    """A reader that can plan a subset from the start of its input."""

    def plan_subset(self, ends: Sequence[int], input_number: int | None = None) -> Plan:
        """Return a plan for the start of one input, by default the largest.

        `ends` holds each shard's end, counted in records from the start of the input. For example,
        [10, 30] gives shards of 10 and 20 records. The plan has fewer shards if the input is too
        short, or if a group of records extends past several ends.
        """
        whole = self._whole_input(input_number)
        stops = (min(whole.start + end, whole.stop) for end in ends)
        bounds = sorted({whole.start, *stops})
        record_weight = whole.weight / (whole.stop - whole.start)
        shards = tuple(
            Shard(whole.input, start, stop, math.ceil((stop - start) * record_weight))
            for start, stop in pairwise(bounds)
        )
        return replace(self.plan, shards=shards)

    def count_records(self, index: int) -> int:
        """Return the number of records in a shard."""
        shard = self.plan.shards[index]
        return shard.stop - shard.start

    def _whole_input(self, input_number: int | None) -> Shard:
        """Return one shard that covers the whole of an input. None stands for the largest."""
        input_weights: Counter[int] = Counter()
        for shard in self.plan.shards:
            input_weights[shard.input] += shard.weight
        if input_number is None:
            input_number, _ = input_weights.most_common(1)[0]
        shards = [shard for shard in self.plan.shards if shard.input == input_number]
        return Shard(input_number, shards[0].start, shards[-1].stop, input_weights[input_number])
