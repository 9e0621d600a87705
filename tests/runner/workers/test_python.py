from pathlib import Path

import pytest
from support.helpers import cli, lines, read, rows, write


def returning(expression):
    write("w.py", f"import numpy as np\ndef f(batch):\n    return {expression}\n")
    return "--python", "w.py:f"


@pytest.mark.processes
def test_a_class_is_made_once_for_each_worker_and_given_batches():
    data = rows(100)
    write("runner.py", "SHOUT = str.upper\n")  # the user's, not ours
    write("signal.py", "raise SystemExit('the standard library must not be shadowed')\n")
    write(
        "w.py",
        """
        from runner import SHOUT
        class Model:
            def __init__(self):
                print("loaded", file=open("loads", "a"))
            def __call__(self, batch):
                print(len(batch), file=open("sizes", "a"))
                print("chatter on standard output")
                return [SHOUT(line) for line in batch]
        """,
    )
    cli("run -i in.txt -o out.txt --shards 10 --cpu 2 --batch-size 4 --python w.py:Model")
    assert read("out.txt") == data.upper()
    assert len(lines("loads")) == 2
    assert set(lines("sizes")) == {"4", "2"}


@pytest.mark.processes
def test_a_module_in_a_package():
    data = rows()
    write("pack/__init__.py", ""), write("pack/w.py", "def f(batch):\n    yield from batch\n")
    cli("run -i in.txt -o out.txt --python pack.w:f")
    assert read("out.txt") == data


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("[(line, 1, 0.5) for line in batch]", ["a\t1\t0.5", "é\t1\t0.5"]),
        ("[(line, np.float32([0.1, 2])) for line in batch]", ["a\t0.1\t2.0", "é\t0.1\t2.0"]),
        ("np.float32([[0.1, 2], [3, 4]])", ["0.1\t2.0", "3.0\t4.0"]),
        ("{'x': np.arange(2), 'y': np.array(batch)}", ["0\ta", "1\té"]),
    ],
)
def test_kinds_of_result(expression, expected):
    write("in.txt", "\ufeffa\r\n\r\né\r\n".encode())
    cli("run -i in.txt --shards 1 -o out.txt", *returning(expression))
    assert lines("out.txt") == expected


@pytest.mark.processes
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("batch[1:]", "39 results for a batch of 40 records"),
        ("None", "returned NoneType"),
        ("[line + '\\nmore' for line in batch]", "several lines"),
        ("np.where(np.arange(40) == 2, np.nan, 1)", "NaN for"),
        ("[(line, float('nan')) for line in batch]", "--allow-nan"),
        ("1 / 0", "w.py, line 3: ZeroDivisionError"),
    ],
)
def test_wrong_results_fail(expression, message):
    rows()
    flags = "run -i in.txt --shards 1 --retries 0 -o out.txt"
    assert cli(flags, *returning(expression), status=1).count(message) == 1
    assert not Path("out.txt").exists()


def test_nan_can_be_allowed():
    rows(2)
    cli("run -i in.txt -o out.txt --allow-nan", *returning("np.full(len(batch), np.nan)"))
    assert lines("out.txt") == ["nan", "nan"]


def test_batches_keep_groups_whole():
    write("in.tsv", "".join(f"{key}\t1\n" for key in "aabbbbbcdd"))
    worker = returning("[''.join(line[0] for line in batch)]")
    cli("run -i in.tsv --shards 1 --group-by 1 --batch-size 3 --expect any -o out.txt", *worker)
    assert lines("out.txt") == ["aa", "bbbbb", "cdd"]


def test_text_that_is_not_utf8_is_located():
    write("in.txt", b"ok\nok\ncaf\xe9\n")
    assert "in.txt, line 3" in cli("run -i in.txt", *returning("batch"), status=2)


def test_a_worker_that_does_not_exist():
    rows(), returning("batch")
    assert "It defines f." in cli("run -i in.txt --python w.py:g", status=2)
    assert "does not exist" in cli("run -i in.txt --python v.py:f", status=2)
    assert "no module v" in cli("run -i in.txt --python v:f", status=2)
    assert "FILE.py:NAME" in cli("run -i in.txt --python w.py", status=2)
