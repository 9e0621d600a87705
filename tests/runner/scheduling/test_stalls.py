"""How long a worker may be silent."""

import time
from pathlib import Path

from gpushard.runner.scheduling.slots import Attempt
from gpushard.runner.scheduling.stalls import Stalls, waking_clock


def is_ended(stalls, seconds, shards=1, *, busy=False, loading=False):
    attempt = Attempt(range(shards), Path(), 0, 0, 0, 0, busy_at=seconds * busy)
    stalls.judge(attempt, seconds, started=not loading, loading=loading)
    return attempt.verdict is not None


def test_until_a_shard_has_finished_only_an_idle_worker_is_ended():
    assert not is_ended(Stalls(None), 1e9, busy=True)
    assert not is_ended(Stalls(None), 3600) and is_ended(Stalls(None), 3601)


def test_the_default_follows_long_shards_and_doubles_after_a_stall():
    stalls = Stalls(None)
    stalls.finished(1)
    assert not is_ended(stalls, 3600, loading=True)
    stalls.finished(1000)
    ends = [is_ended(stalls, seconds) for seconds in (10_000, 10_001, 20_000, 20_001)]
    assert ends == [False, True, False, True]


def test_a_given_limit_is_for_each_shard_of_a_span_and_for_a_busy_worker_too():
    assert not is_ended(Stalls(10), 80, 8) and is_ended(Stalls(10), 81, 8, busy=True)
    assert not is_ended(Stalls(0), 1e9)


def test_the_clock_leaves_out_a_suspension(monkeypatch):
    monkeypatch.setattr(time, "monotonic", iter([0, 0.5, 5000, 5000.5]).__next__)
    clock = waking_clock()
    assert [clock(), clock(), clock()] == [0.5, 1.5, 2]
