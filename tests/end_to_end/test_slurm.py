"""`submit` and array tasks, on real Slurm where it is installed."""

import os
import shlex
from pathlib import Path

import pytest
from support.clusters import documented, on_cluster
from support.helpers import JOB, cli, lines, read, rows, write

pytestmark = pytest.mark.cluster

# Waits until $TOGETHER tasks have begun. The task that finds the file hold-TASK stops mid-shard.
TOOL = """
task=${SLURM_ARRAY_TASK_ID:-none}
echo "$task ${SLURMD_NODENAME:-}:$CUDA_VISIBLE_DEVICES" >>seen
until [ $(sort -u seen | wc -l) -ge ${TOGETHER:-1} ]; do sleep .1; done
if rm hold-$task 2>/dev/null; then head -n 1; touch held-$task; sleep 999; fi
[ ! -e fail-$1 ] && tr a-z A-Z
"""
WORKER = "-- sh tool.sh {shard}"
SUBMIT = "gpushard submit -i in.txt --shards 25 -o out.txt"


# A requeued task would wait two minutes. Started within the same second, its credential is refused.
HURRY = """
hurry() {
    await "[ \\$(squeue -h -j $1 -o %t) = PD ]"
    sleep 3
    scontrol update job=$1 StartTime=now
}
"""


def on_slurm(script, conf=""):
    script = HURRY + script
    return on_cluster("slurm", ["slurmctld", "munged", "ip"], script, LOCAL_SLURM_CONF=conf)


@pytest.fixture
def local():
    """What a local run makes."""
    rows(100), write("tool.sh", TOOL)
    cli(f"run -i in.txt --job local -o local.txt {WORKER}")
    os.remove("seen")
    return read("local.txt")


def test_four_tasks_on_two_nodes_with_one_cancelled_and_one_requeued(local):
    on_slurm(f"""
        touch hold-1 hold-2
        TOGETHER=4 {SUBMIT} --tasks 4 --wait {WORKER} >ids &
        await '[ -e held-1 -a -e held-2 ]'
        array=$(awk '/array/ {{ print $2 }}' ids)
        scancel ${{array}}_1
        scontrol requeue ${{array}}_2
        hurry ${{array}}_2
        wait $!""")
    assert read("out.txt") == local
    assert {line.split()[1] for line in lines("seen")} == {"n1:0", "n1:1", "n2:0", "n2:1"}
    assert len(lines("seen")) == 25 + 2
    assert "Stopped by SIGTERM" in read(next(JOB.glob("logs/slurm-*_2.log")))
    assert not list(JOB.glob("failures/*/*"))


def test_a_users_own_script_with_a_stepped_and_throttled_array():
    data = rows(100, "features.tsv")
    write("score.py", "score = list.copy\nupper = str.upper\n")
    write(
        "job.sh",
        documented("Slurm").replace("run -i", "run --shards 25 --prepare score.py:upper -i"),
    )
    on_slurm("""sbatch --array=1-7:2%2 job.sh; await '[ -z "$(squeue -h)" ]'""")
    assert read("calls.tsv") == data.upper()
    logs = "".join(map(read, Path().glob("slurm-*.out")))
    assert logs.count("25 shards in") == logs.count("Wrote ") == 1


def test_a_small_max_array_size_a_failed_shard_and_submitting_again(local):
    done = on_slurm(
        f"""
        touch fail-7
        {SUBMIT} --tasks 25 --retries 0 --wait --restart {WORKER} && exit 9
        test ! -e out.txt
        rm fail-7 seen
        eval "$(sed -n 's/.*submits only those: //p' gpushard-job/logs/*merge.log)" """,
        conf="MaxArraySize=3",
    )
    assert (
        "allows 3 tasks" in done.stderr and "1 shard to do, so the array has 1 task" in done.stderr
    )
    assert len(lines("seen")) == 1
    assert read("out.txt") == local


def test_a_task_near_its_time_limit_is_requeued_only_so_often(local):
    """Slurm's warning is sent by hand, as the shortest real limit takes a minute to near."""
    on_slurm(f"""
        touch hold-0
        {SUBMIT} --tasks 1 --max-requeues 1 --wait {WORKER} >ids &
        await '[ -e held-0 ]'
        task=$(awk '/array/ {{ print $2 }}' ids)_0
        mv held-0 hold-0
        scancel --batch --signal USR1 $task
        hurry $task
        await '[ -e held-0 ]'
        scancel --batch --signal USR1 $task
        sleep 2
        test "$(squeue -h -j $task -o %t)" = R
        scontrol requeue $task  # as Slurm does on pre-emption
        hurry $task
        ! wait $!""")
    assert "more often than --max-requeues" in read(next(JOB.glob("logs/slurm-*_0.log")))
    assert not Path("out.txt").exists()


def test_odd_names_stay_text_and_set_up_lines_run():
    odd = "a b'c\"$HOME%j`touch owned`"
    data = rows(name=f"{odd}/in {odd}.txt")
    write("bin/mytool", '#!/bin/sh\nprintf "%s\\n" "$1" >>words; cat').chmod(0o755)
    words = ["gpushard", "submit", "--tasks", "2", "--wait", "--job", f"job {odd}", "--cpu", "1"]
    words += ["-i", f"in {odd}.txt", "-o", f"out {odd}.txt", "--time", "10", "--memory", "1G"]
    words += ["--queue", "gpu", "--cpus", "2", "--sbatch=--comment='two words'"]
    words += ["--setup", f"PATH={Path('bin').absolute()}:$PATH", "--", "mytool", odd]
    on_slurm(f"cd {shlex.quote(odd)}; {shlex.join(words)}")
    assert read(f"{odd}/out {odd}.txt") == data
    assert set(lines(f"{odd}/words")) == {odd}
    assert len(list(Path(odd, f"job {odd}").glob("logs/slurm-*"))) == 3
    assert not list(Path().rglob("owned"))


def test_mistakes_queue_nothing_and_a_cancelled_wait_is_a_failure(local):
    done = on_slurm(f"""
        for mistake in '--queue nowhere' '--gpus-per-task 9' '--merge-queue nowhere'; do
            {SUBMIT} --tasks 2 $mistake {WORKER} || echo $?
        done
        {SUBMIT} --tasks 2 --model missing.ckpt || echo $?
        squeue -h
        {SUBMIT} --tasks 2 --sbatch=--hold --wait {WORKER} >ids &
        await 'grep -q merge ids'
        scancel $(cut -d ' ' -f 2 ids)
        wait $! || echo $?""")
    assert done.stdout.split() == ["2", "2", "2", "2", "1"]
    assert done.stderr.count("Nothing was submitted") == 3


def test_an_earlier_submission_never_stands_in_for_a_corrected_one():
    data = rows()
    write("tool.sh", "cat\n")
    submit = f"{SUBMIT} --tasks 1 --setup true"
    done = on_slurm(f"""
        {submit} --sbatch=--hold -- sh tool.sh >old
        echo 'tr a-z A-Z' >tool.sh
        {submit} --sbatch=--hold --wait -- sh tool.sh >new &
        await 'grep -q merge new'
        scontrol release $(cut -d ' ' -f 2 old)
        await 'grep -qs "since this batch job was submitted" gpushard-job/logs/*merge.log'
        test ! -e out.txt
        scontrol release $(cut -d ' ' -f 2 new)
        wait $!
        echo rev >tool.sh
        ! {submit} -- sh tool.sh""")
    assert read("out.txt") == data.upper()
    assert "the content of tool.sh differs" in done.stderr


def test_during_maintenance_it_queues_within_the_limits_and_as_its_flags_say():
    rows()
    done = on_slurm(
        f"""
        scontrol update nodename=n1,n2 state=drain reason=maintenance
        export SBATCH_PARTITION=nowhere SBATCH_TIMELIMIT=99
        export SBATCH_CONSTRAINT=none SBATCH_MEM_PER_NODE=9
        flags='--tasks 9 --queue gpu --time 5 --memory 7M --sbatch=--constraint= --merge-sbatch=-t3'
        {SUBMIT} $flags --gpus-per-task 9 -- cat || echo $?
        {SUBMIT} $flags -- cat >ids
        squeue -h -S i -o '%K %P %l %m'""",
        conf="SchedulerParameters=max_array_tasks=3",
    )
    assert sorted(done.stdout.splitlines()) == ["0-2 gpu 5:00 7M", "2", "N/A gpu 3:00 7M"]
    assert "Slurm will wait for one" in done.stderr


def test_samples_are_submitted_and_caught_up():
    rows(30, "in/a.txt"), rows(3, "in/b.txt"), write("tool.sh", TOOL)
    submit = "gpushard submit --each -i in -o out/{name}.txt --rerun-changed --tasks 2 --wait "
    submit += WORKER
    on_slurm(f"{submit}; rm seen; echo new >in/c.txt; {submit}")
    assert [read(f"out/{n}.txt") for n in "abc"] == [read(f"in/{n}.txt").upper() for n in "abc"]
    assert len(lines("seen")) == 1
