"""--interpreter: a Python worker in another environment."""

import ast
import datetime
import decimal
import io
import sys
import venv
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.helpers import JOB, alive, cli, lines, python, read, rows, wait_for, write
from support.places import ROOT

from gpushard.runner.workers.guest import exchange

NOISY = """
import os, sys
print("importing")
class Worker:
    def __init__(self, suffix):
        self.suffix = suffix
        open("loads", "a").write(f"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}\\n")
    def __call__(self, batch):
        os.write(1, b"\\0gpushard\\nnoise"), sys.stdin.read(), os.system("echo child")
        return [line + self.suffix for line in batch]
"""


@pytest.fixture
def bare():
    """An environment with nothing installed."""
    venv.create("bare env", symlinks=True)
    return "bare env"


def carried(value):
    exchange.send(pipe := io.BytesIO(), exchange.pack(value))
    return exchange.unpack(exchange.receive(io.BytesIO(b"banner\nhalf a line" + pipe.getvalue())))


@pytest.mark.processes
@pytest.mark.parametrize(
    "named", ["bare env", "bare env/bin/python", "sh launch 'bare env/bin/python'"]
)
def test_it_loads_once_on_its_gpu_whatever_it_prints(bare, two_gpus, named):
    data = rows()
    (
        write("w.py", NOISY),
        write("select.py", "raise SystemExit"),
        write("launch", 'printf hello; exec env -i "$@"'),
    )
    cli(
        "run -i in.txt -o out.txt --gpus 1 --python w.py:Worker --param suffix=! --interpreter",
        named,
    )
    assert read("out.txt") == data.replace("\n", "!\n")
    ((pid, gpu),) = map(str.split, lines("loads"))
    assert gpu == "1" and "noise" in read(next(JOB.glob("logs/*")))
    wait_for(lambda: not alive(pid))


@pytest.mark.processes
def test_its_traceback_and_bad_record_reach_the_user(bare):
    write("in.txt", "1\nx\n3\n"), write("w.py", "def f(b):\n    return [int(x) for x in b]\n")
    flags = "run -i in.txt --shards 1 --no-header --retries 0 --python w:f --interpreter"
    said = cli(flags, bare, status=1)
    assert "w.py, line 2: ValueError" in said and "in.txt, line 2" in said
    assert "return [int(x) for x in b]" in said
    cli("run -o out.txt --skip-bad 1")
    assert lines("out.txt") == ["0\t1", "2\t3"]
    write("w.py", "f = list\n")
    assert "w.py differs" in cli("run", status=2)


@pytest.mark.processes
def test_faults_of_the_other_interpreter(bare):
    rows(), np.save("in.npy", np.ones(4))
    write("w.py", "import os\nf = list.copy\ndef crash(b): os.kill(os.getpid(), 11)\n")
    run = "run -i in.txt --shards 1 --retries 0 --python"
    assert "SIGSEGV" in cli(f"{run} w.py:crash --interpreter", bare, status=1)
    assert "has no g" in cli(f"{run} w.py:g --interpreter", bare, status=2)
    assert "docker run -i" in cli(f"{run} w.py:f --interpreter true", status=1)
    assert "no program or environment" in cli(f"{run} w.py:f --interpreter ./absent", status=2)
    said = cli("run -i in.npy --job j --python w.py:f --interpreter", bare, status=2)
    assert "needs NumPy" in said


@pytest.mark.processes
def test_columns_give_the_same_output_as_in_our_own_interpreter():
    write("in.csv", "id,x,word\na,1,é\nb,,y\nc,3,z\n")
    worker = python("{'y': b['x'] * 2, 'w': b['word'], 'r': [[n] * n for n in range(3)]}")
    flags = "run -i in.csv --shards 1 --columns x,word --keep-columns id"
    cli(f"{flags} -o own.jsonl", *worker)
    cli(f"{flags} -o other.jsonl --job j --interpreter", sys.executable, *worker)
    assert read("other.jsonl") == read("own.jsonl") and '"y": null' in read("own.jsonl")


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, 0.1, "\udcff", b"\0", (1, [2]), {"a": {1: 2}}, Path("/a b")],
        [decimal.Decimal("1.50"), datetime.date(2020, 1, 2), datetime.time(1, 2, 3)],
        datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
        [np.float32(0.1), np.uint64(2**63), np.True_, np.float64(1), np.datetime64("2020")],
        np.arange(12, dtype=">f2").reshape(3, 4).T,
        np.zeros((0, 3)),
        np.array(["é", ""]),
        np.array([b"a", np.arange(2), None], object),
        np.ma.array([1, 2], mask=[0, 1]),
        np.ones(2, {"names": ["a", "b"], "formats": ["u1", "2f8"], "offsets": [0, 8]}),
        np.array([(1, "x")], [("a", "i2"), ("b", object)]),
        pa.table({"x": [[1], None]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_arrive_as_they_were(value):
    assert repr(carried(value)) == repr(value)


def test_a_frame_a_generator_and_an_array_that_can_be_changed():
    frame = carried(pd.DataFrame({"n": pd.array([1, None], "Int64"), "x": [0.5, 1.5]}))
    assert {name: column.tolist() for name, column in frame.columns.items()} == {
        "n": [1, None],
        "x": [0.5, 1.5],
    }
    reused = []
    assert carried(reused.append(n) or reused for n in range(2)) == [[0], [0, 1]]
    assert carried(np.ones(2)).flags.writeable


def test_the_guests_code_is_for_python_3_7_and_imports_nothing_of_ours():
    for path in (ROOT / "runner/workers/guest").glob("*.py"):
        tree = ast.parse(path.read_text(), feature_version=(3, 7))
        imports = (n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom))
        assert not any("gpushard" in ast.unparse(node) for node in imports)
