"""--prepare: a function that is applied to each record in other processes."""

import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import (
    JOB,
    alive,
    call,
    cli,
    job_status,
    lines,
    python,
    read,
    rows,
    wait_for,
    write,
)

import gpushard
from gpushard.runner.workers import main
from gpushard.runner.workers.guest import exchange

RUN = "run -i in.txt -o out.txt --shards 2 --retries 0 --prepare-workers 1 --prepare p.py:g"
pytestmark = pytest.mark.slow


def preparer(body):
    write("p.py", f"import os, time\ndef g(r):\n    {body}\n")


def test_preparers_see_no_gpu_keep_the_order_and_do_not_outlive_the_run(two_gpus):
    data = rows(500)
    preparer("print(r); return r.upper(), os.getpid(), os.environ['CUDA_VISIBLE_DEVICES']")
    said = cli(f"{RUN} --gpus 0 --prepare-workers 3", *python("b"))
    texts, pids, gpus = zip(*(line.split("\t") for line in lines("out.txt")), strict=True)
    assert list(texts) == data.upper().split() and set(gpus) == {""}
    assert 1 < len(set(pids)) <= 3 and not any(map(alive, set(pids)))
    assert "preparing" in said and job_status()["devices"][0]["preparing_seconds"] > 0
    assert "preparing" in call("status").stdout


def test_a_record_is_a_row_of_columns_a_path_or_an_array():
    pq.write_table(pa.table({"id": [7, 8], "text": ["a", "b"], "n": [1.5, 2.5]}), "in.parquet")
    np.save("in.npy", np.array([[1, 2], [3, 4]], "i1"))
    write("files/a.jpg", "a"), write("files/b.jpg", "b")
    preparer("return r.name if hasattr(r, 'name') else repr(r)")
    expected = {
        "in.parquet --columns text,n --keep-columns id": "8\t{'text': 'b', 'n': 2.5}",
        "in.npy": "array([3, 4], dtype=int8)",
        "files --keep-columns path": "b.jpg\tb.jpg",
    }
    for number, (flags, last_line) in enumerate(expected.items()):
        worker = "--prepare p.py:g --prepare-workers 1"
        cli(f"run --job {number} -o {number}.tsv {worker} -i {flags}", *python("b"))
        assert lines(f"{number}.tsv")[-1] == last_line


def test_each_function_gets_the_parameters_that_it_names():
    rows(2)
    write(
        "p.py", "class G:\n def __init__(s, a, both): s.t = a + both\n __call__ = lambda s, r: s.t"
    )
    write("w.py", "def f(b, both, c='?'): return [r + both + c for r in b]")
    run = "run -i in.txt -o out.txt --prepare p.py:G --python w.py:f --param a=A --param both=B"
    assert "--param typo: neither f nor G" in cli(f"{run} --param typo=1", status=2)
    cli(f"{run} --param c=C")
    assert lines("out.txt") == ["ABBC"] * 2


def test_the_preparer_and_its_modules_are_part_of_the_identity():
    rows(2)
    write("sub/utils.py", "END = '1'"), write("utils.py", "END = '2'")
    write("sub/p.py", "import utils\ng = h = lambda r: r + utils.END")
    write("w.py", "import utils\nf = lambda b: [r + utils.END for r in b]")
    run = "run -i in.txt -o out.txt --python w.py:f --prepare-workers 1"
    cli(f"{run} --prepare sub/p.py:g")
    assert lines("out.txt")[0] == "row0000012"
    assert "Nothing to run" in cli("run --prepare-workers 2 --batch-budget 9")
    assert "the preparer" in cli(f"{run} --prepare sub/p.py:h", status=2)
    assert "the preparer" in cli(run, status=2)
    write("sub/utils.py", "END = '3'")
    assert "which the preparer imports" in cli("run", status=2)


def test_an_object_whose_results_are_of_a_local_class():
    class Wrapped:
        def __init__(self, text):
            self.text = text.upper()

    data = rows()
    gpushard.run(
        input="in.txt",
        output="out.txt",
        prepare=lambda line: Wrapped(line),
        python=lambda batch: [record.text for record in batch],
        prepare_workers=1,
    )
    assert read("out.txt") == data.upper()


@pytest.mark.parametrize("launcher", ["", "closing the shared files"])
def test_large_arrays_reach_a_worker_in_another_interpreter(launcher):
    write("in.txt", "".join(f"{number}\n" for number in range(30)))
    write("p.py", "import numpy\ndef g(r): return numpy.full(300_000, int(r))")
    write("closing.py", "import subprocess, sys\nsubprocess.run([sys.executable, *sys.argv[1:]])")
    interpreter = f"{sys.executable} closing.py" if launcher else sys.executable
    cli(
        f"{RUN} --batch-size 4", *python("[int(a.mean()) for a in b]"), "--interpreter", interpreter
    )
    assert read("out.txt") == read("in.txt")


def test_large_records_make_small_batches_and_stay_out_of_the_pipe(monkeypatch):
    monkeypatch.setattr("gpushard.interfaces.engine.Engine.max_prepared_bytes", 5_500_000)
    piped = []
    receive = exchange.receive
    monkeypatch.setattr(
        exchange,
        "receive",
        lambda *given: piped.append(receive(*given)) or piped[-1],
    )
    rows(32)
    preparer("return bytes(1_000_000)")
    cli(RUN, *python("[len(b)] * len(b)"))
    assert lines("out.txt") == ["4"] * 32
    assert len(repr(piped)) < 10_000


def test_a_retry_gets_records_that_the_failed_call_has_not_changed():
    data = rows()
    preparer("return [r]")
    write(
        "w.py",
        """
        def f(b):
            texts = [record.pop() for record in b]
            if len(b) > 5:
                raise MemoryError
            return texts
        """,
    )
    cli(f"{RUN} --python w.py:f")
    assert read("out.txt") == data


FAULTS = {
    "raise ValueError('no')": "p.py, line 3: ValueError: no",
    "raise MemoryError": "MemoryError",
    "raise SystemExit(0)": "SystemExit",
    "return (n for n in r)": "cannot be pickled",
    "os.kill(os.getpid(), 9)": "the preparer was killed",
    "time.sleep(999)": "the preparer hung",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_names_its_record_and_can_be_skipped(fault):
    data = rows()
    preparer(f"if r.endswith('25'): {fault}\n    return r")
    run = f"{RUN} --stall-timeout 0.4" if "sleep" in fault else RUN
    if "sleep" in fault or "kill" in fault or "Value" in fault:
        said = cli(run, *python("b"), status=1)
        assert FAULTS[fault] in said and "That was for" in said and "line 26" in said
    cli(f"{run} --skip-bad 1", *python("b"))
    assert read("out.txt") == data.replace("row00025\n", "")
    assert FAULTS[fault] in read(JOB / "skipped.tsv") and "line 26" in read(JOB / "skipped.tsv")


def test_a_preparer_that_is_killed_once_is_replaced():
    data = rows()
    preparer(
        "if r.endswith('25') and not os.path.isdir('o'): os.mkdir('o'), os._exit(3)\n    return r"
    )
    cli(RUN, *python("b"))
    assert read("out.txt") == data and Path("o").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise ValueError", "No record has worked"),
        ("g.n = getattr(g, 'n', 0) + 1; assert g.n < 9; return r", "had worked before"),
        ("if r.endswith('25'): raise OSError(5, 'I/O')\n    return r", "Errno 5"),
    ],
)
def test_nothing_is_skipped_if_the_record_is_not_the_cause(body, message):
    rows()
    preparer(body)
    assert message in cli(f"{RUN} --shards 1 --skip-bad 99", *python("b"), status=1)


def test_a_whole_group_is_skipped_with_its_bad_record():
    write("in.txt", "".join(f"{number // 3}\t{number}\n" for number in range(12)))
    preparer("assert r != '1\\t4'; return r")
    cli(f"{RUN} --group-by 1 --skip-bad 3", *python("b"))
    assert [int(line.split()[-1]) for line in lines("out.txt")] == [0, 1, 2, *range(6, 12)]


def test_the_next_shard_and_the_next_sample_are_prepared_during_this_one():
    write("in/a.txt", "a1\na2\n"), write("in/b.txt", "b1\n")
    preparer("os.mkdir(r); return r")  # A second call for the same record would fail.
    write(
        "w.py",
        """
        import os, time
        def f(b):
            following = {"a1": "a2", "a2": "b1"}.get(b[0], b[0])
            deadline = time.monotonic() + 60
            while not os.path.exists(following):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return b
        """,
    )
    flags = "--each -i in --shard-records 1 -o {name}.out --retries 0 --prepare-workers 1"
    cli(f"run {flags} --prepare p.py:g --python w.py:f")
    assert (read("a.out"), read("b.out")) == ("a1\na2\n", "b1\n")


def test_records_that_were_prepared_ahead_from_a_restored_file_are_prepared_again(monkeypatch):
    write("in.txt", "a\nb\n"), write("ref", "right")
    write("p.py", "def g(r, ref):\n    open('calls', 'a').write(r)\n    return open(ref).read()")
    answer = main.answer

    def answer_and_touch(*given):
        reply = answer(*given)
        wait_for(lambda: read("calls") != "a")
        if read("calls") == "ab":
            os.utime("ref", (1, 1))
        return reply

    monkeypatch.setattr(main, "answer", answer_and_touch)
    cli(f"{RUN} --param ref=ref", *python("b"))
    assert (
        read("calls") == "abbbb"
    )  # Ahead, twice to see who touches the file, and by a new worker.


def test_a_log_that_the_preparer_writes_is_not_an_edit():
    data = rows()
    write("p.py", "def g(r, log):\n    print(r, file=open(log, 'a'))\n    return r")
    cli(f"{RUN} --param log=run.log", *python("b"))
    assert read("out.txt") == data == read("run.log")


def test_an_empty_table_keeps_its_columns():
    pq.write_table(pa.table({"n": pa.array([], pa.int64())}), "in.parquet")
    preparer("return r['n']")
    cli(
        "run -i in.parquet -o o.parquet --allow-empty --prepare p.py:g",
        *python("{'m': np.array(b)}"),
    )
    assert pq.read_table("o.parquet").column_names == ["m"]


def test_submit_passes_the_flags_on_and_asks_for_the_preparers_cores():
    rows(), preparer("return r")
    flags = "--prepare=p.py:g --batch-budget=64 --prepare-workers=7"
    script = call(f"submit --dry-run --tasks 2 -i in.txt {flags}", *python("b")).stdout
    assert set(flags.split()) <= set(script.split()) and "--cpus-per-task=8\n" in script


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prepare p.py:g -- cat", "--prepare applies only to --model or --python"),
        ("--prepare-workers 2 -- cat", "--prepare-workers applies only"),
        ("--prepare p.py --python w.py:f", "--prepare takes FILE.py:NAME"),
        ("--prepare no.py:g --python w.py:f", "--prepare: the file"),
        ("--prepare p.py:h --python w.py:f", "--prepare: p.py has no h"),
        ("--pad-value 0 --python w.py:f", "--pad-value applies only to --model"),
        ("--param a=1 --model m.onnx", "--param applies only to --python or --prepare"),
    ],
)
def test_mistakes(flags, message):
    rows(), preparer("return r"), python("b")
    assert message in cli(f"run -i in.txt {flags}", status=2)


def test_a_preparer_that_cannot_load_fails_the_run():
    rows()
    write("p.py", "import missing_library")
    assert "No module named 'missing_library'" in cli(RUN, *python("b"), status=1)
    assert job_status()["shards"]["done"] == 0


@pytest.mark.processes
@pytest.mark.parametrize("flags", ["--python w.py:f", "--python w.py:copy --prepare w.py:g"])
def test_code_that_was_loaded_during_an_edit_that_is_then_undone_is_not_used(flags):
    rows(12)
    write("helper.py", "WORD = 'right'\n")
    write(
        "w.py",
        """
        import os, subprocess
        def edit(old, new):
            subprocess.run(["sed", "-i", f"s/{old}/{new}/", "helper" + ".py"], check=True)
        def g(record):
            is_first = not os.path.isdir("once")
            if is_first:
                os.mkdir("once"), edit("right", "wrong!")
            import helper
            if is_first:
                edit("wrong!", "right")
            return helper.WORD
        f = lambda batch: list(map(g, batch))
        copy = list.copy
        """,
    )
    cli(f"run -i in.txt -o out.txt --shards 3 --retries 0 --prepare-workers 1 {flags}")
    assert lines("out.txt") == ["right"] * 12


def test_a_trial_finds_a_preparer_that_counts():
    rows(60)
    preparer("g.count = getattr(g, 'count', 0) + 1; time.sleep(0.001); return g.count")
    said = cli("trial -i in.txt --prepare p.py:g --prepare-workers 2", *python("b"), status=1)
    assert "Sharding changes the results" in said
