import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import chaos, chaos_samples
from support.helpers import (
    JOB,
    alive,
    cli,
    finish,
    job_status,
    leftovers,
    lines,
    patch_python,
    read,
    rows,
    start,
    wait_for,
    write,
)

# From shard 6 on it hangs, with a grandchild in a session of its own that ignores SIGTERM.
TOOL = """
echo $2 >>tries
if [ $2 -ge 6 ] && [ ! -e go ]; then
    setsid sh -c 'trap "" TERM; sleep 999 & echo $$ $! >>pids; wait' &
    echo $$ $PPID >>pids
    wait
fi
cat "$1"
"""


def hanging_run():
    write("tool.sh", TOOL)
    run = start("run -i in.txt --shards 10 -o out.txt --cpu 2 -- sh tool.sh {input} {shard}")
    wait_for(lambda: len(lines("pids")) == 4)
    return run


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_nothing_and_resumes(monkeypatch, number):
    monkeypatch.setenv("GPUSHARD_LEASE_SECONDS", "9999")  # resuming must not wait for a lease
    data = rows()
    run = hanging_run()
    run.send_signal(number)
    finish(run, -number if number == signal.SIGKILL else 128 + number)
    if number == signal.SIGKILL:
        wait_for(lambda: not any(map(alive, read("pids").split())) and not leftovers("tmp"))
    assert not any(map(alive, read("pids").split()))
    assert job_status()["shards"] == {
        "total": 10,
        "done": 6,
        "running": 0,
        "failed": 0,
        "waiting": 4,
    }

    write("go", ""), write("tries", "")
    cli("run --cpu 3 -o out.txt")
    assert sorted(lines("tries")) == list("6789")
    assert read("out.txt") == data
    assert not leftovers()


def test_workers_that_get_sigterm_along_with_the_run_have_not_failed():
    rows()
    run = hanging_run()
    for pid in chaos.descendants(run.pid):
        chaos.kill(pid, signal.SIGTERM)
    time.sleep(0.1)
    run.terminate()
    assert "failed" not in finish(run, 128 + signal.SIGTERM).stderr
    assert not list(JOB.glob("failures/*/*"))


@pytest.mark.parametrize("ending", ["exit 1", "exit 143", "head -n 1"])
def test_a_script_whose_child_the_scheduler_signals_first_has_not_failed(monkeypatch, ending):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    rows()
    script = f"sleep 999 & echo $$ $! >>pids; wait; {ending}"
    run = start("run -i in.txt --shards 2 -o out.txt -- sh -c", script)
    wait_for(lambda: lines("pids"))
    script_pid, child_pid = read("pids").split()
    os.kill(int(child_pid), signal.SIGTERM)
    wait_for(lambda: not alive(script_pid))
    time.sleep(0.1)
    run.terminate()
    assert "failed" not in finish(run, 128 + signal.SIGTERM).stderr
    assert not list(JOB.glob("failures/*/*"))
    assert len(lines("pids")) == 1


@pytest.mark.parametrize("depth", [0, 1, 2], ids=["outer guardian", "inner guardian", "worker"])
def test_any_one_of_a_workers_processes_may_be_killed(depth):
    data = rows()
    script = "if mkdir once; then setsid sleep 999 & echo $$ $! $PPID >pids; wait; fi; cat"
    run = start("run -i in.txt -o out.txt -- sh -c", script)
    wait_for(lambda: lines("pids"))
    os.kill(chaos.descendants(run.pid)[depth], signal.SIGKILL)
    finish(run)
    assert not any(map(alive, read("pids").split()))
    assert read("out.txt") == data


@pytest.mark.parametrize("seed", range(len(chaos.WORKERS)))
def test_random_kills_end_in_the_serial_result(seed):
    kills = chaos.survive(Path.cwd(), seed, kills=10, shards=100)
    assert kills.total() > 0
    assert read("out.txt") == read("in.txt").upper()
    assert not leftovers()


def test_random_kills_and_edits_leave_only_whole_outputs():
    assert chaos_samples.survive(Path.cwd(), 1, kills=5)["edits"] > 0


def test_frequency_stops_cleanly():
    run = start("frequency - -o out.tsv", stdin=subprocess.PIPE)
    calls = "chr1\t5\t+\t5\tread\tt\t0.25\t0.75\t1\tACG\n" * 100_000
    with suppress(BrokenPipeError):
        for number in range(1000):
            run.stdin.write(calls)
            if number == 5:
                run.terminate()
    assert "Stopped by SIGTERM" in finish(run, 128 + signal.SIGTERM).stderr
    assert not leftovers() and not Path("out.tsv").exists()


def test_ctrl_c_during_start_up_prints_no_traceback(monkeypatch):
    code = "import os, signal, sys\n"
    code += "sys.addaudithook(lambda event, given: event == 'import' and given[0] == 'click' "
    code += "and os.kill(os.getpid(), signal.SIGINT))"
    patch_python(monkeypatch, code)
    assert finish(start("status"), -signal.SIGINT).stderr == ""


def test_a_signal_that_python_wraps_in_another_error_prints_no_traceback(monkeypatch):
    code = """
import os, signal, sys
class Field:
    def __set_name__(self, owner, name):
        signal.raise_signal(signal.SIGTERM)
def interrupt(event, given):
    if event == 'import' and given[0] == 'gpushard.commands.run':
        type('Owner', (), {'field': Field()})
sys.addaudithook(interrupt)
"""
    patch_python(monkeypatch, code)
    said = finish(start("run"), 128 + signal.SIGTERM).stderr
    assert said == "Stopped by SIGTERM. To resume, repeat the command.\n"
