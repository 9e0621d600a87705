"""How many shards a start takes, on a simulated clock; and which spans make up the output."""

import random
from dataclasses import replace
from itertools import combinations

import pytest

from gpushard.job import Receipt, Shard, span_selection
from gpushard.runner.scheduling.spans import AUTO, Pace, SpanRules, Spans, simulate

RECEIPT = Receipt(
    "text",
    "rows",
    1,
    1,
    shard=0,
    generation=1,
    file="",
    size=0,
    checksum="",
    device="",
    host="",
    seconds=0,
)


def rules(count, **limits):
    return SpanRules([Shard(0, n, n + 1, 10) for n in range(count)], AUTO, **limits)


def taught(given, *timings):
    spans = Spans(given)
    for shards, seconds in timings:
        spans.finished(replace(RECEIPT, shards=shards), "a", seconds)
    return spans


@pytest.mark.parametrize(("workers", "most"), [(1, 1.1), (2, 1.25), (8, 1.5)])
def test_400_shards_come_near_a_perfect_hand_split(workers, most):
    seconds, _ = simulate(rules(400, workers=workers), Pace(6, 1), RECEIPT)
    assert seconds <= most * (6 + 400 / workers)


@pytest.mark.parametrize("workers", range(1, 10))
@pytest.mark.parametrize("pace", [Pace(6, 1), Pace(60, 0.01), Pace(2, 1)])
def test_16_shards_take_three_starts_a_worker(workers, pace):
    assert simulate(rules(16, workers=workers), pace, RECEIPT)[1] <= 3 * workers


def test_without_a_start_up_spans_shrink_back_and_cost_nothing():
    seconds, starts = simulate(rules(400, workers=8), Pace(0, 3), RECEIPT)
    assert seconds == pytest.approx(150) and starts > 300


def test_a_cold_first_start_is_not_taken_for_the_start_up():
    assert taught(rules(999), (1, 21), (8, 14), (128, 134)).start_up == pytest.approx(6, abs=1)


@pytest.mark.parametrize(
    ("limits", "timings", "length"),
    [
        ({}, [], 1),
        ({}, [(1, 7)], 8),
        ({}, [(1, 7), (8, 14)], 128),
        ({}, [(1, 7), (8, 14), (128, 134)], 300),
        ({}, [(1, 700), (5, 1100)], 16),
        ({}, [(1, 3000)], 2),
        ({}, [(1, 4000)], 1),
        ({"max_weight": 55}, [(1, 7)], 5),
        ({"seconds_left": lambda: 30}, [(1, 7)], 4),
        ({"seconds_left": lambda: -5}, [(1, 7)], 1),
        ({"waits_for": lambda _: False}, [(1, 7)], 1),
    ],
)
def test_the_limits_of_a_span(limits, timings, length):
    assert len(taught(rules(999, **limits), *timings).longest(200, "a")) == length


def test_a_span_stays_within_one_input():
    shards = [Shard(n // 3, n, n + 1, 1) for n in range(9)]
    assert Spans(SpanRules(shards, 8)).longest(1, "a") == range(1, 3)


def test_spans_that_fail_for_their_length_are_not_tried_again_but_a_bad_shard_is_no_reason():
    spans = taught(rules(999), (1, 7), (8, 14))
    spans.failed(range(64)), spans.failed(range(32))
    assert len(spans.longest(100, "a")) == 16
    spans.failed(range(3, 4))
    assert len(spans.longest(100, "a")) == 128


@pytest.mark.parametrize("seed", range(5))
def test_the_cover_never_overlaps_and_holds_as_much_as_any_choice(seed):
    rng = random.Random(seed)
    for _ in range(40):
        spans = {range(at := rng.randrange(12), at + rng.randint(1, 5)) for _ in range(7)}
        choices = (c for n in range(8) for c in combinations(spans, n))
        held = ([shard for span in choice for shard in span] for choice in choices)
        chosen = [shard for span in span_selection.select_spans(spans) for shard in span]
        assert chosen == sorted(set(chosen))
        assert len(chosen) == max(len(some) for some in held if len(some) == len(set(some)))
