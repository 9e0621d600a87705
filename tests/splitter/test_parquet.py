"""Parquet as an input, as a command's files, and as an output."""

import datetime
import decimal
import json
import sys
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from support.helpers import JOB, cli, job_status, lines, python, read, write
from support.places import PUBLIC
from support.tables import table_of

import gpushard
from gpushard.job import Job, plan

COPY = "--", "cp", "{input}", "{output}"
BIG = 2**62 + 1


def awkward(count=30):
    some = [None if n % 4 == 1 else n for n in range(count)]
    return pa.table(
        {
            "id": pa.array([n and BIG + n for n in some]),
            "name": [(n and f"é,\t{n}") or None for n in some],
            "kind": pa.array(["ab"[n % 2] for n in range(count)]).dictionary_encode(),
            "vector": pa.array([[n, 0.5] for n in range(count)], pa.list_(pa.float32(), 2)),
            "ragged": [None if n is None else [[1] * (n % 3)] for n in some],
            "point": [{"x": n, "tag": "t"} for n in some],
            "when": pa.array(some, pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2020, 1, 1 + n) for n in range(count)],
            "price": [decimal.Decimal(n) / 4 for n in range(count)],
        }
    )


def same(one, other):
    """NaN equals NaN here, and the sign of zero counts."""
    assert one.schema.equals(other.schema)
    assert repr(one.to_pylist()) == repr(other.to_pylist())


@pytest.mark.public_data
@pytest.mark.parametrize("path", sorted(PUBLIC.glob("parquet/*")), ids=lambda path: path.name)
def test_real_files_come_through_cp_unchanged(path):
    for shards in (1, 3):
        cli(f"run --job {shards} --shards {shards} -o {shards}.parquet -i", path, *COPY)
        same(pq.read_table(f"{shards}.parquet"), pq.read_table(path))


@pytest.mark.slow
@pytest.mark.parametrize("group", [1, 7, 100])
def test_types_nulls_and_nesting_are_kept_however_the_groups_lie(group):
    pq.write_table(awkward(), "in.parquet", row_group_size=group)
    cli("run -i in.parquet --shards 9 -o out.parquet", *COPY)
    assert job_status()["shards"]["total"] == 9
    same(pq.read_table("out.parquet"), pq.read_table("in.parquet"))
    keep = "--keep-columns 1- --columns id --batch-size 2"
    cli(f"run --restart -o out.parquet {keep}", *python("np.ones(len(b['id']))"))
    same(pq.read_table("out.parquet").drop_columns("output"), pq.read_table("in.parquet"))


def test_shards_begin_with_groups_where_there_are_enough():
    pq.write_table(pa.table({"n": range(100)}), "in.parquet", row_group_size=10)
    gpushard.split("in.parquet", shards=4)
    assert [shard.start for shard in plan.load(Job.at(JOB)).shards] == [0, 30, 50, 80]
    assert json.loads(read(JOB / "plan.json"))["format"] == 2


def test_a_python_worker_gets_arrays_and_integers_stay_exact():
    pq.write_table(awkward(8), "in.parquet")
    worker = python(
        "{'id': b['id'] + 1, 'sum': b['vector'].sum(1), 'name': b['name'], 'r': b['ragged']}"
    )
    cli("run -i in.parquet --shards 3 --batch-size 2 -o out.parquet", *worker)
    assert table_of("out.parquet")[1:3] == [
        [None, 1.5, None, None],
        [BIG + 3, 2.5, "é,\t2", [[1, 1]]],
    ]
    cli("merge -o out.csv"), cli("merge -o out.jsonl")
    assert table_of("out.csv")[::3] == [
        ["id", "sum", "name", "r"],
        [str(BIG + 3), "2.5", "é,\t2", "[[1, 1]]"],
        ["", "5.5", "", ""],
    ]
    assert table_of("out.jsonl") == table_of("out.parquet")
    assert "an array cannot hold" in cli("merge -o out.h5", status=2)


def test_a_datasets_folder_keeps_the_columns_in_its_folders_names():
    table = pa.table({"n": range(12), "year": [2020, 2021] * 6, "site": ["a b", None, "c"] * 4})
    pyarrow.dataset.write_dataset(
        table, "set", format="parquet", partitioning=["year", "site"], partitioning_flavor="hive"
    )
    write("set/_SUCCESS", "")
    cli("run -i set --format parquet -o out.parquet", *COPY)
    assert pq.read_table("out.parquet").sort_by("n").equals(table)
    cli("run --restart -o years.tsv --columns year", *python("b['year']"))
    assert lines("years.tsv") == ["output", *["2020"] * 6, *["2021"] * 6]
    pq.write_table(table, "set/late.parquet")
    assert "late.parquet" in job_status()["notes"][0]
    assert "Found 8 files" in cli("split set --job files")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.parquet b.parquet", "the column n is string in the first, and int64"),
        ("cut.parquet", "cut off"),
        ("none.parquet", "empty"),
        ("a.parquet --header", "--header does not apply"),
        ("mixed --format parquet", "notes.txt is not parquet"),
        ("delta --format parquet", "Delta or Iceberg"),
    ],
)
def test_unusable_tables(words, message):
    for name, values in (("a", [1]), ("b", ["x"]), ("none", [])):
        pq.write_table(pa.table({"n": values}), f"{name}.parquet")
    write("cut.parquet", Path("a.parquet").read_bytes()[:-20])
    write("mixed/notes.txt", "x"), write("delta/_delta_log/0.json", "{}")
    assert message in cli(f"split {words}", status=2)


@pytest.mark.slow
def test_a_commands_table_is_counted_and_must_agree():
    pq.write_table(pa.table({"n": range(9)}), "in.parquet")
    script = (
        "import pyarrow.parquet as q; t = q.read_table('{input}'); q.write_table(%s, '{output}')"
    )
    run = (
        "run -i in.parquet --shards 3 --retries 0 --restart -o out.parquet --",
        sys.executable,
        "-c",
    )
    said = cli(*run, script % "t.rename_columns(['n{shard}'])", status=1)
    assert "first results cannot be merged" in said and "disagree" in said
    assert job_status()["shards"]["done"] == 2
    assert "2 rows in its table for 3" in cli(*run, script % "t[1:]", status=1)


@pytest.mark.tensorflow
def test_a_model_takes_it_as_any_table():
    import keras

    given = keras.Input((2,))
    keras.Model(given, keras.layers.Identity(name="same")(given)).save("model.keras")
    pq.write_table(awkward(8), "in.parquet")
    cli(
        "run -i in.parquet -o out.parquet --model model.keras --columns vector "
        "--keep-columns id,when"
    )
    found = pq.read_table("out.parquet")
    same(found.select(["id", "when"]), awkward(8).select(["id", "when"]))
    assert np.array(found["same"].to_pylist()).tolist() == [[n, 0.5] for n in range(8)]
    pq.write_table(pa.table({"a": [1.0, None], "b": [1, 2]}), "gaps.parquet")
    said = cli("run --job gaps -i gaps.parquet --model model.keras", status=2)
    assert "row 1 (from 0): a is missing" in said


@pytest.mark.tensorflow
def test_a_models_integers_do_not_pass_through_floats():
    import keras

    given = keras.Input((1,), dtype="int64")
    keras.Model(given, keras.layers.Identity(dtype="int64", name="id")(given)).save("model.keras")
    write(
        "in.csv", f"id,x\n,\n,\n,\n,\n,\n,\n,\n,\n{BIG},1\n-7,1\n"
    )  # the first shard is only empty rows
    cli("run -i in.csv --header --shards 3 --columns id -o out.csv --model model.keras")
    assert lines("out.csv") == ["id", str(BIG), "-7"]


def test_each_shard_has_its_own_part_of_a_pandas_index():
    frame = pandas.DataFrame({"x": range(6)}, pandas.RangeIndex(100, 112, 2, name="sample"))
    frame.to_parquet("in.parquet")
    script = "cp {input} {output}; cp {input} shard{shard}.parquet"
    cli("run -i in.parquet --shards 3 -o out.parquet -- sh -c", script)
    pandas.testing.assert_frame_equal(pandas.read_parquet("shard1.parquet"), frame[2:4])
    pandas.testing.assert_frame_equal(pandas.read_parquet("out.parquet"), frame)


def test_nanoseconds_pass_through_a_python_worker():
    kinds = pa.duration("ns"), pa.timestamp("ns"), pa.time64("ns")
    columns = {str(kind): pa.array([1, None, 3], kind) for kind in kinds}
    columns["list"] = pa.array([[1], None, [2, 3]], pa.list_(pa.timestamp("ns")))
    pq.write_table(pa.table(columns), "in.parquet")
    cli("run -i in.parquet --shards 1 -o out.parquet", *python("b"))
    *flat, nested = pq.read_table("out.parquet").columns
    assert [column.cast(pa.int64()).to_pylist() for column in flat] == [[1, None, 3]] * 3
    assert nested.cast(pa.list_(pa.int64())).to_pylist() == [[1], None, [2, 3]]
