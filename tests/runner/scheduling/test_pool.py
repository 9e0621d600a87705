"""The pool's decisions, with fake channels in place of workers, and a fake clock."""

import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
from support.scheduling import Clock, FakeChannel, new_job, publish

from gpushard.base.errors import ChangedError, StorageError
from gpushard.job import results
from gpushard.runner.messages import BatchSize, Done, Exited, Failed, Lost, Progress, Ready, Setup
from gpushard.runner.options import RunOptions
from gpushard.runner.scheduling.claims import Claims
from gpushard.runner.scheduling.pool import Observer, Pool, Work
from gpushard.runner.scheduling.seats import Seat


class Rig:
    """A pool with a seat on each device. Seats go by their numbers."""

    def __init__(self, shards, devices="ab", *, stays_loaded=True, **options):
        self.job, self.generation = new_job()
        self.clock, self.observer = Clock(), Mock(Observer)
        self.seats = [Seat(n, "host", device, FakeChannel) for n, device in enumerate(devices)]
        self.claims = Claims(self.job, self.generation, shards, None, self.clock)
        setup = Setup("job", 1, 1, {}, [], None)
        work = Work(self.job, self.generation, setup, RunOptions(**options), stays_loaded, False)
        self.pool = Pool(work, self.seats, self.claims, self.observer, self.clock)
        self.wait(0)

    @property
    def shards(self):
        return [seat.attempt and seat.attempt.shard for seat in self.seats]

    @property
    def causes(self):
        return [failure.cause for failure in results.failures(self.job, 1).values()]

    def channel(self, seat):
        return self.seats[seat].process.channel

    def wait(self, seconds):
        self.clock.now += seconds
        self.running = all(self.pool.step(0) for _ in range(6))

    def reply(self, seat, *replies):
        for reply in replies:
            self.channel(seat).deliver(reply)
        self.wait(0)

    def finish(self, seat, seconds=1.0):
        receipt = publish(self.job, self.generation, self.shards[seat], seconds)
        self.reply(seat, Ready(), Done(vars(receipt)))

    def fail(self, seat, error="AttemptError"):
        self.reply(seat, Ready(), Failed("bad luck", error))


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
    assert [request.shard for request in quick.requests] == [1, 2, 3]
    pool.finish(1)
    assert pool.running
    pool.finish(0)
    assert not pool.running and not pool.claims.unfinished


def test_no_worker_is_started_for_which_there_is_no_shard(rig):
    assert [seat.process is None for seat in rig(1).seats] == [False, True]


@pytest.mark.parametrize("stays_loaded", [True, False])
def test_only_a_worker_that_starts_afresh_gets_a_log_for_each_shard(rig, stays_loaded):
    (request,) = rig(1, stays_loaded=stays_loaded).channel(0).requests
    assert (request.log is None) == stays_loaded


def test_a_failed_shard_goes_to_the_other_device_until_its_retries_are_spent(rig):
    pool = rig(1, retries=2)
    for seat in (0, 1, 0):
        assert pool.shards[seat] == 0 and pool.shards[1 - seat] is None
        pool.fail(seat)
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


def test_an_abort_halves_the_batch_until_that_proves_futile(rig):
    pool, limits = rig(1, "a", retries=0), []
    for size in (4, 2, 1):
        limits.append(pool.channel(0).setup.batch_limit)
        assert not pool.causes
        pool.reply(0, Ready(), BatchSize(size, halved=False), Exited(-signal.SIGABRT))
    assert limits == [None, 2, 1]
    assert pool.causes == ["the worker was ended by SIGABRT"]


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


def test_by_default_nothing_stalls_until_a_shard_has_shown_how_long_one_takes(rig):
    pool = rig(2)
    slow = pool.channel(1)
    pool.wait(1e6)
    pool.reply(1, Ready(), Progress(started=True))
    pool.finish(0, seconds=50)
    pool.wait(499)
    assert not slow.closed
    pool.wait(2)
    assert slow.closed


def test_another_runs_restart_stops_this_one(rig):
    pool = rig(1)
    new_job(restart=True)
    with pytest.raises(ChangedError, match="Another run"):
        pool.wait(1)


def test_shutting_down_ends_the_workers_and_frees_their_claims(rig):
    pool = rig(2)
    pool.finish(0)
    pool.pool.shut_down()
    assert [pool.channel(seat).closed for seat in (0, 1)] == ["gently", "at once"]
    assert not list(pool.job.claims(1).iterdir())
