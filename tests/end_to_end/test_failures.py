"""Workers that crash, hang or run out of memory. The GPUs are simulated."""

from pathlib import Path

import pytest
from support.helpers import alive, cli, job_status, leftovers, lines, read, rows, sh, write

ONLY_3_FAILS = sh('echo $1 >>tries; if [ $1 = 3 ]; then echo "bad luck" >&2; exit 5; fi; cat')


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), 9)", "os._exit(0)", "1 / 0"])
def test_a_crashed_worker_is_restarted_and_its_shard_goes_to_another_gpu(two_gpus, death):
    data = rows()
    write(
        "w.py",
        f"""
        import os
        def f(batch):
            if "row00000" in batch:
                first = not os.path.exists("tries")
                print(os.environ["CUDA_VISIBLE_DEVICES"], file=open("tries", "a"), flush=True)
                if first:
                    {death}
            return batch
        """,
    )
    said = cli("run -i in.txt -o out.txt --python w.py:f")
    assert read("out.txt") == data
    looked_for_the_record = ["0"] * ("/" in death)
    assert sorted(lines("tries")) == [*looked_for_the_record, "0", "1"]
    assert ("OOM" in said) == ("kill" in death)
    assert not leftovers()


@pytest.mark.parametrize(("flags", "attempts"), [("", 3), ("--retries 0", 1), ("--retries 7", 8)])
def test_one_shard_always_fails(flags, attempts):
    data = rows(100)
    said = cli(f"run -i in.txt --shards 10 -o out.txt {flags}", *ONLY_3_FAILS, status=1)
    assert "shard 3 (bytes 270 to 360 of" in said and "| bad luck" in said
    assert "9 of 10 shards are done" in said
    assert lines("tries").count("3") == attempts

    assert "Missing from the job's 10 shards: shard 3" in cli("merge -o out.txt", status=1)
    assert not Path("out.txt").exists()
    assert "shard 3: bytes 270 to 360" in cli("merge --partial -o out.txt", status=1)
    assert read("out.txt") == data[:270] + data[360:]


def test_a_partial_output_is_replaced_by_the_whole():
    data = rows()
    cli("run -i in.txt", *sh("[ $1 != 3 -o -e mended ] && cat"), status=1)
    cli("merge --partial -o out.txt", status=1)
    write("mended", "")
    cli("run -o out.txt")
    assert read("out.txt") == data


@pytest.mark.parametrize("flags", ["--cpu 1", "--gpus 0,1"])
def test_when_everything_fails_the_run_stops_and_says_why_once(two_gpus, flags):
    rows(100)
    write("w.py", "print(1, file=open('tries', 'a'), flush=True)\nimport tensorflwo\n")
    said = cli(f"run -i in.txt --shards 100 {flags} --python w.py:f", status=1)
    assert said.count("No module named 'tensorflwo'") == 1
    assert 3 <= len(lines("tries")) <= 12


def test_a_bad_stretch_at_the_start_does_not_stop_the_rest():
    rows(100)
    cli("run -i in.txt --shards 50", *sh("[ $1 -ge 8 ] && cat"), status=1)
    assert job_status()["shards"]["done"] == 42


@pytest.mark.parametrize("retries", [0, 2])
def test_a_gpu_that_always_fails_is_retired(two_gpus, retries):
    data = rows()
    script = """
        if [ $CUDA_VISIBLE_DEVICES = 1 ]; then echo x >>tries; exit 1; fi
        until [ -e tries ] && [ $(wc -l <tries) -ge 3 ]; do sleep .02; done; cat"""
    said = cli(f"run -i in.txt -o out.txt --retries {retries}", *sh(script))
    assert "GPU 1 is retired" in said
    assert len(lines("tries")) == 3
    assert read("out.txt") == data


def test_a_command_that_spins_is_ended_with_its_whole_tree():
    data = rows()
    script = """
        if [ $1 = 1 ] && mkdir once; then
            trap '' TERM; head -n 2; setsid sleep 999 & echo $$ $! >pids; while :; do :; done
        fi; cat"""
    said = cli("run -i in.txt --shards 2 --stall-timeout 1 -o out.txt", *sh(script))
    assert "stalled" in said and "--stall-timeout" in said
    assert read("out.txt") == data
    assert not any(map(alive, read("pids").split()))


def test_a_python_worker_that_spins_is_ended():
    data = rows()
    write(
        "w.py",
        """
        import os, re
        def f(batch):
            if "row00030" in batch and not os.path.exists("once"):
                os.mkdir("once")
                re.match("(a+)+b", "a" * 99)  # holds the GIL
            return batch
        """,
    )
    assert "stalled" in cli("run -i in.txt --stall-timeout 2 -o out.txt --python w.py:f")
    assert read("out.txt") == data


def test_a_slow_start_and_a_growing_log_are_not_stalls():
    rows()
    script = "sleep 5; head -n 1; for i in $(seq 12); do echo busy >&2; sleep .25; done"
    cli("run -i in.txt --shards 1 --retries 0 --stall-timeout 2 --expect nonempty", *sh(script))
    assert job_status()["state"] == "done"


@pytest.mark.parametrize("how", ["raise RuntimeError('CUDA out of memory.')", "os.abort()"])
def test_running_out_of_gpu_memory_halves_the_batch(how):
    data = rows(200)
    write(
        "w.py",
        f"""
        import os, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def f(batch):
            if len(batch) > 8:
                {how}
            return batch
        """,
    )
    said = cli("run -i in.txt --shards 2 --batch-size 64 --retries 0 -o out.txt --python w.py:f")
    assert "halved to 8" in said and "halved to 4" not in said
    assert read("out.txt") == data


def test_out_of_memory_with_a_single_record_fails():
    rows()
    write("w.py", "def f(batch):\n    raise MemoryError\n")
    assert "even with a single record" in cli("run -i in.txt --python w.py:f", status=1)
