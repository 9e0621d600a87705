"""Select the published spans that make up the output. This module does no I/O.

Spans overlap only if two runs computed the same shards, for example after a claim has expired. The
selection depends only on the spans, so every reader selects the same spans. No shard is selected
twice.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise


def single_shard(shard: int) -> range:
    """Return the span that consists of one shard."""
    return range(shard, shard + 1)


def select_spans(spans: Iterable[range]) -> list[range]:
    """Return non-overlapping spans that cover as many shards as possible, in order.

    If there are several such selections, use the fewest spans.
    """
    ordered = sorted(spans, key=lambda span: (span.stop, span.start))
    if all(left.stop <= right.start for left, right in pairwise(ordered)):
        return ordered

    # This is weighted interval scheduling, solved by dynamic programming.
    stops = [span.stop for span in ordered]
    # For each span, the number of spans that end before that span starts.
    earlier_counts = [bisect_right(stops, span.start) for span in ordered]
    # best[n] scores the best selection among the first n spans. A score is the number of shards
    # covered and the negated number of spans used, so that a higher score is better.
    best = [(0, 0)]
    for span, earlier_count in zip(ordered, earlier_counts, strict=True):
        covered, negated_spans = best[earlier_count]
        score_with_span = (covered + len(span), negated_spans - 1)
        best.append(max(best[-1], score_with_span))

    # Walk backwards, and collect each span that improved the score.
    selected = []
    count = len(ordered)
    while count:
        if best[count] == best[count - 1]:
            count -= 1
        else:
            selected.append(ordered[count - 1])
            count = earlier_counts[count - 1]
    return selected[::-1]
