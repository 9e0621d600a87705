"""Whom a failure is blamed on."""

from gpushard.runner.scheduling.retries import Retries


def test_a_gpu_is_not_blamed_for_shards_that_fail_everywhere():
    policy = Retries("ab", retries=2)
    for shard in range(3):
        policy.failed(shard, "a")
    assert policy.usable() == {"b"}
    policy.failed(0, "b")
    assert policy.usable() == {"a", "b"}
    assert policy.succeeded(1, "b") == []


def test_the_last_gpu_is_never_benched():
    policy = Retries("a", retries=2)
    for shard in range(4):
        policy.failed(shard, "a")
    assert policy.usable() == {"a"} and policy.may_retry(0, "a")
