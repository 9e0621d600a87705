"""Which shard a run takes next. The runs are objects in this process, and the clock is a fake."""

import os

import pytest
from support.scheduling import Clock, new_claims, new_job, publish

from gpushard.job.span_selection import single_shard


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def job():
    return new_job()


@pytest.fixture
def claims(job, clock):
    made = []

    def make(total, start=None):
        made.append(new_claims(*job, total, start, clock))
        return made[-1]

    yield make
    for one in made:
        one.release_all()


def test_a_lone_run_walks_forward_over_what_is_unfinished(job, claims):
    publish(*job, 1)
    run = claims(4)
    assert [run.take() for _ in range(4)] == [0, 2, 3, None]


def test_an_array_task_begins_at_its_part_and_wraps_round(claims):
    run = claims(4, start=0.5)
    assert [run.take() for _ in range(4)] == [2, 3, 0, 1]


def test_a_run_that_meets_another_moves_to_the_middle_of_the_free_stretch(claims):
    first, second = claims(101), claims(101)
    assert first.take() == 0
    assert 41 <= second.take() <= 61


def test_two_runs_never_hold_one_shard_and_leave_none(claims):
    runs = claims(30), claims(30)
    taken = [shard for _ in range(30) for run in runs if (shard := run.take()) is not None]
    assert sorted(taken) == list(range(30))


def test_a_shard_that_another_run_finished_meanwhile_is_passed_over(job, claims):
    run = claims(2)
    publish(*job, 0)
    assert run.take() == 1 and run.unfinished == {1}


def test_a_failed_shard_is_handed_out_again_only_on_request(claims):
    run = claims(1)
    run.release(single_shard(run.take()), done=False)
    assert run.take() is None and run.nothing_left()
    assert run.retake(0) and not run.nothing_left()


def test_an_idle_run_takes_what_another_gives_up(claims, clock):
    busy, idle = claims(1), claims(1)
    assert (busy.take(), idle.take()) == (0, None)
    busy.release(single_shard(0), done=False)
    assert idle.take() is None  # it does not list the folder on every call
    clock.now += 1
    assert idle.take() == 0


def test_only_a_renewed_claim_counts_as_live_whatever_its_time_says(job, claims, clock):
    assert claims(1).take() == 0
    idle = claims(1)
    for _ in range(3):
        clock.now += 6
        assert idle.take() is None and not idle.others_hold_the_rest()
    os.utime(job[0].claim(1, 0), (1, 1))  # renewed by a host whose clock is far behind
    clock.now += 6
    assert idle.take() is None and idle.others_hold_the_rest()
