"""The pool's decisions, with fake channels in place of workers, and a fake clock."""

import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
from support.scheduling import Clock, FakeChannel, new_claims, new_job, publish

from gpushard.base.errors import ChangedError, StorageError
from gpushard.job import Shard, results
from gpushard.runner.messages import (
    BatchSize,
    Busy,
    Done,
    Exited,
    Failed,
    GpuLoad,
    Lost,
    Progress,
    Ready,
    Setup,
)
from gpushard.runner.options import RunOptions
from gpushard.runner.scheduling.pool import Observer, Pool, Work
from gpushard.runner.scheduling.slots import Slot
from gpushard.runner.scheduling.spans import SpanRules, Spans


class Rig:
    """A pool with a seat on each device. Seats go by their numbers."""

    def __init__(
        self, shards, devices="ab", *, stays_loaded=True, per_start=1, batch_job=False, **options
    ):
        self.job, self.generation = new_job()
        self.clock, self.observer = Clock(), Mock(Observer)
        self.slots = [Slot(n, "host", device, FakeChannel) for n, device in enumerate(devices)]
        self.claims = new_claims(self.job, self.generation, shards, None, self.clock)
        setup = Setup("job", 1, 1, {}, [], None)
        work = Work(
            self.job,
            self.generation,
            setup,
            RunOptions(**options),
            stays_loaded,
            may_leave=False,
            is_in_batch_job=batch_job,
        )
        spans = Spans(SpanRules([Shard(0, n, n + 1, 1) for n in range(shards)], per_start))
        self.pool = Pool(work, self.slots, self.claims, spans, self.observer, self.clock)
        self.wait(0)

    @property
    def shards(self):
        return [slot.attempt and slot.attempt.shard for slot in self.slots]

    @property
    def causes(self):
        return [failure.cause for failure in results.read_failures(self.job, 1).values()]

    def channel(self, slot):
        return self.slots[slot].process.channel

    def wait(self, seconds):
        self.clock.now += seconds
        self.running = all(self.pool.step(0) for _ in range(6))

    def reply(self, slot, *replies):
        for reply in replies:
            self.channel(slot).deliver(reply)
        self.wait(0)

    def finish(self, slot, seconds=1.0):
        span = self.slots[slot].attempt.span
        receipt = publish(self.job, self.generation, span.start, seconds, len(span))
        self.reply(slot, Ready(), Done(receipt.to_json()))

    def fail(self, slot, error="AttemptError"):
        self.reply(slot, Ready(), Failed("bad luck", error))


@pytest.fixture
def rig():
    made = []
    yield lambda *given, **options: made.append(Rig(*given, **options)) or made[-1]
    for one in made:
        one.pool.shut_down()


def test_a_free_seat_takes_the_next_shard_and_keeps_its_worker(rig):
    pool = rig(4)
    quick = pool.channel(1)
    pool.finish(1), pool.finish(1)
    # Shard 2 was kept for the other worker to read ahead, until nothing else was left.
    assert pool.channel(0).requests[0].upcoming == 2
    sent = [(request.shard, request.upcoming) for request in quick.requests]
    assert sent == [(1, 3), (3, None), (2, None)]
    pool.finish(1)
    assert pool.running
    pool.finish(0)
    assert not pool.running and not pool.claims.unfinished


def test_no_worker_is_started_for_which_there_is_no_shard(rig):
    assert [slot.process is None for slot in rig(1).slots] == [False, True]


@pytest.mark.parametrize("stays_loaded", [True, False])
def test_only_a_worker_that_starts_afresh_gets_a_log_for_each_shard(rig, stays_loaded):
    (request,) = rig(1, stays_loaded=stays_loaded).channel(0).requests
    assert (request.log is None) == stays_loaded


def test_a_failed_shard_goes_to_the_other_device_until_its_retries_are_spent(rig):
    pool = rig(1, retries=2)
    for slot in (0, 1, 0):
        assert pool.shards[slot] == 0 and pool.shards[1 - slot] is None
        pool.fail(slot)
    assert not pool.running and pool.causes == ["bad luck"]


def test_bad_input_is_not_tried_again(rig):
    pool = rig(1)
    pool.fail(0, "InputError")
    assert not pool.running and pool.claims.unfinished == {0}


def test_an_error_that_every_shard_would_meet_ends_the_run(rig):
    with pytest.raises(StorageError, match="bad luck"):
        rig(9).fail(0, "StorageError")


def test_an_unknown_exception_costs_the_worker_its_process(rig):
    pool = rig(2, "a")
    first = pool.channel(0)
    pool.fail(0, None)
    assert first.closed == "at once" and pool.channel(0) is not first


def test_a_worker_that_dies_after_publishing_has_not_failed(rig):
    pool = rig(1)
    publish(pool.job, pool.generation, 0)
    pool.reply(0, Exited(-9))
    assert not pool.running and not pool.causes and not pool.claims.unfinished


def test_a_lost_node_costs_no_retry(rig):
    pool = rig(1, retries=0)
    pool.reply(0, Lost("its node is gone"))
    assert pool.shards == [None, 0] and not pool.causes
    pool.observer.retired.assert_called_once_with("a", "its node is gone")


@pytest.mark.parametrize("cause", ["device(s) is/are busy or unavailable", "CUDA out of memory"])
def test_a_seat_for_which_the_device_has_no_room_is_given_up_unless_it_is_the_last(rig, cause):
    pool = rig(2, "aa", retries=0)
    pool.reply(1, Failed(cause, None))
    pool.finish(0)
    assert pool.shards == [1, None] and not pool.causes
    pool.reply(0, Failed(cause, None))
    assert not pool.running and pool.causes == [cause]


def test_a_stop_signal_counts_as_a_failure_only_if_the_run_outlives_it(rig):
    pool = rig(1)
    pool.reply(0, Ready(), Failed("ended", signal=signal.SIGTERM))
    pool.wait(0.9)
    assert not pool.causes
    pool.wait(0.2)
    assert pool.causes == ["ended"]


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([Failed("too few rows", "AttemptError")], "too few rows"),
        ([Failed("a child was killed"), Exited(1)], "a child was killed"),
        ([Exited(1)], "the worker exited with status 1"),
    ],
)
def test_in_a_batch_job_any_failure_counts_only_if_the_run_outlives_it(rig, replies, cause):
    pool = rig(3, retries=0, batch_job=True)
    pool.reply(0, Ready(), *replies)
    pool.finish(1)
    pool.wait(0.9)
    assert not pool.causes
    assert pool.shards == [0, 2]
    pool.wait(0.2)
    assert pool.causes == [cause]


def test_an_abort_halves_the_batch_until_that_proves_futile(rig):
    pool, limits = rig(1, "a", retries=0), []
    for size in (4, 2, 1):
        limits.append(pool.channel(0).requests[-1].batch_limit)
        assert not pool.causes
        pool.reply(0, Ready(), BatchSize(size, halved=False), Exited(-signal.SIGABRT))
    assert limits == [None, 2, 1]
    assert pool.causes == ["the worker was ended by SIGABRT"]


def test_the_limit_after_an_abort_is_lifted_again_but_ever_more_rarely(rig):
    pool, limits = rig(40, "a"), []
    while len(limits) < 27:
        limits.append(pool.channel(0).requests[-1].batch_limit)
        if limits[-1] is None:
            pool.reply(0, Ready(), BatchSize(64, halved=False), Exited(-signal.SIGABRT))
        else:
            pool.finish(0)
    assert limits == [None, *[32] * 4, None, *[32] * 16, None, *[32] * 4]


def test_progress_and_a_growing_log_each_put_off_a_stall(rig):
    pool = rig(1, "a", stall_timeout=10, retries=0)
    worker = pool.channel(0)
    pool.wait(49)  # until its first result it has five times as long
    pool.reply(0, Ready(), Progress(started=True))
    pool.wait(9)
    Path(worker.setup.log).write_text("still here\n")
    pool.wait(9), pool.wait(9)
    assert not worker.closed
    pool.wait(2)
    assert worker.closed == "at once" and "stalled" in pool.causes[0]


@pytest.mark.parametrize(("sign", "hours"), [(None, 0.5), (Busy(), 6), (GpuLoad(0.4), 6)])
def test_by_default_a_silent_worker_has_long_after_a_short_shard(rig, sign, hours):
    pool = rig(2, "a", stays_loaded=False)
    pool.finish(0, seconds=0.01)
    quiet = pool.channel(0)
    for minute in range(1, int(hours * 60) + 1):
        pool.reply(0, sign or GpuLoad(0.0)), pool.wait(60)
        assert pool.observer.silent.call_count == (minute > hours * 30)
    assert not quiet.closed
    pool.wait(1)
    assert quiet.closed and ("idle" in pool.causes[0]) == (sign is None)


def test_a_span_that_fails_is_halved_until_the_bad_shard_stands_alone(rig):
    pool, tried = rig(8, "a", stays_loaded=False, per_start=8, retries=0), []
    while pool.running:
        tried.append(span := pool.slots[0].attempt.span)
        pool.fail(
            0, "StorageError" if len(span) == 8 else "InputError"
        ) if 5 in span else pool.finish(0)
    assert [(span.start, len(span)) for span in tried] == [
        (0, 8),
        (0, 4),
        (4, 4),
        (4, 2),
        (4, 1),
        (5, 1),
        (6, 2),
    ]
    assert pool.claims.unfinished == {5} and len(pool.causes) == 1


def test_shards_that_another_runs_span_has_stranded_are_computed_again(rig):
    pool = rig(5, "a", stays_loaded=False, per_start=2)
    pool.finish(0)
    publish(pool.job, pool.generation, 1, shards=4)
    pool.reply(0, Done(None))
    assert pool.slots[0].attempt.span == range(1)
    pool.finish(0)
    assert not pool.running
    assert [*pool.generation.results(pool.job).list().selected] == [range(1), range(1, 5)]


def test_another_runs_restart_stops_this_one(rig):
    pool = rig(1)
    new_job(restart=True)
    with pytest.raises(ChangedError, match="Another run"):
        pool.wait(1)


def test_shutting_down_ends_the_workers_and_frees_their_claims(rig):
    pool = rig(2)
    pool.finish(0)
    pool.pool.shut_down()
    assert [pool.channel(slot).closed for slot in (0, 1)] == ["gently", "at once"]
    assert not list(pool.job.claims(1).iterdir())
