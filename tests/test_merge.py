import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import (
    GPUSHARD,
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


def test_a_killed_merge_leaves_no_output_and_the_next_clears_up(data, monkeypatch):
    patch_python(monkeypatch, "import os\nos.fsync = lambda _: os.kill(os.getpid(), 9)\n")
    cli("merge -o out.txt", status=-9)
    assert leftovers() and not Path("out.txt").exists()
    monkeypatch.delenv("PYTHONPATH")
    cli("merge -o out.txt")
    assert read("out.txt") == data and not leftovers()


def size_limit(limit):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))


@pytest.mark.parametrize("worker", ["--python w.py:f", "-- cat"])
def test_a_refused_write_stops_the_run_and_keeps_finished_shards(worker):
    data = read(write("in.txt", ("x" * 5000 + "\n") * 3 + "x" * 50_000 + "\n"))
    write("w.py", "f = list.copy\n")
    said = cli(f"run -i in.txt --shards 99 {worker}", status=1, preexec_fn=size_limit(20_000))
    assert "finished shards are kept" in said
    assert job_status()["shards"]["done"] == 3
    cli("run")
    assert "File too large" in cli("merge -o out.txt", status=1, preexec_fn=size_limit(20_000))
    assert not Path("out.txt").exists() and not leftovers()
    cli("merge -o out.txt")
    assert read("out.txt") == data


def on_small_disk(script):
    """Run a script with 400 kB mounted at ./disk, which only it can see. "$@" is gpushard."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=400k none disk"
    os.mkdir("disk")
    if not shutil.which("unshare") or subprocess.run([*private, mount]).returncode:
        pytest.skip("a private file system cannot be mounted here")
    command = [*private, f"{mount}\n{script}", "sh", *GPUSHARD]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize("worker", ["--python w.py:f", "-- cat"])
def test_a_full_disk(worker):
    data = rows(100_000)
    write("w.py", "f = list.copy\n")
    done = on_small_disk(f"""
        "$@" run -i in.txt --job disk/job {worker}; echo $?
        mount -o remount,size=9m disk
        "$@" run --job disk/job -o out.txt; echo $?""")
    assert done.stdout.split() == ["1", "0"], done.stderr
    assert "Free some space" in done.stderr and "Resuming" in done.stderr
    assert read("out.txt") == data


def test_a_read_only_folder():
    data = rows()
    done = on_small_disk("""
        "$@" run -i in.txt --job disk/job -- cat
        mount -o remount,ro disk
        "$@" run --job disk/job --restart; echo $?
        "$@" run -i in.txt -o disk/out.txt -- cat; echo $?
        "$@" merge --job disk/job -o out.txt; echo $?""")
    assert done.stdout.split() == ["1", "2", "0"], done.stderr
    assert done.stderr.count("Read-only file system") == 2
    assert read("out.txt") == data
