"""`run` under each scheduler's variables. No scheduler takes part, and the GPUs are simulated."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.clusters import documented
from support.drivers import NO_DRIVER
from support.helpers import (
    JOB,
    cli,
    finish,
    job_status,
    lines,
    patch_python,
    read,
    rows,
    sh,
    start,
    started,
    wait_for,
    write,
)

from gpushard.runner import batch_systems

SCORE = """
    import os
    def score(batch):
        print(os.environ["CUDA_VISIBLE_DEVICES"], file=open("seen", "a"))
        return [line.upper() for line in batch]
"""
OTHER_HOST = """
    import os, socket
    socket.gethostname = lambda: os.environ.get("NODE", "here")
"""


def variables(scheduler, n):
    """For the nth task of four, from 0."""
    gpu = {"CUDA_VISIBLE_DEVICES": f"GPU-{n}"}
    pbs = {"PBS_JOBID": f"7[{n}].head", "PBS_O_WORKDIR": os.getcwd(), **gpu}
    found = {
        "Slurm": {
            "SLURM_JOB_ID": 8 + n,
            "SLURM_ARRAY_JOB_ID": 7,
            "SLURM_ARRAY_TASK_ID": 1 + 2 * n,
            "SLURM_ARRAY_TASK_MIN": 1,
            "SLURM_ARRAY_TASK_MAX": 7,
            "SLURM_ARRAY_TASK_STEP": 2,
            **gpu,
        },
        "PBS Pro": {"PBS_ARRAY_ID": "7[].head", "PBS_ARRAY_INDEX": n, **pbs},
        "Torque": {"PBS_ARRAYID": n, **pbs},
        "LSF": {"LSB_JOBID": 7, "LSB_JOBINDEX": n + 1, "LSB_JOBINDEX_END": 4, **gpu},
        "SGE": {
            "JOB_ID": 7,
            "SGE_TASK_ID": n + 1,
            "SGE_TASK_FIRST": 1,
            "SGE_TASK_LAST": 4,
            "SGE_HGR_gpu": f"GPU-{n}",
        },
    }
    return {name: str(value) for name, value in found[scheduler].items()}


def task(n, **more):
    return {**os.environ, **variables("Slurm", n), **more}


def start_script(scheduler, given):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    # These give a job the site's PATH, and the submitter's only under another name.
    if prefix := {"PBS Pro": "PBS", "Torque": "PBS", "SGE": "SGE"}.get(scheduler):
        given, path = {f"{prefix}_O_PATH": path, **given}, os.defpath
    assert scheduler != "SGE" or "#$ -S /bin/bash" in documented(scheduler)
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("CUDA")}
    started.append(
        subprocess.Popen(
            ["bash", "-c", documented(scheduler)],
            env={**inherited, "PATH": path, **given},
            cwd="tmp" if "PBS_O_WORKDIR" in given else None,  # PBS starts a job elsewhere
            stderr=subprocess.PIPE,
            text=True,
        )
    )
    return started[-1]


@pytest.fixture
def features(monkeypatch):

    patch_python(monkeypatch, NO_DRIVER)
    write("score.py", SCORE)
    return rows(name="features.tsv")


@pytest.mark.parametrize("scheduler", ["Slurm", "PBS Pro", "Torque", "LSF", "SGE"])
def test_the_documented_script_splits_once_and_merges_once(features, scheduler):
    tasks = [start_script(scheduler, variables(scheduler, n)) for n in range(4)]
    said = "".join(finish(process).stderr for process in tasks)
    assert read("calls.tsv") == features.upper()
    assert said.count("Split 360 bytes") == said.count("Wrote ") == 1
    assert len(lines("seen")) == 16 and set(lines("seen")) <= {f"GPU-{n}" for n in range(4)}


@pytest.mark.parametrize(
    ("scheduler", "change"), [("LSF", {"LSB_JOBINDEX": "0"}), ("SGE", {"SGE_TASK_ID": "undefined"})]
)
def test_the_documented_script_outside_an_array(features, monkeypatch, scheduler, change):
    given = variables(scheduler, 0) | change
    finish(start_script(scheduler, given))
    assert read("calls.tsv") == features.upper()
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert batch_systems.array_task() is None and batch_systems.enclosing_scheduler() == scheduler


@pytest.mark.parametrize(
    ("scheduler", "first"), [("Slurm", 8), ("LSF", 8), ("SGE", 8), ("PBS Pro", 3), ("Torque", 3)]
)
def test_a_task_starts_at_its_own_part_and_then_takes_the_rest(scheduler, first):
    rows()
    given = {**os.environ, **variables(scheduler, 2)}
    cli("run -i in.txt --cpu 1", *sh("echo $1 >>order; cat"), env=given)
    assert lines("order") == [str((first + step) % 16) for step in range(16)]


def test_an_idle_task_leaves_a_live_claim_without_loading_the_model(monkeypatch):
    monkeypatch.setenv("GPUSHARD_LEASE_SECONDS", "6")
    data = rows()
    write(
        "w.py",
        """
        import os, time
        print("loaded", file=open("loads", "a"), flush=True)
        def f(batch):
            while not os.path.exists("go"):
                time.sleep(0.02)
            return batch
        """,
    )
    run = "run -i in.txt --shards 1 -o out.txt --python w.py:f"
    busy = start(run, env=task(0))
    wait_for(lambda: lines("loads"))
    assert "left to other tasks" in cli(run, env=task(1))
    assert not Path("out.txt").exists()
    write("go", "")
    finish(busy)
    assert read("out.txt") == data
    cli(run, env=task(2))
    assert lines("loads") == ["loaded"]


@pytest.mark.parametrize("clock", [1, 4e9], ids=["clock behind", "clock ahead"])
def test_a_dead_hosts_shard_is_taken_over_after_the_lease(monkeypatch, clock):
    monkeypatch.setenv("GPUSHARD_LEASE_SECONDS", "2")
    patch_python(monkeypatch, OTHER_HOST)
    data = rows()
    script = sh('[ -z "$NODE" ] || { touch busy; sleep 999; }; cat')
    dead = start("run -i in.txt", *script, env=task(0, NODE="far"))
    wait_for(Path("busy").exists)
    dead.kill(), dead.wait()
    os.utime(JOB / "claims/1/000000", (clock, clock))
    cli("run -o out.txt", env=task(1))
    assert read("out.txt") == data


def test_the_tasks_of_one_array_restart_only_once():
    rows()
    script = sh("echo $1 >>tries; cat")
    cli("run -i in.txt --shards 2", *script)
    cli("run --restart", env=task(0))
    cli("run --restart", env=task(1))
    assert len(lines("tries")) == 4
    cli("run --restart", env=task(0, SLURM_ARRAY_JOB_ID="99"))
    assert len(lines("tries")) == 6 and job_status()["state"] == "done"


def test_tasks_share_the_samples_and_plan_them_afresh_once():
    run = "run --each -i in -o out/{name}.txt --rerun-changed -- tr a-z A-Z"
    for count in (9, 12):
        texts = {name: rows(count, f"in/{name}.txt") for name in "abcde"}
        named = (
            {name: str(value) for name, value in variables("Slurm", n).items()} for n in (0, 1)
        )
        for task in [start(run, env=os.environ | one) for one in named]:
            finish(task)
        assert all(read(f"out/{name}.txt") == text.upper() for name, text in texts.items())
    assert os.listdir(JOB / "editions") == ["1"]
