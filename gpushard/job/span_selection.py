"""Choose, among the published spans, those that make up the output. No I/O.

Spans overlap only if two runs computed the same shards, as after a claim has expired. The choice
rests on the spans alone, so every reader makes the same one, and no shard is in it twice.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise


def alone(shard: int) -> range:
    """The span of one shard."""
    return range(shard, shard + 1)


def choose(spans: Iterable[range]) -> list[range]:
    """The fewest spans that hold the most shards without overlapping, in order."""
    ordered = sorted(spans, key=lambda span: (span.stop, span.start))
    if all(one.stop <= other.start for one, other in pairwise(ordered)):
        return ordered
    stops = [span.stop for span in ordered]
    before = [bisect_right(stops, span.start) for span in ordered]  # how many end in time
    best = [(0, 0)]  # for the first n spans: the shards held, and minus the spans used
    for span, earlier in zip(ordered, before, strict=True):
        best.append(max(best[-1], (best[earlier][0] + len(span), best[earlier][1] - 1)))
    chosen, count = [], len(ordered)
    while count:
        if best[count] == best[count - 1]:
            count -= 1
        else:
            chosen.append(ordered[count - 1])
            count = before[count - 1]
    return chosen[::-1]
