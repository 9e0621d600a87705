"""Disks that are full or read-only, and limits on a file's size."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.helpers import PATIENCE, cli, job_status, leftovers, read, rows, size_limit, write
from support.places import GPUSHARD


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
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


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


def test_a_training_stops_at_once_on_a_full_disk():
    done = on_small_disk("""
        "$@" train --cpu 1 --job disk/job -- sh -c 'echo >>starts; cat /dev/zero >disk/fill'""")
    assert done.returncode == 1 and "no space is left" in done.stderr
    assert read("starts") == "\n" and "Traceback" not in done.stderr
