"""Outputs that are folders: Parquet datasets, and the files that a Python worker returns."""

import sys
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import cli, python, rows, sh, tree, write


@pytest.fixture
def table():
    table = pa.table({"id": range(6000), "x": np.random.default_rng(0).random(6000)})
    pq.write_table(table, "in.parquet")
    return table


def parts(folder="out"):
    return sorted(Path(folder).glob("part-*.parquet"))


def test_columns_become_ordered_parts_of_about_the_size(table):
    import datasets

    cli("run --cpu 1 -i in.parquet --shards 3 -o out/ --part-size 8kB", *python("b"))
    assert all(6400 < part.stat().st_size < 9600 for part in parts()[:-1]) and len(parts()) > 8
    assert {path.name for path in Path("out").iterdir()} - {p.name for p in parts()} == {"_SUCCESS"}
    assert pq.read_table("out").equals(table)
    assert duckdb.sql("select id from 'out/*.parquet'").fetchall() == [(n,) for n in range(6000)]
    loaded = datasets.Dataset.from_parquet("out/*.parquet", cache_dir="cache")
    assert loaded.to_dict() == table.to_pydict()


def test_no_part_of_an_earlier_merge_is_left(table):
    cli("run --cpu 1 -i in.parquet -o out/ --part-size 8kB", *python("b"))
    cli("merge -o out/ --part-size 50kB")
    assert len(parts()) == 2
    cli("merge -o out/")
    assert len(parts()) == 1 and pq.read_table("out").equals(table)


def test_parts_share_one_schema_although_the_shards_differ():
    rows(40)
    worker = python("[{'y': None if r < 'row00030' else 0.5, 'r': r} for r in b]")
    cli("run --cpu 1 -i in.txt -o out/ --part-size 1", *worker)
    assert len(parts()) == 40 and {pq.read_schema(part).field("y").type for part in parts()} == {
        pa.float64()
    }


def test_a_partial_dataset_is_not_marked_as_complete(table):
    worker = python("b if b['id'][0] else 1 / 0")
    cli("run --cpu 1 -i in.parquet --shards 3 --retries 0", *worker, status=1)
    cli("merge -o out/ --partial", status=1)
    assert pq.read_table("out").num_rows == 4000 and not Path("out/_SUCCESS").exists()


def test_skipped_records_give_the_parts_row_numbers():
    rows(4)
    line = "run --cpu 1 -i in.txt -o out/ --skip-bad 1 --shards 1"
    worker = python("[{'y': 1 / int(r[3:])} for r in b]")
    assert "--part-size" in cli(line, *worker, status=2)
    cli(f"{line} --part-size 1GB", *worker)
    assert pq.read_table("out")["input_row"].to_pylist() == [1, 2, 3]


def test_a_command_keeps_a_part_for_each_shard_unless_a_size_is_given(table):
    cli("run --cpu 1 -i in.parquet --shards 3 -o shards/", *sh("cat {input}"))
    cli("merge -o out/ --part-size 1GB")
    assert len(parts("shards")) == 3 and len(parts()) == 1 and pq.read_table("out").equals(table)
    assert "--part-size applies" in cli("merge -o out.parquet --part-size 1GB", status=2)


@pytest.fixture
def images():
    for name in ("a/1.jpg", "a/2.v2.jpg", "b/c/1.jpg", "top.jpg"):
        write(f"in/{name}", name)


FILES = "run --cpu 1 -i in --files -o out --shards 2 --retries 0"


@pytest.mark.parametrize("flags", ["", f"--interpreter {sys.executable}"], ids=["here", "guest"])
def test_returned_files_keep_the_input_s_tree(images, flags):
    cli(f"{FILES} {flags}", *python("[{'mask.png': p.read_bytes(), '.txt': 'é'} for p in b]"))
    assert tree("out")["a/2.v2.mask.png"] == b"a/2.v2.jpg" and len(tree("out")) == 8
    assert tree("out")["b/c/1.txt"] == "é".encode()


def test_bytes_keep_the_file_s_name_even_if_the_worker_sorts_its_batch(images):
    cli(FILES, *python("b.sort(reverse=True) or [p.read_bytes() for p in b]"))
    assert tree("out") == tree("in")


def test_several_folders_keep_their_names(images):
    cli("run --cpu 1 -i in/a -i in/b/c --files -o out", *python("[p.read_bytes() for p in b]"))
    assert list(tree("out")) == ["a/1.jpg", "a/2.v2.jpg", "b/c/1.jpg"]


def test_records_without_names_need_keys_and_may_have_no_file():
    rows(3)
    line = "run --cpu 1 -i in.txt --files -o out"
    assert "__key__" in cli(line, *python("[{'txt': r} for r in b]"), status=1)
    worker = python("[{'__key__': f'x/{r}', 'txt': r} if r[-1] == '1' else {} for r in b]")
    cli(f"{line} --job j", *worker)
    assert tree("out") == {"x/row00001.txt": b"row00001"}


def test_sorted_batches_and_skipped_records_do_not_shift_the_names(images):
    write("p.py", "def load(p):\n    assert 'top' not in p.name\n    return list(p.read_bytes())\n")
    flags = "--prepare p.py:load --batch-budget 20 --skip-bad 1"
    cli(f"{FILES} {flags}", *python("[bytes(each) for each in b]"))
    assert tree("out") == {name: data for name, data in tree("in").items() if name != "top.jpg"}


@pytest.mark.parametrize(
    ("expression", "problem", "status"),
    [
        ("[b''] * (len(b) - 1)", "1 result for a batch of 2", 1),
        ("[None for p in b]", "returned None", 1),
        ("[{'png': np.zeros(2)} for p in b]", "Encode each file", 1),
        ("[{'../x': b''} for p in b]", "not an extension", 1),
        ("[{'__key__': '../x', 'png': b''} for p in b]", "inside the output folder", 1),
        ("[{'__key__': '/x', 'png': b''} for p in b]", "inside the output folder", 1),
        ("[{'__key__': p.stem, 'png': b''} for p in b]", "1.png collides", 2),
        ("[{'__key__': p.stem.replace('top', '2.v2.x/y'), 'x': b''} for p in b]", "collides", 2),
    ],
)
def test_doubtful_files_are_refused(images, expression, problem, status):
    assert problem in cli(FILES, *python(expression), status=status)
    assert not Path("out").exists()
