"""Several runs and merges on one job."""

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
    rows,
    sh,
    start,
    wait_for,
    write,
)

NO_EXCLUSION = """
    from gpushard.job.leases import Lease
    Lease.try_acquire = lambda self: True
    Lease.release = lambda self: None
"""
NO_FLOCK = """
    import errno, fcntl
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")
    fcntl.flock = fcntl.lockf = refuse
"""
UNTIL_GO = "until [ -e go ]; do sleep .02; done"


@pytest.mark.parametrize("locks", ["", NO_FLOCK, NO_EXCLUSION], ids=["sound", "no flock", "none"])
def test_runs_share_a_job_and_publish_each_shard_once(monkeypatch, locks):
    patch_python(monkeypatch, locks)
    data = rows(120)
    script = (
        "echo $PPID >>workers; until [ $(sort -u workers | wc -l) = 3 ]; do sleep .02; done; cat"
    )
    line = "run -i in.txt --shards 30 -o out.txt --no-track workers"
    runs = [start(line, *sh(script)) for _ in range(3)]
    for run in runs:
        finish(run)
    assert read("out.txt") == data
    assert len(list(JOB.glob("results/1/*"))) == 2 * 30
    assert (len(lines("workers")) == 30) == (locks != NO_EXCLUSION)
    assert not leftovers()


def test_a_late_duplicate_changes_nothing(monkeypatch):
    patch_python(monkeypatch, NO_EXCLUSION)
    data = rows()
    script = sh(f"if mkdir once; then {UNTIL_GO}; tr a-z A-Z; else cat; fi")
    late = start("run -i in.txt --shards 1", *script)
    wait_for(Path("once").exists)
    cli("run")
    write("go", "")
    finish(late)
    cli("merge -o out.txt")
    assert read("out.txt") == data


@pytest.mark.parametrize(("done_first", "flag"), [(0, ""), (2, "--restart")])
def test_a_live_run_stops_for_another_model_and_they_never_mix(done_first, flag):
    data = rows()
    script = sh(f"if [ $1 -ge {done_first} ]; then touch busy; {UNTIL_GO}; fi; cat")
    old = start("run -i in.txt -o old.txt", *script)
    wait_for(Path("busy").exists)
    if flag:
        assert "--restart" in cli("run -- tr a-z A-Z", status=2)
    new = start(f"run -o out.txt {flag} -- tr a-z A-Z")
    wait_for((JOB / "generations/2.json").exists)
    write("go", "")
    assert "Another run" in finish(old, 2).stderr
    finish(new)
    assert read("out.txt") == data.upper()
    assert not Path("old.txt").exists()


@pytest.mark.parametrize("locks", ["", NO_EXCLUSION], ids=["sound", "none"])
def test_merges_at_once_give_one_right_output(monkeypatch, locks):
    data = rows(500_000)
    cli("run -i in.txt -- cat")
    patch_python(monkeypatch, locks)
    for merge in [start("merge -o out.txt") for _ in range(4)]:
        finish(merge)
    assert read("out.txt") == data
    assert not leftovers()


def test_status_shows_a_live_run(two_gpus):
    rows()
    script = sh(f"[ $1 = 1 ] && echo broken >&2 && exit 3; [ $1 -ge 8 ] && {UNTIL_GO}; cat")
    cli("split in.txt --shards 10")
    run = start("run --retries 0", *script)
    wait_for(lambda: [entry["shard"] for entry in job_status()["running"]] == [8, 9])
    status = job_status()
    assert status["state"] == "running"
    assert status["shards"] == {"total": 10, "done": 7, "running": 2, "failed": 1, "waiting": 0}
    assert status["records_in"] == 28 and status["seconds_left"] > 0
    assert {entry["device"] for entry in status["running"]} == {"GPU 0", "GPU 1"}
    (failed,) = status["failed"]
    assert "status 3" in failed["cause"] and read(failed["log"]) == "broken\n"
    table = finish(start("status")).stdout
    assert "7 of 10 done, 2 running, 1 failed" in table and "| broken" in table
    write("go", "")
    finish(run, 1)
    assert job_status()["state"] == "failed"
