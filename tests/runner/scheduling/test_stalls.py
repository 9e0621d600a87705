"""How long a worker may be silent."""

from gpushard.runner.scheduling.stalls import Stalls


def test_the_default_stall_limit_follows_the_finished_shards():
    stalls = Stalls(None)
    assert stalls.limit(0, started=True, loading=False) == float("inf")
    stalls.finished(1)
    assert stalls.limit(0, started=True, loading=False) == 120
    assert stalls.limit(0, started=False, loading=True) == 3600
    stalls.finished(100)
    stalls.stalled(1)
    assert [stalls.limit(shard, started=True, loading=False) for shard in (0, 1)] == [1000, 2000]
