from collections import Counter
from itertools import accumulate

import pynvml
import pytest
from support import drivers
from support.helpers import call, cli, lines, read, rows, sh, write
from support.inline import InlineChannel

from gpushard.runner import run

# Each worker waits for the others, so that none can take every shard.
RECORD = (
    'echo "$CUDA_VISIBLE_DEVICES" >>seen; until [ $(wc -l <seen) -ge %d ]; do sleep .02; done; cat'
)


def environments(monkeypatch, flags):
    """Run a job in this process, and return the environment that each worker would have."""
    found = []

    def launch(setup, variables, deliver):
        found.append(variables)
        return InlineChannel(setup, variables, deliver)

    monkeypatch.setattr(run, "LocalChannel", launch)
    rows()
    return found, cli(f"run -i in.txt --shards 8 {flags} -- cat")


def seen(flags, workers):
    """Run a job with real workers, and return the GPUs that their commands saw."""
    rows()
    said = cli(f"run -i in.txt --shards 8 --no-track seen {flags}", *sh(RECORD % workers))
    return set(lines("seen")), said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inherited", "flags", "expected"),
    [
        ("4,6", "--gpus 0,1", {"4", "6"}),
        ("4,6", "--gpus 1", {"6"}),
        ("GPU-aa,MIG-bb", "", {"GPU-aa", "MIG-bb"}),
        ("0,2,-1,1", "", {"0", "2"}),
        ("0,1,2,3", "--gpus-per-worker 2", {"0,1", "2,3"}),
        ("0,1", "--cpu 2", {""}),
        ("", "", {""}),
    ],
)
def test_gpus_count_within_the_inherited_list(monkeypatch, inherited, flags, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    found, said = environments(monkeypatch, flags)
    assert {variables["CUDA_VISIBLE_DEVICES"] for variables in found} == expected
    assert ("on the CPU" if expected == {""} else "inherited") in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 2", "0 for 2, 1 for 3"),
        ("--gpus 0 1", "Unexpected argument '1'"),
        ("--gpus 0,0", "--workers-per-gpu"),
        ("--gpus 0 --cpu 2", "cannot be given with"),
        ("--gpus-per-worker 3", "does not divide"),
        ("--cpu 0", "at least 1"),
    ],
)
def test_impossible_choices(monkeypatch, flags, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    rows()
    assert message in cli(f"run -i in.txt {flags} -- cat", status=2)


@pytest.mark.processes
def test_the_drivers_gpus_are_pinned_by_uuid(monkeypatch):
    drivers.install(monkeypatch, drivers.cards(3))
    assert seen("--gpus 0,2", 2)[0] == {"GPU-0abc", "GPU-2abc"}
    listed = call("gpus --gpus 1").stdout
    assert "3 GPUs, according to the NVIDIA driver" in listed and "would use GPU-1abc." in listed


def test_without_a_driver_the_list_is_passed_on_with_a_warning(monkeypatch):
    drivers.install(monkeypatch, error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    found, said = environments(monkeypatch, "--gpus 0,1")
    assert {variables["CUDA_VISIBLE_DEVICES"] for variables in found} == {"0", "1"}
    assert "warning: there is no NVIDIA driver" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inherited", "flags", "expected"),
    [
        ("HIP=2,3", "", {"2 -", "3 -"}),
        ("ROCR=2,3", "", {"0 2", "0 3"}),
        ("ROCR=2,3 CUDA=2,3", "--gpus 1", {"0 3"}),  # as Slurm sets them
        ("ROCR=4,5,6 HIP=1,2", "", {"1 4,5,6", "2 4,5,6"}),
        ("ROCR=4 HIP=0,1", "", {"0 4"}),
        ("ROCR=4,5,6 CUDA=2", "", {"2 4,5,6"}),
        ("ROCR=0,1,2,3", "--gpus-per-worker 2", {"0,1 0,1", "0,1 2,3"}),
        ("HIP=2,3", "--cpu 1", {"-1 -"}),
    ],
)
def test_amd_workers_do_not_share_a_card(monkeypatch, inherited, flags, expected):
    drivers.install(monkeypatch, error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    for name, value in (word.split("=") for word in inherited.split()):
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    found, _ = environments(monkeypatch, flags)
    assert expected == {
        f"{variables['HIP_VISIBLE_DEVICES']} {variables.get('ROCR_VISIBLE_DEVICES') or '-'}"
        for variables in found
    }


@pytest.mark.processes
@pytest.mark.parametrize(
    "worker",
    [
        ("--python", "w.py:f"),
        (
            "--",
            "sh",
            "-c",
            "mkdir gpu || { echo busy or unavailable >&2; exit 1; }; sleep .3; cat; rmdir gpu",
        ),
    ],
)
def test_a_second_worker_that_an_exclusive_gpu_refuses_is_left_out(monkeypatch, worker):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    data = rows()
    write(
        "w.py",
        """
        import os, time
        try:
            os.mkdir("gpu")
        except OSError:
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable") from None
        def f(batch):
            time.sleep(1)
            return batch
        """,
    )
    said = cli("run -i in.txt -o out.txt --shards 3 --retries 0 --workers-per-gpu 3", *worker)
    assert read("out.txt") == data and said.count("is left out") == 2


def test_a_schedulers_job_without_gpus_must_choose(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    rows()
    assert "someone else's" in cli("run -i in.txt -- cat", status=2)
    cli("run -i in.txt --cpu 1 -- cat")


@pytest.mark.processes
def test_workers_share_each_gpu_evenly(two_gpus):
    rows()
    script = (
        f'echo "$CUDA_VISIBLE_DEVICES 1" >>log; {RECORD % 6}; echo "$CUDA_VISIBLE_DEVICES -1" >>log'
    )
    cli("run -i in.txt --shards 20 --workers-per-gpu 3 --no-track seen", *sh(script))
    steps = [line.split() for line in lines("log")]
    peaks = Counter({gpu: max(accumulate(int(n) for g, n in steps if g == gpu)) for gpu in "01"})
    assert peaks == {"0": 3, "1": 3}


@pytest.mark.processes
def test_threads_are_divided_unless_set(monkeypatch):
    rows()
    script = sh("echo $OMP_NUM_THREADS $TF_NUM_INTRAOP_THREADS >threads; cat")
    cli("run -i in.txt --shards 1 --cpu 1000", *script)
    assert lines("threads") == ["1 1"]
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    cli("run --restart --cpu 1000")
    assert lines("threads") == ["5 5"]
