"""A Python worker that gets columns, and each thing that it may return."""

import json
from pathlib import Path

import h5py
import pyarrow.parquet as pq
import pytest
from support.helpers import JOB, cli, lines, python, read, write
from support.tables import table_of

BIG = 2**62 + 1
SAVED = {
    "in.csv": f'id,x,tag\n{BIG},0.5,007\n2,NA,"a,b"\n,-1e3,\n',
    "excel.csv": f"\ufeffid;x;tag\r\n{BIG};0,5;007\r\n2;;a,b\r\n;-1000,0;\r\n;;\r\n",
    "in.tsv": f"# made by a tool\nid\tx\ttag\n{BIG}\t.5\t007\n\n 2\tnan\ta,b\nNA\t-1000\t",
    "in.jsonl": f'{{"id": {BIG}, "x": 0.5, "tag": "007"}}\n'
    f'{{"id": 2, "tag": "a,b"}}\n{{"x": -1000, "tag": ""}}\n',
}


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", SAVED)
def test_columns_are_parsed_alike_however_they_were_saved(name, shards):
    write(name, SAVED[name].encode())
    flags = f"run -i {name} --shards {shards} --columns id,x --keep-columns tag -o out.parquet"
    cli(flags, *python("{'next': b['id'] + 1, 'half': b['x'] / 2}"))
    assert table_of("out.parquet") == [["007", BIG + 1, 0.25], ["a,b", 3, None], ["", None, -500]]
    assert list(map(str, pq.read_schema("out.parquet").types)) == ["string", "int64", "double"]


def test_a_column_that_turns_to_text_far_down_loses_nothing():
    chromosomes = ["1"] * 500 + ["X", "02"]
    write("in.tsv", "chrom\tn\n" + "".join(f"{c}\t{n}\n" for n, c in enumerate(chromosomes)))
    run = "run -i in.tsv --shards 2 --restart -o out.parquet"
    cli(f"{run} --columns n --keep-columns chrom", *python("b['n']"))
    assert table_of("out.parquet") == [[c, n] for n, c in enumerate(chromosomes)]
    said = cli(f"{run} --columns chrom", *python("b['chrom']"), status=2)
    assert "line 502" in said and "chrom:text" in said
    cli(f"{run} --columns chrom:text", *python("b['chrom']"))
    assert table_of("out.parquet") == [[c] for c in chromosomes]


@pytest.mark.slow
def test_batches_have_their_size_across_blocks_and_a_bad_row_is_located():
    body = "".join(f'"r{n}",{n}.5\n' for n in range(150_000))
    write("in.csv", "id,x\n" + body)
    cli("run -i in.csv --shards 1 --columns x --expect any -o out.txt", *python("[len(b['x'])]"))
    assert lines("out.txt") == ["4096"] * 36 + ["2544"]
    write("bad.csv", "id,x\n" + body + "r\n")
    assert "line 150,002" in cli("run --job bad -i bad.csv --columns x", *python("b"), status=2)


def test_groups_stay_in_one_batch():
    write("in.csv", "read,x\n" + "".join(f"{key},1\n" for key in "aabbbbbcdd"))
    flags = "--shards 1 --group-by read --batch-size 3 --columns read --expect any"
    cli(f"run -i in.csv {flags} -o out.txt", *python("[''.join(b['read'])]"))
    assert lines("out.txt") == ["aa", "bbbbb", "cdd"]


N = "[int(x) for x in b]"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "typed", "text"),
    [
        (
            f"[(n, 'a,\\t\"', n / 2) for n in {N}]",
            [[n, 'a,\t"', n / 2] for n in range(4)],
            ["1", 'a,\t"', "0.5"],
        ),
        (f"[(n, [0.5] * n) for n in {N}]", [[n, [0.5] * n] for n in range(4)], ["1", "0.5"]),
        (f"[[{BIG}] * n for n in {N}]", [[[BIG] * n] for n in range(4)], [str(BIG)]),
        (
            f"[None if n < 2 else (n, None) for n in {N}]",
            [[None] * 2] * 2 + [[2, None], [3, None]],
            ["", ""],
        ),
        (f"[{{'a': n}} if n else None for n in {N}]", [[None], [1], [2], [3]], [""]),
        (
            f"[{{'a': n}} | ({{'b': [n]}} if n > 2 else {{}}) for n in {N}]",
            [[0, None], [1, None], [2, None], [3, [3]]],
            ["0", ""],
        ),
        (
            f"{{'a': [n * {BIG // 4} if n != 3 else None for n in {N}]}}",
            [[0], [BIG // 4], [BIG // 4 * 2], [None]],
            [str(BIG // 4)],
        ),
        (f"{{'a': [[1] * (n // 2 + 1) for n in {N}]}}", [[[1]], [[1]], [[1, 1]], [[1, 1]]], ["1"]),
        (f"np.ma.masked_equal({N}, 1)", [[0], [None], [2], [3]], [""]),
        (f"__import__('pyarrow').table({{'a': {N}}})", [[0], [1], [2], [3]], ["0"]),
        (
            f"__import__('pandas').DataFrame({{'a': {N}}}, dtype='Int64').replace(1, None)",
            [[0], [None], [2], [3]],
            [""],
        ),
    ],
)
@pytest.mark.parametrize("cut", ["--shards 4", "--shards 1 --batch-size 1", "--shards 1"])
def test_each_kind_of_result_is_typed_until_the_merge(expression, typed, text, cut):
    write("in.txt", "0\n1\n2\n3\n")
    cli(f"run -i in.txt {cut} -o out.parquet", *python(expression))
    for name in ("out.jsonl", "out.csv", "out.tsv"):
        cli(f"merge -o {name}")
    assert table_of("out.parquet") == table_of("out.jsonl") == typed
    assert table_of("out.csv")[1] == table_of("out.tsv")[1] == text


def test_tuples_keep_their_plain_text_and_a_passed_on_record_its_cells():
    write("in.tsv", "a\t1\nb\t2\n")
    cli("run -i in.tsv -o out.tsv", *python("[(x, 1 if x[0] == 'a' else 0.5, True) for x in b]"))
    assert lines("out.tsv") == ["a\t1\t1\tTrue", "b\t2\t0.5\tTrue"]
    cli("merge -o out.h5")
    with h5py.File("out.h5") as file:
        assert file["output_2"][:].tolist() == [1, 0.5] and file["output_1"][0] == b"1"


def test_only_results_that_format_1_lacks_raise_the_jobs_format():
    write("in.txt", "a\n")
    for expression, format in (("b", 1), ("np.ones(1)", 5)):
        cli("run -i in.txt --restart", *python(expression))
        assert json.loads(read(JOB / "plan.json"))["format"] == format


@pytest.mark.parametrize(
    ("flags", "expression", "message"),
    [
        ("", "['two\\nlines'] * len(b)", "several lines"),
        ("", "[{'a': [float('nan')]}] * len(b)", "--allow-nan"),
        ("--columns v --keep-columns id", "[1]", "--explode"),
    ],
)
def test_results_that_would_shift_or_change_are_refused(flags, expression, message):
    write("in.csv", "id,v\nr1,1\nr2,2\n")
    said = cli(
        f"run -i in.csv --shards 1 --retries 0 -o out.csv {flags}", *python(expression), status=1
    )
    assert message in said and not Path("out.csv").exists()


def test_none_among_lines_leaves_the_others_as_they_are():
    write("in.txt", "1\n2\n3\n4\n")
    cli("run -i in.txt --shards 2", *python("[None if x == '2' else f'[{x},0]' for x in b]"))
    for name, null in [("o.txt", ""), ("o.csv", '""'), ("o.jsonl", "null")]:
        cli(f"merge -o {name}")
        assert lines(name) == ["[1,0]", null, "[3,0]", "[4,0]"]
    cli("merge -o o.parquet")
    assert table_of("o.parquet") == [["[1,0]"], [None], ["[3,0]"], ["[4,0]"]]
    reads = [f"@r{n}\nAC\n+\nII\n" for n in range(4)]
    write("in.fq", "".join(reads))
    cli("run --job fq -i in.fq -o o.fq", *python("[None if 'r1' in x else x for x in b]"))
    assert read("o.fq") == "".join([reads[0], *reads[2:]])


@pytest.mark.slow
@pytest.mark.parametrize("columns", ["x", "x,code"])
@pytest.mark.parametrize("usual", ["2.0", "7"])
@pytest.mark.parametrize("odd", ["250.00", "1E5", "+33", "3.2e-350"])
def test_a_kept_cell_is_never_respelled(odd, usual, columns):
    codes = [usual] * 500 + [odd]
    write("in.csv", "code,x\n" + "".join(f"{code},1\n" for code in codes))
    flags = f"--shards 2 --columns {columns} --keep-columns code"
    cli(f"run -i in.csv -o out.csv {flags}", *python("b['x']"))
    assert lines("out.csv")[1:] == [f"{code},1" for code in codes]


@pytest.mark.parametrize("odd", ["1,200", "#N/A!", "12 kg"])
def test_one_odd_cell_does_not_turn_numbers_into_words(odd):
    write("in.tsv", f"x\ty\n1\t1\n{odd}\t2\n3\t3\n")
    said = cli("run -i in.tsv --header --columns x", *python("b['x'] * 2"), status=2)
    assert "line 3" in said and "x:text" in said


def test_bytes_keep_their_zeros():
    write("in.txt", "1\n0\n255\n")
    cli("run -i in.txt -o o.parquet", *python("{'h': [bytes([97, int(x)]) for x in b]}"))
    assert table_of("o.parquet") == [[b"a\1"], [b"a\0"], [b"a\xff"]]
    assert "zero bytes" in cli("merge -o o.h5", status=2)
