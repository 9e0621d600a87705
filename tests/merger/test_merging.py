import os
from pathlib import Path

import pytest
from support.helpers import (
    JOB,
    cli,
    finish,
    job_status,
    leftovers,
    lines,
    patch_python,
    read,
    result_of,
    rows,
    sh,
    start,
    write,
)

DAMAGE = {
    "deleted": lambda: result_of(2).unlink(),
    "cut": lambda: os.truncate(result_of(2), 9),
    "altered": lambda: write(result_of(2), read(result_of(2)).upper()),
    "torn record": lambda: write(JOB / "results/1/000002.0.json", "{"),
    "deleted record": lambda: (JOB / "results/1/000002.0.json").unlink(),
}


@pytest.fixture
def data():
    text = rows()
    cli("run -i in.txt --shards 4", *sh("echo $1 >>tries; cat"))
    os.remove("tries")
    return text


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_and_only_that_shard_is_redone(data, damage):
    DAMAGE[damage]()
    assert "shard 2" in cli("merge -o out.txt", status=1)
    assert not Path("out.txt").exists() and not leftovers()
    cli("run")
    cli("merge -o out.txt")
    assert lines("tries") == ["2"]
    assert read("out.txt") == data


def test_a_run_with_an_output_mends_damage_itself(data):
    DAMAGE["altered"]()
    cli("run -o out.txt")
    assert read("out.txt") == data


def test_partial_treats_damage_as_a_gap(data):
    DAMAGE["altered"]()
    cli("merge --partial -o out.txt", status=1)
    assert read("out.txt") == data[:180] + data[270:]


@pytest.mark.slow
def test_standard_output_gets_nothing_unverified(data):
    assert finish(start("merge -o -")).stdout == data
    DAMAGE["altered"]()
    assert finish(start("merge -o -"), 1).stdout == ""


def test_only_this_jobs_own_output_is_replaced_without_force(data):
    write("out.txt", "precious")
    assert "--force" in cli("merge -o out.txt", status=2)
    assert "--force" in cli("run --restart -o out.txt", status=2)
    assert read("out.txt") == "precious" and not lines("tries")
    cli("merge -o out.txt --force")
    assert "already holds" in cli("merge -o out.txt")
    write("out.txt", data.upper())
    assert "--force" in cli("merge -o out.txt", status=2)


def test_places_that_are_never_an_output(data):
    os.symlink("in.txt", "link.txt"), os.link("in.txt", "hard.txt")
    for output, message in [
        ("in.txt", "is an input"),
        ("link.txt", "is an input"),
        ("hard.txt", "is an input"),
        ("gpushard-job/plan.json", "inside the job folder"),
        ("/dev/null", "not a plain file"),
        ("missing/out.txt", "does not exist"),
    ]:
        assert message in cli("merge --force -o", output, status=2)
    assert read("in.txt") == data


def test_clean_removes_the_results_and_the_job_stays_done(data):
    cli("merge -o out.txt --clean")
    assert not list(JOB.glob("results/*/*-*"))
    assert job_status()["state"] == "done"
    assert "already holds" in cli("run -o out.txt --clean")
    assert "--clean" in cli("merge -o other.txt", status=1)
    assert read("out.txt") == data and not lines("tries")


@pytest.mark.slow
def test_a_killed_merge_leaves_no_output_and_the_next_clears_up(data, monkeypatch):
    patch_python(monkeypatch, "import os\nos.fsync = lambda _: os.kill(os.getpid(), 9)\n")
    cli("merge -o out.txt", status=-9)
    assert leftovers() and not Path("out.txt").exists()
    monkeypatch.delenv("PYTHONPATH")
    cli("merge -o out.txt")
    assert read("out.txt") == data and not leftovers()
