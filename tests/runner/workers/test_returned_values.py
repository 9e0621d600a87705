"""What a Python worker may return, what it may not, and --explode."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import JOB, cli, lines, python, read, write
from support.tables import table_of

PANDAS = "__import__('pandas')"
TEXTS = "id,text\nr1,ccc\nr2,a\nr3,bb\n"
RUN = "run -i in.csv --header --shards 1 --retries 0 --columns text"


@pytest.fixture(autouse=True)
def texts():
    write("in.csv", TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("[object()] * 3", "type object"),
        ("[(1, [{2}])] * 3", "type set"),
        ("[{'x': __import__('PIL.Image').Image.new('L', (1, 1))}] * 3", "PIL.Image.Image"),
        ("__import__('scipy.sparse').sparse.eye(3)", "sparse"),
        ("np.ones(3), np.ones(3), np.ones(3)", "tuple of arrays"),
        ("[np.ones(3), np.ones((3, 2))]", "list of arrays"),
        ("(part for part in ([1, 2], [3]))", "generator of batches"),
        ("[{'a': 1}, 2, 3]", "a dict for one record"),
        ("[{(1, 2): 3}] * 3", "keys must be text"),
        ("'abc'", "str for a whole batch"),
    ],
)
def test_what_is_not_on_the_list_is_named_and_no_record_is_blamed(expression, message):
    said = cli(f"{RUN} --skip-bad 5 -o out.jsonl", *python(expression), status=1)
    assert message in said and "line 2" not in said
    assert not Path("out.jsonl").exists() and not (JOB / "skipped.tsv").exists()


@pytest.mark.processes
def test_another_interpreter_has_the_same_list():
    flags = f"{RUN} --restart -o out.jsonl --interpreter {sys.executable}"
    assert "type object" in cli(flags, *python("[object()] * 3"), status=1)
    cli(flags, *python("[(__import__('pathlib').Path('a'), np.eye(1), {'k': {}})] * 3"))
    assert table_of("out.jsonl") == [["a", [[1.0]], {"k": {}}]] * 3


@pytest.mark.torch
def test_tensors_keep_their_shape_and_values():
    tensor = "__import__('torch').full((3, 2), 0.5, requires_grad=True).bfloat16()"
    for expression in (tensor, f"list({tensor})"):
        cli(f"{RUN} --restart -o out.npy", *python(expression))
        found = np.load("out.npy")
        assert found.dtype == "f4" and found.tolist() == [[0.5, 0.5]] * 3


def test_boxes_keep_their_nesting_in_text_too():
    cli(f"{RUN} -o out.tsv", *python("[(t, np.ones((len(t) - 1, 2), int)) for t in b['text']]"))
    assert lines("out.tsv") == ["ccc\t[[1, 1], [1, 1]]", "a\t[]", "bb\t[[1, 1]]"]


def test_a_reordered_frame_never_meets_kept_columns():
    frame = f"{PANDAS}.DataFrame({{'n': [len(t) for t in b['text']]}}).sort_values('n')"
    flags = f"{RUN} --keep-columns id --restart -o out.csv"
    assert "sort_index()" in cli(flags, *python(frame), status=1)
    cli(flags, *python(f"{frame}.sort_index()"))
    assert lines("out.csv") == ["id,n", "r1,3", "r2,1", "r3,2"]


@pytest.mark.parametrize("output", ["", "-o out.csv"])
def test_a_named_index_that_is_left_out_gets_one_warning(output):
    frame = f"{PANDAS}.DataFrame({{'text': b['text'], 'n': 1}}).set_index('text')"
    assert cli(f"{RUN} {output}", *python(frame)).count("the index text") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "expression",
    [
        "[[{'at': n} for n in range(len(t) - 1)] for t in b['text']]",
        "{'at': [np.arange(len(t) - 1) for t in b['text']]}",
        f"[{PANDAS}.DataFrame({{'at': range(len(t) - 1)}}) for t in b['text']]",
        "__import__('pyarrow').table({'at': [list(range(len(t) - 1)) for t in b['text']]})",
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_each_exploded_item_has_its_records_columns(expression, size):
    cli(f"{RUN} --explode --keep-columns id --batch-size {size} -o out.csv", *python(expression))
    assert lines("out.csv") == ["id,at", "r1,0", "r1,1", "r3,0"]


def test_exploded_records_are_counted_whatever_is_expected():
    flags = f"{RUN} --explode --keep-columns id --expect any --restart"
    assert "one list for each record" in cli(flags, *python("[[1], [2]]"), status=1)
    assert "must be a list" in cli(flags, *python("['a', 'b', 'c']"), status=1)


def test_uncounted_results_are_never_matched_by_position():
    worker = python("[at for t in b['text'] for at in range(len(t) - 1)]")  # three for three
    assert "--explode" in cli(f"{RUN} --keep-columns id --expect any -o out.csv", *worker)
    assert lines("out.csv") == ["id,output", "r1,0", "r1,1", "r3,0"]
    write("in.csv", "id,text\nr1,ccc\nr1,a\n")
    flags = f"{RUN} --job j --group-by id --keep-columns id --expect any"
    assert "wrong records" in cli(flags, *worker, status=2)


def test_a_folder_has_the_column_path():
    write("in/a/1.txt", "x y"), write("in/b/1.txt", "z")
    worker = python("[path.read_text().split() for path in b]")
    cli("run -i in --explode --keep-columns path -o out.tsv", *worker)
    assert lines("out.tsv") == ["path\toutput", "a/1.txt\tx", "a/1.txt\ty", "b/1.txt\tz"]


def test_a_kept_column_gives_way_to_a_result_that_only_one_batch_has():
    worker = python("[{'id': 7} if t == 'bb' else {} for t in b['text']]")
    cli(f"{RUN} --keep-columns id --batch-size 1 -o out.csv", *worker)
    assert lines("out.csv") == ["input_id,id", "r1,", "r2,", "r3,7"]


@pytest.mark.slow
def test_a_worker_that_is_called_again_gets_the_records_as_they_were_read():
    write("in.jsonl", '{"chat": [{"say": "hi"}]}\n' * 4)
    write(
        "w.py",
        """
        def f(b):
            for chat in b["chat"]:
                chat[0]["say"] += "!"
            if len(b["chat"]) > 1:
                raise MemoryError("CUDA out of memory")
            return b
        """,
    )
    cli("run -i in.jsonl --shards 1 --columns chat --python w.py:f -o out.jsonl")
    assert read("out.jsonl") == '{"chat": [{"say": "hi!"}]}\n' * 4


@pytest.mark.parametrize("name", ["in.txt", "in.npy", "in.parquet"])
def test_a_default_batch_is_limited_in_bytes(name, monkeypatch):
    monkeypatch.setattr("gpushard.interfaces.engine.Engine.max_batch_bytes", 3000)
    write("in.txt", ("x" * 999 + "\n") * 12), np.save("in.npy", np.zeros((12, 1000), "u1"))
    pq.write_table(pa.table({"x": pa.array(["x" * 990] * 12).dictionary_encode()}), "in.parquet")
    worker = python("[n := len(b['x'] if type(b) is dict else b)] * n")
    cli(f"run -i {name} --shards 1 -o out.txt", *worker)
    assert max(map(int, lines("out.txt"))) in (3, 4)
    cli("run --restart --batch-size 12 -o out.txt", *worker)
    assert lines("out.txt") == ["12"] * 12


def test_several_lines_are_a_value_in_parquet_and_refused_in_text():
    cli(f"{RUN} -o out.parquet", *python("[t + '\\n\\n!' for t in b['text']]"))
    assert table_of("out.parquet") == [["ccc\n\n!"], ["a\n\n!"], ["bb\n\n!"]]
    assert "line 2 (byte 8) has several lines" in cli("merge -o out.txt", status=1)


def test_every_line_of_json_is_checked():
    said = cli(f"{RUN} -o out.jsonl", *python("['1', 'no', '3']"), status=2)
    assert "not JSON" in said and not Path("out.jsonl").exists()


@pytest.mark.parametrize(
    "expression",
    [
        f"{PANDAS}.Series(map(len, b['text'])).groupby([t.upper() for t in b['text']]).sum()",
        "{'output': sorted(map(len, b['text'])), 'text': sorted(b['text'], key=len)}",
        "[{'output': len(t), 'text': t} for t in sorted(b['text'])]",
    ],
)
def test_rows_whose_order_is_in_doubt_are_computed_singly(expression):
    said = cli(f"{RUN} --keep-columns id -o out.parquet", *python(expression))
    assert [row[:2] for row in table_of("out.parquet")] == [["r1", 3], ["r2", 1], ["r3", 2]]
    assert "one record at a time" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (f"[{PANDAS}.Timestamp('2020-01-01 00:00:00.123456789'), 'n/a', 'n/a']", pa.json_()),
        (f"[{PANDAS}.Timestamp('2020-01-01', tz='+02:00'), 'n/a', np.float32(0.1)]", pa.json_()),
        (f"[{PANDAS}.Timedelta(1), {PANDAS}.Timedelta(days=1), None]", pa.duration("ns")),
        ("[1, __import__('decimal').Decimal('0.5'), None]", None),
    ],
)
def test_a_column_does_not_depend_on_the_cut(values, kind):
    worker = python(f"[{{'v': {values}[len(t) - 1]}} for t in b['text']]")
    for size in (1, 3):
        cli(f"{RUN} --restart --batch-size {size} -o {size}.parquet", *worker)
    found = pq.read_table("1.parquet")
    assert found.equals(pq.read_table("3.parquet")) and kind in (None, found["v"].type)


def test_labels_are_never_exploded_away_in_silence():
    write("in.txt", "a\n")
    write(
        "w.py",
        """
        import pandas as pd
        series = lambda b: [pd.Series({"cat": 0.9})]
        frame = lambda b: [pd.DataFrame({"w": b, "n": [1]}).groupby("w").sum()]
        """,
    )
    flags = "run -i in.txt --explode --restart -o out.jsonl --python w.py:"
    assert "a Series with an index" in cli(f"{flags}series", status=1)
    assert "index, which is left out" in cli(f"{flags}frame")


def test_times_whose_units_cannot_meet_do_not_wrap_around():
    write("in.txt", "a\nb\nc\n")
    times = "[np.datetime64('9999-12-31'), np.datetime64(1, 'ns'), None]"
    worker = python(f"{{'t': {times}, 'd': [np.timedelta64(1, 'M')] * 3}}")
    cli("run -i in.txt --shards 1 -o out.jsonl", *worker)
    assert lines("out.jsonl")[0] == '{"t": "9999-12-31", "d": "1 months"}'
