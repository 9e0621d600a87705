"""`train` with real processes. The GPUs are simulated, and no script listens beyond loopback."""

import json
import signal
import sys

import pytest
from numpy.testing import assert_allclose
from support.helpers import (
    JOB,
    alive,
    call,
    cli,
    finish,
    job_status,
    lines,
    read,
    start,
    wait_for,
    write,
)
from support.training import make_data, make_model, progress, weights

TRAIN = "train -i data.h5:/ --model model.keras --targets label --batch-size 50 --epochs 12"


@pytest.mark.tensorflow
def test_the_weights_do_not_depend_on_the_devices_or_on_a_kill(inline_trainer):
    make_data(), make_model()
    cli(f"{TRAIN} --job one -o one.keras")
    first = start(f"{TRAIN} --cpu 3 -o out.keras --checkpoint-seconds 0")
    wait_for(lambda: progress(JOB) > 11 or first.poll() is not None)
    assert job_status()["state"] == "running"
    first.kill()
    assert "3 logical devices" in finish(first, -signal.SIGKILL).stderr
    assert "Resuming" in cli(f"{TRAIN} -o out.keras")
    assert_allclose(weights("out.keras"), weights("one.keras"), atol=1e-4)


@pytest.mark.tensorflow
def test_it_never_trains_on_fewer_gpus(two_gpus):
    make_data(), make_model()
    said = cli(f"{TRAIN} -o out.keras", status=1)
    assert "Training on GPU 0, GPU 1" in said and "TensorFlow sees no GPU" in said


def test_a_scripts_processes_know_their_places(two_gpus):
    script = (
        'echo "$CUDA_VISIBLE_DEVICES|$RANK|$WORLD_SIZE|$MASTER_ADDR:$MASTER_PORT|$TF_CONFIG" >$1; '
    )
    script += "case $1 in ps*) echo $$ >pid; sleep 999;; esac; "
    script += "until [ -s pid ]; do sleep .02; done; echo $1"
    done = call("train --parameter-servers 1 -- sh -c", script, "sh", "{role}{rank}")
    found = [read(name).split("|") for name in ("worker0", "worker1", "ps0")]
    assert [one[:3] for one in found] == [["0", "0", "2"], ["1", "1", "2"], ["", "", ""]]
    configs = [json.loads(one[4]) for one in found]
    assert [tuple(one["task"].values()) for one in configs] == [
        ("worker", 0),
        ("worker", 1),
        ("ps", 0),
    ]
    cluster = configs[0]["cluster"]
    assert all(one["cluster"] == cluster for one in configs) and found[0][3] == found[1][3]
    assert len({*cluster["worker"], *cluster["ps"], found[0][3]}) == 4
    assert done.stdout == "worker0\n" and not alive(read("pid").strip())


@pytest.mark.parametrize(("retries", "status"), [(1, 0), (0, 1)])
def test_if_one_fails_all_start_again_and_the_first_cause_is_shown(two_gpus, retries, status):
    script = """
        echo $$ >>pids; [ $GPUSHARD_RESTARTS = 1 ] && exit
        [ $RANK = 0 ] && { trap 'echo lost peer; exit 1' TERM; sleep 999 & wait; }
        until [ $(wc -l <pids) = 2 ]; do sleep .02; done; echo bad batch; exit 3"""
    said = cli(f"train --retries {retries} -- sh -c", script, status=status)
    assert "worker 1 on GPU 1 exited with status 3" in said and "| bad batch" in said
    assert len(lines("pids")) == 2 + 2 * retries and not any(map(alive, lines("pids")))
    assert job_status()["state"] == ("failed" if status else "done")


def test_nothing_outlives_a_killed_run(two_gpus):
    run = start("train --parameter-servers 1 -- sh -c", "setsid sleep 999 & echo $! >>pids; wait")
    wait_for(lambda: len(lines("pids")) == 3)
    run.kill()
    wait_for(lambda: not any(map(alive, lines("pids"))))
    assert job_status()["state"] == "stopped"


def test_a_script_that_was_edited_is_not_started_again():
    write("train.sh", "echo >>starts; echo 'exit 0' >train.sh; exit 1\n")
    assert "train.sh changed during" in cli("train --cpu 1 -- sh train.sh", status=2)
    assert len(lines("starts")) == 1


def test_processes_that_never_connect_get_a_warning(two_gpus):
    assert "2 processes never connected" in cli("train -- true")
    assert "never connected" not in cli("train --gpus 0 -- true")


def test_processes_that_connect_get_none(two_gpus):
    script = """
import os, socket, time
address = "127.0.0.1", int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    socket.create_server(address).accept()
else:
    while socket.socket().connect_ex(address):
        time.sleep(0.02)
"""
    assert "never connected" not in cli("train --", sys.executable, "-c", script)


def test_a_script_that_hangs_is_started_again():
    script = "echo $$ >>pids; echo began; [ $GPUSHARD_RESTARTS = 1 ] || sleep 999"
    assert "The training hangs" in cli("train --cpu 1 --stall-timeout 2 -- sh -c", script)
    assert len(lines("pids")) == 2 and not any(map(alive, lines("pids")))


def test_with_torchrun_each_process_sees_all_gpus(two_gpus):
    script = 'echo "$CUDA_VISIBLE_DEVICES $LOCAL_RANK $LOCAL_WORLD_SIZE ${TF_CONFIG-none}" >$RANK'
    cli("train --torchrun -- sh -c", script)
    assert [read("0"), read("1")] == ["0,1 0 2 none\n", "0,1 1 2 none\n"]
