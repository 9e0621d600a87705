"""A record on which a worker fails is named, and --skip-bad leaves it out."""

import json
from pathlib import Path

import h5py
import pandas as pd
import pytest
from support.helpers import JOB, cli, job_status, lines, python, read, write

RUN = "run -i in.txt --shards 3 --batch-size 8"
GOOD = [n for n in range(40) if n not in (5, 6, 31)]


def numbers(bad=(5, 6, 31)):
    write("in.txt", "".join("x\n" if n in bad else f"{n + 100}\n" for n in range(40)))


def test_the_record_is_named_with_the_traceback():
    numbers([5])
    said = cli(RUN, *python("[int(x) for x in b]"), status=1)
    assert "w.py, line 3: ValueError" in said and "in.txt, line 6 (" in said
    assert "--skip-bad N" in said and "2 of 3 shards are done" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("returned", "output"),
    [
        ("[str(-int(x)) for x in b]", "out.tsv"),
        ("[-int(x) for x in b]", "out.csv"),
        ("[-int(x) for x in b]", "out.parquet"),
        ("[str(-int(x)) for x in b]", "out.jsonl"),
        ("-np.array(b, int)", "out.h5"),
        ("-np.array(b, int)", "out.tsv"),
        ("[{'output': -int(x)} for x in b]", "out.jsonl"),
        ("[np.nan if x == 'x' else -int(x) for x in b]", "out.tsv"),
    ],
)
def test_rows_that_are_matched_by_position_get_the_inputs_numbers(returned, output):
    numbers()
    said = cli(f"{RUN} --skip-bad 3 -o {output}", *python(returned))
    if output.endswith(".h5"):
        with h5py.File(output) as file:
            found = pd.DataFrame({name: file[name][:] for name in ("input_row", "output")})
    elif output.endswith("sv"):
        found = pd.read_csv(output, sep="[,\t]", header=None, engine="python")
    else:
        found = pd.read_json(output, lines=True) if "json" in output else pd.read_parquet(output)
    assert found.values.tolist() == [[n, -n - 100] for n in GOOD]
    assert "left out 3 records" in said and "input_row" in said


def test_the_list_is_in_the_job_the_status_and_every_merge():
    numbers()
    cli(RUN, *python("[(x, int(x) % 2) for x in b]"), status=1)
    assert "left out 3 records" in cli("run --skip-bad 3")
    listed = [line.split("\t") for line in lines(JOB / "skipped.tsv")[1:]]
    assert [place.split()[2] for place, _ in listed] == ["6", "7", "32"]
    assert all("ValueError" in cause for _, cause in listed)
    assert job_status()["records_skipped"] == 3 and "left out" in job_status()["notes"][0]
    assert "line 32" in cli("merge -o out.tsv")
    assert lines("out.tsv") == [f"{n + 100}\t{n % 2}" for n in GOOD]  # they name their records


def test_the_limit_is_for_the_whole_job_and_a_repeated_attempt_costs_nothing():
    numbers()
    assert "--skip-bad 2 is used up" in cli(
        f"{RUN} --skip-bad 2", *python("np.array(b, int)"), status=1
    )
    assert job_status()["records_skipped"] == 2
    cli("run --skip-bad 2", status=1)
    cli("run --skip-bad 3 -o out.h5")
    assert "no place for the input's row numbers" in cli("merge -o out.npy", status=2)
    assert "no place" in cli("run -o out.npy", status=2) and not Path("out.npy").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise KeyError('all')", "No record has worked"),
        ("if 'x' in b: raise RuntimeError('CUDA error: an illegal memory access')", "CUDA error"),
        ("if 'x' in b: raise OSError(28, 'No space left on device')", "No space"),
        ("f.broken |= 'x' in b\n    if f.broken: raise ValueError", "none is skipped"),
        ("f.broken |= b == ['x']\n    if f.broken or 'x' in b: raise ValueError", "had worked"),
        ("if 'x' in b and len(b) > 1: raise ValueError", "no one record is to blame"),
        ("if 'x' in b or len(b) == 1: raise ValueError", "none is skipped"),
    ],
)
def test_what_is_not_the_records_fault_is_never_skipped(body, message):
    numbers([5])
    write("w.py", f"def f(b):\n    {body}\n    return b\nf.broken = False\n")
    assert message in cli(f"{RUN} --skip-bad 99 --retries 0 --python w.py:f", status=1)
    assert not job_status()["records_skipped"]


def test_a_corrupt_file_that_is_a_workers_first_and_a_shards_only_record():
    for name, text in (("a", "x"), ("b", "1"), ("c", "2")):
        write(f"in/{name}.img", text)
    cli("run -i in -o out.tsv --skip-bad 1", *python("[(p.name, int(p.read_text())) for p in b]"))
    assert read("out.tsv") == "b.img\t1\nc.img\t2\n" and "in/a.img" in read(JOB / "skipped.tsv")


def test_labels_that_repeat_do_not_name_their_records():
    write("in.txt", "cat 1\ncat 2\ncat x\ndog 3\n")
    worker = python("[(x[:3], int(x[4:]) > 1) for x in b]")
    cli("run -i in.txt -o out.tsv --shards 1 --no-header --skip-bad 1", *worker)
    assert [line[0] for line in lines("out.tsv")] == ["0", "1", "3"]


@pytest.mark.parametrize("bad", ["r7,oops", "r7,1,2"])
def test_a_malformed_row_of_a_table(bad):
    write("in.csv", "id,x\n" + "".join(f"{bad}\n" if n == 7 else f"r{n},{n}\n" for n in range(20)))
    flags = "run -i in.csv -o out.csv --header --shards 2 --columns x --keep-columns id"
    cli(flags, *python("b['x'] * 2"), status=2)
    assert "line 9" in cli(f"{flags} --skip-bad 1", *python("b['x'] * 2"))
    kept = [f"{n},r{n},{2 * n}" for n in range(20) if n != 7]
    assert lines("out.csv") == ["input_row,id,output", *kept]


def test_a_line_that_is_no_json_or_no_utf8():
    write("in.jsonl", b'{"x": 1}\n{"x": \n{"x": 3}\n{"x": "\xff"}\n')
    cli("run -i in.jsonl -o a.jsonl --shards 1 --skip-bad 2 --columns x", *python("b"))
    assert [*map(json.loads, lines("a.jsonl"))] == [{"input_row": n, "x": n + 1} for n in (0, 2)]
    assert "not UTF-8" in cli("run -i in.jsonl --job j --skip-bad 1", *python("b"))


def test_a_group_is_left_out_whole():
    write("in.tsv", "a\t1\na\t2\nb\t3\nb\tx\nc\t5\n")
    worker = python("[int(x[2:]) for x in b]")
    cli("run -i in.tsv -o out.tsv --shards 1 --group-by 1 --skip-bad 2", *worker)
    assert lines("out.tsv") == ["0\t1", "1\t2", "4\t5"]


def test_it_is_not_for_commands():
    numbers()
    assert "only to --model or --python" in cli(f"{RUN} --skip-bad 1 -- cat", status=2)
